"""The direct fold: every output reads all its taps. As a row's last fold, it also divides, converts and skips."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from convjit.backend.cpu import tuning
from convjit.backend.cpu.microkernels.folds.common import (
    Arithmetic,
    Folder,
    Lines,
    add_products,
    blocks,
    cover,
    fold_function,
    write,
)
from convjit.backend.cpu.microkernels.folds.means import Division, divider
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.records import WORD
from convjit.backend.cpu.simd import Register, Value, convert, loop, shuffle, when, word
from convjit.problem import Reduction


class Shuffles(NamedTuple):
    """What a fold along a row does in registers. It then reads beyond its lines, so they must be scratch memory."""

    gap: int = 0  # if not 0, the few taps lie this many elements apart, and are shifted out of the same vectors
    stride: int = 1  # a line takes only some of the source's pixels,
    channels: int = 1  # which have this many elements


@routine
def direct_routine(
    arithmetic: Arithmetic, target: np.dtype, division: Division | None, shuffles: Shuffles, descends: bool = False
) -> Folder:
    """The outputs that it divides are the rows of the result if it `descends`, and otherwise parts of one row."""
    (gap, stride, channels), size = shuffles, arithmetic.source.itemsize
    width, is_weighted = arithmetic.width, arithmetic.reduction is Reduction.MULTIPLY
    first_tap = 0 if is_weighted else 1  # a pool starts out with its first cells
    tile_vectors = max(tuning.FOLD_VECTORS // (stride * channels), 1)

    def read(line: Value, vectors: int, count: Value | None) -> list[Value]:
        if stride == 1:
            return arithmetic.read(line, vectors, count)
        cells, chosen = arithmetic.read(line, vectors * stride, None), []
        for first in range(0, vectors * width, width):
            picks = [lane // channels * channels * stride + lane % channels for lane in range(first, first + width)]
            low, high = picks[0] // width, picks[-1] // width
            chosen.append(shuffle(cells[low : high + 1], [pick - low * width for pick in picks]))
        return chosen

    def shifted(taps: Value, line: Value, vectors: int) -> Iterator[tuple[Value, list[Value]]]:
        vector = cache(lambda number: read(line + number * width * size, 1, None)[0])
        with ExitStack() as while_taps_remain:
            for tap in range(first_tap, tuning.MOST_SHIFTED_TAPS):
                while_taps_remain.enter_context(when(taps > tap))
                skipped, lane = divmod(tap * gap, width)
                pairs = ([vector(n), vector(n + (lane > 0))] for n in range(skipped, skipped + vectors))
                yield taps.like(tap), [shuffle(pair, range(lane, lane + width)) for pair in pairs]

    def fold_taps(
        taps: Value, weights: Value, table: Value, start: Value, vectors: int, count: Value | None
    ) -> list[Value]:
        initial = [arithmetic.identity()] * vectors if is_weighted else read(word(table) + start, vectors, count)
        totals = [Register(vector) for vector in initial]

        def listed() -> Iterator[tuple[Value, list[Value]]]:
            for first, stop in blocks(arithmetic, totals, taps):
                for tap in loop(first + first_tap, stop):
                    yield tap, read(word(table, tap) + start, vectors, count)

        for tap, cells in shifted(taps, word(table) + start, vectors) if gap and count is None else listed():
            if is_weighted:
                add_products(arithmetic, totals, weights + tap * arithmetic.total.itemsize, cells)
            else:
                arithmetic.take(totals, cells)
        return [total.value for total in totals]

    def emit(fold: Any, factors: Any, lines: Lines) -> None:
        def tile(output: Value, divide: Callable[..., Value], first: Value, vectors: int, count: Value | None) -> None:
            entries = lines.table + output * fold.stride * WORD
            start = lines.start + output * fold.start_pitch + first * (stride * size)
            totals = fold_taps(fold.taps, factors.weights + fold.weights, entries, start, vectors * channels, count)
            element = first if descends else output * lines.length + first
            means = [divide(each, element + n * width, count and count - n * width) for n, each in enumerate(totals)]
            results = [convert(each, target) for each in means]
            write(lines.target + output * fold.target_pitch + first * target.itemsize, results, count)

        divide_row = divider(division, factors, lines.row, width)
        for output in loop(0, lines.outputs):
            divide = divider(division, factors, output, width) if descends else divide_row
            cover(lines.length, width * channels, tile_vectors, partial(tile, output, divide))

    return fold_function(emit)
