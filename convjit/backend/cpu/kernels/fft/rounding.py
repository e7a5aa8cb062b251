"""Reads outputs off a correlation. Where both ends of the error's interval round alike, that is the output."""

from typing import Protocol

import numpy as np

from convjit.backend.cpu.kernels.fft.floats import as_vector, product, rounded
from convjit.backend.cpu.kernels.fft.tile import Doubt, OpenTile, Settle, Tile, Types
from convjit.backend.cpu.kernels.fft.transform import LANES, POINT_BYTES
from convjit.backend.cpu.runtime.jit import helper, routine
from convjit.backend.cpu.runtime.machine import VECTOR_BYTES
from convjit.backend.cpu.runtime.records import Record, item
from convjit.backend.cpu.simd import Value, constant, load, select, splat, store, unrolled, when
from convjit.backend.cpu.tiling.boxes import Box
from convjit.problem.dtypes import FLOAT64, INT64

# What `settle` does with a correlation.
CARRY = 0  # adds it to the carries
ROUND = 1  # rounds it to `quantum`, adds the carries, and settles open outputs within an error of `amount`
BLOCK = 2  # takes it as a count of loud cells, and opens just the outputs that have none
SPOIL = 3  # takes it, plus `amount`, as a count of non-finite terms, and the carries as the sum of their signs

_ALL_LANES = (1 << LANES) - 1


class ReadBox(Protocol):
    """Writes a box from the first correlation, and lists the doubts. Its first output is at `origin`."""

    def __call__(self, tile: Tile, work: OpenTile, box: Box, origin: int, target: int) -> None: ...


@unrolled
def _count_lanes(bits: Value) -> Value:
    return bits.apply("ctpop")


@unrolled
def _drop(carry: Value) -> None:
    store(carry, constant(0.0, FLOAT64, LANES))


def _read(data: Value, length: Value, scale: Value, position: Value) -> Value:
    half, pitch = length >> 1, POINT_BYTES // LANES
    offset = select(position < half, position * pitch, (position - half) * pitch + VECTOR_BYTES)
    return load(data + offset, FLOAT64, LANES) * as_vector(scale)


def _store_lanes(target: Value, value: Value, bits: Value) -> None:
    chosen = splat(bits, LANES) & constant([1 << lane for lane in range(LANES)], INT64, LANES)
    store(target, value, mask=~chosen.equals(0))


@helper
def tidy(work: Record, count: int) -> None:
    """Keep those of `count` doubts that are not settled, and count the open outputs. All carries must be zero."""
    kept = outputs = crowded = 0
    for number in range(count):
        doubt = item(Doubt, work.doubts, number)
        if doubt.unsettled:
            copy, lanes = item(Doubt, work.doubts, kept), _count_lanes(doubt.open)
            copy.position, copy.target = doubt.position, doubt.target
            copy.unsettled, copy.open = doubt.unsettled, doubt.open
            kept, outputs, crowded = kept + 1, outputs + lanes, crowded + max(lanes - 1, 0)
    work.listed, work.open, work.crowded = kept, outputs, crowded


@routine
def read_box_routine(types: Types) -> ReadBox:
    size = types.sums.itemsize

    @unrolled
    def write_vector(
        data: Value, length: Value, scale: Value, position: Value, bound: Value, target: Value, count: Value
    ) -> Value:
        value, error = _read(data, length, scale, position), as_vector(bound)
        low, high = types.narrowed(value - error), types.narrowed(value + error)
        with when(count >= LANES):
            store(target, low)
        with when(count < LANES):
            store(target, low, count)
        agree = low.equals(high)
        if types.sums == INT64:  # both ends may have saturated, where the sum wraps
            agree &= value.apply("fabs") < 2.0**62
        return (~agree).any()

    def read_box(tile: Tile, work: OpenTile, box: Box, origin: int, target: int) -> None:
        data, length, scale, bound = work.data, tile.length, tile.scale, product(work.norms, tile.bounds.transform)
        count, columns = 0, box.x.length
        for z in range(box.z.length):
            for y in range(box.y.length):
                position, row = origin + z * tile.plane + y * tile.pitch, target + z * box.strides.z + y * box.strides.y
                for x in range(0, columns, LANES):
                    lanes = write_vector(data, length, scale, position + x, bound, row + x * size, columns - x)
                    if lanes:
                        doubt = item(Doubt, work.doubts, count)
                        doubt.position, doubt.target = position + x, row + x * size
                        doubt.unsettled = doubt.open = lanes & (_ALL_LANES >> max(x + LANES - columns, 0))
                        _drop(work.carries + count * VECTOR_BYTES)
                        count += 1
        tidy(work, count)

    return read_box


@routine
def settle_routine(types: Types) -> Settle:
    @unrolled
    def add(data: Value, length: Value, scale: Value, position: Value, carry: Value) -> None:
        store(carry, load(carry, FLOAT64, LANES) + _read(data, length, scale, position))

    @unrolled
    def decide(
        data: Value, length: Value, scale: Value, position: Value, carry: Value,
        target: Value, lanes: Value, bound: Value, quantum: Value,
    ) -> Value:  # fmt: skip
        value, rest = rounded(_read(data, length, scale, position), quantum), load(carry, FLOAT64, LANES)
        low, high = (types.narrowed(value + end) for end in (rest - as_vector(bound), rest + as_vector(bound)))
        _store_lanes(target, low, decided := low.equals(high).any() & lanes)
        return decided

    @unrolled
    def quiet_lanes(data: Value, length: Value, scale: Value, position: Value) -> Value:
        return (_read(data, length, scale, position) < 0.5).any()

    @unrolled
    def spoil(
        data: Value, length: Value, scale: Value, position: Value, carry: Value,
        target: Value, lanes: Value, more: Value,
    ) -> Value:  # fmt: skip
        terms, signs = _read(data, length, scale, position) + as_vector(more), load(carry, FLOAT64, LANES)
        value = select(signs.apply("fabs") > terms - 0.5, signs * np.inf, signs.like(np.nan))
        _store_lanes(target, types.narrowed(value), spoiled := (terms > 0.5).any() & lanes)
        return spoiled

    def settle(tile: Tile, work: OpenTile, action: int, amount: int, quantum: int) -> None:
        data, length, scale = work.data, tile.length, tile.scale
        for number in range(work.listed):
            doubt, carry, settled = item(Doubt, work.doubts, number), work.carries + number * VECTOR_BYTES, 0
            if action == CARRY:
                add(data, length, scale, doubt.position, carry)
                continue
            if action == ROUND:
                settled = decide(data, length, scale, doubt.position, carry, doubt.target, doubt.open, amount, quantum)
            elif action == SPOIL:
                settled = spoil(data, length, scale, doubt.position, carry, doubt.target, doubt.open, amount)
            else:
                doubt.open = doubt.unsettled & quiet_lanes(data, length, scale, doubt.position)
            doubt.unsettled, doubt.open = doubt.unsettled & ~settled, doubt.open & ~settled
            _drop(carry)
        if action != CARRY:
            tidy(work, work.listed)

    return settle
