"""The direct fold: every output reads all its taps. As a row's last fold, it also divides, converts and skips."""

from collections.abc import Callable
from functools import partial
from typing import Any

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
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.records import WORD
from convjit.backend.cpu.simd import (
    Register,
    Value,
    convert,
    load,
    loop,
    shuffle,
    splat,
    word,
)
from convjit.problem import Reduction
from convjit.problem.dtypes import is_float


def multiplies(quotient: np.dtype, target: np.dtype) -> bool:
    """Whether counts come as reciprocals. A mean that is rounded much further does not need a true division."""
    return is_float(target) and target.itemsize < quotient.itemsize


@routine
def direct_routine(
    arithmetic: Arithmetic, target: np.dtype, quotient: np.dtype | None = None, spacing: int = 1
) -> Folder:
    """Sums are divided in type `quotient`, if there is one. A line's elements lie `spacing` apart in the source."""
    source, total, width = arithmetic.source, arithmetic.total, arithmetic.width

    def read(line: Value, vectors: int, count: Value | None) -> list[Value]:
        if spacing == 1:
            return arithmetic.read(line, vectors, count)
        cells = arithmetic.read(line, vectors * spacing, None)  # this is scratch memory, so it may read too far
        return [shuffle(cells[n * spacing :][:spacing], range(0, width * spacing, spacing)) for n in range(vectors)]

    def reduce(taps: Value, cells: Callable[[Value | int], list[Value]]) -> list[Register]:
        totals = [Register(cell) for cell in cells(0)]
        for tap in loop(1, taps):
            arithmetic.take(totals, cells(tap))
        return totals

    def weigh(taps: Value, cells: Callable[[Value], list[Value]], vectors: int, weights: Value) -> list[Register]:
        sums = [Register(arithmetic.identity()) for _ in range(vectors)]
        for first, stop in blocks(arithmetic, sums, taps):
            for tap in loop(first, stop):
                add_products(arithmetic, sums, weights + tap * total.itemsize, partial(cells, tap))
        return sums

    def divider(factors: Any, row: Value) -> Callable[[Value, Value, Value | None], Value]:
        if quotient is None:
            return lambda value, _element, _count: value
        row_count = load(factors.row_counts + row * factors.row_count_pitch, quotient)
        scale, inverts = splat(load(factors.plane_count, quotient) * row_count, width), multiplies(quotient, target)

        def divide(value: Value, element: Value, count: Value | None) -> Value:
            by = load(factors.column_counts + element * quotient.itemsize, quotient, width, count) * scale
            return convert(value, quotient) * by if inverts else convert(value, quotient) / by

        return divide

    def emit(fold: Any, factors: Any, lines: Lines) -> None:
        divide = divider(factors, lines.row)

        def tile(output: Value, first: Value, vectors: int, count: Value | None) -> None:
            entries = lines.table + output * fold.stride * WORD
            start = lines.start + output * fold.start_pitch + first * (spacing * source.itemsize)

            def cells(tap: Value | int) -> list[Value]:
                return read(word(entries, tap) + start, vectors, count)

            if arithmetic.reduction is Reduction.MULTIPLY:
                totals = weigh(fold.taps, cells, vectors, factors.weights + fold.weights)
            else:
                totals = reduce(fold.taps, cells)
            element = output * lines.length + first
            results = [convert(divide(each.value, element + n * width, count), target) for n, each in enumerate(totals)]
            write(lines.target + output * fold.target_pitch + first * target.itemsize, results, count)

        for output in loop(0, lines.outputs):
            cover(lines.length, width, tuning.FOLD_VECTORS if spacing == 1 else 2, partial(tile, output))

    return fold_function(emit)
