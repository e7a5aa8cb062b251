"""The totals fold: each window is a long run of adjacent elements, and gives one number."""

from functools import partial, reduce
from typing import Any

import numpy as np

from convjit.backend.cpu import tuning
from convjit.backend.cpu.microkernels.folds.common import Arithmetic, Folder, Lines, fold_function
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.machine import LINE
from convjit.backend.cpu.simd import Register, constant, loop, prefetch, select, splat, store, word
from convjit.backend.cpu.simd.reductions import across_lanes, join

_LANE_NUMBER = np.dtype("int8")


@routine
def totals_routine(arithmetic: Arithmetic) -> Folder:
    """Here `taps` and `stride` count elements of a line, and each output has one entry in the table."""
    size, both = arithmetic.source.itemsize, partial(join, arithmetic.reduction)
    paired = arithmetic.paired

    def emit(fold: Any, _factors: Any, lines: Lines) -> None:
        wide, whole = (fold.taps // piece * piece for piece in (tuning.PILE_ROWS * paired.width, paired.width))
        rest, lanes = fold.taps - whole, constant(list(range(paired.width)), _LANE_NUMBER, paired.width)
        in_rest = lanes < splat(rest.cast("trunc", _LANE_NUMBER), paired.width)
        windows = (lines.length - fold.taps) // fold.stride + 1
        for output in loop(0, lines.outputs):
            line, target = word(lines.table, output) + lines.start, lines.target + output * fold.target_pitch
            for window in loop(0, windows):
                start = line + window * fold.stride * size
                (last,) = paired.read(start + whole * size, 1, rest)
                totals = [Register(each) for each in arithmetic.join_pairs([select(in_rest, last, paired.identity())])]
                for first in loop(0, wide, tuning.PILE_ROWS * paired.width):
                    for ahead in range(0, tuning.PILE_ROWS * paired.width * size, LINE):
                        prefetch(start + first * size + (ahead + tuning.TOTALS_PREFETCH_BYTES))
                    arithmetic.take(
                        totals, arithmetic.join_pairs(paired.read(start + first * size, tuning.PILE_ROWS, None))
                    )
                for first in loop(wide, whole, paired.width):
                    arithmetic.take(totals, arithmetic.read(start + first * size, len(totals), None))
                total = across_lanes(reduce(both, [each.value for each in totals]), arithmetic.reduction)
                store(target + window * arithmetic.total.itemsize, total)

    return fold_function(emit)
