"""The register tile: the same part of a few periods, which share their weights.

A lane that a term has no tap for keeps its sum, so a pixel or a weight that is not finite spoils no other cell.
"""

from itertools import chain
from typing import Any, NamedTuple, Protocol

import numpy as np

from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels.depthwise_transpose.periods import Lanes, Part, Periods, Pitches, Stretch, Term
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.memory import List, address, quotient
from convjit.backend.cpu.runtime.records import size_of
from convjit.backend.cpu.simd import (
    Register,
    Value,
    constant,
    load,
    loop,
    mask_of,
    maximum,
    minimum,
    multiply_add,
    prefetch,
    select,
    shuffle,
    splat,
    store,
    unrolled,
    when,
)
from convjit.backend.cpu.simd.value import fields_at


class KernelRow(NamedTuple):
    """One that reaches the result's row: the offsets of the row of dy that it reads, and of its weights."""

    source: int
    weights: int


class SumRow(Protocol):
    """`target` is where padded position 0 would lie, and `source` where the first pixel would."""

    def __call__(
        self, x: Periods, stretch: Stretch, kernel_rows: List, target: int, source: int, weights: int
    ) -> None: ...


_Sums = dict[int, list[Register]]  # of each period, by their channel, counted from the tile's first


def _records(kind: Any, first: Value, stop: Value) -> Any:
    return (fields_at(kind, at) for at in loop(first, stop, size_of(kind)))


def _bits(first: Value, stop: Value, run: int, runs: int) -> Value:
    """A word is cut into `runs` runs of `run` bits. Set those from run `first` up to run `stop`."""
    low, high = (first.like(1) << minimum(maximum(end, 0), runs) * run for end in (first, stop))
    return high - low


def _with_constants(pitches: Pitches, lanes: Lanes, size: int) -> Pitches:
    """What shares a vector lies side by side. Knowing those pitches saves general registers."""
    if lanes.channels > 1:
        pitches = pitches._replace(source_channel=size, weight_channel=size, target_channel=size)
    if not lanes.is_wide:
        pitches = pitches._replace(cell=lanes.channels * size)
    return pitches._replace(pixel=lanes.channels * size) if lanes.joins_pixels else pitches


def _unrolled_tiles(dtype: np.dtype, lanes: Lanes, vectors: int) -> Any:
    """A tile of one vector may lie anywhere. Longer ones take only inner periods."""
    width, channels, at_edge = lanes.width, lanes.channels, vectors == 1
    period_lanes, steps = lanes.cells * channels, range(0, vectors * lanes.periods, lanes.periods)
    is_full = lanes.is_wide or (not at_edge and lanes.periods > 1 and lanes.periods * period_lanes == width)
    weight_lanes = [lane % period_lanes if lanes.periods > 1 else lane for lane in range(width)]
    pixel_lanes = [lane // period_lanes % lanes.periods * channels + lane % channels for lane in range(width)]

    def read_pixels(at: Value, mask: Value | None) -> Value:
        if lanes.loaded == 1:
            return splat(load(at, dtype), width)
        pixels = load(at, dtype, lanes.loaded, mask=mask)
        return pixels if lanes.cells == 1 and lanes.loaded == width else shuffle([pixels], pixel_lanes)

    @unrolled
    def sum_tiles(
        first_part: Value, parts: Value, first_row: Value, rows: Value, stretch_at: Value, pitches_at: Value,
        first_period: Value, stop_period: Value, any_stride: Value, target: Value, source: Value, weights: Value,
    ) -> None:  # fmt: skip
        stretch = fields_at(Stretch, stretch_at)
        pitches: Any = _with_constants(fields_at(Pitches, pitches_at), lanes, dtype.itemsize)
        stride = lanes.cells if lanes.periods > 1 else any_stride

        def add_term(sums: _Sums, term: Any, pixel: Value, first: Value, bits: Value, read: Value | None) -> None:
            tapped, taps = mask_of(bits, width), weights + term.weights + first * pitches.weight_channel
            for row in _records(KernelRow, first_row, first_row + rows * size_of(KernelRow)):
                for channel, totals in sums.items():
                    weight = load(taps + row.weights + channel * pitches.weight_channel, dtype, width)
                    if not lanes.is_wide:  # what lies between the taps is not cleared, and might be slow to multiply
                        weight = select(tapped, shuffle([weight], weight_lanes), constant(0, dtype, width))
                    at = pixel - term.lag * pitches.pixel + row.source + channel * pitches.source_channel
                    for step, total in zip(steps, totals, strict=True):
                        added = multiply_add(read_pixels(at + step * pitches.pixel, read), weight, total.value)
                        total.value = added if lanes.is_wide else select(tapped, added, total.value)

        def sum_part(period: Value, part: Any, filled: Value | None, first: Value, together: int) -> None:
            """For that many vectors of channels, or planes, from channel `first` on."""
            sums = {n * channels: [Register(constant(0, dtype, width)) for _ in steps] for n in range(together)}
            pixel = source + period * pitches.pixel + first * pitches.source_channel
            for term in _records(Term, part.first_term, select(rows > 0, part.stop_term, part.first_term)):
                if at_edge:
                    low, high = (end - period + term.lag for end in (stretch.first_pixel, stretch.stop_pixel))
                    with when((high > 0) & (low < lanes.periods) & (low < high)):
                        bits, read = (_bits(low, high, run, lanes.periods) for run in (period_lanes, channels))
                        mask = mask_of(read, lanes.loaded) if lanes.joins_pixels else None
                        add_term(sums, term, pixel, first, term.lanes & bits, mask)
                else:
                    add_term(sums, term, pixel, first, term.lanes, None)
            cell = target + (period * stride + part.cell) * pitches.cell + first * pitches.target_channel
            places = [(channel, step) for channel in sums for step in steps]
            cells = [
                cell + channel * pitches.target_channel + step * (stride * pitches.cell) for channel, step in places
            ]
            for at, total in zip(cells, chain(*sums.values()), strict=True):
                store(at, total.value, mask=filled)
            with when(pitches.ahead > 0):
                newest = pixel + fields_at(KernelRow, first_row).source + pitches.ahead
                for at, (channel, step) in zip(cells, places, strict=True):
                    prefetch(at + pitches.ahead, to_write=True)
                    prefetch(newest + channel * pitches.source_channel + step * pitches.pixel)

        def sum_channels(period: Value, part: Any, filled: Value | None) -> None:
            """An edge's masks serve several vectors of channels, or planes. The last vector steps back."""
            together, rest = tuning.EDGE_TILE_VECTORS, period.like(0)
            if 1 < channels < width:
                return sum_part(period, part, filled, rest, 1)
            if at_edge:
                rest = stretch.channels // (together * channels) * (together * channels)
                for channel in loop(0, rest, together * channels):
                    sum_part(period, part, filled, channel, together)
            for channel in loop(rest, stretch.channels, channels):
                sum_part(period, part, filled, minimum(channel, stretch.channels - channels), 1)
            return None

        for period in loop(first_period, stop_period, vectors * lanes.periods):
            for part in _records(Part, first_part, first_part + parts * size_of(Part)):
                bits = part.lanes
                if at_edge:
                    position, count = period * stride + part.cell, lanes.periods * lanes.cells
                    bits &= _bits(stretch.first_position - position, stretch.stop_position - position, channels, count)
                with when(bits > 0):
                    sum_channels(period, part, None if is_full else mask_of(bits, width))

    return sum_tiles


@routine
def row_routine(dtype: np.dtype, lanes: Lanes) -> SumRow:
    counts = tuning.PERIOD_TILE_VECTORS, tuning.PERIOD_TILE_VECTORS // 2, 1
    long_tiles, short_tiles, edge_tiles = (_unrolled_tiles(dtype, lanes, vectors) for vectors in counts)
    long, short, lone = (vectors * lanes.periods for vectors in counts)

    def sum_row(x: Periods, stretch: Stretch, kernel_rows: List, target: int, source: int, weights: int) -> None:
        period, inner = stretch.first_period, stretch.stop_inner - stretch.first_inner
        while period < stretch.stop_period:
            left = stretch.stop_inner - period
            is_inner = inner >= short and period >= stretch.first_inner and left > lone
            length = (long if left > short + lone and inner >= long else short) if is_inner else lone
            if is_inner:  # the last tile steps back rather than overhang
                period = min(period, stretch.stop_inner - length)
                tiles = max(quotient(left, long), 1)
            else:
                stop = stretch.first_inner if inner >= short and period < stretch.first_inner else stretch.stop_period
                tiles = quotient(stop - period + lone - 1, lone)
            arguments = (
                x.parts.address, x.parts.length, kernel_rows.address, kernel_rows.length, address(stretch),
                address(x.pitches), period, period + tiles * length, x.reach.stride, target, source, weights,
            )  # fmt: skip
            if length == long:
                long_tiles(*arguments)
            elif length == short:
                short_tiles(*arguments)
            else:
                edge_tiles(*arguments)
            period += tiles * length

    return sum_row
