"""How rows are laid out and cut when pixels go in the lanes."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from convjit.backend.cpu import tuning
from convjit.backend.cpu.runtime.machine import VECTOR_BYTES
from convjit.backend.cpu.tiling.blocks import Block
from convjit.backend.cpu.tiling.boxes import Cut
from convjit.backend.cpu.tiling.jobs import Tiling, bands_of_planes, fit_box, limit_by_halos, plan_jobs
from convjit.backend.cpu.tuning import L2_ROOM, MOST_WAYS
from convjit.counts import ceil_div, round_up
from convjit.geometry import Axis
from convjit.problem import Problem


class Row(NamedTuple):
    """How stage lays out a row, so that each tap along x reads adjacent elements whatever the stride."""

    segments: list[int]  # position offsets
    taps: list[tuple[int, int]]  # the segment, and the cell in it, of each tap
    cut: Cut

    @classmethod
    def along(cls, axis: Axis, unit: int) -> "Row":
        segments: list[int] = []
        taps: list[tuple[int, int]] = []
        latest: dict[int, tuple[int, int]] = {}  # by phase: its last segment and tap
        for offset in range(0, axis.span, axis.dilation):
            segment, previous = latest.get(offset % axis.stride, (-1, 0))
            if segment < 0 or offset - previous > tuning.LONGEST_GAP * axis.stride:
                segment = len(segments)
                segments.append(offset)
            latest[offset % axis.stride] = segment, offset
            taps.append((segment, (offset - segments[segment]) // axis.stride))
        window = max(cell for _, cell in taps) + 1
        return cls(segments, taps, Cut(axis.outputs, 1, 1, unit, 1, axis.stride, axis.before, axis.stride, 1, window))

    def starts(self, halo: int, item_size: int) -> list[int]:
        """The byte at which each tap starts to read."""
        return [segment * round_up(halo * item_size, VECTOR_BYTES) + cell * item_size for segment, cell in self.taps]


def tile_rows(
    problem: Problem, cuts: Sequence[Cut], row: Row, blocks: Sequence[Block], cycles: float, in_place: bool
) -> Tiling:
    # Channels that share cache lines are staged together, and planes one at a time unless they are small.
    size, x = problem.sum_dtype.itemsize, problem.x
    shared_lines = abs(x.strides[4]) < abs(x.strides[3]) or abs(problem.y.strides[4]) < abs(problem.y.strides[3])
    together = 2 * MOST_WAYS if shared_lines else tuning.SMALL_PLANE_BYTES // (prod(x.shape[1:4]) * size)
    bands = ceil_div(problem.groups, max(together // problem.group_inputs, 1))
    inputs, outputs = ceil_div(x.shape[4], bands), ceil_div(problem.y.shape[4], bands)
    cell_bytes = inputs * size * len(row.segments)
    pixels = L2_ROOM / 2 / (cell_bytes * cuts[0].cell_stride * cuts[1].cell_stride + outputs * size)
    # Boxes are several windows tall and deep, or copying their halos would outweigh the sums.
    least_rows = (
        (tuning.WINDOWS_PER_BOX * cuts[1].window + cuts[1].unit) * (2 * cuts[0].window - 1)
        if cuts[1].outputs > 1
        else 1
    )
    if cuts[1].outputs > 1:
        pixels = max(pixels, least_rows * cuts[2].unit)
    else:
        copies = not in_place or problem.axes[2].is_padded
        pixels = max(pixels / (tuning.SIGNAL_BOXES_PER_ROOM if copies else 1), tuning.WINDOWS_PER_BOX * cuts[2].window)
    fitted = fit_box(cuts, pixels, tuning.MOST_HALO_ROOMS * L2_ROOM / cell_bytes, widest=pixels / least_rows)
    pixels = limit_by_halos(fitted, pixels, tuning.SMALL_PLANE_BYTES / cell_bytes)
    return plan_jobs(problem.batch, fitted, blocks, cycles, pixels, 1, max(bands, bands_of_planes(problem, cycles)))
