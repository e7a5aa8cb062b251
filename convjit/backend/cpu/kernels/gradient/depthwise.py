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
from convjit.backend.cpu.kernels.gradient.division import Division, declines_other_passes, divide, share_boxes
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
from convjit.backend.cpu.runtime.machine import VECTOR_BYTES, lanes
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

_LONGEST = tuning.MOST_GRADIENT_POSITIONS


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
    return declines_other_passes(problem) or groups_fit_vectors(problem)


def _lengths(cut: Cut) -> list[int]:
    """Of the tiles. None overhangs a row, since zero times a cell that is not finite would spoil the sum."""
    return [1] if cut.is_sparse else [_LONGEST >> halvings for halvings in range(_LONGEST.bit_length())]


def _count_tiles(cut: Cut, positions: int) -> int:
    tiles = 0
    for length in _lengths(cut):
        tiles, positions = tiles + positions // length, positions % length
    return tiles


def _staging(problem: Problem) -> Staging:
    """bfloat16 is widened as it is read, which costs less than a copy."""
    copies = problem.y.shape[4] < lanes(problem.sum_dtype) or problem.taps > tuning.MANY_TAPS
    as_it_is = Staging(False, problem.operand_dtype, always_copy=copies)
    widens = is_bfloat16(as_it_is.dtype) and as_it_is.reads_in_place(problem)
    return as_it_is if widens else as_it_is._replace(dtype=problem.sum_dtype)


def _divide(problem: Problem) -> Division:
    x, width, rows = problem.x, lanes(problem.sum_dtype), problem.taps * problem.group_inputs
    blocks = 1 if rows > tuning.MANY_TAPS else tuning.DEPTHWISE_GRADIENT_BLOCKS
    if abs(x.strides[4]) > abs(x.strides[3]):  # planes, taken few at a time unless they are small
        blocks = min(blocks, ceil_div(tuning.L1_ROOM, prod(x.shape[1:4]) * VECTOR_BYTES))
    cycles = problem.pixels * ceil_div(problem.y.shape[4], width) * (rows + tuning.GRADIENT_PIXEL_CYCLES)
    band = problem.group_inputs, blocks * width
    return divide(problem, blocks_across_groups(problem, width), band, tuning.LEAST_DEPTHWISE_SHARE_PIXELS, cycles)


def _tiling(problem: Problem, division: Division) -> tuple[Tiling, int]:
    """With the most boxes in a stretch. Each tile adds to its sums once, so the error bound limits them."""
    z, y, x = map(Cut.along, problem.axes)
    longest, most_tiles = _lengths(x)[0], longest_chain(problem.sum_dtype) - _LONGEST - 1
    cell_bytes = WORD if _staging(problem).reads_in_place(problem) else division.band_blocks * VECTOR_BYTES
    widest = longest * (most_tiles // 2 if y.outputs == 1 else tuning.LEAST_TILES_ACROSS)
    z, y, x = fit_box(
        (z, y, x._replace(unit=longest)), most_tiles * longest, tuning.DEPTHWISE_HALO_BYTES / cell_bytes, widest
    )
    across = max(_count_tiles(x, positions) for positions in range(x.extent - longest + 1, x.extent + 1))
    z = z.limited(min(z.extent, most_tiles // across))
    y = y.limited(min(y.extent, most_tiles // across // z.extent))
    tiling = share_boxes(problem, division, Cuts(z, y, x))
    return tiling, most_tiles // (across * tiling.cuts.z.extent * tiling.cuts.y.extent)


def _look_ahead(problem: Problem, cuts: Cuts) -> _Ahead:
    z, y, x = cuts
    row_pitch, new_rows = x.halo * WORD, min(y.cell_stride, y.window) * _staging(problem).reads_in_place(problem)
    stop_row, pixels = ((z.window - 1) * y.halo + y.window) * row_pitch, _LONGEST * x.subgrids
    x_bytes, dy_bytes = pixels * x.stride * problem.x.strides[3], pixels * problem.y.strides[3]
    return _Ahead(stop_row - new_rows * row_pitch, stop_row, row_pitch, x_bytes, dy_bytes)


def cost(problem: Problem) -> float:
    staging, division = _staging(problem), _divide(problem)
    tiling, _ = _tiling(problem, division)
    cut, rows = tiling.cuts.x, problem.taps * problem.group_inputs
    tiles = problem.pixels / cut.outputs * cut.subgrids * _count_tiles(cut, ceil_div(cut.outputs, cut.subgrids))
    per_pixel = rows * tuning.GRADIENT_TAP_CYCLES + tuning.GRADIENT_PIXEL_CYCLES
    return (
        len(division.blocks) * ((problem.pixels + 1) * per_pixel + tiles * rows * tuning.GRADIENT_SUM_CYCLES)
        + staging_cycles(problem, Reading(staging), division, tiling)
        + sharing_cycles(problem, division, lanes(problem.sum_dtype))
    )


def plan(problem: Problem) -> Pass:
    staging, division, tables, width = _staging(problem), _divide(problem), Tables(), lanes(problem.sum_dtype)
    (tiling, stretch), layout = _tiling(problem, division), format_of(problem, division, width)
    operands = plan_operands(problem, Reading(staging), division, tiling, 1, width, tables)
    z, y, x = tiling.cuts
    z_pitch, y_pitch, x_pitch, input_pitch = layout.strides
    pieces = split_taps(x.window, 1, tuning.MOST_GRADIENT_PIECE_TAPS)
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
    blocks = tables.list(division.blocks).address
    data = _Depthwise(
        operands=operands,
        x_entries=Entries.of(operands.x.cuts),
        dy_entries=Entries.of(operands.dy.cuts),
        sums=_Sums(
            _look_ahead(problem, tiling.cuts), tables.list(edges).address, x_pitch, input_pitch, blocks, layout.nbytes
        ),
        tiles=tables.list([_Tile(length, _window_routine(shape, length)) for length in _lengths(x)]).address,
    )
    core = Core(_core_routine(), tables.add(data), stretch)
    return plan_shares(problem, division, tiling, width, core, tables, cost(problem))


@routine
def _window_routine(shape: _Shape, positions: int) -> _AddTile:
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
                        cells = load_grouped(word(entries, cell) + x_start, cell_dtype, group, number, width)
                        return convert(cells, dtype)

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
