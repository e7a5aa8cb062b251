"""The plots. Each takes the devices that `load` gives, and returns a figure, or None if nothing fits it."""

from collections.abc import Sequence
from statistics import geometric_mean

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

from bench.harness import results
from bench.harness.archive import Device
from bench.harness.results import Entry, Score, grouped

BACKENDS = ("cpu", "cupy", "numba-cuda")
_CALLS = {"conv2d": "conv2d(x, w)", "Conv": "Conv(w)(x)"}
_PRECISIONS = {"highest Conv": 'Conv(w)(x), "highest"', "fast Conv": 'Conv(w)(x), "fast"'}
_PEERS = {
    "torch": "PyTorch",
    "opencv": "OpenCV",
    "onnxruntime": "ONNX Runtime (Conv only)",
    "openvino": "OpenVINO (Conv only)",
    "cupyx": "cupyx",
}
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#555555")  # safe for colour blindness

Series = dict[str, dict[str, list[Score]]]  # by label, then by family


def headline(devices: Sequence[Device]) -> Figure | None:
    """The geometric mean of each family of workloads.csv, at the default precision."""
    panels = _panels(devices, _CALLS, only_standard=True)
    if not panels:
        return None
    figure, rows = _figure(len(panels), 3.2)
    for axes, (title, series) in zip(rows, panels.items(), strict=True):
        families, width = [*_families(series), "all"], 0.8 / len(series)
        for number, (label, scores) in enumerate(series.items()):
            means = [_mean(scores[family]) for family in families[:-1]]
            means.append(_mean([score for part in scores.values() for score in part]))
            places = np.arange(len(families)) + _offset(number, len(series))
            bars = axes.bar(places, means, width * 0.94, color=_COLOURS[number], label=label, zorder=2)
            axes.bar_label(bars, fmt="%.1f", fontsize=9, padding=2)
        axes.margins(y=0.25)
        raced = {
            name.split("-")[0] for s in series.values() for part in s.values() for name in part[0].entry["seconds"]
        }
        axes.set_xlabel("peers: " + ", ".join(title for name, title in _PEERS.items() if name in raced), fontsize=9)
        _finish_ratios(axes, title, families)
    return figure


def ratios(devices: Sequence[Device]) -> Figure | None:
    """Every row as a dot and each family's geometric mean as a dash, with the other precisions beside the default."""
    panels = _panels(devices, _CALLS | _PRECISIONS, only_standard=False)
    if not panels:
        return None
    figure, rows = _figure(len(panels), 4.2)
    for axes, (title, series) in zip(rows, panels.items(), strict=True):
        families = _families(series)
        for number, (label, scores) in enumerate(series.items()):
            colour, places = _COLOURS[number], [families.index(f) + _offset(number, len(series)) for f in scores]
            means = []
            for place, part in zip(places, scores.values(), strict=True):
                for score in part:
                    fill = colour if _is_standard(score.entry) else "none"
                    axes.plot(place, score.ratio, "o", color=colour, mfc=fill, alpha=0.55, ms=4, mew=0.8)
                means.append(_mean([score for score in part if _is_standard(score.entry)]))
            axes.plot(places, means, "_", color=colour, ms=14, mew=2.5, label=label)
        axes.set_yscale("log")
        axes.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
        axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))
        axes.margins(y=0.15)
        _finish_ratios(axes, title, families)
    return figure


def roofline(devices: Sequence[Device]) -> Figure | None:
    """`Conv(w)(x)` and its best peer on the float32 rows, under the device's measured limits."""
    panels = {
        title: [s for part in series["Conv"].values() for s in part if s.entry["limits"]["dtype"] == "float32"]
        for title, series in _panels(devices, {"Conv": "Conv"}, only_standard=True).items()
    }
    panels = {title: scores for title, scores in panels.items() if scores}
    if not panels:
        return None
    figure, rows = _figure(len(panels), 4.6)
    for axes, (title, scores) in zip(rows, panels.items(), strict=True):
        limits = [score.entry["limits"] for score in scores]
        peak = max(limit["flop/s"] for limit in limits) / 1e9
        bandwidth = max(limits, key=lambda limit: limit["bytes"])["bytes/s"] / 1e9
        intensities = [limit["flop"] / limit["bytes"] for limit in limits]
        span = np.geomspace(min(intensities) / 1.5, max(intensities) * 1.5, 200)
        roof = f"{bandwidth:,.0f} GB/s, {peak:,.0f} GFLOP/s"
        axes.loglog(span, np.minimum(span * bandwidth, peak), color="black", lw=1, label=roof)
        for number, (family, part) in enumerate(grouped(scores, lambda score: score.entry["family"]).items()):
            colour = _COLOURS[number % len(_COLOURS)]
            flop, size = np.array([(s.entry["limits"]["flop"], s.entry["limits"]["bytes"]) for s in part]).T
            ours, theirs = flop / 1e9 / np.array([(s.ours, s.theirs) for s in part]).T
            axes.vlines(flop / size, theirs, ours, color=colour, lw=0.6, alpha=0.6)
            axes.plot(flop / size, ours, "o", color=colour, ms=5, label=family)
            axes.plot(flop / size, theirs, "x", color=colour, ms=4)
        axes.plot([], [], "x", color="grey", ms=4, label="best peer")
        axes.set(xlabel="FLOP of the direct sums per byte of x, w and the result", ylabel="GFLOP/s of the direct sums")
        axes.set_title(title, loc="left")
        axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))
        axes.xaxis.set_major_formatter(FormatStrFormatter("%g"))
        axes.legend(loc="lower right", ncols=2, frameon=False, fontsize=9)
    return figure


def memory(devices: Sequence[Device]) -> Figure | None:
    """Peak memory, against padding first."""
    panels = {device.name: entry["peaks"] for device in devices for entry in device.entries if "peaks" in entry}
    if not panels:
        return None
    figure, rows = _figure(len(panels), 2.1)
    for axes, (name, peaks) in zip(rows, panels.items(), strict=True):
        colours = [_COLOURS[0] if way == "convjit" else "#999999" for way in peaks]
        axes.bar_label(axes.barh([*peaks], [*peaks.values()], color=colours), fmt="%.1f MB", padding=3)
        axes.set_title(f"Reflect-padded convolution of 512 MB on {name}", loc="left")
        axes.set_xlabel("peak memory beyond the input and the result, MB")
        axes.margins(x=0.15)
        axes.invert_yaxis()
    return figure


def _panels(devices: Sequence[Device], labels: dict[str, str], only_standard: bool) -> dict[str, Series]:
    """For each back end on each device, the scores of the contests whose names end in the keys of `labels`."""
    panels: dict[str, Series] = {}
    for device in devices:
        entries = [entry for entry in device.entries if _is_standard(entry) or not only_standard]
        contests = grouped(results.scores(entries), lambda score: score.contest)
        for backend in BACKENDS:
            for ending, label in labels.items():
                if scores := contests.get(f"{backend} {ending}"):
                    series = panels.setdefault(f'"{backend}" on {device.name}', {})
                    series[label] = grouped(scores, lambda score: score.entry["family"])
    return panels


def _figure(panels: int, height: float) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(8.5, height * panels), dpi=110, layout="constrained")
    rows = list(figure.subplots(panels, squeeze=False)[:, 0])
    for axes in rows:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, rows


def _finish_ratios(axes: Axes, title: str, families: Sequence[str]) -> None:
    axes.axhline(1, color="black", lw=0.8, ls="--", label="best peer", zorder=3)
    axes.set_xticks(range(len(families)), families)
    axes.set_ylabel("times as fast as the best peer")
    axes.set_title(title, loc="left")
    axes.legend(loc="upper left", ncols=5, frameon=False, fontsize=9, columnspacing=1.2, handletextpad=0.5)


def _families(series: Series) -> list[str]:
    return list(dict.fromkeys(family for scores in series.values() for family in scores))


def _offset(number: int, count: int) -> float:
    return (number - (count - 1) / 2) * 0.8 / count


def _is_standard(entry: Entry) -> bool:
    return entry["source"] == "workloads"


def _mean(scores: Sequence[Score]) -> float:
    return geometric_mean(score.ratio for score in scores) if scores else np.nan
