"""The totals fold: each window is a long run of nearby pixels, and gives one pixel."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from convjit.backend.cpu import tuning
from convjit.backend.cpu.microkernels.folds.common import Arithmetic, Folder, Lines, fold_function
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.machine import LINE
from convjit.backend.cpu.simd import (
    Register,
    Value,
    constant,
    loop,
    maximum,
    prefetch,
    select,
    shuffle,
    splat,
    store,
    word,
)
from convjit.backend.cpu.simd.reductions import across_lanes
from convjit.counts import ceil_div

_LANE_NUMBER = np.dtype("int16")


@routine
def totals_routine(arithmetic: Arithmetic, channels: int, dilation: int) -> Folder:
    """Here `taps` and `stride` count the pixels of a line, and each output has one entry in the table.

    A window is read in groups of vectors that each start at a tap, so a lane holds the same channel in all of them, or
    else a cell between the taps.
    """
    size, paired, period = arithmetic.source.itemsize, arithmetic.paired, channels * dilation
    vectors = channels if dilation == 1 and channels <= tuning.MOST_GROUPED_CHANNELS else ceil_div(period, paired.width)
    group = vectors * paired.width
    step = group // period * period

    def read_group(start: Value) -> list[Value]:
        return paired.read(start, vectors, None)

    def join_groups(groups: Sequence[Sequence[Value]]) -> list[Value]:
        return [part for same in zip(*groups, strict=True) for part in arithmetic.join_pairs(same)]

    def read_rest(start: Value, count: Value) -> Value:
        (cells,), lanes = paired.read(start, 1, count), constant([*range(paired.width)], _LANE_NUMBER, paired.width)
        return select(lanes < splat(count.cast("trunc", _LANE_NUMBER), paired.width), cells, paired.identity())

    def total_of(start: Value, elements: Value) -> list[Value]:
        groups, pile = maximum(elements + (step - group), 0) // step, tuning.PILE_ROWS * step * size
        piled, stop = start + groups // tuning.PILE_ROWS * pile, start + groups * (step * size)
        totals = [Register(arithmetic.identity()) for _ in range(0, group, arithmetic.width)]
        for line in loop(start, piled, pile):
            for ahead in range(0, pile, LINE):
                prefetch(line + (ahead + tuning.TOTALS_PREFETCH_BYTES))
            arithmetic.take(totals, join_groups([read_group(line + at) for at in range(0, pile, step * size)]))
        for line in loop(piled, stop, step * size):
            arithmetic.take(totals, join_groups([read_group(line)]))
        # The lanes beyond a step have been read again by the next group.
        for number, total in enumerate(totals):
            lanes = range(number * arithmetic.width, (number + 1) * arithmetic.width)
            kept = [lane % arithmetic.width if lane < step else arithmetic.width for lane in lanes]
            total.value = shuffle([total.value, arithmetic.identity()], kept)
        left = elements - groups * step
        rest = [read_rest(stop + first * size, left - first) for first in range(0, group, paired.width)]
        arithmetic.take(totals, join_groups([rest]))
        return [total.value for total in totals]

    def channel_of(totals: list[Value], channel: int) -> Value:
        lanes = [*range(channel, group, period)]
        fillers = [group] * ((1 << (len(lanes) - 1).bit_length()) - len(lanes))
        return across_lanes(shuffle([*totals, arithmetic.identity()], lanes + fillers), arithmetic.reduction)

    def emit(fold: Any, _factors: Any, lines: Lines) -> None:
        span = (fold.taps - 1) * dilation + 1
        windows = (lines.length // channels - span) // fold.stride + 1
        for output in loop(0, lines.outputs):
            line, target = word(lines.table, output) + lines.start, lines.target + output * fold.target_pitch
            for window in loop(0, windows):
                totals = total_of(line + window * fold.stride * (channels * size), span * channels)
                for channel in range(channels):
                    store(
                        target + (window * channels + channel) * arithmetic.total.itemsize, channel_of(totals, channel)
                    )

    return fold_function(emit)
