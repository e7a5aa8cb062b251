"""The plots. Each takes the devices that `load` gives, and returns a figure, or None if nothing fits it."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

from bench.harness import results, tables
from bench.harness.archive import Device
from bench.harness.results import grouped
from bench.report import jobs

_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#555555")  # safe for colour blindness
_WIN, _LOSS = _COLOURS[0], _COLOURS[5]


def headline(devices: Sequence[Device]) -> Figure | None:
    """Each race as a dot, and each job's geometric mean. Means alone would hide the losses."""
    panels = {
        section.title + f", on {device.name}" * (len(devices) > 1): section.results
        for device in devices
        for section in jobs.sections(device)[:2]
    }
    if not panels:
        return None
    heights = [len(rows) + 1 for rows in panels.values()]
    figure = Figure(figsize=(10, 0.33 * sum(heights) + 0.7), dpi=100, layout="constrained")
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (title, rows) in zip(grid, panels.items(), strict=True):
        for place, row in enumerate(rows):
            ratios = np.array([score.ratio for score in row.scores])
            spread = np.random.default_rng(0).uniform(-0.16, 0.16, len(ratios))
            axes.scatter(ratios, place + spread, 14, np.where(ratios < 1, _LOSS, _WIN), alpha=0.55, linewidths=0)
            axes.plot(row.mean, place, "|", color="black", ms=15, mew=2)
            axes.text(1.01, place, tables.ratio(row.mean), transform=axes.get_yaxis_transform(), va="center")
        labels = [" vs ".join(filter(None, (row.job.title, row.job.rival))).replace("`", "") for row in rows]
        axes.set_yticks(range(len(rows)), labels)
        axes.set(xscale="log", ylim=(len(rows) - 0.4, -0.6))
        axes.set_title(title, loc="left", fontsize=11, fontweight="bold")
        axes.text(1.01, 1.02, "mean", transform=axes.transAxes, color="grey")
        axes.axvline(1, color="black", lw=0.8, ls="--")
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
        axes.xaxis.set_major_formatter(FormatStrFormatter("%g"))
        axes.tick_params(left=False)
        axes.grid(color="#eeeeee")
        axes.set_axisbelow(True)
        axes.spines[["top", "right", "left"]].set_visible(False)
    grid[-1].set_xlabel("times as fast as the peer that is named, or the fastest one; each dot is a race")
    return figure


def roofline(devices: Sequence[Device]) -> Figure | None:
    """`Conv(w)(x)` and its best peer on the float32 rows, under the device's measured limits."""
    panels: dict[str, list[results.Score]] = {}
    for device in devices:
        for score in results.scores(entry for entry in device.entries if "limits" in entry):
            backend, dtype = score.entry["backend"], score.entry["limits"]["dtype"]
            if (score.contest, score.entry["source"], dtype) == (f"{backend} Conv", "workloads", "float32"):
                panels.setdefault(f'"{backend}" on {device.name}', []).append(score)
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


def _figure(panels: int, height: float) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(8.5, height * panels), dpi=110, layout="constrained")
    rows = list(figure.subplots(panels, squeeze=False)[:, 0])
    for axes in rows:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, rows
