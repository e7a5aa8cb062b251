"""The totals fold: each window is a long run of adjacent elements, and gives one number."""

from functools import partial, reduce
from typing import Any

import numpy as np

from convjit.backend.cpu import tuning
from convjit.backend.cpu.microkernels.folds.common import Arithmetic, Folder, Lines, fold_function
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.simd import Register, Value, constant, loop, select, shuffle, splat, store, when, word
from convjit.backend.cpu.simd.reductions import join

_LANE_NUMBER = np.dtype("int8")


@routine
def totals_routine(arithmetic: Arithmetic) -> Folder:
    """Here `taps` and `stride` count elements of a line, and each output has one entry in the table."""
    width, size, both = arithmetic.width, arithmetic.source.itemsize, partial(join, arithmetic.reduction)

    def across_lanes(vector: Value) -> Value:
        half = width
        while half := half // 2:
            vector = both(shuffle([vector], range(half)), shuffle([vector], range(half, 2 * half)))
        return vector

    def emit(fold: Any, _factors: Any, lines: Lines) -> None:
        wide, whole = (fold.taps // piece * piece for piece in (tuning.FOLD_VECTORS * width, width))
        rest = fold.taps - whole
        in_rest = constant(list(range(width)), _LANE_NUMBER, width) < splat(rest.cast("trunc", _LANE_NUMBER), width)
        windows = (lines.length - fold.taps) // fold.stride + 1
        for output in loop(0, lines.outputs):
            line, target = word(lines.table, output) + lines.start, lines.target + output * fold.target_pitch
            for window in loop(0, windows):
                start, total = line + window * fold.stride * size, Register(arithmetic.identity())
                with when(wide > 0):
                    parts = [Register(arithmetic.identity()) for _ in range(tuning.FOLD_VECTORS)]
                    for first in loop(0, wide, tuning.FOLD_VECTORS * width):
                        arithmetic.take(parts, arithmetic.read(start + first * size, tuning.FOLD_VECTORS, None))
                    total.value = reduce(both, [part.value for part in parts])
                for first in loop(wide, whole, width):
                    arithmetic.take([total], arithmetic.read(start + first * size, 1, None))
                with when(rest > 0):
                    (last,) = arithmetic.read(start + whole * size, 1, rest)
                    arithmetic.take([total], [select(in_rest, last, arithmetic.identity())])
                store(target + window * arithmetic.total.itemsize, across_lanes(total.value))

    return fold_function(emit)
