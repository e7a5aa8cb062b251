"""pytest-benchmark's JSON as it is kept: the device, the versions and the medians, with no host name or paths."""

import json
import platform
import re
from collections.abc import Iterable, Mapping
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, NamedTuple

from bench.harness.results import Entry

_LIBRARIES = r"numpy|torch|onnxruntime|openvino|scipy|(numba|opencv|dask|cupy|nvidia-cudnn).*"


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
        "versions": {"python": platform.python_version(), **versions},
    }


def compact(path: Path) -> None:
    """Rewrite a file with a line for each benchmark, four digits for each number and no samples."""
    run = json.loads(path.read_text(), parse_float=lambda text: float(f"{float(text):.4g}"))
    run["commit_info"] = {key: run["commit_info"].get(key) for key in ("id", "dirty")}
    lines = []
    for benchmark in run.pop("benchmarks"):
        del benchmark["stats"]["data"]
        lines.append(json.dumps(benchmark | {"params": None, "options": {}}, separators=(",", ":")))
    path.write_text(json.dumps(run)[:-1] + ', "benchmarks": [\n' + ",\n".join(lines) + "\n]}\n")


def load(paths: Iterable[Path | str]) -> list[Device]:
    """Where several files have the same benchmark on the same device, the newest counts."""
    entries: dict[str, dict[str, Entry]] = {}
    versions = {}
    for run in sorted(map(_read, paths), key=lambda run: run["datetime"]):
        for benchmark in run["benchmarks"]:
            device = benchmark["extra_info"].get("gpu") or run["machine_info"]["cpu"]
            if forced := run["machine_info"]["forced"]:
                device += f", with the {forced} kernel forced"
            entries.setdefault(device, {})[benchmark["fullname"]] = benchmark["extra_info"]
            versions[device] = run["machine_info"]["versions"]
    return [Device(name, versions[name], list(found.values())) for name, found in entries.items()]


def _read(path: Path | str) -> dict[str, Any]:
    try:
        run = json.loads(Path(path).read_text())
        run["machine_info"]["versions"]
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{path} was not written by `pytest bench --benchmark-json`.") from None
    return run
