"""Which taps reach a row of the result. Rows one stride apart have the same *phase*, and so the same taps."""

from math import gcd
from typing import NamedTuple

import numpy as np

from convjit.backend.cpu.runtime.jit import helper
from convjit.backend.cpu.runtime.memory import Tables, quotient
from convjit.backend.cpu.runtime.records import item
from convjit.backend.cpu.tiling.reach import Reach
from convjit.geometry import Axis


class _Phase(NamedTuple):
    first_tap: int
    taps: int
    lag: int  # the strides that the first tap lies behind


class Phases(NamedTuple):
    """Along z or y. From one tap of a phase to the next, a row goes on in the weights, and back in dy."""

    reach: Reach
    phases: int  # one for each remainder of a padded position, over the stride
    pixel_step: int
    source_pitch: int  # these two are from one pixel or tap to the next
    weight_pitch: int
    source_step: int  # and these from one tap of a phase to the next
    weight_step: int


def plan_phases(axis: Axis, source_pitch: int, weight_pitch: int, tables: Tables) -> Phases:
    common = gcd(axis.stride, axis.dilation)
    tap_step, pixel_step = axis.stride // common, axis.dilation // common
    first_taps = np.arange(min(tap_step, axis.kernel))
    lags, remainders = np.divmod(first_taps * axis.dilation, axis.stride)
    phases = np.zeros((axis.stride, len(_Phase._fields)), np.int64)
    phases[remainders] = np.c_[first_taps, (axis.kernel - 1 - first_taps) // tap_step + 1, lags]
    steps = -pixel_step * source_pitch, tap_step * weight_pitch
    return Phases(Reach.along(axis), tables.list(phases).address, pixel_step, source_pitch, weight_pitch, *steps)


@helper
def whole_strides(position: int, stride: int) -> int:
    """In a padded position, which may be negative."""
    return quotient(position, stride) if position >= 0 else -1 - quotient(-1 - position, stride)


@helper
def split_position(axis: Phases, row: int) -> tuple[int, int]:
    """The whole strides in a row's padded position, and the remainder."""
    position = row + axis.reach.before
    strides = whole_strides(position, axis.reach.stride)
    return strides, position - strides * axis.reach.stride


@helper
def next_position(axis: Phases, strides: int, remainder: int) -> tuple[int, int]:
    return (strides, remainder + 1) if remainder + 1 < axis.reach.stride else (strides + 1, 0)


@helper
def meet_taps(axis: Phases, strides: int, remainder: int) -> tuple[int, int, int]:
    """How many of a row's taps meet dy, and the first's bytes into dy and the weights."""
    phase, step = item(_Phase, axis.phases, remainder), axis.pixel_step
    newest, first, stop = strides - phase.lag, 0, phase.taps
    if newest >= axis.reach.pixels or newest < (stop - 1) * step:  # divisions would be much of a short row's time
        first = min(quotient(max(newest - axis.reach.pixels + step, 0), step), phase.taps)
        stop = min(quotient(max(newest + step, 0), step), phase.taps)
    source = newest * axis.source_pitch + first * axis.source_step
    return stop - first, source, phase.first_tap * axis.weight_pitch + first * axis.weight_step
