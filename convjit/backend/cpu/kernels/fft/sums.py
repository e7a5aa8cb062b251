"""Direct sums of single outputs.

The careful sum defines an output. It adds up the products in float64 with all their rounding errors, in an order that
only the kernel's shape decides. The quick sum is one more estimate of it, with its own bound.
"""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels.fft.floats import Sum, as_vector, product
from convjit.backend.cpu.kernels.fft.tile import CarefulSum, Doubt, OpenTile, QuickSums, Tile, Types
from convjit.backend.cpu.kernels.fft.transform import LANES
from convjit.backend.cpu.runtime.jit import helper, routine
from convjit.backend.cpu.runtime.records import Record, item
from convjit.backend.cpu.simd import (
    Register,
    Value,
    constant,
    convert,
    load,
    loop,
    minimum,
    multiply_add,
    select,
    shuffle,
    store,
    unrolled,
    word,
)
from convjit.backend.cpu.simd.reductions import across_lanes
from convjit.problem.dtypes import FLOAT64, INT64

_TOGETHER, _RUN = tuning.QUICK_SUMS_TOGETHER, tuning.SUM_RUN_VECTORS * LANES
QUICK_OFFSET = 4  # times the norms, which no partial sum exceeds


class _Output(NamedTuple):
    position: int
    target: int


@helper
def sum_directly(tile: Tile, work: Record) -> None:
    """Settle the last doubts, as many as fit a job's time."""
    outputs, waiting, cycles = work.data, 0, 0
    while work.listed and cycles < tuning.MOST_CYCLES_PER_JOB:
        work.listed -= 1
        doubt = item(Doubt, work.doubts, work.listed)
        for lane in range(LANES):
            if doubt.unsettled >> lane & 1:
                output = item(_Output, outputs, waiting)
                output.position, output.target = doubt.position + lane, doubt.target + lane * tile.cell_size
                waiting, cycles = waiting + 1, cycles + tile.sum_cycles
                if waiting == _TOGETHER:
                    undecided = tile.quick_sums(tile, work, outputs) if tile.quick_sums else -1
                    _sum_carefully(tile, work, outputs, undecided)
                    waiting = 0
    _sum_carefully(tile, work, outputs, (1 << waiting) - 1)


@helper
def _sum_carefully(tile: Tile, work: OpenTile, outputs: int, chosen: int) -> None:
    for number in range(_TOGETHER):
        if chosen >> number & 1:
            output = item(_Output, outputs, number)
            tile.careful_sum(tile, work, output.position, output.target)


def _load(types: Types, start: Value, position: Value) -> Value:
    return convert(load(start + position * types.sums.itemsize, types.sums, LANES), FLOAT64)


def _runs(rows: Value, row_count: Value, row_taps: Value) -> Iterator[Iterator[Value]]:
    """The positions of the kernel's vectors. Each run is added up apart, which keeps the errors small."""
    for row in loop(0, row_count):
        stop = word(rows, row) + row_taps
        for start in loop(word(rows, row), stop, _RUN):
            yield loop(start, minimum(start + _RUN, stop), LANES)


@routine
def careful_sum_routine(types: Types) -> CarefulSum:
    @unrolled
    def sum_floats(cells: Value, taps: Value, rows: Value, row_count: Value, row_taps: Value, target: Value) -> None:
        total = Sum()
        for positions in _runs(rows, row_count, row_taps):
            run = Sum()
            for position in positions:
                cell, tap = _load(types, cells, position), _load(types, taps, position)
                term = cell * tap
                run.add(term, multiply_add(cell, tap, -term) if types.products_round else None)
            total.add(run.high.value, run.low.value)
        total.join_lanes()
        high, low = total.high.value, total.low.value
        store(target, shuffle([types.narrowed(select(low.is_nan(), high, high + low))], [0]))  # high may overflow

    @unrolled
    def sum_integers(cells: Value, taps: Value, rows: Value, row_count: Value, row_taps: Value, target: Value) -> None:
        total = Register(constant(0, types.sums, LANES))
        for position in chain.from_iterable(_runs(rows, row_count, row_taps)):
            cell, tap = (load(start + position * types.sums.itemsize, types.sums, LANES) for start in (cells, taps))
            total.value += cell * tap
        store(target, across_lanes(total.value))

    sum_window = sum_floats if types.are_floats else sum_integers

    def careful_sum(tile: Tile, work: OpenTile, position: int, target: int) -> None:
        cells = work.cells + position * tile.cell_size
        sum_window(cells, work.taps, tile.rows.address, tile.rows.length, tile.row_taps, target)

    return careful_sum


@routine
def quick_sums_routine(types: Types) -> QuickSums:
    @unrolled
    def sum_windows(
        cells: Value, taps: Value, rows: Value, row_count: Value, row_taps: Value,
        norms: Value, bound: Value, outputs: Value,
    ) -> Value:  # fmt: skip
        windows = [cells + word(outputs, 2 * number) * types.sums.itemsize for number in range(_TOGETHER)]
        # A sum that starts far from zero stays within a factor of two, so what each step adds to it is known exactly.
        offset, totals = as_vector(norms) * QUICK_OFFSET, [Sum() for _ in windows]
        for positions in _runs(rows, row_count, row_taps):
            runs = [Sum(offset) for _ in windows]
            for position in positions:
                tap = _load(types, taps, position)
                for window, run in zip(windows, runs, strict=True):
                    cell, before = _load(types, window, position), run.high.value
                    run.high.value = multiply_add(cell, tap, before)
                    run.low.value += multiply_add(cell, tap, before - run.high.value)
            for total, run in zip(totals, runs, strict=True):
                total.add(run.high.value - offset, run.low.value)
        undecided = constant(0, INT64)
        for number, total in enumerate(totals):
            total.join_lanes()
            least, most = (shuffle([end], [0]) for end in types.ends(total, as_vector(bound)))
            store(word(outputs, 2 * number + 1), least)
            undecided |= (~least.equals(most)).any() << number
        return undecided

    def quick_sums(tile: Tile, work: OpenTile, outputs: int) -> int:
        rows, bound = tile.rows, product(work.norms, tile.bounds.quick_sum)
        return sum_windows(work.cells, work.taps, rows.address, rows.length, tile.row_taps, work.norms, bound, outputs)

    return quick_sums
