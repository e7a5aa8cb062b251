"""Joins the harness to pytest-benchmark: rows as parameters, the `record` fixture, and the tables at the end."""

from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import pytest

from bench.harness import results, tables, workloads
from bench.harness.race import Outcome
from bench.harness.results import Figure

ENTRIES = pytest.StashKey[list]()


def pytest_addoption(parser):
    parser.addoption("--shapes", action="append", default=[], type=Path, help="a CSV file of more shapes to race")


def pytest_generate_tests(metafunc):
    """A test that takes `any_row` runs on every row of every shapes file."""
    if "any_row" in metafunc.fixturenames:
        paths = [workloads.SHAPES / "workloads.csv", workloads.SHAPES / "other.csv", *metafunc.config.option.shapes]
        metafunc.parametrize("any_row", [row for path in paths for row in workloads.read(path)], ids=str)


@pytest.fixture
def record(benchmark, request):
    """`record(measure, row)` calls `measure`, and keeps the `Outcome` or the list of `Figure` that it returns.

    `row` is a `Workload` or a name. Other keywords are kept as they are.
    """

    def record(measure: Callable[[], Outcome | list[Figure]], row: Any = "", **facts: Any) -> None:
        result = benchmark.pedantic(measure)
        entry = benchmark.extra_info
        entry.update(test=request.function.__name__.removeprefix("test_"), row=str(row), family="", source="")
        if isinstance(row, workloads.Workload):
            entry.update(row=row.name, family=row.family, source=row.source)
        entry.update(facts)
        if isinstance(result, Outcome):
            seconds = {name: median(samples) for name, samples in result.samples.items()}
            matches = {name: (m.ours, min(m.peers, key=seconds.get)) for name, m in result.matches.items() if m.peers}
            entry.update(
                seconds=seconds,
                matches=matches,
                errors={m.ours: result.errors.get(m.ours) for m in result.matches.values()},
            )
            # pytest-benchmark times one function, and has timed the whole race. Its statistics should be ours alone.
            benchmark.stats.stats.data = result.samples[next(iter(result.matches.values())).ours]
        else:
            entry.update(figures=result)
        request.config.stash.setdefault(ENTRIES, []).append(entry)

    return record


def pytest_benchmark_group_stats(config):
    """Our tables replace pytest-benchmark's, unless it is asked to compare two runs."""
    return None if config.option.benchmark_compare else []


def pytest_terminal_summary(terminalreporter, config):
    entries = config.stash.get(ENTRIES, [])
    raced = results.grouped((entry for entry in entries if "matches" in entry), lambda entry: entry["test"])
    sections = {test: tables.races(rows) for test, rows in raced.items()}
    sections["speed against the best peer"] = tables.standings(results.standings(entries))
    sections["other targets"] = tables.figures(results.figures(entries))
    for title, table in sections.items():
        if table:
            terminalreporter.section(title)
            terminalreporter.line(table)
