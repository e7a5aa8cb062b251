"""The one boundary rule. Kernels look positions up in its tables and never see a mode."""

import numpy as np

from convjit.geometry.axis import Axis

# Cells that come from no input. Where axes disagree, the lowest wins; the value is row `~marker` of `Problem.fill`.
ZERO, CONSTANT, IGNORED = -1, -2, -3


def source_index(axis: Axis, positions: np.ndarray) -> np.ndarray:
    """For each position, the input index that it reads, or ZERO, CONSTANT or IGNORED."""
    size = axis.size
    match axis.mode:
        case "replicate":
            index = positions.clip(0, size - 1)
        case "circular":
            index = positions % size
        case "reflect":
            period = max(2 * size - 2, 1)
            index = np.minimum(positions % period, -positions % period)
        case "symmetric":
            index = np.minimum(positions % (2 * size), ~positions % (2 * size))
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
