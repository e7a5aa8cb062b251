"""Reads outputs off a correlation. Where both ends of the error's interval round alike, that is the output."""

from typing import NamedTuple, Protocol

import numpy as np

from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels.fft.floats import LANES, Sum, as_vector, rounded
from convjit.backend.cpu.kernels.fft.points import POINT_BYTES
from convjit.backend.cpu.kernels.fft.tile import Doubt, OpenTile, Settle, Tile, Types
from convjit.backend.cpu.runtime.jit import helper, routine
from convjit.backend.cpu.runtime.machine import VECTOR_BYTES
from convjit.backend.cpu.runtime.records import WORD, Record, item, offset_of, size_of
from convjit.backend.cpu.simd import (
    Register,
    Value,
    constant,
    load,
    loop,
    maximum,
    multiply_add,
    prefetch,
    select,
    splat,
    store,
    unrolled,
    when,
    word,
)
from convjit.backend.cpu.tiling.boxes import Box
from convjit.problem.dtypes import FLOAT64, INT64

# What `settle` does with a correlation.
ROUND = 0  # settles the open outputs that its error allows
BLOCK = 1  # takes it as a count of loud cells, and opens just the outputs that have none
ADD_SIGNS = 2  # adds it to the signs
SPOIL = 3  # takes it, plus `amount`, as a count of non-finite terms

_ALL_LANES = (1 << LANES) - 1


class ReadBox(Protocol):
    """Writes a box from the first correlation, and lists the doubts. Its first output is at `origin`."""

    def __call__(self, tile: Tile, work: OpenTile, box: Box, origin: int, target: int) -> None: ...


@unrolled
def count_lanes(bits: Value) -> Value:
    return bits.apply("ctpop")


class _Correlation(NamedTuple):
    length: Value
    scale: Value
    scale_low: Value
    data: Value
    words: Value
    quantum: Value
    error: Value

    @classmethod
    def of(cls, tile: Value, work: Value) -> "_Correlation":
        of_tile = (word(tile + offset_of(Tile, name)) for name in cls._fields[:3])
        return cls(*of_tile, *(word(work + offset_of(OpenTile, name)) for name in cls._fields[3:]))

    def _load(self, position: Value, number: int) -> Value:
        half, pitch = self.length >> 1, self.words * (POINT_BYTES // LANES)
        offset = select(position < half, position * pitch, (position - half) * pitch + VECTOR_BYTES)
        return load(self.data + offset + number * POINT_BYTES, FLOAT64, LANES)

    def read(self, position: Value) -> Value:
        """Plain outputs."""
        return self._load(position, 0) * as_vector(self.scale)

    def estimates(self, position: Value) -> Sum:
        outputs = Sum(high := self.read(position))
        with when(self.words > 1):
            unscaled, scale = self._load(position, 0), as_vector(self.scale)
            lost = multiply_add(unscaled, as_vector(self.scale_low), multiply_add(unscaled, scale, -high))
            outputs.low.value = multiply_add(self._load(position, 1), scale, lost)
        with when(self.quantum > 0):
            outputs.high.value = rounded(high, self.quantum)
            outputs.low.value = rounded(high - outputs.high.value + outputs.low.value, self.quantum)
        return outputs


def store_lanes(target: Value, value: Value, bits: Value) -> None:
    chosen = splat(bits, LANES) & constant([1 << lane for lane in range(LANES)], INT64, LANES)
    store(target, value, mask=~chosen.equals(0))


@helper
def tidy(work: Record, count: int) -> None:
    """Keep those of `count` doubts that are not settled, and count the open outputs."""
    kept = outputs = crowded = 0
    for number in range(count):
        doubt = item(Doubt, work.doubts, number)
        if doubt.unsettled:
            copy, lanes = item(Doubt, work.doubts, kept), count_lanes(doubt.open)
            copy.position, copy.target = doubt.position, doubt.target
            copy.unsettled, copy.open = doubt.unsettled, doubt.open
            kept, outputs, crowded = kept + 1, outputs + lanes, crowded + max(lanes - 1, 0)
    work.listed, work.open, work.crowded = kept, outputs, crowded


@routine
def read_box_routine(types: Types) -> ReadBox:
    size = types.sums.itemsize

    def write_vector(correlation: _Correlation, position: Value, target: Value, count: Value) -> Value:
        outputs = correlation.estimates(position)
        low, high = types.ends(outputs, as_vector(correlation.error))
        with when(count >= LANES):
            store(target, low)
        with when(count < LANES):
            store(target, low, count)
        agree = low.equals(high)
        if types.sums == INT64:  # both ends may have saturated, where the sum wraps
            agree &= outputs.high.value.apply("fabs") < 2.0**62
        return (~agree).any()

    @unrolled
    def write_row(
        tile: Value, work: Value, position: Value, target: Value, columns: Value, doubts: Value, pitch: Value
    ) -> Value:
        """Returns the number of doubts that it lists."""
        correlation, count = _Correlation.of(tile, work), Register(columns.like(0))
        for x in loop(0, columns, LANES):
            prefetch(target + x * size + pitch * tuning.FFT_ROWS_AHEAD, to_write=True)
            lanes = write_vector(correlation, position + x, target + x * size, columns - x)
            with when(~lanes.equals(0)):
                lanes &= lanes.like(_ALL_LANES) >> maximum(x + LANES - columns, 0)
                for number, field in enumerate((position + x, target + x * size, lanes, lanes)):  # a `Doubt`
                    store(doubts + count.value * size_of(Doubt) + number * WORD, field)
                count.value += 1
        return count.value

    def read_box(tile: Tile, work: OpenTile, box: Box, origin: int, target: int) -> None:
        count = 0
        for z in range(box.z.length):
            for y in range(box.y.length):
                position, row = origin + z * tile.plane + y * tile.pitch, target + z * box.strides.z + y * box.strides.y
                count += write_row(
                    tile, work, position, row, box.x.length, item(Doubt, work.doubts, count), box.strides.y
                )
        tidy(work, count)

    return read_box


@routine
def settle_routine(types: Types) -> Settle:
    @unrolled
    def decide(tile: Value, work: Value, position: Value, target: Value, lanes: Value) -> Value:
        correlation = _Correlation.of(tile, work)
        low, high = types.ends(correlation.estimates(position), as_vector(correlation.error))
        store_lanes(target, low, decided := low.equals(high).any() & lanes)
        return decided

    @unrolled
    def quiet_lanes(tile: Value, work: Value, position: Value) -> Value:
        return (_Correlation.of(tile, work).read(position) < 0.5).any()

    @unrolled
    def add_signs(tile: Value, work: Value, position: Value, signs: Value) -> None:
        store(signs, load(signs, FLOAT64, LANES) + _Correlation.of(tile, work).read(position))

    @unrolled
    def spoil(tile: Value, work: Value, position: Value, target: Value, lanes: Value, at: Value, more: Value) -> Value:
        terms, signs = _Correlation.of(tile, work).read(position) + as_vector(more), load(at, FLOAT64, LANES)
        value = select(signs.apply("fabs") > terms - 0.5, signs * np.inf, signs.like(np.nan))
        store_lanes(target, types.narrowed(value), spoiled := (terms > 0.5).any() & lanes)
        return spoiled

    def settle(tile: Tile, work: OpenTile, action: int, amount: int) -> None:
        for number in range(work.listed):
            doubt, signs, settled = item(Doubt, work.doubts, number), work.signs + number * VECTOR_BYTES, 0
            if action == ROUND:
                settled = decide(tile, work, doubt.position, doubt.target, doubt.open)
            elif action == BLOCK:
                doubt.open = doubt.unsettled & quiet_lanes(tile, work, doubt.position)
            elif action == ADD_SIGNS:
                add_signs(tile, work, doubt.position, signs)
            else:
                settled = spoil(tile, work, doubt.position, doubt.target, doubt.open, signs, amount)
            doubt.unsettled, doubt.open = doubt.unsettled & ~settled, doubt.open & ~settled
        tidy(work, work.listed)

    return settle
