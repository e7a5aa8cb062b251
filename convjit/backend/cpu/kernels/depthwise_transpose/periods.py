"""How a row of the result falls into vectors, and which taps reach them.

A *period* is the cells of one stride, counted from the start of the padding. All periods have the same taps, each on
the next pixel of dy. A vector holds a few short periods, or one *part* of a long one.
"""

from typing import NamedTuple

import numpy as np

from convjit.backend.cpu.kernels.depthwise_transpose.phases import whole_strides
from convjit.backend.cpu.runtime.jit import helper
from convjit.backend.cpu.runtime.memory import List, Tables
from convjit.backend.cpu.runtime.records import Record, size_of
from convjit.backend.cpu.tiling.boxes import Strip
from convjit.backend.cpu.tiling.reach import Reach, find_pixels
from convjit.counts import ceil_div
from convjit.geometry import Axis


class Lanes(NamedTuple):
    """What a vector holds, from the outermost in. Channels that fill it may go on in further vectors."""

    periods: int
    cells: int
    channels: int
    width: int

    @classmethod
    def of(cls, axis: Axis, channels: int, width: int) -> "Lanes":
        cells = max(width // channels, 1)
        periods = max(cells // axis.stride, 1)
        return cls(periods, axis.stride if periods > 1 else cells, min(channels, width), width)

    @property
    def is_wide(self) -> bool:
        """Whether one cell fills it."""
        return self.channels == self.width

    @property
    def joins_pixels(self) -> bool:
        """Whether a load takes from several pixels of dy."""
        return self.loaded > 1 and not self.is_wide

    @property
    def loaded(self) -> int:
        """The elements of dy that one load takes, which may be more than are used."""
        return 1 << (self.periods * self.channels - 1).bit_length()

    def tap_spacing(self, axis: Axis) -> int:
        """In cells of the packed weights. Taps that share a vector lie as far apart as their cells do."""
        return axis.dilation if axis.dilation < self.cells else 1


class Part(NamedTuple):
    cell: int  # the first, in its period
    lanes: int  # a bit for each that it fills
    first_term: int
    stop_term: int


class Term(NamedTuple):
    """The taps of a part that read the same pixel, which lies `lag` before the period's own."""

    lag: int
    weights: int  # bytes to the first lane's
    lanes: int  # a bit for each that has a tap


class Pitches(NamedTuple):
    pixel: int
    cell: int
    source_channel: int
    weight_channel: int
    target_channel: int
    ahead: int  # from each vector that is written to one that is prefetched, or 0


class Periods(NamedTuple):
    reach: Reach
    parts: List
    has_inner: bool
    most_lag: int
    spare: int  # pixels that a load takes beyond those it uses
    pitches: Pitches


class Stretch(NamedTuple):
    """A box along x. Its inner periods lie wholly in it, and all their taps meet dy."""

    first_position: int
    stop_position: int
    first_pixel: int
    stop_pixel: int
    first_period: int
    stop_period: int
    first_inner: int
    stop_inner: int
    channels: int


def count_terms(axis: Axis, lanes: Lanes) -> int:
    """Of all the parts together."""
    return len(_first_taps(axis, lanes))


def _first_taps(axis: Axis, lanes: Lanes) -> np.ndarray:
    """Of each term."""
    positions = np.arange(axis.kernel) * axis.dilation
    return np.flatnonzero(np.diff(positions - positions % axis.stride % lanes.cells, prepend=-1))


def plan_parts(axis: Axis, lanes: Lanes, weight_pitch: int, tables: Tables) -> List:
    """`weight_pitch` is from one cell of the packed weights to the next."""
    lags, remainders = np.divmod(np.arange(axis.kernel) * axis.dilation, axis.stride)
    (parts, cells), firsts = np.divmod(remainders, lanes.cells), _first_taps(axis, lanes)
    each_period = sum(1 << period * lanes.cells * lanes.channels for period in range(lanes.periods))
    bits = np.add.reduceat(((1 << lanes.channels) - 1) << cells * lanes.channels, firsts) * each_period
    weights = (firsts * lanes.tap_spacing(axis) - cells[firsts]) * weight_pitch
    order = np.argsort(parts[firsts], kind="stable")
    terms = tables.list(np.c_[lags[firsts], weights, bits][order])
    starts = np.arange(0, axis.stride, lanes.cells)
    filled = ((1 << np.minimum(axis.stride - starts, lanes.cells) * lanes.channels) - 1) * each_period
    edges = terms.address + np.searchsorted(parts[firsts][order], np.arange(len(starts) + 1)) * size_of(Term)
    return tables.list(np.c_[starts, filled, edges[:-1], edges[1:]])


def spare_pixels(lanes: Lanes) -> int:
    return ceil_div(lanes.loaded, lanes.channels) - lanes.periods


@helper
def find_stretch(x: Periods, strip: Strip, channels: int, stretch: Record) -> None:
    first, stride = strip.first + x.reach.before, x.reach.stride
    stop = first + strip.length
    pixel, pixels = find_pixels(x.reach, strip)
    stretch.first_position, stretch.stop_position = first, stop
    stretch.first_pixel, stretch.stop_pixel = pixel, pixel + pixels
    stretch.first_period, stretch.stop_period = whole_strides(first, stride), whole_strides(stop - 1, stride) + 1
    stretch.first_inner = max(whole_strides(first - 1, stride) + 1, pixel + x.most_lag)
    stretch.stop_inner = (
        min(whole_strides(stop, stride), pixel + pixels - x.spare) if x.has_inner else stretch.first_inner
    )
    stretch.channels = channels
