"""The register tile: a vector of a few cells that lie one stride apart, and so share their weights."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from convjit.backend.cpu import tuning
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.memory import List
from convjit.backend.cpu.runtime.records import record, size_of
from convjit.backend.cpu.simd import (
    Register,
    Value,
    constant,
    either,
    load,
    loop,
    minimum,
    multiply_add,
    prefetch,
    splat,
    store,
    unrolled,
    when,
    word,
)


class Comb(NamedTuple):
    """Cells of a row that lie one stride apart and have the same taps along x. Offsets are in bytes."""

    target: int
    source: int
    weights: int
    taps: int
    cells: int
    lanes: int


class KernelRow(NamedTuple):
    """One that reaches the result's row: the offsets of the row of dy that it reads, and of its weights."""

    source: int
    weights: int


class Pitches(NamedTuple):
    target: int  # these two are from one cell of a comb to the next
    source: int
    source_step: int  # and these from one tap to the next
    weight_step: int
    ahead: int  # from each cell that is written to one that is prefetched, or 0


class SumRow(Protocol):
    def __call__(
        self, combs: List, kernel_rows: List, target: int, source: int, weights: int, pitches: Pitches
    ) -> None: ...


def _unrolled_tile(dtype: np.dtype, width: int, planar: bool, cells: int) -> Any:
    size = dtype.itemsize

    @unrolled
    def sum_cells(
        first_row: Value, rows: Value, taps: Value, lanes: Value, target: Value, source: Value, weights: Value,
        target_pitch: Value, source_pitch: Value, source_step: Value, weight_step: Value, ahead: Value,
    ) -> None:  # fmt: skip
        def sum_vector(offset: Value | int, count: Value | None) -> None:
            sums = [Register(constant(0, dtype, width)) for _ in range(cells)]
            for row in loop(first_row, first_row + rows * size_of(KernelRow), size_of(KernelRow)):
                for tap in loop(0, taps):
                    weight = load(weights + word(row, 1) + tap * weight_step + offset, dtype, width, count)
                    for number, total in enumerate(sums):
                        at = source + word(row, 0) + tap * source_step + source_pitch * number
                        pixel = splat(load(at, dtype), width) if planar else load(at + offset, dtype, width, count)
                        total.value = multiply_add(pixel, weight, total.value)
            for number, total in enumerate(sums):
                store(target + target_pitch * number + offset, total.value, count)
            with when(ahead > 0):
                for number in range(cells):
                    prefetch(target + target_pitch * number + offset + ahead, to_write=True)

        with either(lanes < width) as (part, whole):
            with part:
                sum_vector(0, lanes)
            with whole:
                for lane in loop(0, lanes, width):
                    sum_vector(minimum(lane, lanes - width) * size, None)

    return sum_cells


@routine
def row_routine(dtype: np.dtype, width: int, planar: bool) -> SumRow:
    long, short, comb_bytes = tuning.COMB_TILE_CELLS, tuning.COMB_TILE_CELLS // 2, size_of(Comb)
    long_tile, short_tile, lone_tile = (_unrolled_tile(dtype, width, planar, cells) for cells in (long, short, 1))

    def sum_row(combs: List, kernel_rows: List, target: int, source: int, weights: int, pitches: Pitches) -> None:
        for comb_at in range(combs.address, combs.address + combs.length * comb_bytes, comb_bytes):
            comb, cell = record(Comb, comb_at), 0
            while cell < comb.cells:
                # The last tile steps back rather than overhang.
                left = comb.cells - cell
                cells = long if left > short + 1 and comb.cells >= long else short
                cells = 1 if left == 1 or comb.cells < short else cells
                cell = min(cell, comb.cells - cells)
                arguments = (
                    kernel_rows.address, kernel_rows.length, comb.taps, comb.lanes,
                    target + comb.target + cell * pitches.target, source + comb.source + cell * pitches.source,
                    weights + comb.weights,
                    pitches.target, pitches.source, pitches.source_step, pitches.weight_step, pitches.ahead,
                )  # fmt: skip
                if cells == long:
                    long_tile(*arguments)
                elif cells == short:
                    short_tile(*arguments)
                else:
                    lone_tile(*arguments)
                cell += cells

    return sum_row
