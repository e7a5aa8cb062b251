"""The register tile under the depthwise and planar cores: a window sliding along a table of addresses.

Each loaded vector feeds every output of the tile that it lies under. The window comes as `Term`s: a few taps along the
sliding axis, for one input channel and one position on the other axes.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import accumulate, product
from math import log2
from typing import Any, NamedTuple, Protocol

import numpy as np

from convjit.backend.cpu.microkernels.epilogue import Epilogue
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.machine import LINE
from convjit.backend.cpu.runtime.memory import List, Tables
from convjit.backend.cpu.runtime.records import WORD, size_of
from convjit.backend.cpu.simd import (
    Register,
    Value,
    constant,
    convert,
    load,
    loop,
    multiply_add,
    prefetch,
    select,
    shuffle,
    splat,
    store,
    unrolled,
    when,
    word,
)
from convjit.backend.cpu.simd.reductions import join
from convjit.backend.cpu.simd.summation import Totals, longest_block
from convjit.problem import Reduction
from convjit.problem.dtypes import is_float, longest_chain


class Slide(Protocol):
    """`count` positions, whose entries lie `entry_pitch` apart, over `lane_bytes` of channels or pixels.

    `inputs` to `result_pitch` say what to prefetch. With channels in the lanes, a pitch of 0 says nothing, and the
    last two are an `Epilogue`.
    """

    def __call__(
        self, edges: int, blocks: int, entries: int, entry_pitch: int, weights: int, weights_pitch: int,
        target: int, position_pitch: int, output_pitch: int, count: int, lane_bytes: int,
        inputs: int, input_pitch: int, results: int, result_pitch: int, bias: int, slopes: int,
    ) -> None: ...  # fmt: skip


class Term(NamedTuple):
    entry: int  # bytes from the tile's own entry in the table
    start: int  # bytes from the addresses found there
    weights: int


class Section(NamedTuple):
    """Terms that one stretch of code serves: they have as many taps, and read the same input of each group."""

    taps: int
    group_input: int = 0


class SlideTile(NamedTuple):
    """All that the code of a tile depends on."""

    dtype: np.dtype
    reduction: Reduction
    skip_zeros: bool
    width: int  # lanes
    stride: int
    positions: int
    vectors: int = 1
    outputs: int = 1  # output channels, when pixels are in the lanes
    group: tuple[int, int] | None = None  # the inputs and outputs of a group, when channels are in the lanes
    prefetch: tuple[int, int] = (0, 0)  # the bytes of the coming input and of the result to fetch, per row of a tile
    along_row: bool = False  # for signals: the positions are the vectors of one row, and taps lie a vector apart
    sections: tuple[Section, ...] = ()
    in_blocks: bool = False
    compensated: bool = False
    activation: str | None = None  # with channels in the lanes
    is_masked: bool = False  # likewise, if there are fewer channels than lanes
    cell_dtype: np.dtype | None = None  # likewise, if cells are widened as they are read
    target_dtype: np.dtype | None = None  # and if sums are rounded as they are written
    divisor: int = 1  # that turns each sum into a mean


def plan_terms(tile: SlideTile, terms: Sequence[tuple[Section, Term]], tables: Tables) -> tuple[SlideTile, List]:
    """Complete `tile` for these terms, and list for each block of the sum where its sections begin and end."""
    sections = sorted({section for section, _ in terms})
    rounds = is_float(tile.dtype) and not tile.reduction.selects
    chain, taps = longest_chain(tile.dtype), sections[-1].taps
    in_blocks = rounds and sum(section.taps for section, _ in terms) > chain
    plain = longest_block(len(terms) * taps, chain, taps)
    per_block = (plain or chain - taps) // taps if in_blocks else len(terms)
    ordered: list[Term] = []
    edges = []
    for first in range(0, len(terms), per_block):
        block = terms[first : first + per_block]
        parts = [[term for kind, term in block if kind == section] for section in sections]
        edges.append(list(accumulate(map(len, parts), initial=len(ordered))))
        ordered += [term for part in parts for term in part]
    addresses = tables.list(ordered).address + np.array(edges) * size_of(Term)
    tile = tile._replace(sections=(*sections,), in_blocks=in_blocks, compensated=in_blocks and not plain)
    return tile, tables.list(addresses)


def load_grouped(
    address: Value, dtype: np.dtype, group: tuple[int, int], group_input: int, width: int, count: Value | None = None
) -> Value:
    """For each output channel of a vector, one of the input channels of its group. `count` is of the outputs."""
    inputs, outputs = group
    vector = load(address, dtype, width // outputs * inputs, count and count // outputs * inputs)
    return vector if group == (1, 1) else shuffle([vector], [n // outputs * inputs + group_input for n in range(width)])


@routine
def slide_routine(tile: SlideTile) -> Slide:
    # What is left of a row of pixels gets narrow tiles, if those do less work than a last whole one.
    narrow = tile._replace(positions=1) if tile.along_row else tile._replace(vectors=1)
    whole_tile, narrow_tile = _unrolled_tile(tile), _unrolled_tile(narrow)
    vector_bytes = tile.width * tile.dtype.itemsize
    tile_bytes = tile.vectors * vector_bytes * (tile.positions if tile.along_row else 1)
    has_narrow, (input_bytes, result_bytes) = narrow != tile, tile.prefetch
    rows = 1 if tile.along_row else tile.positions
    is_grouped, (group_inputs, group_outputs) = bool(tile.group), tile.group or (1, 1)
    cell_shift, target_shift = (
        int(log2(tile.dtype.itemsize / (dtype or tile.dtype).itemsize))
        for dtype in (tile.cell_dtype, tile.target_dtype)
    )

    @unrolled
    def prefetch_rows(inputs: Value, input_pitch: Value, results: Value, result_pitch: Value) -> None:
        for row in range(rows):
            for line in range(0, input_bytes, LINE):
                prefetch(inputs + input_pitch * row + line)
            for line in range(0, result_bytes, LINE):
                prefetch(results + result_pitch * row + line + 2 * result_bytes, to_write=True)

    def slide(
        edges: int, blocks: int, entries: int, entry_pitch: int, weights: int, weights_pitch: int,
        target: int, position_pitch: int, output_pitch: int, count: int, lane_bytes: int,
        inputs: int, input_pitch: int, results: int, result_pitch: int, bias: int, slopes: int,
    ) -> None:  # fmt: skip
        # The last tile steps back rather than overhang.
        stop = lane_bytes
        if has_narrow:
            stop = lane_bytes - tile_bytes // 2 if lane_bytes >= tile_bytes else 0
        while count > 0:
            first = number = 0
            while first < stop:
                offset = max(min(first, lane_bytes - tile_bytes), 0)
                start = offset * group_inputs // group_outputs >> cell_shift
                if result_pitch or not is_grouped:
                    prefetch_rows(
                        inputs + number * input_bytes, input_pitch, results + number * result_bytes, result_pitch
                    )
                whole_tile(
                    edges, blocks, entries, start, weights + number * weights_pitch, target + (offset >> target_shift),
                    position_pitch, output_pitch, count, lane_bytes, bias + offset if bias else 0, slopes + offset,
                )  # fmt: skip
                first, number = first + tile_bytes, number + 1
            while has_narrow and first < lane_bytes:
                offset = max(min(first, lane_bytes - vector_bytes), 0)
                narrow_tile(
                    edges, blocks, entries, offset, weights, target + offset, position_pitch, output_pitch, count,
                    lane_bytes, 0, 0,
                )  # fmt: skip
                first += vector_bytes
            entries, target, count = entries + rows * entry_pitch, target + rows * position_pitch, count - rows
            inputs, results = inputs + rows * input_pitch, results + rows * result_pitch

    return slide


def _unrolled_tile(tile: SlideTile) -> Callable[..., int]:
    dtype, reduction, width, stride, group = tile.dtype, tile.reduction, tile.width, tile.stride, tile.group
    positions, vectors, outputs, along_row = tile.positions, tile.vectors, tile.outputs, tile.along_row
    vector_bytes = width * dtype.itemsize
    cells = list(product(range(positions), range(vectors), range(outputs)))
    tap_bytes = stride * dtype.itemsize * (width if group else outputs) * (width if along_row else 1)

    def new_sums() -> dict:
        return {cell: Register(constant(reduction.identity(dtype), dtype, width)) for cell in cells}

    def load_weight(weights: Value, tap: int, output: int) -> Value:
        address = weights + tap * tap_bytes + output * dtype.itemsize
        return load(address, dtype, width) if group else splat(load(address, dtype), width)

    def combine(total: Value, x: Value, weight: Callable[[], Value]) -> Value:
        updated = multiply_add(x, weight(), total) if reduction is Reduction.MULTIPLY else join(reduction, total, x)
        return select(weight().equals(0), total, updated) if tile.skip_zeros else updated

    def add_term(
        sums: dict, section: Section, entries: Value, start: Value, weights: Value, channels: Value | None
    ) -> None:
        weight = cache(partial(load_weight, weights))
        for cell in range(positions + section.taps - 1):
            row = start + (word(entries) + cell * vector_bytes if along_row else word(entries, cell * stride))
            for vector in range(vectors):
                address = row + vector * vector_bytes
                if group:
                    x = load_grouped(address, tile.cell_dtype or dtype, group, section.group_input, width, channels)
                    x = convert(x, dtype)
                else:
                    x = load(address, dtype, width)
                for position in range(max(cell - section.taps + 1, 0), min(cell + 1, positions)):
                    for output in range(outputs):
                        total = sums[position, vector, output]
                        total.value = combine(total.value, x, partial(weight, cell - position, output))

    def add_block(
        sums: dict, edges: Value, entries: Value, start: Value, weights: Value, channels: Value | None
    ) -> None:
        for number, section in enumerate(tile.sections):
            for term in loop(word(edges, number), word(edges, number + 1), size_of(Term)):
                # A lone sum would wait for each tap, so the taps of a term are added up apart.
                # With pixels in the lanes, narrow and whole tiles must agree, since the threads decide which is used.
                parts = new_sums() if group and len(cells) == 1 and section.taps > 1 else sums
                add_term(
                    parts, section, entries + word(term, 0), start + word(term, 1), weights + word(term, 2), channels
                )
                if parts is not sums:
                    sums[cells[0]].value = join(reduction, sums[cells[0]].value, parts[cells[0]].value)

    def add_blocks(sums: dict, edges: Value, blocks: Value, *arguments: Any) -> None:
        totals = Totals([*sums.values()], tile.compensated)
        totals.clear()
        for block in loop(0, blocks):
            with when(block > 0):
                totals.carry()
            add_block(sums, edges + block * ((len(tile.sections) + 1) * WORD), *arguments)
        totals.settle()

    @unrolled
    def slide_tile(
        edges: Value, blocks: Value, entries: Value, start: Value, weights: Value,
        target: Value, position_pitch: Value, output_pitch: Value, count: Value, lane_bytes: Value,
        bias: Value, slopes: Value,
    ) -> None:  # fmt: skip
        sums = new_sums()
        channels = lane_bytes // dtype.itemsize if tile.is_masked else None
        if tile.in_blocks:
            add_blocks(sums, edges, blocks, entries, start, weights, channels)
        else:
            add_block(sums, edges, entries, start, weights, channels)
        for total in sums.values() if tile.divisor > 1 else ():
            total.value /= tile.divisor
        if group:
            epilogue = Epilogue(bias, slopes)
            epilogue.add_bias([[total] for total in sums.values()])
            for total in sums.values():
                total.value = epilogue.activated(tile.activation, total.value, 0)
        for position in range(positions):
            row = target + (position * vector_bytes if along_row else position_pitch * position)
            with when(count > (0 if along_row else position)):
                for _, vector, output in cells[: vectors * outputs]:
                    result = convert(sums[position, vector, output].value, tile.target_dtype or dtype)
                    store(row + output_pitch * output + vector * vector_bytes, result, channels)

    return slide_tile
