"""For a dot product of bfloat16, each cell is bundled with the one that the next output along x reads in its place.

A tile then takes two outputs in each step, from a copy that is laid out like one of float32.
"""

from math import prod
from typing import NamedTuple, Protocol

import numpy as np

from convjit.backend.cpu import tuning
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.machine import lanes, pixel_pitch
from convjit.backend.cpu.runtime.memory import Tables
from convjit.backend.cpu.simd import Value, load, loop, minimum, store, unrolled, when
from convjit.backend.cpu.tiling.boxes import Box, Cut, Strides
from convjit.backend.cpu.tiling.jobs import Tiling
from convjit.counts import ceil_div
from convjit.problem import Problem
from convjit.problem.dtypes import INT32

_HALF = np.dtype("uint16")


class Bundling(NamedTuple):
    stride: int  # cells from one output to the next
    kept: int  # of the cells from one step to the next; no window reads the others
    strides: Strides  # of the bundles; `image` is from one box's to the next
    start: int  # scratch


class BundleBox(Protocol):
    """From the cells at `box.target`, which have these strides."""

    def __call__(self, plan: Bundling, box: Box, strides: Strides, channels: int, target: int) -> None: ...


def _kept(cut: Cut) -> int:
    return min(cut.window, 2 * cut.cell_stride)


def bundling_cycles(problem: Problem, tiling: Tiling) -> float:
    """For each channel of x once."""
    cells = problem.batch * prod(cut.subgrids * cut.strips * cut.mean_halo for cut in tiling.cuts)
    bundles = cells * _kept(tiling.cuts.x) / (2 * tiling.cuts.x.cell_stride)
    return bundles * ceil_div(problem.x.shape[4], lanes(INT32)) * tuning.BUNDLE_CYCLES


def plan_bundling(tiling: Tiling, dense: bool, batch: int, width: int, tables: Tables) -> Bundling:
    (z, y, x), size = tiling.cuts, INT32.itemsize
    kept, pixel = _kept(x), tiling.inputs_per_job * size
    pixel = pixel if dense else pixel_pitch(pixel)
    row = ceil_div(x.halo, 2 * x.cell_stride) * kept * pixel
    strides = Strides(z.halo * y.halo * row, y.halo * row, row, pixel, size)
    return Bundling(x.cell_stride, kept, strides, tables.scratch(batch * strides.image + width * size))


@routine
def bundle_routine() -> BundleBox:
    width = lanes(INT32)

    @unrolled
    def bundle_row(
        target: Value, target_pitch: Value, row: Value, pitch: Value, cells: Value, stride: Value, kept: Value,
        channels: Value,
    ) -> None:  # fmt: skip
        whole = channels & -width
        for step in loop(0, (cells + stride * 2 - 1) // (stride * 2)):
            first = step * 2 * stride
            for number in loop(0, minimum(kept, cells - first)):
                # The last output of an odd row has no next, and the tile leaves out what stands for it.
                halves = row + (first + number) * pitch, row + minimum(first + number + stride, cells - 1) * pitch
                bundles = target + (step * kept + number) * target_pitch

                def bundle(
                    channel: Value, count: Value | None, halves: tuple = halves, bundles: Value = bundles
                ) -> None:
                    low, high = (load(half + channel * 2, _HALF, width, count).cast("zext", INT32) for half in halves)
                    store(bundles + channel * INT32.itemsize, low | high << 16)

                for channel in loop(0, whole, width):
                    bundle(channel, None)
                with when(whole < channels):
                    bundle(whole, channels - whole)

    def bundle_box(plan: Bundling, box: Box, strides: Strides, channels: int, target: int) -> None:
        for z in range(box.z.cells):
            for y in range(box.y.cells):
                bundle_row(
                    target + z * plan.strides.z + y * plan.strides.y, plan.strides.x,
                    box.target + z * strides.z + y * strides.y, strides.x, box.x.cells,
                    plan.stride, plan.kept, channels,
                )  # fmt: skip

    return bundle_box
