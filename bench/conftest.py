"""Joins the harness to pytest-benchmark: rows as parameters, the `record` fixture, the JSON and the final tables."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest

import convjit
from bench.harness import archive, fairness, results, tables, workloads
from bench.harness.race import Outcome
from bench.harness.results import Figure
from convjit import backend
from convjit.problem.options import parse_name

ENTRIES = pytest.StashKey[list]()
ROWS = pytest.StashKey[list]()
EARLIER = pytest.StashKey[list]()  # the benchmarks that the JSON held before this run
TRIED = pytest.StashKey[list]()
IS_SAVED = pytest.StashKey[bool]()
SHAPE_FILES = "workloads", "unseen"  # other.csv is for tuning, and runs with --shapes


def pytest_addoption(parser):
    parser.addoption("--shapes", action="append", default=[], type=Path, help="a CSV file of more shapes to race")
    parser.addoption("--kernel", help="take this kernel wherever it does not decline, except in child processes")
    parser.addoption("--seed", type=int, default=2029, help="of the sweep's random jobs")
    parser.addoption("--draws", type=int, default=300, help="how many random jobs the sweep races")
    parser.addoption("--zarr-gigabytes", type=float, default=2, help="the size of the array in the Dask race")


def pytest_configure(config):
    fairness.keep_freed_memory()
    paths = [*(workloads.SHAPES / f"{name}.csv" for name in SHAPE_FILES), *config.getoption("shapes", [])]
    if len({path.stem for path in paths}) < len(paths):
        raise pytest.UsageError(
            f"rows are labelled with their file's name, so it cannot be {', '.join(SHAPE_FILES)} or a repeat"
        )
    try:
        config.stash[ROWS] = [row for path in paths for row in workloads.read(path)]
        if config.getoption("kernel", None):
            usable = [backend.load(name) for name, available in convjit.backends().items() if available]
            names = sorted({kernel.name for module in usable for kernel in module.KERNELS})
            config.option.kernel = parse_name("--kernel", config.option.kernel, names)
    except (OSError, ValueError) as error:
        raise pytest.UsageError(error) from None


def pytest_collection_finish(session):
    """The JSON is written last, so whatever would stop that must show now."""
    config = session.config
    config.stash[EARLIER] = []
    if not config.option.benchmark_json:
        return
    path = Path(config.option.benchmark_json)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists() and path.stat().st_size:
        try:
            saved = archive.read(path)
        except ValueError as error:
            raise pytest.UsageError(error) from None
        machine = config.hook.pytest_benchmark_generate_machine_info(config=config)
        pytest_benchmark_update_machine_info(config, machine)
        if saved["machine_info"] != machine:
            raise pytest.UsageError(
                f"{path} is from another machine, version or --kernel; delete it or name a new file"
            )
        config.stash[EARLIER] = saved["benchmarks"]


def pytest_runtest_call(item):
    item.config.stash.setdefault(TRIED, []).append(item.nodeid)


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


def pytest_benchmark_update_json(config):
    config.stash[IS_SAVED] = True


def pytest_sessionfinish(session, exitstatus):
    config, options = session.config, session.config.option
    if options.benchmark_json and IS_SAVED in config.stash:
        is_selection = options.keyword or options.deselect or any("::" in argument for argument in config.args)
        whole_files = not (is_selection or session.shouldfail or exitstatus == pytest.ExitCode.INTERRUPTED)
        archive.merge(Path(options.benchmark_json), config.stash[EARLIER], config.stash[TRIED], whole_files)
    if exitstatus == pytest.ExitCode.OK and results.misses(config.stash.get(ENTRIES, [])):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_benchmark_group_stats(config):
    """Our tables replace pytest-benchmark's, unless it is asked to compare two runs."""
    return None if config.option.benchmark_compare else []


def pytest_terminal_summary(terminalreporter, config):
    entries = config.stash.get(ENTRIES, [])
    for title, table in tables.sections(entries).items():
        terminalreporter.section(title)
        terminalreporter.line(table)
    if misses := results.misses(entries):
        terminalreporter.line(f"\nTargets missed, which fails the run: {misses}", red=True, bold=True)
