"""Settles doubts directly: by quicker estimates of the careful sum where their bounds allow, or else by that itself.

One kind of quick sum is for lone doubts, and one for whole vectors of them.
"""

from collections.abc import Iterator
from functools import reduce
from itertools import chain
from operator import or_
from typing import Any, NamedTuple

from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels.fft.floats import LANES, Sum, as_vector, product
from convjit.backend.cpu.kernels.fft.rounding import count_lanes, store_lanes
from convjit.backend.cpu.kernels.fft.sums import Run, runs, widened
from convjit.backend.cpu.kernels.fft.tile import Bounds, Doubt, OpenTile, QuickSums, Tile, Types, VectorSums
from convjit.backend.cpu.runtime.jit import helper, routine
from convjit.backend.cpu.runtime.memory import address
from convjit.backend.cpu.runtime.records import Record, item, offset_of, size_of
from convjit.backend.cpu.simd import (
    Register,
    Value,
    constant,
    convert,
    either,
    load,
    loop,
    maximum,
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
from convjit.backend.cpu.simd.value import fields_at
from convjit.problem.dtypes import FLOAT64, INT64

_TOGETHER = tuning.QUICK_SUMS_TOGETHER
QUICK_OFFSET = 4  # times a bound on all partial sums
ROUGH_SIZES, EXACT_SIZES, PREPARE = range(3)  # what `VectorSums` may be asked for


class _Output(NamedTuple):
    position: int
    target: int


@helper
def sum_directly(tile: Tile, work: Record) -> None:
    """Settle the last doubts, as many as fit a job's time."""
    outputs, waiting, cycles, failures, is_prepared = work.data, 0, 0, 0, False
    while work.listed and cycles < tuning.MOST_CYCLES_PER_JOB:
        count = min(work.listed, _TOGETHER)
        work.listed -= count
        doubts = address(item(Doubt, work.doubts, work.listed))
        lanes = _count_unsettled(doubts, count)
        is_crowded, cycles = count == _TOGETHER and 2 * lanes > _TOGETHER * LANES, cycles + lanes * tile.sum_cycles
        if is_crowded and tile.vector_sums:
            if not is_prepared:
                tile.vector_sums(tile, work, doubts, PREPARE)
            failures, is_prepared = _sum_vectors(tile, work, doubts, failures), True
        for number in range(count):
            doubt = item(Doubt, doubts, number)
            while doubt.unsettled:
                output, lane = item(_Output, outputs, waiting), count_lanes((doubt.unsettled & -doubt.unsettled) - 1)
                output.position, output.target = doubt.position + lane, doubt.target + lane * tile.cell_size
                doubt.unsettled, waiting = doubt.unsettled - (1 << lane), waiting + 1
                if waiting == _TOGETHER:
                    undecided = tile.quick_sums(tile, work, outputs) if tile.quick_sums and not is_crowded else -1
                    _sum_carefully(tile, work, outputs, undecided)
                    waiting = 0
    _sum_carefully(tile, work, outputs, (1 << waiting) - 1)


@helper
def _sum_vectors(tile: Tile, work: OpenTile, doubts: int, failures: int) -> int:
    """Tries rough sizes, and then exact ones. What failed is likely to fail next door too, so it rests for a while.

    `failures` has a byte for each kind of size, which counts the turns that it has left to rest.
    """
    for sizes in range(ROUGH_SIZES, EXACT_SIZES + 1):
        turn, lanes = 1 << 8 * sizes, _count_unsettled(doubts, _TOGETHER)
        if failures & 255 * turn:
            failures -= turn
        elif lanes >= LANES and tile.vector_sums:
            tile.vector_sums(tile, work, doubts, sizes)
            if 2 * _count_unsettled(doubts, _TOGETHER) > lanes:
                failures += turn * tuning.PAUSED_VECTOR_SUMS
    return failures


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


class _QuickSum:
    """A sum that starts far from zero stays within a factor of two, so what each step adds to it is known exactly.

    Exact products have so many digits to spare that a whole run of them is one step.
    """

    def __init__(self, types: Types, size: Value) -> None:
        self._is_plain, self._offset = not types.products_round, size * QUICK_OFFSET
        self._total, self._run = Sum(self._offset), Register(size.like(0.0))

    def add(self, cell: Value, tap: Value) -> None:
        run = self._run.value
        self._run.value = multiply_add(cell, tap, run) if self._is_plain else run + self._step(cell, tap)

    def end_run(self) -> None:
        run = self._run.value
        self._total.low.value += self._step(run, run.like(1.0)) if self._is_plain else run
        self._run.value = run.like(0.0)

    def end(self) -> Sum:
        self._total.high.value -= self._offset
        return self._total

    def _step(self, cell: Value, tap: Value) -> Value:
        """Returns what it has lost."""
        before = self._total.high.value
        self._total.high.value = multiply_add(cell, tap, before)
        return multiply_add(cell, tap, before - self._total.high.value)


@routine
def quick_sums_routine(types: Types) -> QuickSums:
    @unrolled
    def sum_windows(tile: Value, cells: Value, taps: Value, norms: Value, bound: Value, outputs: Value) -> Value:
        windows = [cells + word(outputs, 2 * number) * types.sums.itemsize for number in range(_TOGETHER)]
        sums = [_QuickSum(types, as_vector(norms)) for _ in windows]
        for run in runs(tile, tuning.QUICK_RUN_VECTORS):
            for position in run.vectors():
                tap = widened(types, taps, position)
                for window, each in zip(windows, sums, strict=True):
                    each.add(widened(types, window, position), tap)
            for each in sums:
                each.end_run()
        undecided = constant(0, INT64)
        for number, total in enumerate(map(_QuickSum.end, sums)):
            total.join_lanes()
            least, most = (shuffle([end], [0]) for end in types.ends(total, as_vector(bound)))
            store(word(outputs, 2 * number + 1), least)
            undecided |= (~least.equals(most)).any() << number
        return undecided

    def quick_sums(tile: Tile, work: OpenTile, outputs: int) -> int:
        return sum_windows(tile, work.cells, work.taps, work.norms, product(work.norms, tile.bounds.quick_sum), outputs)

    return quick_sums


@routine
def vector_sums_routine(types: Types) -> VectorSums:
    """Each output errs by the size of its own terms, however large the others are.

    That size is bounded roughly, a vector of taps at a time, by the sum of their sizes and the largest cell under them.
    Where sizes span many decades, most such bounds are so small that they can count as errors, in place of their terms.
    """
    size, negligible = types.sums.itemsize, 2.0 ** -tuning.NEGLIGIBLE_BITS[types.rounding.name]

    @unrolled
    def find_sizes(tile: Value, work: Value, count: Value, span: Value) -> None:
        """Those of the cells go to `part`, and those of the taps to `spare`."""
        own = fields_at(OpenTile, work)
        for position in loop(0, count, LANES):
            starts = (own.cells + (position + minimum(span - 1, shift)) * size for shift in range(LANES))
            cells = (load(start, types.sums, LANES) for start in starts)
            store(own.part + position * size, reduce(maximum, (cell.apply("fabs") for cell in cells)))
        for position in chain.from_iterable(map(Run.vectors, runs(tile))):
            store(_sum_of_taps(own, position), across_lanes(widened(types, own.taps, position).apply("fabs")))

    @unrolled
    def sum_vectors(tile: Value, work: Value, span: Value, doubts: Value, is_exact: Value) -> None:
        own, listed = fields_at(OpenTile, work), [doubts + number * size_of(Doubt) for number in range(_TOGETHER)]
        starts = [fields_at(Doubt, doubt).position for doubt in listed]

        def terms(first: Value, stop: Value) -> Iterator[tuple[list[Value], Value]]:
            for at in loop(first, stop):
                tap = splat(convert(load(own.taps + at * size, types.sums), FLOAT64), LANES)
                yield [widened(types, own.cells + start * size, at) for start in starts], tap

        def bounds(run: Run, position: Value) -> list[Value]:
            """A row's last vector steps back, so as to stay in the window."""
            first, taps = minimum(position, run.stop - span), splat(load(_sum_of_taps(own, position), FLOAT64), LANES)
            return [widened(types, own.part + start * size, first) * taps for start in starts]

        sizes, omitted = ([Register(constant(0.0, FLOAT64, LANES)) for _ in listed] for _ in range(2))
        for run in runs(tile):
            with either(is_exact > 0) as (exactly, roughly):
                with exactly:
                    for cells, tap in terms(run.start, run.stop):
                        _add_each(sizes, [(cell * tap).apply("fabs") for cell in cells])
                with roughly:
                    for position in run.vectors():
                        _add_each(sizes, bounds(run, position))
        sums = [_QuickSum(types, each.value) for each in sizes]
        for run in runs(tile):
            for position in run.vectors():
                found = bounds(run, position)
                counts = (each > total.value * negligible for each, total in zip(found, sizes, strict=True))
                with either(reduce(or_, counts).any() > 0) as (adds, omits):
                    with adds:
                        for cells, tap in terms(position, minimum(position + LANES, run.stop)):
                            for each, cell in zip(sums, cells, strict=True):
                                each.add(cell, tap)
                    with omits:
                        _add_each(omitted, found)
            for each in sums:
                each.end_run()
        limits = fields_at(Bounds, tile + offset_of(Tile, "bounds"))
        for doubt, each, total, rest in zip(listed, sums, sizes, omitted, strict=True):
            error = total.value * as_vector(limits.vector_sum) + rest.value * 2 + as_vector(limits.underflow)
            least, most = types.ends(each.end(), select(total.value.equals(0), 0.0, error))
            was = fields_at(Doubt, doubt)
            store_lanes(was.target, least, decided := least.equals(most).any() & was.unsettled)
            store(doubt + offset_of(Doubt, "unsettled"), was.unsettled - decided)

    def vector_sums(tile: Tile, work: OpenTile, doubts: int, task: int) -> None:
        if task == PREPARE:
            find_sizes(tile, work, tile.cells, min(tile.row_taps, LANES))
        else:
            sum_vectors(tile, work, min(tile.row_taps, LANES), doubts, task == EXACT_SIZES)

    return vector_sums


def _sum_of_taps(work: Any, position: Value) -> Value:
    return work.spare + position // LANES * FLOAT64.itemsize


def _add_each(totals: list[Register], terms: list[Value]) -> None:
    for total, term in zip(totals, terms, strict=True):
        total.value += term
