"""Joins the harness to pytest-benchmark: rows as parameters, the `record` fixture, the JSON and the final tables."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest

import convjit
from bench.harness import archive, results, tables, workloads
from bench.harness.race import Outcome
from bench.harness.results import Figure
from convjit import backend
from convjit.problem.options import parse_name

ENTRIES = pytest.StashKey[list]()
ROWS = pytest.StashKey[list]()


def pytest_addoption(parser):
    parser.addoption("--shapes", action="append", default=[], type=Path, help="a CSV file of more shapes to race")
    parser.addoption("--kernel", help="take this kernel wherever it does not decline, except in child processes")
    parser.addoption("--seed", type=int, default=0, help="of the sweep's random jobs")
    parser.addoption("--draws", type=int, default=100, help="how many random jobs the sweep races")
    parser.addoption("--zarr-gigabytes", type=float, default=8, help="the size of the array in the Dask race")


def pytest_configure(config):
    if config.option.benchmark_json:  # it is written last, when a missing folder would lose the whole run
        Path(config.option.benchmark_json).parent.mkdir(parents=True, exist_ok=True)
    paths = [workloads.SHAPES / "workloads.csv", workloads.SHAPES / "other.csv", *config.getoption("shapes", [])]
    if len({path.stem for path in paths}) < len(paths):
        raise pytest.UsageError(
            "rows are labelled with their file's name, so it cannot be workloads, other or a repeat"
        )
    try:
        config.stash[ROWS] = [row for path in paths for row in workloads.read(path)]
        if config.getoption("kernel", None):
            usable = [backend.load(name) for name, available in convjit.backends().items() if available]
            names = sorted({kernel.name for module in usable for kernel in module.KERNELS})
            config.option.kernel = parse_name("--kernel", config.option.kernel, names)
    except (OSError, ValueError) as error:
        raise pytest.UsageError(error) from None


def pytest_ignore_collect(collection_path):
    if collection_path == Path(__file__).with_name("gpu"):
        statuses = convjit.backends()
        return not any(statuses[name] for name in backend.GPU_NAMES) or None
    return None


def pytest_generate_tests(metafunc):
    """A test that takes `any_row` runs on every row of every shapes file."""
    if "any_row" in metafunc.fixturenames:
        metafunc.parametrize("any_row", metafunc.config.stash[ROWS], ids=str)


@pytest.fixture(autouse=True)
def _forced_kernel(request):
    with ExitStack() as stack:
        if name := request.config.getoption("kernel"):
            from tests.targets import Target

            stack.enter_context(Target("auto", name).active())
        yield


@pytest.fixture
def record(benchmark, request):
    """`record(measure, row)` calls `measure`, and keeps the `Outcome` or the list of `Figure` that it returns.

    `row` is a `Workload` or a name. Other keywords are kept as they are.
    """

    def record(measure: Callable[[], Outcome | list[Figure]], row: Any = "", **facts: Any) -> None:
        result = benchmark.pedantic(measure)
        entry = benchmark.extra_info
        entry.update(results.entry_of(result, row, **facts))
        if isinstance(result, Outcome):
            # pytest-benchmark has timed the whole race, but its statistics should be those of our first contender.
            benchmark.stats.stats.data = result.samples[next(iter(result.matches.values())).ours]
        request.config.stash.setdefault(ENTRIES, []).append(entry)

    return record


def pytest_benchmark_update_machine_info(config, machine_info):
    described = archive.describe_machine(machine_info)
    machine_info.clear()
    machine_info.update(described, forced=config.getoption("kernel"))


def pytest_unconfigure(config):
    if config.option.benchmark_json and ENTRIES in config.stash:
        archive.compact(Path(config.option.benchmark_json))


def pytest_benchmark_group_stats(config):
    """Our tables replace pytest-benchmark's, unless it is asked to compare two runs."""
    return None if config.option.benchmark_compare else []


def pytest_terminal_summary(terminalreporter, config):
    entries = config.stash.get(ENTRIES, [])
    sections = {title: tables.races(rows) for title, rows in results.by_contests(entries).items()}
    sections["speed against the best peer"] = tables.standings(results.standings(entries))
    sections["other targets"] = tables.figures(results.figures(entries))
    for title, table in sections.items():
        if table:
            terminalreporter.section(title)
            terminalreporter.line(table)
