"""The careful sum, which defines an output.

It adds up the products in float64 with all their rounding errors, in an order that only the kernel's shape decides.
"""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels.fft.floats import LANES, Sum
from convjit.backend.cpu.kernels.fft.tile import CarefulSum, OpenTile, Tile, Types
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.memory import List
from convjit.backend.cpu.runtime.records import offset_of
from convjit.backend.cpu.simd import (
    Register,
    Value,
    constant,
    convert,
    load,
    loop,
    minimum,
    multiply_add,
    prefetch,
    select,
    shuffle,
    store,
    unrolled,
    word,
)
from convjit.backend.cpu.simd.reductions import across_lanes
from convjit.backend.cpu.simd.value import fields_at
from convjit.problem.dtypes import FLOAT64


class Run(NamedTuple):
    """Part of a kernel's row, which is added up apart. That keeps the errors small."""

    start: Value
    stop: Value
    ahead: Value  # from its row to a later one

    def vectors(self) -> Iterator[Value]:
        return loop(self.start, self.stop, LANES)


def runs(tile: Value, vectors: int = tuning.SUM_RUN_VECTORS) -> Iterator[Run]:
    rows, row_taps = fields_at(List, tile + offset_of(Tile, "rows")), word(tile + offset_of(Tile, "row_taps"))
    for number in loop(0, rows.length):
        row, later = (word(rows.address, minimum(number + n, rows.length - 1)) for n in (0, tuning.FFT_ROWS_AHEAD))
        for start in loop(row, row + row_taps, vectors * LANES):
            yield Run(start, minimum(start + vectors * LANES, row + row_taps), later - row)


def widened(types: Types, start: Value, position: Value) -> Value:
    return convert(load(start + position * types.sums.itemsize, types.sums, LANES), FLOAT64)


@routine
def careful_sum_routine(types: Types) -> CarefulSum:
    @unrolled
    def sum_floats(tile: Value, cells: Value, taps: Value, target: Value) -> None:
        total = Sum()
        for run in runs(tile):
            own = Sum()
            for position in run.vectors():
                for start in cells, taps:  # which the transform may have pushed out of all caches
                    prefetch(start + (position + run.ahead) * types.sums.itemsize)
                cell, tap = widened(types, cells, position), widened(types, taps, position)
                term = cell * tap
                own.add(term, multiply_add(cell, tap, -term) if types.products_round else None)
            total.add(own.high.value, own.low.value)
        total.join_lanes()
        high, low = total.high.value, total.low.value
        store(target, shuffle([types.narrowed(select(low.is_nan(), high, high + low))], [0]))  # high may overflow

    @unrolled
    def sum_integers(tile: Value, cells: Value, taps: Value, target: Value) -> None:
        total = Register(constant(0, types.sums, LANES))
        for position in chain.from_iterable(map(Run.vectors, runs(tile))):
            cell, tap = (load(start + position * types.sums.itemsize, types.sums, LANES) for start in (cells, taps))
            total.value += cell * tap
        store(target, across_lanes(total.value))

    sum_window = sum_floats if types.are_floats else sum_integers

    def careful_sum(tile: Tile, work: OpenTile, position: int, target: int) -> None:
        sum_window(tile, work.cells + position * tile.cell_size, work.taps, target)

    return careful_sum
