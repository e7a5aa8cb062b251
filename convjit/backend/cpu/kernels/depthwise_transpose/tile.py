"""The register tile: the same part of a few periods, which share their weights.

A lane that a term has no tap for keeps its sum, so a pixel or a weight that is not finite spoils no other cell.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np

from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels.depthwise_transpose.periods import Lanes, Part, Periods, Stretch, Term
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.memory import List, address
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


_Sums = dict[int, list[Register]]  # of each period, by the bytes from the first channel to theirs


def _records(kind: Any, first: Value, stop: Value) -> Any:
    return (fields_at(kind, at) for at in loop(first, stop, size_of(kind)))


def _bits(first: Value, stop: Value, run: int, runs: int) -> Value:
    """Those of runs `first` to `stop`, of as many as there are. Each is `run` bits long."""
    low, high = (first.like(1) << minimum(maximum(end, 0), runs) * run for end in (first, stop))
    return high - low


def _unrolled_tile(dtype: np.dtype, lanes: Lanes, vectors: int) -> Any:
    """A tile of one vector may lie anywhere. Longer ones take only inner periods."""
    size, width, channels, at_edge = dtype.itemsize, lanes.width, lanes.channels, vectors == 1
    period_lanes, wide = lanes.cells * channels, channels == width
    weight_lanes = [lane % period_lanes if lanes.periods > 1 else lane for lane in range(width)]
    pixel_lanes = [lane // period_lanes % lanes.periods * channels + lane % channels for lane in range(width)]

    def read_pixels(at: Value, mask: Value | None) -> Value:
        if lanes.loaded == 1:
            return splat(load(at, dtype), width)
        pixels = load(at, dtype, lanes.loaded, mask=mask)
        return pixels if lanes.cells == 1 and lanes.loaded == width else shuffle([pixels], pixel_lanes)

    @unrolled
    def sum_periods(
        first_part: Value, parts: Value, first_row: Value, rows: Value, stretch_at: Value, period: Value, stride: Value,
        target: Value, source: Value, weights: Value, cell_pitch: Value, source_pitch: Value, ahead: Value,
    ) -> None:  # fmt: skip
        stretch = fields_at(Stretch, stretch_at)

        target_pitch = stride * lanes.periods * cell_pitch

        def add_term(sums: _Sums, term: Any, first: Value, bits: Value, read: Value | None) -> None:
            tapped, pixel = mask_of(bits, width), source + (period - term.lag) * source_pitch + first
            for row in _records(KernelRow, first_row, first_row + rows * size_of(KernelRow)):
                for offset, totals in sums.items():
                    weight = load(weights + term.weights + first + row.weights + offset, dtype, width)
                    if not wide:  # what lies between the taps is not cleared, and might be slow to multiply
                        weight = select(tapped, shuffle([weight], weight_lanes), constant(0, dtype, width))
                    for number, total in enumerate(totals):
                        pixels = read_pixels(
                            pixel + row.source + offset + source_pitch * (number * lanes.periods), read
                        )
                        added = multiply_add(pixels, weight, total.value)
                        total.value = added if wide else select(tapped, added, total.value)

        def sum_part(part: Any, filled: Value | None, channel: Value, channel_vectors: int = 1) -> None:
            offsets, first = range(0, channel_vectors * width * size, width * size), channel * size
            sums = {offset: [Register(constant(0, dtype, width)) for _ in range(vectors)] for offset in offsets}
            for term in _records(Term, part.first_term, part.stop_term):
                if at_edge:
                    low, high = (pixel - period + term.lag for pixel in (stretch.first_pixel, stretch.stop_pixel))
                    bits = _bits(low, high, period_lanes, lanes.periods) & term.lanes
                    with when((low < lanes.periods) & (high > 0) & (low < high)):
                        read = None if wide else mask_of(_bits(low, high, channels, lanes.periods), lanes.loaded)
                        add_term(sums, term, first, bits, read)
                else:
                    add_term(sums, term, first, term.lanes, None)
            cell = target + (period * stride + part.cell) * cell_pitch + first
            written = [
                (cell + target_pitch * number + offset, total.value)
                for offset, totals in sums.items()
                for number, total in enumerate(totals)
            ]
            for at, value in written:
                store(at, value, mask=filled)
            with when(ahead > 0):
                for at, _ in written:
                    prefetch(at + ahead, to_write=True)

        def sum_channels(part: Any) -> None:
            """A lone cell takes several vectors of channels at once. The last vector steps back."""
            together, rest = tuning.EDGE_TILE_VECTORS, period.like(0)
            if at_edge:
                rest = stretch.channels // (together * width) * (together * width)
                for channel in loop(0, rest, together * width):
                    sum_part(part, None, channel, together)
            for channel in loop(rest, stretch.channels, width):
                sum_part(part, None, minimum(channel, stretch.channels - width))

        for part in _records(Part, first_part, first_part + parts * size_of(Part)):
            bits = part.lanes
            if at_edge:
                position, cells = period * stride + part.cell, lanes.periods * lanes.cells
                bits &= _bits(stretch.first_position - position, stretch.stop_position - position, channels, cells)
            with when(bits > 0):
                if wide:
                    sum_channels(part)
                else:
                    is_full = not at_edge and lanes.periods > 1 and lanes.periods * period_lanes == width
                    sum_part(part, None if is_full else mask_of(bits, width), period.like(0))

    return sum_periods


@routine
def row_routine(dtype: np.dtype, lanes: Lanes) -> SumRow:
    counts = tuning.PERIOD_TILE_VECTORS, tuning.PERIOD_TILE_VECTORS // 2, 1
    long_tile, short_tile, edge_tile = (_unrolled_tile(dtype, lanes, vectors) for vectors in counts)
    long, short, lone = (vectors * lanes.periods for vectors in counts)

    def sum_row(x: Periods, stretch: Stretch, kernel_rows: List, target: int, source: int, weights: int) -> None:
        period, inner = stretch.first_period, stretch.stop_inner - stretch.first_inner
        while period < stretch.stop_period:
            # The last inner tile steps back rather than overhang.
            left = stretch.stop_inner - period
            periods = long if left > short + lone and inner >= long else short
            is_inner = period >= stretch.first_inner and left > lone and inner >= short
            periods = periods if is_inner else lone
            period = min(period, stretch.stop_inner - periods) if is_inner else period
            arguments = (
                x.parts.address, x.parts.length, kernel_rows.address, kernel_rows.length, address(stretch), period,
                x.reach.stride, target, source, weights, x.cell_pitch, x.source_pitch, x.ahead,
            )  # fmt: skip
            if periods == long:
                long_tile(*arguments)
            elif periods == short:
                short_tile(*arguments)
            else:
                edge_tile(*arguments)
            period += periods

    return sum_row
