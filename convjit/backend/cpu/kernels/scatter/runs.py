"""Adds a block of products to the sums, one run of columns at a time.

Runs go from the last tap to the first, and pixels from the first to the last. So a cell gets its products in the order
of dy's pixels, however the work is cut, and its bits do not depend on the thread count.
"""

from typing import NamedTuple, Protocol

import numpy as np

from convjit.backend.cpu.kernels.scatter.design import Design, RunKind
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.memory import Tables, quotient
from convjit.backend.cpu.runtime.records import record, size_of
from convjit.backend.cpu.simd import Register, Value, convert, load, loop, store, unrolled, when
from convjit.backend.cpu.tiling.boxes import Strides
from convjit.problem import Problem


class PixelRow(NamedTuple):
    """Pixels of dy along x, and where the first one's first tap falls in a box of `depth`, `height` and `width`."""

    first: int  # in their batch
    pixels: int
    source: int
    target: int
    z: int
    y: int
    x: int
    depth: int
    height: int
    width: int


class _Run(NamedTuple):
    z: int  # cells from the first tap
    y: int
    x: int
    last_x: int
    target: int  # bytes from the first tap's cell,
    source: int  # and from the block's first product
    columns: int


class RunsOfBlock(NamedTuple):
    """The runs of a block of columns, and the least and greatest of their cells along each axis."""

    first: int
    stop: int
    columns: int
    low_z: int
    high_z: int
    low_y: int
    high_y: int
    low_x: int
    high_x: int


class AddRuns(Protocol):
    """`source` is where the products of the batch's first pixel lie."""

    def __call__(
        self, runs: RunsOfBlock, first_row: int, stop_row: int, source: int, source_pitch: int,
        target_offset: int, stride: int, target_pitch: int,
    ) -> None: ...  # fmt: skip


ROW_BYTES, _RUN_BYTES = size_of(PixelRow), size_of(_Run)


def plan_runs(problem: Problem, design: Design, sums: Strides, tables: Tables) -> int:
    """The address of a `RunsOfBlock` for each block of a slab."""
    kernel, columns = [axis.kernel for axis in problem.axes], np.arange(design.slab * problem.taps)
    block_edges = np.append(columns[:: design.block], len(columns))
    edges = np.union1d(columns[:: design.runs.length], block_edges)
    if design.planar:
        channel, *tap = np.unravel_index(edges[:-1], (design.slab, *kernel))
    else:
        *tap, channel = np.unravel_index(edges[:-1], (*kernel, design.slab))
    z, y, x = (index * axis.dilation for index, axis in zip(tap, problem.axes, strict=True))
    target = z * sums.z + y * sums.y + x * sums.x + channel * sums.channel
    source = edges[:-1] % design.block * problem.sum_dtype.itemsize * (design.batch if design.pixel_lanes else 1)
    last_x = (edges[1:] - 1) // (1 if design.planar else design.slab) % kernel[2] * problem.axes[2].dilation
    runs = tables.list(np.stack([z, y, x, last_x, target, source, np.diff(edges)], 1))
    firsts = np.searchsorted(edges, block_edges)
    addresses = runs.address + firsts * _RUN_BYTES
    ranges = (z, z), (y, y), (x, last_x)
    ends = [
        end.reduceat(cells, firsts[:-1])
        for pair in ranges
        for end, cells in zip((np.minimum, np.maximum), pair, strict=True)
    ]
    return tables.list(np.stack([addresses[:-1], addresses[1:], np.diff(block_edges), *ends], 1)).address


@routine
def add_routine(dtype: np.dtype, sum_dtype: np.dtype, width: int, kind: RunKind) -> AddRuns:
    size = dtype.itemsize

    @unrolled
    def add_run(
        first_target: Value, target_pitch: Value, first_source: Value, source_pitch: Value,
        pixels: Value, columns: Value,
    ) -> None:  # fmt: skip
        def add(target: Value, source: Value, count: Value | None = None) -> None:
            part = load(source, dtype, width, count)
            store(target, load(target, sum_dtype, width, count) + convert(part, sum_dtype), count)

        def add_adjacent(target: Value, source: Value, cells: Value) -> None:
            whole = cells & -width
            for cell in loop(0, whole, width):
                add(target + cell * sum_dtype.itemsize, source + cell * size)
            with when(whole < cells):
                add(target + whole * sum_dtype.itemsize, source + whole * size, cells - whole)

        if kind == "pixels":
            return add_adjacent(first_target, first_source, pixels)
        target = Register(first_target)
        for source in loop(first_source, first_source + pixels * source_pitch, source_pitch):
            if kind == "vector":
                add(target.value, source)
            else:
                add_adjacent(target.value, source, columns)
            target.value += target_pitch
        return None

    def add_runs(
        runs: RunsOfBlock, first_row: int, stop_row: int, source: int, source_pitch: int,
        target_offset: int, stride: int, target_pitch: int,
    ) -> None:  # fmt: skip
        for run_at in range(runs.stop - _RUN_BYTES, runs.first - 1, -_RUN_BYTES):
            run = record(_Run, run_at)
            z, y, x, last_x, columns = run.z, run.y, run.x, run.last_x, run.columns
            target, start = run.target + target_offset, source + run.source
            for row_at in range(first_row, stop_row, ROW_BYTES):
                row = record(PixelRow, row_at)
                if 0 <= row.y + y < row.height and 0 <= row.z + z < row.depth:
                    # Pixels whose run falls wholly beside the box are left out.
                    before, room = -row.x - last_x, row.width - row.x - x
                    first = quotient(before + stride - 1, stride) if before > 0 else 0
                    stop = (
                        row.pixels if (row.pixels - 1) * stride < room else quotient(max(room + stride - 1, 0), stride)
                    )
                    if first < stop:
                        products = start + (row.first + first) * source_pitch
                        cells = row.target + target + first * target_pitch
                        add_run(cells, target_pitch, products, source_pitch, stop - first, columns)

    return add_runs
