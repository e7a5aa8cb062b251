"""The dot products of one segment of the kernel with several windows."""

from typing import NamedTuple, Protocol

import numpy as np

from convjit.backend.cpu import tuning
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.machine import lanes
from convjit.backend.cpu.runtime.records import WORD
from convjit.backend.cpu.simd import (
    Register,
    Value,
    constant,
    convert,
    load,
    loop,
    multiply_add,
    select,
    shuffle,
    store,
    unrolled,
    when,
)
from convjit.counts import ceil_div
from convjit.problem.dtypes import FLOAT64, INT64


class Types(NamedTuple):
    cells: np.dtype
    weights: np.dtype
    operands: np.dtype
    sums: np.dtype
    skips_zeros: bool
    channels: int  # that lie between each other, in the cells, the weights and the totals

    @property
    def totals(self) -> np.dtype:
        return FLOAT64 if self.sums.kind == "f" else INT64


class AddProducts(Protocol):
    """Adds a dot product to the totals of each of `count` pixels. Their cells start `pitch` bytes apart."""

    def __call__(self, totals: int, count: int, cells: int, pitch: int, weights: int, taps: int) -> None: ...


def _sums_by_channel(vector: Value, pixels: int, channels: int) -> Value:
    """Its first so many pixels, joined in pairs down to one."""
    while pixels > 1:
        half, zero = ceil_div(pixels, 2), vector.lanes or 1
        lanes = range(1 << (half * channels - 1).bit_length())
        others = [lane + half * channels if lane < (pixels - half) * channels else zero for lane in lanes]
        vector, pixels = shuffle([vector], lanes) + shuffle([vector, vector.like(0)], others), half
    return shuffle([vector], range(channels))


@routine
def products_routine(types: Types) -> AddProducts:
    """Vectors start whole pixels apart, so a lane holds one channel. Those beyond the last pixel are dropped."""
    width, channels = lanes(types.sums), types.channels
    step = width // channels * channels

    def add_tile(totals: Value, starts: list[Value], weights: Value, taps: Value) -> None:
        sums, length = [Register(constant(0, types.sums, width)) for _ in starts], taps * channels
        whole = (length + (step - width)) // step * step

        def add(first: Value, count: Value | None) -> None:
            weight = load(weights + first * types.weights.itemsize, types.weights, width, count)
            weight = convert(convert(weight, types.operands), types.sums)
            for total, start in zip(sums, starts, strict=True):
                cell = convert(load(start + first * types.cells.itemsize, types.cells, width, count), types.sums)
                more = multiply_add(cell, weight, total.value)
                total.value = select(weight.equals(0), total.value, more) if types.skips_zeros else more

        for first in loop(0, whole, step):
            add(first, None)
        with when(whole < length):
            add(whole, length - whole)
        for number, total in enumerate(sums):
            pixel = convert(_sums_by_channel(total.value, step // channels, channels), types.totals)
            address = totals + number * channels * WORD
            store(address, load(address, types.totals, channels) + pixel)

    @unrolled
    def add_tiles(totals: Value, count: Value, cells: Value, pitch: Value, weights: Value, taps: Value) -> None:
        done = count.like(0)
        for outputs in tuning.LENGTHWISE_TILES:
            stop = count & -outputs
            for first in loop(done, stop, outputs):
                starts = [cells + (first + number) * pitch for number in range(outputs)]
                add_tile(totals + first * channels * WORD, starts, weights, taps)
            done = stop

    def add_products(totals: int, count: int, cells: int, pitch: int, weights: int, taps: int) -> None:
        add_tiles(totals, count, cells, pitch, weights, taps)

    return add_products
