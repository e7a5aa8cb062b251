"""The matrix product under the direct and Winograd cores: a register tile of pixels by output channels.

Each pixel is an entry of an address table. A `Span` says where, from that entry, to find a run of the pixel's inputs,
and a `Panel` is the spans whose weights are used on all the pixels before the next are touched.
"""

from collections.abc import Iterable
from functools import reduce
from operator import and_
from typing import NamedTuple, Protocol

import numpy as np

from convjit.backend.cpu import tuning
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.machine import REGISTERS, VECTOR_BYTES, lanes
from convjit.backend.cpu.runtime.memory import List, Tables
from convjit.backend.cpu.runtime.records import WORD, item, size_of
from convjit.backend.cpu.simd import (
    Register,
    Value,
    constant,
    load,
    loop,
    multiply_add,
    select,
    splat,
    store,
    unrolled,
    when,
    word,
)
from convjit.backend.cpu.simd.value import BOOL
from convjit.backend.cpu.tuning import LONGEST_SUM
from convjit.counts import ceil_div, covered


class Multiply(Protocol):
    """`entries` and `targets` are filled up to whole tiles. `inputs` and `outputs` are added to their addresses."""

    def __call__(
        self, panels: List, entries: int, targets: int, pixels: int, weights: int, inputs: int, outputs: int, zero: int
    ) -> None: ...


class ProductTile(NamedTuple):
    dtype: np.dtype
    rows: int
    vectors: int

    @classmethod
    def for_outputs(cls, dtype: np.dtype, outputs: int) -> "ProductTile":
        tiles = [
            cls(dtype, min(rows, tuning.MOST_NARROW_ROWS if vectors == 1 else tuning.PRODUCT_ROWS[-1]), vectors)
            for vectors in tuning.PRODUCT_VECTORS
            if (rows := (REGISTERS - 1) // vectors - 1) >= tuning.PRODUCT_ROWS[0]
        ]
        return min(tiles, key=lambda tile: tile.cycles(outputs))

    @property
    def width(self) -> int:
        return self.vectors * lanes(self.dtype)

    def cycles(self, outputs: int) -> float:
        """For one input of one pixel: its multiply-adds, slowed a little by each load."""
        loads = (self.rows + self.vectors) / (self.rows * self.vectors)
        vectors = outputs * covered(outputs, self.width) / lanes(self.dtype)
        return vectors / tuning.MULTIPLY_ADDS_PER_CYCLE * (1 + loads**2 * tuning.LOAD_SLOWDOWN)


class Run(NamedTuple):
    """Inputs that lie together: `length` elements, from element `start` of the pixel at table entry `entry`."""

    entry: int
    start: int
    length: int


class Span(NamedTuple):
    entry: int  # bytes from the pixel's own entry in the table
    start: int  # bytes from the address found there
    nbytes: int


class Panel(NamedTuple):
    first_span: int
    stop_span: int
    weight_bytes: int
    target: int  # bytes from each pixel's target
    accumulates: bool


def plan_panels(tile: ProductTile, sums: Iterable[tuple[int, Iterable[Run]]], tables: Tables) -> List:
    """Panels for `sums`: each a target offset, and its runs of inputs."""
    size = tile.dtype.itemsize
    deepest = min(LONGEST_SUM, tuning.PANEL_BYTES // (tile.width * size))
    spans: list[Span] = []
    panels: list[Panel] = []
    for target, runs in sums:
        room, accumulates = 0, False
        for entry, first, length in runs:
            parts = ceil_div(length, deepest)
            for part in range(parts):
                start = part * length // parts
                count = (part + 1) * length // parts - start
                if count > room:
                    panels.append(Panel(len(spans), 0, 0, target, accumulates))
                    room, accumulates = deepest, True
                spans.append(Span(entry * WORD, (first + start) * size, count * size))
                room -= count
                panels[-1] = panels[-1]._replace(
                    stop_span=len(spans), weight_bytes=(deepest - room) * tile.width * size
                )
    base, pitch = tables.list(spans).address, size_of(Span)
    return tables.list([Panel(base + panel[0] * pitch, base + panel[1] * pitch, *panel[2:]) for panel in panels])


@routine
def product_routine(tile: ProductTile, skips_padding: bool) -> Multiply:
    dtype, rows, vectors = tile
    width = lanes(dtype)

    @unrolled
    def multiply_tile(
        entries: Value, targets: Value, first_span: Value, stop_span: Value, weights: Value,
        input_offset: Value, target_offset: Value, accumulates: Value, zero: Value,
    ) -> None:  # fmt: skip
        sums = [[Register(constant(0, dtype, width)) for _ in range(vectors)] for _ in range(rows)]
        weight_row = Register(weights)
        for span in loop(first_span, stop_span, size_of(Span)):
            pixels = [word(word(entries, row) + word(span, 0)) for row in range(rows)]
            start = word(span, 1) + input_offset
            nbytes = word(span, 2)
            if skips_padding:
                skipped = select(reduce(and_, (pixel.equals(zero) for pixel in pixels)), nbytes, nbytes.like(0))
                weight_row.value += skipped * tile.width
                nbytes -= skipped
            for offset in loop(start, start + nbytes, dtype.itemsize):
                w = [load(weight_row.value + vector * VECTOR_BYTES, dtype, width) for vector in range(vectors)]
                for pixel, row in zip(pixels, sums, strict=True):
                    x = splat(load(pixel + offset, dtype), width)
                    for weight, total in zip(w, row, strict=True):
                        total.value = multiply_add(x, weight, total.value)
                weight_row.value += vectors * VECTOR_BYTES
        starts = [word(targets, row) + target_offset for row in range(rows)]
        places = [(s + v * VECTOR_BYTES, row[v]) for s, row in zip(starts, sums, strict=True) for v in range(vectors)]
        with when(accumulates > 0):
            for address, total in places:
                total.value += load(address, dtype, width)
        for address, total in places:
            store(address, total.value)

    @unrolled
    def all_finite(weights: Value, nbytes: Value) -> Value:
        flaws = Register(constant(0, BOOL, width))
        for address in loop(weights, weights + nbytes, VECTOR_BYTES):
            vector = load(address, dtype, width)
            flaws.value |= (vector - vector).is_nan()
        return select(flaws.value.any() > 0, 0, weights.like(1))

    def multiply(
        panels: List, entries: int, targets: int, pixels: int, weights: int, inputs: int, outputs: int, zero: int
    ) -> None:
        for number in range(panels.length):
            panel = item(Panel, panels.address, number)
            # Zero times an infinite weight is NaN, so that product cannot be skipped.
            skippable = zero if skips_padding and all_finite(weights, panel.weight_bytes) else 0
            for first in range(0, pixels * WORD, rows * WORD):
                multiply_tile(
                    entries + first, targets + first, panel.first_span, panel.stop_span, weights,
                    inputs, outputs + panel.target, panel.accumulates, skippable,
                )  # fmt: skip
            weights += panel.weight_bytes

    return multiply
