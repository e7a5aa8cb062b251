"""The square fold: both axes of a small window at once, from the input to the result through registers alone.

It walks along a few rows. Each step folds the next vector of their padded rows down the columns, and shifts the taps
along x out of that vector and the one before it.
"""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from convjit.backend.cpu.microkernels.folds.common import Arithmetic, Folder, Lines, fold_function
from convjit.backend.cpu.microkernels.folds.means import Division, divider
from convjit.backend.cpu.microkernels.folds.sliding import OUTPUTS
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.simd import (
    Register,
    Value,
    convert,
    load,
    loop,
    minimum,
    multiply_add,
    select,
    shuffle,
    splat,
    store,
    when,
    word,
)
from convjit.backend.cpu.simd.reductions import join
from convjit.geometry import Axis, source_index
from convjit.problem import Reduction


class Square(NamedTuple):
    """The lanes at a padded row's ends are picked from its first and its last vector, or else are the identity."""

    taps: int
    channels: int
    before: int  # elements of padding
    gained: int  # how many more elements the result's rows have than the input's
    first_lanes: tuple[int, ...]
    last_lanes: tuple[int, ...]

    @classmethod
    def of(cls, axis: Axis, channels: int, width: int) -> "Square":
        pixels, channel = np.divmod(np.arange(width), channels)

        def lanes(position: int, pixels: np.ndarray, vector_start: int) -> tuple[int, ...]:
            index = source_index(axis, position + pixels)
            return (*np.where(index < 0, width, index * channels + channel - vector_start).tolist(),)

        first = lanes(-axis.before, pixels, 0)
        last = lanes(axis.outputs - axis.before, pixels.clip(0, axis.kernel - 2), axis.size * channels - width)
        return cls(axis.kernel, channels, axis.before * channels, (axis.outputs - axis.size) * channels, first, last)


@routine
def square_routine(arithmetic: Arithmetic, target: np.dtype, division: Division | None, square: Square) -> Folder:
    """Lines are whole rows of the input, and the table covers whole tiles of them. Weights are y's and then x's."""
    taps, width, total = square.taps, arithmetic.width, arithmetic.total

    def fold_cells(cells: Sequence[Value], weights: Sequence[Value]) -> Value:
        if arithmetic.reduction is not Reduction.MULTIPLY:
            return reduce(partial(join, arithmetic.reduction), cells)
        result = arithmetic.identity()
        for cell, weight in zip(cells, weights, strict=True):
            more = multiply_add(cell, weight, result)
            result = select(weight.equals(0), result, more) if arithmetic.skip_zeros and total.kind == "f" else more
        return result

    def fold_tile(fold: Any, factors: Any, lines: Lines, weights: Sequence[Value], output: Value) -> None:
        sources = [word(lines.table, output + cell) + lines.start for cell in range(OUTPUTS + taps - 1)]
        rows = [minimum(output + number, lines.outputs - 1) for number in range(OUTPUTS)]
        dividers, length = [divider(division, factors, row, width) for row in rows], lines.length + square.gained

        def columns(element: Value) -> list[Value]:
            cells = [arithmetic.read(source + element * arithmetic.source.itemsize, 1, None)[0] for source in sources]
            return [fold_cells(cells[row : row + taps], weights[:taps]) for row in range(OUTPUTS)]

        def padded(element: Value, lanes: Sequence[int]) -> list[Value]:
            return [shuffle([vector, arithmetic.identity()], lanes) for vector in columns(element)]

        def step(held: Sequence[Register], following: Sequence[Value], element: Value) -> None:
            # Rows beyond the last are written in its place, and so must come before it.
            for register, vector, row, divide in reversed([*zip(held, following, rows, dividers, strict=True)]):
                starts = range(0, taps * square.channels, square.channels)
                cells = [shuffle([register.value, vector], range(start, start + width)) for start in starts]
                result = convert(divide(fold_cells(cells, weights[taps:]), element, None), target)
                store(lines.target + row * fold.target_pitch + element * target.itemsize, result)
                register.value = vector

        def walk(held: Sequence[Register], start: Value | int, stop: Value) -> None:
            for element in loop(start, stop, width):
                step(held, columns(element + (width - square.before)), element)

        last = length - width
        whole = last // width * width
        held = [Register(vector) for vector in padded(length.like(0), square.first_lanes)]
        walk(held, 0, whole)
        # What is left of a ragged row steps back.
        with when(whole < last):
            for register, vector in zip(held, columns(last - (width + square.before)), strict=True):
                register.value = vector
            walk(held, last - width, last)
        step(held, padded(lines.length - width, square.last_lanes), last)

    def emit(fold: Any, factors: Any, lines: Lines) -> None:
        count = 2 * taps if arithmetic.reduction is Reduction.MULTIPLY else 0
        weights = [splat(load(factors.weights + tap * total.itemsize, total), width) for tap in range(count)]
        for output in loop(0, lines.outputs, OUTPUTS):
            fold_tile(fold, factors, lines, weights, output)

    return fold_function(emit)
