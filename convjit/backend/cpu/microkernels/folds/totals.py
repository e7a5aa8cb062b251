"""The totals fold: each window is a long run of adjacent pixels, and gives one pixel."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from convjit.backend.cpu import tuning
from convjit.backend.cpu.microkernels.folds.common import Arithmetic, Folder, Lines, fold_function
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.machine import LINE
from convjit.backend.cpu.simd import Register, Value, constant, loop, prefetch, select, shuffle, splat, store, word
from convjit.backend.cpu.simd.reductions import across_lanes

_LANE_NUMBER = np.dtype("int16")


@routine
def totals_routine(arithmetic: Arithmetic, channels: int) -> Folder:
    """Here `taps` and `stride` count the pixels of a line, and each output has one entry in the table."""
    size, paired, reduction = arithmetic.source.itemsize, arithmetic.paired, arithmetic.reduction
    pixel, pile = channels * size, tuning.PILE_ROWS * paired.width

    def join_groups(vectors: Sequence[Value]) -> list[Value]:
        """A group of as many vectors as channels holds whole pixels, so the lanes of all groups match."""
        return [part for number in range(channels) for part in arithmetic.join_pairs(vectors[number::channels])]

    def total_of(start: Value, taps: Value) -> list[Register]:
        piled, whole = (taps // pixels * pixels for pixels in (pile, paired.width))
        rest = []
        for first in range(0, channels * paired.width, paired.width):
            count, lanes = (
                (taps - whole) * channels - first,
                constant([*range(paired.width)], _LANE_NUMBER, paired.width),
            )
            (cells,) = paired.read(start + whole * pixel + first * size, 1, count)
            rest.append(
                select(lanes < splat(count.cast("trunc", _LANE_NUMBER), paired.width), cells, paired.identity())
            )
        totals = [Register(vector) for vector in join_groups(rest)]
        for line in loop(start, start + piled * pixel, pile * pixel):
            for ahead in range(0, pile * pixel, LINE):
                prefetch(line + (ahead + tuning.TOTALS_PREFETCH_BYTES))
            arithmetic.take(totals, join_groups(paired.read(line, tuning.PILE_ROWS * channels, None)))
        for line in loop(start + piled * pixel, start + whole * pixel, paired.width * pixel):
            arithmetic.take(totals, arithmetic.read(line, len(totals), None))
        return totals

    def emit(fold: Any, _factors: Any, lines: Lines) -> None:
        windows = (lines.length // channels - fold.taps) // fold.stride + 1
        for output in loop(0, lines.outputs):
            line, target = word(lines.table, output) + lines.start, lines.target + output * fold.target_pitch
            for window in loop(0, windows):
                totals = [total.value for total in total_of(line + window * fold.stride * pixel, fold.taps)]
                for channel in range(channels):
                    own = shuffle(totals, range(channel, len(totals) * arithmetic.width, channels))
                    store(
                        target + (window * channels + channel) * arithmetic.total.itemsize, across_lanes(own, reduction)
                    )

    return fold_function(emit)
