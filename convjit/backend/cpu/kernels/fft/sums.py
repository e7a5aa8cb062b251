"""Direct sums.

The careful sum defines an output. It adds up the products in float64 with all their rounding errors, in an order that
only the kernel's shape decides. Quick sums are further estimates of it, with bounds of their own: one
kind for lone doubts, and one for whole vectors of them.
"""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels.fft.floats import Sum, as_vector, product
from convjit.backend.cpu.kernels.fft.rounding import count_lanes, store_lanes
from convjit.backend.cpu.kernels.fft.tile import CarefulSum, Doubt, OpenTile, QuickSums, Tile, Types, VectorSums
from convjit.backend.cpu.kernels.fft.transform import LANES
from convjit.backend.cpu.runtime.jit import helper, routine
from convjit.backend.cpu.runtime.memory import address, quotient
from convjit.backend.cpu.runtime.records import Record, item, offset_of, size_of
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
    splat,
    store,
    unrolled,
    word,
)
from convjit.backend.cpu.simd.reductions import across_lanes
from convjit.problem.dtypes import FLOAT64, INT64

_TOGETHER, _RUN = tuning.QUICK_SUMS_TOGETHER, tuning.SUM_RUN_VECTORS * LANES
QUICK_OFFSET = 4  # times a bound on all partial sums
_UNDERFLOW = 2.0**-1022  # more than all the terms of a sum can lose to it


class _Output(NamedTuple):
    position: int
    target: int


@helper
def sum_directly(tile: Tile, work: Record) -> None:
    """Settle the last doubts, as many as fit a job's time."""
    outputs, waiting, cycles, pause = work.data, 0, 0, 0
    while work.listed and cycles < tuning.MOST_CYCLES_PER_JOB:
        count = min(work.listed, _TOGETHER)
        work.listed -= count
        doubts = address(item(Doubt, work.doubts, work.listed))
        lanes = _count_unsettled(doubts, count)
        is_crowded, cycles = count == _TOGETHER and 2 * lanes > _TOGETHER * LANES, cycles + lanes * tile.sum_cycles
        if is_crowded and pause:
            pause -= 1
        elif is_crowded and tile.vector_sums:
            tile.vector_sums(tile, work, doubts)
            # No estimate settles terms that cancel exactly, and their neighbours are likely to do so too.
            pause = tuning.PAUSED_VECTOR_SUMS if 2 * _count_unsettled(doubts, count) > lanes else 0
        for lane in range(count * LANES):
            doubt, own = item(Doubt, doubts, quotient(lane, LANES)), lane & (LANES - 1)
            if doubt.unsettled >> own & 1:
                output = item(_Output, outputs, waiting)
                output.position, output.target = doubt.position + own, doubt.target + own * tile.cell_size
                waiting += 1
                if waiting == _TOGETHER:
                    undecided = tile.quick_sums(tile, work, outputs) if tile.quick_sums and not is_crowded else -1
                    _sum_carefully(tile, work, outputs, undecided)
                    waiting = 0
    _sum_carefully(tile, work, outputs, (1 << waiting) - 1)


@helper
def _count_unsettled(doubts: int, count: int) -> int:
    lanes = 0
    for number in range(count):
        lanes += count_lanes(item(Doubt, doubts, number).unsettled)
    return lanes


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


def _add_beside_offset(total: Sum, cell: Value, tap: Value) -> None:
    """A sum that starts far from zero stays within a factor of two, so what each step adds to it is known exactly."""
    before = total.high.value
    total.high.value = multiply_add(cell, tap, before)
    total.low.value += multiply_add(cell, tap, before - total.high.value)


@routine
def quick_sums_routine(types: Types) -> QuickSums:
    @unrolled
    def sum_windows(
        cells: Value, taps: Value, rows: Value, row_count: Value, row_taps: Value,
        norms: Value, bound: Value, outputs: Value,
    ) -> Value:  # fmt: skip
        windows = [cells + word(outputs, 2 * number) * types.sums.itemsize for number in range(_TOGETHER)]
        offset, totals = as_vector(norms) * QUICK_OFFSET, [Sum() for _ in windows]
        for positions in _runs(rows, row_count, row_taps):
            runs = [Sum(offset) for _ in windows]
            for position in positions:
                tap = _load(types, taps, position)
                for window, run in zip(windows, runs, strict=True):
                    _add_beside_offset(run, _load(types, window, position), tap)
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


@routine
def vector_sums_routine(types: Types) -> VectorSums:
    @unrolled
    def sum_vectors(
        cells: Value, taps: Value, rows: Value, row_count: Value, row_taps: Value, bound: Value, doubts: Value
    ) -> None:
        def field(number: int, name: str) -> Value:
            return doubts + (number * size_of(Doubt) + offset_of(Doubt, name))

        windows = [cells + word(field(number, "position")) * types.sums.itemsize for number in range(_TOGETHER)]

        def terms() -> Iterator[tuple[int, Value, Value]]:
            for row in loop(0, row_count):
                for position in loop(word(rows, row), word(rows, row) + row_taps):
                    tap = splat(convert(load(taps + position * types.sums.itemsize, types.sums), FLOAT64), LANES)
                    for number, window in enumerate(windows):
                        yield number, _load(types, window, position), tap

        # Each output errs by the size of its own terms, however large the others are.
        sizes = [Register(constant(0.0, FLOAT64, LANES)) for _ in windows]
        for number, cell, tap in terms():
            sizes[number].value = multiply_add(cell.apply("fabs"), tap.apply("fabs"), sizes[number].value)
        totals = [Sum(size.value * QUICK_OFFSET) for size in sizes]
        for number, cell, tap in terms():
            _add_beside_offset(totals[number], cell, tap)
        for number, (total, size) in enumerate(zip(totals, sizes, strict=True)):
            total.high.value -= size.value * QUICK_OFFSET
            error = select(size.value.equals(0), 0.0, multiply_add(size.value, as_vector(bound), _UNDERFLOW))
            (least, most), unsettled = types.ends(total, error), word(field(number, "unsettled"))
            store_lanes(word(field(number, "target")), least, decided := least.equals(most).any() & unsettled)
            store(field(number, "unsettled"), unsettled - decided)

    def vector_sums(tile: Tile, work: OpenTile, doubts: int) -> None:
        rows = tile.rows
        sum_vectors(work.cells, work.taps, rows.address, rows.length, tile.row_taps, tile.bounds.vector_sum, doubts)

    return vector_sums
