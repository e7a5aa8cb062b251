"""The matrix product under the direct and Winograd cores: a register tile of pixels by output channels.

Each pixel is an entry of an address table. A `Span` says where, from that entry, to find a run of the pixel's inputs,
and a `Panel` is the spans whose weights are used on all the pixels before the next are touched. Panels are
shallow enough to keep the error bound; only in a very long sum are they deeper, and added up in blocks.
A tile's `Dot` has the types, and says how many inputs make the bundle that one multiplication takes.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import reduce
from operator import and_
from typing import NamedTuple, Protocol

import numpy as np

from convjit.backend.cpu import tuning
from convjit.backend.cpu.microkernels.dots import Dot
from convjit.backend.cpu.microkernels.epilogue import Ending, EndTypes, end_sums
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.machine import LINE, REGISTERS, VECTOR_BYTES, lanes
from convjit.backend.cpu.runtime.memory import List, Tables, address, stack_bytes
from convjit.backend.cpu.runtime.records import WORD, item, size_of
from convjit.backend.cpu.simd import (
    Register,
    Value,
    constant,
    either,
    load,
    loop,
    prefetch,
    select,
    store,
    unrolled,
    when,
    word,
)
from convjit.backend.cpu.simd.summation import Totals, longest_block
from convjit.backend.cpu.simd.value import BOOL, fields_at
from convjit.counts import ceil_div, covered, round_up
from convjit.problem.dtypes import longest_chain


class Multiply(Protocol):
    """`entries` and `targets` are filled up to whole tiles. `inputs` and `outputs` are added to their addresses."""

    def __call__(
        self, panels: List, entries: int, targets: int, pixels: int, weights: int, inputs: int, outputs: int, zero: int,
        ending: Ending, scratch: int,
    ) -> None: ...  # fmt: skip


class ProductTile(NamedTuple):
    dot: Dot
    rows: int
    vectors: int

    @classmethod
    def for_outputs(cls, types: np.dtype | Dot, outputs: int) -> "ProductTile":
        dot = types if isinstance(types, Dot) else Dot.plain(types)
        registers = REGISTERS - 1 - dot.shifts - (dot.parts > 1)  # each of these needs a constant
        narrow_rows = tuning.MOST_NARROW_ROWS if dot.bundle == 1 else tuning.MOST_NARROW_DOT_ROWS
        tiles = [
            cls(dot, min(rows, narrow_rows if vectors == 1 else tuning.PRODUCT_ROWS[-1]), vectors)
            for vectors in tuning.PRODUCT_VECTORS
            if (rows := registers // (vectors * dot.parts) - 1) >= tuning.PRODUCT_ROWS[0]
        ]
        return min(tiles, key=lambda tile: tile.cycles(outputs))

    @property
    def dtype(self) -> np.dtype:
        return self.dot.accumulator

    @property
    def width(self) -> int:
        return self.vectors * lanes(self.dtype)

    @property
    def tail(self) -> "ProductTile":
        """For the last few pixels."""
        return self._replace(rows=max(self.rows // tuning.TAILS_PER_TILE, 1))

    def partial_bytes(self, pixels: int) -> int:
        return (pixels + self.rows) * self.width * self.dot.total.itemsize

    def cycles(self, outputs: int) -> float:
        """For one bundle of one pixel: its multiply-adds, slowed a little by each load."""
        loads = (self.rows + self.vectors) / (self.rows * self.vectors * self.dot.parts)
        vectors = outputs * covered(outputs, self.width) / lanes(self.dtype) * self.dot.parts
        return vectors / tuning.MULTIPLY_ADDS_PER_CYCLE * (1 + loads**2 * tuning.LOAD_SLOWDOWN)


class InputRun(NamedTuple):
    """Inputs that lie together: `length` elements, from element `start` of the pixel at table entry `entry`.

    A last bundle that is not full has zeros for the weights that it lacks, and memory that can be read for its inputs.
    """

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
    fetches_inputs: bool  # of a coming tile, under the first span
    fetches_targets: bool


def plan_panels(
    tile: ProductTile,
    sums: Iterable[tuple[int, Sequence[InputRun]]],
    tables: Tables,
    chain: int = 0,
    fetches: tuple[bool, bool] = (False, False),
) -> List:
    """Panels for `sums`: each a target offset, and its runs of inputs. The caller adds `chain` roundings.

    `fetches` says whether to prefetch the inputs, and the targets.
    """
    size, lane = tile.dot.staged.itemsize, tile.dtype.itemsize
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
            weight_bytes = sum(round_up(span.nbytes, lane) for span in spans[first:]) * tile.width
            is_last, prefetches = blocks is cut[-1], (fetches[0], fetches[1] and blocks is cut[-1])
            panels.append(
                Panel(first, len(spans), weight_bytes, target, number > 0, is_last, len(blocks) > 1, *prefetches)
            )
    base, pitch = tables.list(spans).address, size_of(Span)
    return tables.list([Panel(base + panel[0] * pitch, base + panel[1] * pitch, *panel[2:]) for panel in panels])


def _cut_sum(tile: ProductTile, runs: Sequence[InputRun], chain: int) -> list[list[list[InputRun]]]:
    """A sum as panels of blocks of runs. A block's terms and the panels together make at most `chain` additions."""
    bundle = tile.dot.bundle
    bundles, counts_roundings = sum(ceil_div(run.length, bundle) for run in runs), tile.dot.counts_roundings
    deepest = int(min(tuning.PANEL_BYTES // (tile.vectors * VECTOR_BYTES), tile.dot.most_terms / bundle))
    depth = min(longest_block(bundles, chain) or 1, deepest) if counts_roundings else deepest
    if not counts_roundings or depth + ceil_div(bundles, depth) - 1 <= chain:
        return [[block] for block in _cut_runs(runs, ceil_div(bundles, depth), bundle)]
    depth = min(chain * 3 // 4, deepest)
    blocks = _cut_runs(runs, ceil_div(bundles, depth), bundle)
    together = max(deepest // depth, ceil_div(len(blocks), chain // 4))
    return [blocks[first : first + together] for first in range(0, len(blocks), together)]


def _cut_runs(runs: Sequence[InputRun], count: int, bundle: int) -> list[list[InputRun]]:
    """At most `count` blocks of equally many bundles, but for the last."""
    depth, room = ceil_div(sum(ceil_div(run.length, bundle) for run in runs), count) * bundle, 0
    blocks: list[list[InputRun]] = []
    for entry, start, length in runs:
        while length:
            if not room:
                blocks.append([])
                room = depth
            taken = min(length, room)
            blocks[-1].append(InputRun(entry, start, taken))
            start, length, room = start + taken, length - taken, room - round_up(taken, bundle)
    return blocks


def _load_row(tile: ProductTile, address: Value) -> list[Value]:
    """The weights of one bundle: one for each accumulator of a pixel."""
    return [part for vector in range(tile.vectors) for part in tile.dot.load_weights(address + vector * VECTOR_BYTES)]


def _unrolled_tile(
    tile: ProductTile, skips_padding: bool, activation: str | None, types: EndTypes, has_odd_runs: bool
) -> Callable[..., None]:
    dot, rows, vectors = tile
    dtype, width = tile.dtype, lanes(tile.dtype)

    def end_rows(totals: list[list[Value]], targets: list[Value], ending: Ending) -> None:
        if types.sum.itemsize == dtype.itemsize:
            return end_sums(totals, targets, ending, dot, types, activation)
        # Widened together, the sums would not fit the registers. A pixel that only fills the tile is left out.
        for row, target in enumerate(targets):
            with when(~target.equals(targets[row - 1])) if row else nullcontext():
                end_sums([totals[row]], [target], ending, dot, types, activation)
        return None

    @unrolled
    def multiply_tile(
        panel: Value, entries: Value, targets: Value, weights: Value, input_offset: Value, target_offset: Value,
        zero: Value, upcoming: Value, ending: Value, partials: Value, origins: Value,
    ) -> None:  # fmt: skip
        first_span, stop_span, _, _, accumulates, is_last, in_blocks, *_ = fields_at(Panel, panel)
        starts = [
            load(origins + number * VECTOR_BYTES, dtype, width) if dot.shifts else constant(0, dtype, width)
            for number in range(vectors * dot.parts)
        ]
        sums, weight_row = [[*map(Register, starts)] for _ in range(rows)], Register(weights)

        def add_bundle(pixels: list[Value], offset: Value, only_first: bool = False) -> None:
            w = _load_row(tile, weight_row.value)
            for pixel, row in zip(pixels, sums, strict=True):
                x = dot.load_cells(pixel + offset, only_first)
                for weight, total in zip(w, row, strict=True):
                    total.value = dot.add(x, weight, total.value)
            weight_row.value += vectors * VECTOR_BYTES

        blocks = Totals([total for row in sums for total in row], compensated=True) if dot.counts_roundings else None
        if blocks:
            with when(in_blocks > 0):
                blocks.clear()
        for span in loop(first_span, stop_span, size_of(Span)):
            if blocks:
                with when(word(span, 3) > 0):
                    blocks.carry()
            pixels = [word(word(entries, row) + word(span, 0)) for row in range(rows)]
            start = word(span, 1) + input_offset
            nbytes = word(span, 2)
            if skips_padding:
                skipped = select(reduce(and_, (pixel.equals(zero) for pixel in pixels)), nbytes, nbytes.like(0))
                weight_row.value += skipped * tile.width
                nbytes -= skipped
            # Each of the first tiles fetches its share of the next panel's weights, half a line for each bundle.
            ahead = upcoming + (weight_row.value - weights) // (2 * vectors) - start * 8
            stop = start + (nbytes & -dtype.itemsize if has_odd_runs else nbytes)
            for offset in loop(start, stop, dtype.itemsize):
                add_bundle(pixels, offset)
                if vectors >= tuning.PREFETCHING_VECTORS:
                    prefetch(ahead + offset * 8, level=2)
            if has_odd_runs:  # the cell after the run may be a NaN, which a zero weight would not cancel
                with when(stop < start + nbytes):
                    add_bundle(pixels, stop, only_first=True)
        if blocks:
            with when(in_blocks > 0):
                blocks.settle()
        totals = [
            [Register(dot.join([part.value for part in row[v * dot.parts :][: dot.parts]])) for v in range(vectors)]
            for row in sums
        ]
        places = [
            (partials + n * width * dot.total.itemsize, total) for n, total in enumerate(itertools.chain(*totals))
        ]
        with when(accumulates > 0):
            for partial, total in places:
                total.value += load(partial, dot.total, width)
        with either(is_last > 0) as (then, otherwise):
            with then:
                addresses = [word(targets, row) + target_offset for row in range(rows)]
                values = [[total.value for total in row] for row in totals]
                end_rows(values, addresses, fields_at(Ending, ending))
            with otherwise:
                for partial, total in places:
                    store(partial, total.value)

    return multiply_tile


def product_routine(
    tile: ProductTile,
    skips_padding: bool,
    activation: str | None,
    types: EndTypes | None = None,
    has_odd_runs: bool = False,
) -> Multiply:
    """Without `types`, targets take the totals as they are. Only floats need to say that a run ends within a bundle."""
    types = types or EndTypes(tile.dot.total, tile.dot.total)
    return _product_routine(tile, skips_padding, activation, types, has_odd_runs)


@routine
def _product_routine(
    tile: ProductTile, skips_padding: bool, activation: str | None, types: EndTypes, has_odd_runs: bool
) -> Multiply:
    dot, rows, vectors = tile
    whole_tile, tail_tile = (
        _unrolled_tile(shape, skips_padding, activation, types, has_odd_runs) for shape in (tile, tile.tail)
    )
    dtype, width, tail_rows = tile.dtype, lanes(tile.dtype), tile.tail.rows
    ahead = tuning.TILES_AHEAD * rows
    new_origins, partial_bytes = stack_bytes(vectors * dot.parts * VECTOR_BYTES), tile.width * dot.total.itemsize
    shifts, target_bytes = dot.shifts, tile.width * types.target.itemsize

    @unrolled
    def all_finite(weights: Value, nbytes: Value) -> Value:
        flaws, zeros = Register(constant(0, BOOL, width)), constant(0, dtype, width)
        for start in loop(weights, weights + nbytes, VECTOR_BYTES):
            flaws.value |= dot.add(dot.as_factor(zeros), dot.load_weights(start)[0], zeros).is_nan()
        return select(flaws.value.any() > 0, 0, weights.like(1))

    @unrolled
    def put_origins(weights: Value, nbytes: Value, origins: Value) -> None:
        sums = [Register(constant(0, dtype, width)) for _ in range(vectors * dot.parts)]
        for start in loop(weights, weights + nbytes, vectors * VECTOR_BYTES):
            for weight, total in zip(_load_row(tile, start), sums, strict=True):
                total.value += dot.origin([weight])
        for number, total in enumerate(sums):
            store(origins + number * VECTOR_BYTES, total.value)

    @unrolled
    def fetch_inputs(span: Value, entries: Value, offset: Value) -> None:
        entry, start, nbytes, _ = fields_at(Span, span)
        pixels = [word(word(entries, row) + entry) + start + offset for row in range(rows)]
        for line in loop(0, nbytes, LINE):
            for pixel in pixels:
                prefetch(pixel + line)

    @unrolled
    def fetch_targets(targets: Value, offset: Value) -> None:
        for row, line in itertools.product(range(rows), range(0, target_bytes, LINE)):
            prefetch(word(targets, row) + offset + line, to_write=True)

    def multiply(
        panels: List, entries: int, targets: int, pixels: int, weights: int, inputs: int, outputs: int, zero: int,
        ending: Ending, scratch: int,
    ) -> None:  # fmt: skip
        origins = new_origins()
        for number in range(panels.length):
            panel = item(Panel, panels.address, number)
            if shifts:
                put_origins(weights, panel.weight_bytes, origins)
            # Zero times an infinite weight is NaN, so that product cannot be skipped.
            skippable = zero if skips_padding and all_finite(weights, panel.weight_bytes) else 0
            upcoming, share = weights + panel.weight_bytes, panel.weight_bytes // (2 * vectors)
            first = 0
            while first < pixels:
                coming = first + ahead
                if panel.fetches_inputs and coming < pixels:
                    fetch_inputs(panel.first_span, entries + coming * WORD, inputs)
                if panel.fetches_targets and coming < pixels:
                    fetch_targets(targets + coming * WORD, outputs)
                arguments = (
                    address(panel), entries + first * WORD, targets + first * WORD, weights, inputs,
                    outputs + panel.target, skippable, upcoming, address(ending),
                    scratch + ending.partials + first * partial_bytes, origins,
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
