"""The one boundary rule. Kernels look positions up in its tables and never see a mode."""

import numpy as np

from convjit.counts import ceil_div
from convjit.geometry.axis import Axis

# Cells that come from no input. Where axes disagree, the lowest wins; the value is row `~marker` of `Problem.fill`.
ZERO, CONSTANT, IGNORED = -1, -2, -3


def period(axis: Axis) -> int:
    """After how many cells a border that copies the input repeats itself; 0 for one that does not copy it."""
    size = axis.size
    return {"replicate": 1, "circular": size, "reflect": max(2 * size - 2, 1), "symmetric": 2 * size}.get(axis.mode, 0)


def copies_input(axis: Axis) -> bool:
    """Whether any window reads a border that copies the input."""
    return period(axis) > 0 and (axis.before > 0 or axis.end > axis.size)


def most_reads(axis: Axis) -> int:
    """A bound on how often one tap reads the same input cell."""
    if not period(axis):
        return 1
    apart = 1 if axis.mode == "replicate" else max(axis.size - 1, 1)
    return min(1 + sum(ceil_div(max(width, 0), apart) for width in (axis.before, axis.after)), axis.outputs)


def source_index(axis: Axis, positions: np.ndarray) -> np.ndarray:
    """For each position, the input index that it reads, or ZERO, CONSTANT or IGNORED."""
    size = axis.size
    match axis.mode:
        case "replicate":
            index = positions.clip(0, size - 1)
        case "circular":
            index = positions % size
        case "reflect":
            index = np.minimum(positions % period(axis), -positions % period(axis))
        case "symmetric":
            index = np.minimum(positions % period(axis), ~positions % period(axis))
        case _:
            marker = {"zeros": ZERO, "constant": CONSTANT, "ignore": IGNORED}[axis.mode]
            index = np.where((positions >= 0) & (positions < size), positions, marker)
    return np.where(positions < size + axis.after, index, IGNORED)


def border_table(axis: Axis) -> tuple[int, np.ndarray]:
    """`inside`, and the source indices of the positions outside `range(inside)`, so a long axis needs no long table.

    Position `p` reads `table[axis.lead + p]` if `p < 0`, itself if `p < inside`, and otherwise
    `table[axis.lead + p - inside]`. That holds up to `axis.end`; the table is never empty.
    """
    inside = axis.size if axis.end <= axis.size + axis.after else max(min(axis.size, axis.size + axis.after), 0)
    positions = np.r_[-axis.lead : 0, inside : max(axis.end, inside + 1)]
    return inside, source_index(axis, positions)
