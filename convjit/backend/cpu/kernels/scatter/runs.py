"""Adds a block of products to the sums, one run of columns at a time.

Runs go from the last tap to the first, and pixels from the first to the last. So a cell gets its products in the order
of dy's pixels, however the work is cut, and its bits do not depend on the thread count.
"""

from typing import NamedTuple, Protocol

import numpy as np

from convjit.backend.cpu.kernels.scatter.design import Design
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.memory import Tables
from convjit.backend.cpu.runtime.records import record, size_of
from convjit.backend.cpu.simd import Register, Value, convert, load, loop, store, unrolled, when
from convjit.backend.cpu.tiling.boxes import Strides
from convjit.problem import Problem


class PixelRow(NamedTuple):
    """Pixels of dy along x, and where their first tap falls in a box of `depth` by `height` cells."""

    first: int  # among the job's pixels
    pixels: int
    target: int
    z: int
    y: int
    depth: int
    height: int


class _Run(NamedTuple):
    z: int  # cells from the first tap
    y: int
    target: int  # bytes from the first tap's cell
    column: int  # in its block
    columns: int


class RunsOfBlock(NamedTuple):
    """The runs of a block of columns, and the least and greatest of their z and y."""

    first: int
    stop: int
    low_z: int
    high_z: int
    low_y: int
    high_y: int


class AddRuns(Protocol):
    """`source` is where the products of the job's first pixel would lie."""

    def __call__(
        self, runs: RunsOfBlock, first_row: int, stop_row: int, source: int, source_pitch: int,
        target_offset: int, target_pitch: int,
    ) -> None: ...  # fmt: skip


ROW_BYTES, _RUN_BYTES = size_of(PixelRow), size_of(_Run)


def plan_runs(problem: Problem, design: Design, sums: Strides, tables: Tables) -> int:
    """The address of a `RunsOfBlock` for each block of a slab."""
    kernel, width = [axis.kernel for axis in problem.axes], design.tile.width
    columns = design.slab * problem.taps
    block_edges = np.append(np.arange(0, columns, width), columns)
    edges = np.union1d(np.arange(0, columns, design.run), block_edges)
    if design.planar:
        channel, *tap = np.unravel_index(edges[:-1], (design.slab, *kernel))
    else:
        *tap, channel = np.unravel_index(edges[:-1], (*kernel, design.slab))
    z, y, x = (index * axis.dilation for index, axis in zip(tap, problem.axes, strict=True))
    target = z * sums.z + y * sums.y + x * sums.x + channel * sums.channel
    runs = tables.list(np.stack([z, y, target, edges[:-1] % width, np.diff(edges)], 1))
    firsts = np.searchsorted(edges, block_edges)
    addresses = runs.address + firsts * _RUN_BYTES
    ends = [end.reduceat(cells, firsts[:-1]) for cells in (z, y) for end in (np.minimum, np.maximum)]
    return tables.list(np.stack([addresses[:-1], addresses[1:], *ends], 1)).address


@routine
def add_routine(dtype: np.dtype, sum_dtype: np.dtype, width: int, fills_one: bool) -> AddRuns:
    """`fills_one` says that each run is exactly one vector."""
    size = dtype.itemsize

    @unrolled
    def add_run(
        first_target: Value, target_pitch: Value, first_source: Value, source_pitch: Value,
        pixels: Value, columns: Value,
    ) -> None:  # fmt: skip
        def add(source: Value, column: Value, count: Value | None) -> None:
            address = target.value + column * sum_dtype.itemsize
            part = load(source + column * size, dtype, width, count)
            store(address, load(address, sum_dtype, width, count) + convert(part, sum_dtype), count)

        target, whole = Register(first_target), columns & -width
        for source in loop(first_source, first_source + pixels * source_pitch, source_pitch):
            if fills_one:
                add(source, columns.like(0), None)
            else:
                for column in loop(0, whole, width):
                    add(source, column, None)
                with when(whole < columns):
                    add(source, whole, columns - whole)
            target.value += target_pitch

    def add_runs(
        runs: RunsOfBlock, first_row: int, stop_row: int, source: int, source_pitch: int,
        target_offset: int, target_pitch: int,
    ) -> None:  # fmt: skip
        for run_at in range(runs.stop - _RUN_BYTES, runs.first - 1, -_RUN_BYTES):
            run = record(_Run, run_at)
            z, y, target, columns = run.z, run.y, run.target + target_offset, run.columns
            start = source + run.column * size
            for row_at in range(first_row, stop_row, ROW_BYTES):
                row = record(PixelRow, row_at)
                if 0 <= row.y + y < row.height and 0 <= row.z + z < row.depth:
                    first = start + row.first * source_pitch
                    add_run(row.target + target, target_pitch, first, source_pitch, row.pixels, columns)

    return add_runs
