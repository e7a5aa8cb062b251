"""docs/performance.md."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from bench.harness import results, tables
from bench.harness.archive import Device
from bench.report import plots

_PLOTS = {
    plots.headline: "Means over the rows of workloads.csv, at the default precision.",
    plots.ratios: "Filled dots are the rows of workloads.csv, and a dash is their mean. Hollow dots are other shapes.",
    plots.roofline: "`Conv(w)(x)` on the float32 rows. One that fits in cache, or multiplies less, can pass the roof.",
    plots.memory: "Padding is an index mapping, so there is no padded copy.",
}


def write(devices: Sequence[Device], folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    blocks = [
        "# Performance",
        "A ratio is the best peer's time over ours, so above 1 we are faster, and means are geometric. "
        "`python -m bench.report` writes this page from saved results.",
        _coverage(devices),
        *_plots(devices, folder),
        *(block for device in devices for block in _verdicts(device)),
        Path(__file__).with_name("method.md").read_text(encoding="utf-8").strip(),
        *(block for device in devices for block in _rows(device)),
    ]
    path = folder / "performance.md"
    path.write_text("\n\n".join(filter(None, blocks)) + "\n", encoding="utf-8")
    return path


def _coverage(devices: Sequence[Device]) -> str:
    lines = []
    for backend in plots.BACKENDS:
        names = [device.name for device in devices if any(entry["backend"] == backend for entry in device.entries)]
        lines.append([f'`"{backend}"`', "; ".join(names) or "**unmeasured**: there are no results for it"])
    return tables.markdown(["back end", "measured on"], lines)


def _plots(devices: Sequence[Device], folder: Path) -> Iterator[str]:
    for plot, caption in _PLOTS.items():
        if figure := plot(devices):
            name = f"performance-{plot.__name__}.png"
            figure.savefig(folder / name)
            yield f"![{plot.__name__} plot]({name})\n\n{caption}"


def _verdicts(device: Device) -> Iterator[str]:
    yield f"## Targets on {device.name}"
    yield ", ".join(f"{name} {version}" for name, version in device.versions.items()) + "."
    yield tables.standings(row for row in results.standings(device.entries) if row.family == "all" or row.mean_target)
    yield tables.figures(results.figures(device.entries))


def _rows(device: Device) -> Iterator[str]:
    if races := results.by_contests(device.entries):
        yield f"## Every row on {device.name}\n\nLosses are in bold."
    for title, entries in races.items():
        yield f"### {title}"
        yield tables.races(entries)
