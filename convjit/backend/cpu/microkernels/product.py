"""The matrix product under the direct and Winograd cores: a register tile of pixels by output channels.

Each pixel is an entry of an address table. A `Span` says where, from that entry, to find a run of the pixel's inputs,
and a `Panel` is the spans whose weights are used on all the pixels before the next are touched. Panels are
shallow enough to keep the error bound; only in a very long sum are they deeper, and added up in blocks.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from operator import and_
from typing import Any, NamedTuple, Protocol

import numpy as np

from convjit.backend.cpu import tuning
from convjit.backend.cpu.microkernels.epilogue import Epilogue
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.machine import REGISTERS, VECTOR_BYTES, lanes
from convjit.backend.cpu.runtime.memory import List, Tables, address
from convjit.backend.cpu.runtime.records import WORD, item, offset_of, size_of
from convjit.backend.cpu.simd import (
    Register,
    Value,
    constant,
    convert,
    either,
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
from convjit.problem.dtypes import INT32, is_float, longest_chain


class Ending(NamedTuple):
    """How a block's sums reach their targets."""

    partials: int  # in each thread's scratch: a row of the tile for each pixel, for the sums between panels
    bias: int = 0  # these two are at the block's first channel
    slopes: int = 0
    has_residual: bool = False
    to_residual: int = 0  # bytes from each target
    first_lane: int = 0  # the lanes to write, if `stop_lane` is not 0
    stop_lane: int = 0


class Multiply(Protocol):
    """`entries` and `targets` are filled up to whole tiles. `inputs` and `outputs` are added to their addresses."""

    def __call__(
        self, panels: List, entries: int, targets: int, pixels: int, weights: int, inputs: int, outputs: int, zero: int,
        ending: Ending, scratch: int,
    ) -> None: ...  # fmt: skip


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

    @property
    def tail(self) -> "ProductTile":
        """For the last few pixels."""
        return self._replace(rows=max(self.rows // tuning.TAILS_PER_TILE, 1))

    def partial_bytes(self, pixels: int) -> int:
        return (pixels + self.rows) * self.vectors * VECTOR_BYTES

    def cycles(self, outputs: int) -> float:
        """For one input of one pixel: its multiply-adds, slowed a little by each load."""
        loads = (self.rows + self.vectors) / (self.rows * self.vectors)
        vectors = outputs * covered(outputs, self.width) / lanes(self.dtype)
        return vectors / tuning.MULTIPLY_ADDS_PER_CYCLE * (1 + loads**2 * tuning.LOAD_SLOWDOWN)


class InputRun(NamedTuple):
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
    is_last: bool  # of its sum
    in_blocks: bool


def plan_panels(
    tile: ProductTile, sums: Iterable[tuple[int, Sequence[InputRun]]], tables: Tables, chain: int = 0
) -> List:
    """Panels for `sums`: each a target offset, and its runs of inputs. The caller adds `chain` roundings."""
    size = tile.dtype.itemsize
    spans: list[Span] = []
    panels: list[Panel] = []
    for target, runs in sums:
        cut = _cut_sum(tile, runs, longest_chain(tile.dtype) - chain)
        for number, blocks in enumerate(cut):
            first = len(spans)
            spans += [
                Span(entry * WORD, start * size, length * size, index == 0 and block is not blocks[0])
                for block in blocks
                for index, (entry, start, length) in enumerate(block)
            ]
            weight_bytes = sum(span.nbytes for span in spans[first:]) * tile.width
            panels.append(
                Panel(first, len(spans), weight_bytes, target, number > 0, blocks is cut[-1], len(blocks) > 1)
            )
    base, pitch = tables.list(spans).address, size_of(Span)
    return tables.list([Panel(base + panel[0] * pitch, base + panel[1] * pitch, *panel[2:]) for panel in panels])


def _cut_sum(tile: ProductTile, runs: Sequence[InputRun], chain: int) -> list[list[list[InputRun]]]:
    """A sum as panels of blocks of runs. A block's terms and the panels together make at most `chain` additions."""
    terms, deepest = sum(run.length for run in runs), tuning.PANEL_BYTES // (tile.width * tile.dtype.itemsize)
    depth = min(longest_block(terms, chain) or 1, deepest) if is_float(tile.dtype) else deepest
    if not is_float(tile.dtype) or depth + ceil_div(terms, depth) - 1 <= chain:
        return [[block] for block in _cut_runs(runs, ceil_div(terms, depth))]
    depth = min(chain * 3 // 4, deepest)
    blocks = _cut_runs(runs, ceil_div(terms, depth))
    together = max(deepest // depth, ceil_div(len(blocks), chain // 4))
    return [blocks[first : first + together] for first in range(0, len(blocks), together)]


def _cut_runs(runs: Sequence[InputRun], count: int) -> list[list[InputRun]]:
    """At most `count` blocks of equally many inputs, but for the last."""
    depth, room = ceil_div(sum(run.length for run in runs), count), 0
    blocks: list[list[InputRun]] = []
    for entry, start, length in runs:
        while length:
            if not room:
                blocks.append([])
                room = depth
            taken = min(length, room)
            blocks[-1].append(InputRun(entry, start, taken))
            start, length, room = start + taken, length - taken, room - taken
    return blocks


def _fields(kind: Any, start: Value) -> list[Value]:
    return [word(start + offset_of(kind, name)) for name in kind._fields]


def _end_sums(sums: list[list[Register]], targets: list[Value], ending: Value, activation: str | None) -> None:
    """Every residual is read before any result is written, since a pixel may stand in a tile twice."""
    _, bias, slopes, has_residual, to_residual, first_lane, stop_lane = _fields(Ending, ending)
    epilogue, dtype, width = Epilogue(bias, slopes), sums[0][0].value.dtype, lanes(sums[0][0].value.dtype)
    places = [
        (t + v * VECTOR_BYTES, v, total) for t, row in zip(targets, sums, strict=True) for v, total in enumerate(row)
    ]
    epilogue.add_bias(sums)
    with when(has_residual > 0), either(stop_lane > 0) as (some, every):
        with some:
            for target, vector, total in places:
                total.value += load(target + to_residual, dtype, width, stop_lane - vector * width)
        with every:
            for target, _, total in places:
                total.value += load(target + to_residual, dtype, width)
    for _, vector, total in places:
        total.value = epilogue.activated(activation, total.value, vector)
    with either(stop_lane > 0) as (some, every):
        with some:
            first, stop = (splat(convert(lane, INT32), width) for lane in (first_lane, stop_lane))
            for target, vector, total in places:
                numbers = constant([*range(vector * width, (vector + 1) * width)], INT32, width)
                store(target, total.value, mask=(numbers >= first) & (numbers < stop))
        with every:
            for target, _, total in places:
                store(target, total.value)


def _unrolled_tile(tile: ProductTile, skips_padding: bool, activation: str | None) -> Callable[..., None]:
    dtype, rows, vectors = tile
    width = lanes(dtype)

    @unrolled
    def multiply_tile(
        panel: Value, entries: Value, targets: Value, weights: Value, input_offset: Value, target_offset: Value,
        zero: Value, upcoming: Value, ending: Value, partials: Value,
    ) -> None:  # fmt: skip
        first_span, stop_span, _, _, accumulates, is_last, in_blocks = _fields(Panel, panel)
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
        places = [
            (partials + n * VECTOR_BYTES, total) for n, total in enumerate(total for row in sums for total in row)
        ]
        with when(accumulates > 0):
            for partial, total in places:
                total.value += load(partial, dtype, width)
        with either(is_last > 0) as (then, otherwise):
            with then:
                _end_sums(sums, [word(targets, row) + target_offset for row in range(rows)], ending, activation)
            with otherwise:
                for partial, total in places:
                    store(partial, total.value)

    return multiply_tile


@routine
def product_routine(tile: ProductTile, skips_padding: bool, activation: str | None) -> Multiply:
    dtype, rows, vectors = tile
    whole_tile, tail_tile = (_unrolled_tile(shape, skips_padding, activation) for shape in (tile, tile.tail))
    width, tail_rows = lanes(dtype), tile.tail.rows

    @unrolled
    def all_finite(weights: Value, nbytes: Value) -> Value:
        flaws = Register(constant(0, BOOL, width))
        for start in loop(weights, weights + nbytes, VECTOR_BYTES):
            vector = load(start, dtype, width)
            flaws.value |= (vector - vector).is_nan()
        return select(flaws.value.any() > 0, 0, weights.like(1))

    def multiply(
        panels: List, entries: int, targets: int, pixels: int, weights: int, inputs: int, outputs: int, zero: int,
        ending: Ending, scratch: int,
    ) -> None:  # fmt: skip
        for number in range(panels.length):
            panel = item(Panel, panels.address, number)
            # Zero times an infinite weight is NaN, so that product cannot be skipped.
            skippable = zero if skips_padding and all_finite(weights, panel.weight_bytes) else 0
            upcoming, share = weights + panel.weight_bytes, panel.weight_bytes // (2 * vectors)
            first = 0
            while first < pixels:
                arguments = (
                    address(panel), entries + first * WORD, targets + first * WORD, weights, inputs,
                    outputs + panel.target, skippable, upcoming, address(ending),
                    scratch + ending.partials + first * vectors * VECTOR_BYTES,
                )  # fmt: skip
                if pixels - first > 2 * tail_rows:
                    whole_tile(*arguments)
                    first += rows
                else:
                    tail_tile(*arguments)
                    first += tail_rows
                upcoming = min(upcoming + share, weights + 2 * panel.weight_bytes - share)
            weights += panel.weight_bytes

    return multiply
