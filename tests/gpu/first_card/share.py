"""A pytest plugin that runs one process's share of the tests, since the card's machine may have no pytest-xdist."""

import random


def pytest_addoption(parser):
    parser.addoption("--share", nargs=2, type=int, help="this process's number, and how many there are")
    parser.addoption("--most", type=int, help="run no more tests than this")


def pytest_collection_finish(session):
    number, count = session.config.getoption("share")
    session.items[:] = session.items[number::count][: session.config.getoption("most")]
    random.Random(0).shuffle(session.items)  # so that a process that runs out of time has tried some of everything
