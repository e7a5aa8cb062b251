"""The depthwise weight gradient: several groups to a vector, and x and dy read in place where their layout allows.

A tile keeps a few pixels of a row of dy in registers, and takes the window a piece of a row at a time, so each cell
that it loads serves every tap of the piece. Its sums are added to the band's, which stay in the nearest cache.
"""

from collections.abc import Callable
from itertools import accumulate, product
from math import prod
from typing import NamedTuple, Protocol

import numpy as np

from convjit.backend import Kernel
from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels.depthwise import groups_fit_vectors
from convjit.backend.cpu.kernels.gradient import division
from convjit.backend.cpu.kernels.gradient.division import Division, divide, share_boxes
from convjit.backend.cpu.kernels.gradient.operands import (
    Operands,
    Reading,
    box_of,
    plan_operands,
    stage_batch,
    staging_cycles,
)
from convjit.backend.cpu.kernels.gradient.shares import Core, SumBoxes, format_of, plan_shares, sharing_cycles
from convjit.backend.cpu.microkernels.slide import load_grouped
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.link import Pass
from convjit.backend.cpu.runtime.machine import REGISTERS, VECTOR_BYTES, lanes
from convjit.backend.cpu.runtime.memory import Tables, address, clear
from convjit.backend.cpu.runtime.records import WORD, item, size_of
from convjit.backend.cpu.runtime.schedule import Context
from convjit.backend.cpu.simd import Value, convert, load, loop, multiply_add, prefetch, store, unrolled, when, word
from convjit.backend.cpu.tiling.blocks import Band, Block, blocks_across_groups
from convjit.backend.cpu.tiling.boxes import Cut, Cuts, Entries
from convjit.backend.cpu.tiling.jobs import Tiling, fit_box
from convjit.backend.cpu.transfer.stage import Staging
from convjit.counts import ceil_div, split_taps
from convjit.problem import Problem
from convjit.problem.dtypes import is_bfloat16, longest_chain

_LONGEST = 2 * tuning.SHORT_POSITIONS
_MOST_TAPS = REGISTERS - _LONGEST - 3


class _Term(NamedTuple):
    """A piece of a row of the window, for the first input of each group."""

    entry: int  # bytes from the tile's own entry in the table
    sums: int


class _Shape(NamedTuple):
    """All that the code of a tile depends on, besides its length."""

    dtype: np.dtype
    cell_dtype: np.dtype
    group: tuple[int, int]
    stride: int
    pieces: tuple[int, ...]  # the taps of each section of the terms


class _Ahead(NamedTuple):
    """What a tile prefetches for the next: its new rows in the table of x, and its pixels of dy, some bytes on."""

    first_row: int
    stop_row: int
    row_pitch: int
    x: int
    dy: int


class _Sums(NamedTuple):
    ahead: _Ahead
    edges: int  # where each section of the terms starts, and the last stops
    tap_pitch: int
    input_pitch: int
    blocks: int
    block_bytes: int


class _AddTile(Protocol):
    def __call__(self, plan: _Sums, band: Band, x_entries: int, dy_entries: int, sums: int) -> None: ...


class _Tile(NamedTuple):
    positions: int
    add: _AddTile


class _Depthwise(NamedTuple):
    operands: Operands
    x_entries: Entries
    dy_entries: Entries
    sums: _Sums
    tiles: int  # from the longest down to one position


def declines(problem: Problem) -> str | None:
    return division.declines(problem) or groups_fit_vectors(problem)


def _lengths(cut: Cut) -> list[int]:
    """Of the tiles. None overhangs a row, since zero times a cell that is not finite would spoil the sum."""
    return [1] if cut.is_sparse else [_LONGEST >> halvings for halvings in range(_LONGEST.bit_length())]


def _count_tiles(cut: Cut, positions: int) -> int:
    tiles = 0
    for length in _lengths(cut):
        tiles, positions = tiles + positions // length, positions % length
    return tiles


def _design(problem: Problem) -> tuple[Staging, Division, Tiling, int]:
    """The last is the most boxes in a stretch, to whose sums each tile adds once."""
    dtype, x, width = problem.sum_dtype, problem.x, lanes(problem.sum_dtype)
    copies = problem.y.shape[4] < width or problem.taps > tuning.MANY_TAPS
    widens = is_bfloat16(problem.operand_dtype) and x.dtype == problem.operand_dtype and not copies
    staging = Staging(False, x.dtype if widens and x.strides[4] == x.dtype.itemsize else dtype, always_copy=copies)
    rows = problem.taps * problem.group_inputs
    blocks = min(tuning.L1_ROOM // (rows * VECTOR_BYTES), tuning.DEPTHWISE_GRADIENT_BLOCKS)
    if problem.taps > tuning.MANY_TAPS:
        blocks = 1
    elif abs(x.strides[4]) > abs(x.strides[3]):  # planes, taken few at a time unless they are small
        blocks = min(blocks, ceil_div(tuning.L1_ROOM, prod(x.shape[1:4]) * VECTOR_BYTES))
    cycles = problem.pixels * ceil_div(problem.y.shape[4], width) * (rows + tuning.STREAMED_VECTOR_CYCLES)
    band = problem.group_inputs, max(blocks, 1) * width
    parts = divide(problem, blocks_across_groups(problem, width), band, tuning.LEAST_DEPTHWISE_SHARE_PIXELS, cycles)

    cuts = [Cut.along(axis) for axis in problem.axes]
    lengths, chain = _lengths(cuts[2]), longest_chain(dtype) - _LONGEST - 1
    cuts[2] = cuts[2]._replace(unit=lengths[0])
    cell_bytes = WORD if staging.reads_in_place(problem) else parts.band_blocks * VECTOR_BYTES
    cells = tuning.L2_ROOM / cell_bytes * (1 if cuts[1].window > tuning.WINDOWS_PER_BOX * 2 else 0.5)
    tiles = chain // 2 if cuts[1].outputs == 1 else tuning.LEAST_TILES_ACROSS
    z, y, x_cut = fit_box(cuts, chain * lengths[0], cells, tiles * lengths[0])
    across = max(_count_tiles(x_cut, min(x_cut.extent, x_cut.outputs) - short) for short in range(lengths[0]))
    z = z.limited(min(z.extent, chain // across))
    y = y.limited(min(y.extent, chain // across // z.extent))
    tiling = share_boxes(problem, parts, Cuts(z, y, x_cut))
    return staging, parts, tiling, chain // (across * tiling.cuts.z.extent * tiling.cuts.y.extent)


def cost(problem: Problem) -> float:
    staging, parts, tiling, _ = _design(problem)
    cut, rows = tiling.cuts.x, problem.taps * problem.group_inputs
    tiles = problem.pixels / cut.outputs * cut.subgrids * _count_tiles(cut, ceil_div(cut.outputs, cut.subgrids))
    per_pixel = rows * tuning.GRADIENT_TAP_CYCLES + tuning.GRADIENT_PIXEL_CYCLES
    return (
        len(parts.blocks) * ((problem.pixels + 1) * per_pixel + tiles * rows * tuning.GRADIENT_SUM_CYCLES)
        + staging_cycles(problem, Reading(staging), tiling)
        + sharing_cycles(problem, parts, lanes(problem.sum_dtype))
    )


def plan(problem: Problem) -> Pass:
    (staging, parts, tiling, stretch), tables, width = _design(problem), Tables(), lanes(problem.sum_dtype)
    operands, layout = (
        plan_operands(problem, Reading(staging), tiling, 1, width, tables),
        format_of(problem, parts, width),
    )
    z, y, x = tiling.cuts
    z_pitch, y_pitch, x_pitch, input_pitch = layout.strides
    pieces = split_taps(x.window, 1, _MOST_TAPS)
    sections = {
        taps: [
            _Term(((kz * y.halo + ky) * x.halo + kx) * WORD, kz * z_pitch + ky * y_pitch + kx * x_pitch)
            for kz, ky, (kx, length) in product(range(z.window), range(y.window), pieces)
            if length == taps
        ]
        for taps in sorted({taps for _, taps in pieces})
    }
    terms = tables.list([term for section in sections.values() for term in section]).address
    edges = [terms + count * size_of(_Term) for count in accumulate(map(len, sections.values()), initial=0)]
    group = problem.group_inputs, problem.group_outputs
    shape = _Shape(problem.sum_dtype, staging.dtype, group, 1 if x.is_sparse else x.cell_stride, (*sections,))
    stop_row, row_pitch = z.window * y.halo * x.halo * WORD - (y.halo - y.window) * x.halo * WORD, x.halo * WORD
    new_rows = min(y.cell_stride, y.window) if staging.reads_in_place(problem) else 0
    distances = (_LONGEST * x.subgrids * pitch for pitch in (problem.x.strides[3] * x.stride, problem.y.strides[3]))
    ahead = _Ahead(stop_row - new_rows * row_pitch, stop_row, row_pitch, *distances)
    data = _Depthwise(
        operands=operands,
        x_entries=Entries.of(operands.x.cuts),
        dy_entries=Entries.of(operands.dy.cuts),
        sums=_Sums(
            ahead, tables.list(edges).address, x_pitch, input_pitch, tables.list(parts.blocks).address, layout.nbytes
        ),
        tiles=tables.list([_Tile(length, _tile_routine(shape, length)) for length in _lengths(x)]).address,
    )
    core = Core(_core_routine(), tables.add(data), stretch)
    return plan_shares(problem, parts, tiling, width, core, tables, cost(problem))


@routine
def _tile_routine(shape: _Shape, positions: int) -> _AddTile:
    dtype, cell_dtype, group, stride, pieces = shape
    width, size = lanes(dtype), cell_dtype.itemsize

    def slide(read: Callable[[int], Value], gradients: list[Value], taps: int) -> list[Value]:
        sums: dict[int, Value] = {}
        for cell in sorted({position * stride + tap for position in range(positions) for tap in range(taps)}):
            x = read(cell)
            for position, gradient in enumerate(gradients):
                if 0 <= (tap := cell - position * stride) < taps:
                    sums[tap] = multiply_add(x, gradient, sums[tap]) if position else x * gradient
        return [*sums.values()]

    @unrolled
    def add_block(
        edges: Value, x_entries: Value, x_start: Value, dy_entries: Value, dy_start: Value,
        sums: Value, tap_pitch: Value, input_pitch: Value,
    ) -> None:  # fmt: skip
        gradients = [convert(load(word(dy_entries, n) + dy_start, cell_dtype, width), dtype) for n in range(positions)]
        for section, taps in enumerate(pieces):
            for term in loop(word(edges, section), word(edges, section + 1), size_of(_Term)):
                entries, row = x_entries + word(term, 0), sums + word(term, 1)
                for number in range(group[0]):

                    def read(cell: int, entries: Value = entries, number: int = number) -> Value:
                        return convert(
                            load_grouped(word(entries, cell) + x_start, cell_dtype, group, number, width), dtype
                        )

                    for tap, value in enumerate(slide(read, gradients, taps)):
                        total = row + input_pitch * number + tap_pitch * tap
                        store(total, load(total, dtype, width) + value)

    @unrolled
    def prefetch_block(ahead: Value, x_entries: Value, x_start: Value, dy_entries: Value, dy_start: Value) -> None:
        first_row, stop_row, row_pitch, x, dy = (word(ahead, field) for field in range(len(_Ahead._fields)))
        for row in loop(first_row, stop_row, row_pitch):
            for cell in range(positions * stride):
                prefetch(word(x_entries + row, cell) + (x_start + x))
        with when(first_row < stop_row):
            for position in range(positions):
                prefetch(word(dy_entries, position) + (dy_start + dy))

    def add_tile(plan: _Sums, band: Band, x_entries: int, dy_entries: int, sums: int) -> None:
        for number in range(band.first_block, band.stop_block):
            block = item(Block, plan.blocks, number)
            x_start = (block.first_input - band.channels.first_input) * size
            dy_start = (block.first_output - band.channels.first_output) * size
            prefetch_block(address(plan.ahead), x_entries, x_start, dy_entries, dy_start)
            add_block(plan.edges, x_entries, x_start, dy_entries, dy_start, sums, plan.tap_pitch, plan.input_pitch)
            sums += plan.block_bytes

    return add_tile


@routine
def _core_routine() -> SumBoxes:
    def sum_boxes(plan: _Depthwise, context: Context, first: int, stop: int, band: Band, sums: int) -> None:
        operands, x_pitches, dy_pitches = plan.operands, plan.x_entries, plan.dy_entries
        box, dy_box = box_of(operands.x, context, 0), box_of(operands.dy, context, 0)
        clear(sums, (band.stop_block - band.first_block) * plan.sums.block_bytes)
        for number in range(first, stop):
            if not stage_batch(operands, context, number, stop, band):
                continue
            for z in range(box.z.length):
                for y in range(box.y.length):
                    x_row = box.sources + z * x_pitches.z + y * x_pitches.y
                    dy_row = dy_box.sources + z * dy_pitches.z + y * dy_pitches.y
                    x = kind = 0
                    while x < box.x.length:
                        tile = item(_Tile, plan.tiles, kind)
                        if x + tile.positions > box.x.length:
                            kind += 1
                        else:
                            tile.add(plan.sums, band, x_row + x * x_pitches.x, dy_row + x * dy_pitches.x, sums)
                            x += tile.positions

    return sum_boxes


KERNEL = Kernel("depthwise-gradient", declines, cost, plan)
