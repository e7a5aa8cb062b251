"""pytest-benchmark's JSON as it is kept: the device, the versions and the times, with no host name or paths."""

import json
import platform
import re
from collections.abc import Collection, Iterable, Mapping
from importlib.metadata import distributions
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from bench.harness.results import Entry
from convjit.version import __version__

_LIBRARIES = r"numpy|torch|onnxruntime|openvino|scipy|astropy|(numba|opencv|dask|cupy|nvidia-cudnn).*"


class Device(NamedTuple):
    """All that was measured on one CPU or GPU."""

    name: str
    versions: Mapping[str, str]
    entries: list[Entry]


def describe_machine(info: Mapping[str, Any]) -> dict[str, Any]:
    import numba
    from llvmlite import binding

    threads, model = numba.config.NUMBA_NUM_THREADS, binding.get_host_cpu_name()
    installed = {package.name.lower(): package.version for package in distributions()}
    versions = {name: version for name, version in sorted(installed.items()) if re.fullmatch(_LIBRARIES, name)}
    return {
        "cpu": f"{info['cpu'].get('brand_raw', info['machine'])} ({model}), {threads} threads",
        "system": info["system"],
        "versions": {"convjit": __version__, "python": platform.python_version(), **versions},
    }


def merge(path: Path, earlier: Iterable[Mapping[str, Any]], tests: Collection[str], whole_files: bool) -> None:
    """Rewrite a new run's file with a line for each benchmark, and four digits for each number.

    Benchmarks of `earlier` runs are kept, but for the `tests` that this one tried, or for their `whole_files`.
    """
    run = json.loads(path.read_text(), parse_float=lambda text: float(f"{float(text):.4g}"))
    commit = run.pop("commit_info")
    key = _file_of if whole_files else str
    replaced = set(map(key, tests))
    benchmarks = [benchmark for benchmark in earlier if key(benchmark["fullname"]) not in replaced]
    for benchmark in run.pop("benchmarks"):
        del benchmark["stats"]["data"]
        source = commit.get("id", "")[:7] + "-dirty" * bool(commit.get("dirty"))
        benchmarks.append(benchmark | {"params": None, "options": {}, "commit": source})
    benchmarks.sort(key=lambda benchmark: _file_of(benchmark["fullname"]))
    lines = (json.dumps(benchmark, separators=(",", ":")) for benchmark in benchmarks)
    path.write_text(json.dumps(run)[:-1] + ', "benchmarks": [\n' + ",\n".join(lines) + "\n]}\n")


def _file_of(test: str) -> str:
    return PurePosixPath(test.partition("::")[0]).stem


def load(paths: Iterable[Path | str]) -> list[Device]:
    """Where several files have the same benchmark on the same device, the newest counts."""
    entries: dict[str, dict[str, Entry]] = {}
    versions = {}
    for run in sorted(map(read, paths), key=lambda run: run["datetime"]):
        for benchmark in run["benchmarks"]:
            device = benchmark["extra_info"].get("gpu") or run["machine_info"]["cpu"]
            if forced := run["machine_info"]["forced"]:
                device += f", with the {forced} kernel forced"
            name = benchmark["fullname"]
            entries.setdefault(device, {})[name] = benchmark["extra_info"] | {"file": _file_of(name)}
            versions[device] = run["machine_info"]["versions"]
    return [Device(name, versions[name], list(found.values())) for name, found in entries.items()]


def read(path: Path | str) -> dict[str, Any]:
    try:
        run = json.loads(Path(path).read_text())
        run["machine_info"]["versions"]
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{path} was not written by `pytest bench --benchmark-json`.") from None
    return run
