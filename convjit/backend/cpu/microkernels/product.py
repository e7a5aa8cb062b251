"""The matrix product under the direct and Winograd cores: a register tile of pixels by output channels.

Each pixel is an entry of an address table. A `Span` says where, from that entry, to find a run of the pixel's inputs,
and a `Panel` is the spans whose weights are used on all the pixels before the next are touched. Panels are
shallow enough to keep the error bound; only in a very long sum are they deeper, and added up in blocks.
"""

from collections.abc import Iterable, Sequence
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
    prefetch,
    select,
    splat,
    store,
    unrolled,
    when,
    word,
)
from convjit.backend.cpu.simd.summation import Totals, longest_block
from convjit.backend.cpu.simd.value import BOOL
from convjit.counts import ceil_div, covered
from convjit.problem.dtypes import is_float, longest_chain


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
    starts_block: bool  # other than the panel's first


class Panel(NamedTuple):
    first_span: int
    stop_span: int
    weight_bytes: int
    target: int  # bytes from each pixel's target
    accumulates: bool
    in_blocks: bool


def plan_panels(tile: ProductTile, sums: Iterable[tuple[int, Sequence[Run]]], tables: Tables, chain: int = 0) -> List:
    """Panels for `sums`: each a target offset, and its runs of inputs. The caller adds `chain` roundings."""
    size = tile.dtype.itemsize
    spans: list[Span] = []
    panels: list[Panel] = []
    for target, runs in sums:
        for number, blocks in enumerate(_cut_sum(tile, runs, longest_chain(tile.dtype) - chain)):
            first = len(spans)
            spans += [
                Span(entry * WORD, start * size, length * size, index == 0 and block is not blocks[0])
                for block in blocks
                for index, (entry, start, length) in enumerate(block)
            ]
            weight_bytes = sum(span.nbytes for span in spans[first:]) * tile.width
            panels.append(Panel(first, len(spans), weight_bytes, target, number > 0, len(blocks) > 1))
    base, pitch = tables.list(spans).address, size_of(Span)
    return tables.list([Panel(base + panel[0] * pitch, base + panel[1] * pitch, *panel[2:]) for panel in panels])


def _cut_sum(tile: ProductTile, runs: Sequence[Run], chain: int) -> list[list[list[Run]]]:
    """A sum as panels of blocks of runs. A block's terms and the panels together make at most `chain` additions."""
    terms, deepest = sum(run.length for run in runs), tuning.PANEL_BYTES // (tile.width * tile.dtype.itemsize)
    depth = min(longest_block(terms, chain) or 1, deepest) if is_float(tile.dtype) else deepest
    if not is_float(tile.dtype) or depth + ceil_div(terms, depth) - 1 <= chain:
        return [[block] for block in _cut_runs(runs, ceil_div(terms, depth))]
    depth = min(chain * 3 // 4, deepest)
    blocks = _cut_runs(runs, ceil_div(terms, depth))
    together = max(deepest // depth, ceil_div(len(blocks), chain // 4))
    return [blocks[first : first + together] for first in range(0, len(blocks), together)]


def _cut_runs(runs: Sequence[Run], count: int) -> list[list[Run]]:
    """At most `count` blocks of equally many inputs, but for the last."""
    depth, room = ceil_div(sum(run.length for run in runs), count), 0
    blocks: list[list[Run]] = []
    for entry, start, length in runs:
        while length:
            if not room:
                blocks.append([])
                room = depth
            taken = min(length, room)
            blocks[-1].append(Run(entry, start, taken))
            start, length, room = start + taken, length - taken, room - taken
    return blocks


@routine
def product_routine(tile: ProductTile, skips_padding: bool) -> Multiply:
    dtype, rows, vectors = tile
    width = lanes(dtype)

    @unrolled
    def multiply_tile(
        entries: Value, targets: Value, first_span: Value, stop_span: Value, weights: Value,
        input_offset: Value, target_offset: Value, accumulates: Value, in_blocks: Value, zero: Value, upcoming: Value,
    ) -> None:  # fmt: skip
        sums = [[Register(constant(0, dtype, width)) for _ in range(vectors)] for _ in range(rows)]
        weight_row = Register(weights)
        totals = Totals([total for row in sums for total in row], compensated=True) if is_float(dtype) else None
        if totals:
            with when(in_blocks > 0):
                totals.clear()
        for span in loop(first_span, stop_span, size_of(Span)):
            if totals:
                with when(word(span, 3) > 0):
                    totals.carry()
            pixels = [word(word(entries, row) + word(span, 0)) for row in range(rows)]
            start = word(span, 1) + input_offset
            nbytes = word(span, 2)
            if skips_padding:
                skipped = select(reduce(and_, (pixel.equals(zero) for pixel in pixels)), nbytes, nbytes.like(0))
                weight_row.value += skipped * tile.width
                nbytes -= skipped
            # Each of the first tiles fetches its share of the next panel's weights, half a line for each input.
            ahead = upcoming + (weight_row.value - weights) // (2 * vectors) - start * 8
            for offset in loop(start, start + nbytes, dtype.itemsize):
                w = [load(weight_row.value + vector * VECTOR_BYTES, dtype, width) for vector in range(vectors)]
                for pixel, row in zip(pixels, sums, strict=True):
                    x = splat(load(pixel + offset, dtype), width)
                    for weight, total in zip(w, row, strict=True):
                        total.value = multiply_add(x, weight, total.value)
                weight_row.value += vectors * VECTOR_BYTES
                if vectors >= tuning.PREFETCHING_VECTORS:
                    prefetch(ahead + offset * 8, level=2)
        if totals:
            with when(in_blocks > 0):
                totals.settle()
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
            upcoming, share = weights + panel.weight_bytes, panel.weight_bytes // (2 * vectors)
            for first in range(0, pixels * WORD, rows * WORD):
                multiply_tile(
                    entries + first, targets + first, panel.first_span, panel.stop_span, weights,
                    inputs, outputs + panel.target, panel.accumulates, panel.in_blocks, skippable, upcoming,
                )  # fmt: skip
                upcoming = min(upcoming + share, weights + 2 * panel.weight_bytes - share)
            weights += panel.weight_bytes

    return multiply
