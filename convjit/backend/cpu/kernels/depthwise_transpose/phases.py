"""Which taps reach a cell of the result. Cells one stride apart have the same *phase*, and so the same taps."""

from math import gcd
from typing import NamedTuple

import numpy as np

from convjit.backend.cpu.runtime.jit import helper
from convjit.backend.cpu.runtime.memory import List, Tables, quotient
from convjit.backend.cpu.runtime.records import item
from convjit.backend.cpu.tiling.reach import Reach
from convjit.geometry import Axis

_FOREVER = 2**62


class Phase(NamedTuple):
    remainder: int  # of a cell's position in the padded result, over the stride
    cells: int  # neighbours that it stands for; they read the same pixels, under the next taps
    first_tap: int
    taps: int
    lag: int  # the strides that the first tap lies behind


class Phases(NamedTuple):
    """Along one axis. From one tap of a phase to the next, a cell goes on in the weights, and back in dy."""

    reach: Reach
    phases: List
    pixel_step: int
    source_pitch: int  # these two are from one pixel or tap to the next
    weight_pitch: int
    source_step: int  # and these from one tap of a phase to the next
    weight_step: int


def list_phases(axis: Axis, joins: bool) -> np.ndarray:
    """A row for each `Phase`. If it `joins` neighbours, the axis has no dilation."""
    tap_step = axis.stride // gcd(axis.stride, axis.dilation)
    first_taps = np.arange(min(tap_step, axis.kernel))
    lags, remainders = np.divmod(first_taps * axis.dilation, axis.stride)
    phases = np.zeros((axis.stride, len(Phase._fields)), np.int64)
    phases[:, 0] = np.arange(axis.stride)
    phases[remainders, 2:] = np.c_[first_taps, (axis.kernel - 1 - first_taps) // tap_step + 1, lags]
    if joins:
        phases = phases[np.diff(phases[:, 3], prepend=-1) != 0]
    phases[:, 1] = np.diff(phases[:, 0], append=axis.stride)
    return phases


def plan_phases(axis: Axis, joins: bool, source_pitch: int, weight_pitch: int, tables: Tables) -> Phases:
    common = gcd(axis.stride, axis.dilation)
    pixel_step, phases = axis.dilation // common, tables.list(list_phases(axis, joins))
    steps = -pixel_step * source_pitch, axis.stride // common * weight_pitch
    return Phases(Reach.along(axis), phases, pixel_step, source_pitch, weight_pitch, *steps)


@helper
def split_position(reach: Reach, cell: int) -> tuple[int, int]:
    """The whole strides in a cell's padded position, which may be negative, and the remainder."""
    position = cell + reach.before
    strides = quotient(position, reach.stride) if position >= 0 else -1 - quotient(-1 - position, reach.stride)
    return strides, position - strides * reach.stride


@helper
def meet_taps(axis: Phases, phase: Phase, strides: int) -> tuple[int, int, int, int]:
    """How many of a cell's taps meet dy, the first's bytes into dy and the weights, and for how many strides."""
    newest, step, pixels = strides - phase.lag, axis.pixel_step, axis.reach.pixels
    first = min(quotient(max(newest - pixels + step, 0), step), phase.taps)
    stop = min(quotient(max(newest + step, 0), step), phase.taps)
    gains = stop * step if stop < phase.taps else _FOREVER
    loses = first * step + pixels if first < phase.taps else _FOREVER
    source = newest * axis.source_pitch + first * axis.source_step
    weights = phase.first_tap * axis.weight_pitch + first * axis.weight_step
    return stop - first, source, weights, min(gains, loses) - newest


@helper
def taps_of_cell(axis: Phases, cell: int) -> tuple[int, int, int, int]:
    """`meet_taps`, on an axis whose phases are not joined."""
    strides, remainder = split_position(axis.reach, cell)
    return meet_taps(axis, item(Phase, axis.phases.address, remainder), strides)
