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
    store,
    unrolled,
    when,
)
from convjit.backend.cpu.simd.reductions import across_lanes
from convjit.problem.dtypes import FLOAT64, INT64


class Types(NamedTuple):
    cells: np.dtype
    weights: np.dtype
    operands: np.dtype
    sums: np.dtype
    skips_zeros: bool

    @property
    def totals(self) -> np.dtype:
        return FLOAT64 if self.sums.kind == "f" else INT64


class AddProducts(Protocol):
    """Adds a dot product to each of `count` totals. Their cells start `pitch` bytes apart."""

    def __call__(self, totals: int, count: int, cells: int, pitch: int, weights: int, taps: int) -> None: ...


@routine
def products_routine(types: Types) -> AddProducts:
    width = lanes(types.sums)

    def add_tile(totals: Value, starts: list[Value], weights: Value, taps: Value) -> None:
        sums, whole = [Register(constant(0, types.sums, width)) for _ in starts], taps & -width

        def add(tap: Value, count: Value | None) -> None:
            weight = load(weights + tap * types.weights.itemsize, types.weights, width, count)
            weight = convert(convert(weight, types.operands), types.sums)
            for total, start in zip(sums, starts, strict=True):
                cell = convert(load(start + tap * types.cells.itemsize, types.cells, width, count), types.sums)
                more = multiply_add(cell, weight, total.value)
                total.value = select(weight.equals(0), total.value, more) if types.skips_zeros else more

        for tap in loop(0, whole, width):
            add(tap, None)
        with when(whole < taps):
            add(whole, taps - whole)
        for number, total in enumerate(sums):
            address = totals + number * WORD
            store(address, load(address, types.totals, 1) + convert(across_lanes(total.value), types.totals))

    @unrolled
    def add_tiles(totals: Value, count: Value, cells: Value, pitch: Value, weights: Value, taps: Value) -> None:
        done = count.like(0)
        for outputs in tuning.LENGTHWISE_TILES:
            stop = count & -outputs
            for first in loop(done, stop, outputs):
                starts = [cells + (first + number) * pitch for number in range(outputs)]
                add_tile(totals + first * WORD, starts, weights, taps)
            done = stop

    def add_products(totals: int, count: int, cells: int, pitch: int, weights: int, taps: int) -> None:
        add_tiles(totals, count, cells, pitch, weights, taps)

    return add_products
