"""Lays weights out for a core, in its sum type, whatever their own type and strides.

The packed memory holds the bias, and then a `Format` for each block of output channels. Lanes beyond a block's last
channel are zero.
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from convjit.backend.cpu import tuning
from convjit.backend.cpu.runtime.jit import helper, routine
from convjit.backend.cpu.runtime.link import Packing
from convjit.backend.cpu.runtime.machine import LINE, lanes
from convjit.backend.cpu.runtime.memory import List, Tables, clear
from convjit.backend.cpu.runtime.records import item, record
from convjit.backend.cpu.runtime.schedule import Context, Job, Place, Step, locate, place
from convjit.backend.cpu.tiling.blocks import Block
from convjit.backend.cpu.transfer.move import Mover, Side, mover
from convjit.counts import round_up, starts
from convjit.problem import Problem, View


class Dimension(NamedTuple):
    length: int
    packed_pitch: int
    raw_pitch: int


class Offsets(NamedTuple):
    packed: int
    raw: int


class Transfer(NamedTuple):
    """A copy with any number of dimensions: one move over three of them, from each of `offsets`."""

    raw: Place
    unpacks: bool
    move: Mover
    outer: Dimension
    middle: Dimension
    inner: Dimension
    offsets: List


class Format(NamedTuple):
    """The byte strides of (KD, KH, KW, input) in a block, whose innermost axis is `width` output channels."""

    strides: tuple[int, ...]
    width: int
    nbytes: int

    @classmethod
    def of(cls, problem: Problem, width: int, order: Sequence[int] = (0, 1, 2, 3), inputs: int = 0) -> "Format":
        """`order` lists those four axes from the outermost in."""
        lengths = [*(axis.kernel for axis in problem.axes), inputs or problem.group_inputs]
        strides, pitch = [0] * 4, width * problem.sum_dtype.itemsize
        for axis in reversed(order):
            strides[axis], pitch = pitch, pitch * lengths[axis]
        return cls((*strides,), width, pitch)


class _Chunk(NamedTuple):
    transfer: int
    packed: int
    raw: int
    clear_bytes: int


def packing_of(problem: Problem, steps: Sequence[Step], nbytes: int, *form: object) -> Packing:
    """The `repr` of `form` tells this way of packing the problem's weights from all others."""
    weights = [view for view in (problem.w, *problem.factors, problem.bias) if view]
    lasts = problem.reuses_weights and all(view.slot >= 0 for view in weights)
    return Packing(steps, nbytes, repr((weights, problem.sum_dtype, problem.operand_dtype, form)) if lasts else None)


def bias_bytes(problem: Problem) -> int:
    return round_up(problem.y.shape[4] * problem.sum_dtype.itemsize, LINE) if problem.bias else 0


def packing_cycles(problem: Problem, rows: float, outputs: int = 0, dtype: np.dtype | None = None) -> float:
    """To pack and first read `rows` rows of weights for each input channel, padded to this many `outputs`."""
    cells = rows * problem.group_inputs * (outputs or problem.y.shape[4]) if problem.w else 0
    nbytes = cells * (dtype or problem.sum_dtype).itemsize
    reading = nbytes * tuning.WEIGHT_BYTE_CYCLES + max(nbytes - tuning.L2_ROOM, 0) * tuning.DISTANT_BYTE_CYCLES
    uncached = max(nbytes - tuning.CACHED_WEIGHT_BYTES, 0) * tuning.UNCACHED_BYTE_CYCLES
    packing = cells * problem.sum_dtype.itemsize * tuning.PACKED_BYTE_CYCLES  # narrow weights take two moves
    return reading if problem.reuses_weights else reading + packing + uncached


def plan_transfer(
    raw: View, dimensions: Sequence[Dimension], dtype: np.dtype, via: np.dtype, tables: Tables, unpack: bool = False
) -> Transfer:
    """The last dimension is the packed memory's innermost."""
    start = Offsets(0, 0)
    merged: list[Dimension] = []
    for length, packed_pitch, raw_pitch in dimensions:
        if raw_pitch < 0:
            start = Offsets(start.packed + (length - 1) * packed_pitch, start.raw + (length - 1) * raw_pitch)
            packed_pitch, raw_pitch = -packed_pitch, -raw_pitch
        if length > 1:
            if merged and merged[-1][1:] == (packed_pitch * length, raw_pitch * length):
                length *= merged.pop().length
            merged.append(Dimension(length, packed_pitch, raw_pitch))
    merged.sort(key=lambda d: (d.packed_pitch == dtype.itemsize, d.raw_pitch == raw.dtype.itemsize, d.length))
    *looped, outer, middle, inner = [Dimension(1, 0, 0)] * (3 - len(merged)) + merged
    is_nearer = middle.raw_pitch != raw.dtype.itemsize and outer.length > 1 and outer.raw_pitch < middle.raw_pitch
    if is_nearer or (not unpack and _has_few_taps(outer, middle, inner, raw.dtype)):
        outer, middle = middle, outer
    offsets = [
        Offsets(
            start.packed + sum(i * d.packed_pitch for i, d in zip(index, looped, strict=True)),
            start.raw + sum(i * d.raw_pitch for i, d in zip(index, looped, strict=True)),
        )
        for index in product(*(range(d.length) for d in looped))
    ]
    if not unpack and _has_few_rows(middle, inner, raw.dtype):
        middle, inner = inner, middle
        sides = Side(dtype, (middle.packed_pitch, None)), Side(raw.dtype, (middle.raw_pitch, inner.raw_pitch))
        move = mover(*sides, inner.length, via)
    else:
        fills_squares = middle.length * inner.length > tuning.CELLS_PER_SQUARE_ROW * lanes(dtype)
        packed_side = Side(dtype, (None, inner.packed_pitch))
        raw_side = Side(raw.dtype, (middle.raw_pitch if fills_squares else None, inner.raw_pitch))
        move = mover(raw_side, packed_side) if unpack else mover(packed_side, raw_side, via=via)
    return Transfer(place(raw), unpack, move, outer, middle, inner, tables.list(offsets))


def _are_interleaved(lines: Dimension, cells: Dimension, dtype: np.dtype) -> bool:
    """Whether the raw array holds a cell of each line in turn, for a vector's worth of cells at least."""
    pitches = dtype.itemsize, lines.length * dtype.itemsize
    return (lines.raw_pitch, cells.raw_pitch) == pitches and cells.length >= lanes(dtype)


def _has_few_taps(inputs: Dimension, taps: Dimension, outputs: Dimension, dtype: np.dtype) -> bool:
    """Whether squares of inputs that lie a few taps apart are transposed faster than mostly empty ones of taps."""
    is_empty = taps.length * tuning.EMPTY_SQUARE < lanes(dtype)
    return is_empty and _are_interleaved(taps, inputs, dtype) and outputs.length > 1


def _has_few_rows(rows: Dimension, cells: Dimension, dtype: np.dtype) -> bool:
    """Whether shuffles part them faster than a transposition would."""
    return 1 < rows.length <= tuning.MOST_DEINTERLEAVED_WEIGHTS and _are_interleaved(rows, cells, dtype)


def block_dimensions(w: View, block: Block, layout: Format, inputs: int, item_size: int) -> list[Dimension]:
    """The dimensions of one block's weights, for `inputs` input channels."""
    outputs = min(block.outputs, w.shape[5])
    taps = [Dimension(w.shape[axis], layout.strides[axis], w.strides[axis]) for axis in range(3)]
    groups = Dimension(block.outputs // outputs, outputs * item_size, w.strides[3])
    return [
        *taps,
        Dimension(inputs, layout.strides[3], w.strides[4]),
        groups,
        Dimension(outputs, item_size, w.strides[5]),
    ]


def block_offset(w: View, block: Block) -> int:
    group, output = divmod(block.first_output, w.shape[5])
    return group * w.strides[3] + output * w.strides[5]


def plan_block(problem: Problem, block: Block, layout: Format, inputs: int, tables: Tables) -> Transfer:
    assert problem.w is not None
    dimensions = block_dimensions(problem.w, block, layout, inputs, problem.sum_dtype.itemsize)
    return plan_transfer(problem.w, dimensions, problem.sum_dtype, problem.operand_dtype, tables)


def plan_copy(
    problem: Problem,
    raw: View,
    dimensions: Sequence[Dimension],
    tables: Tables,
    offset: int = 0,
    dtype: np.dtype | None = None,
    pieces: Sequence[Offsets] = (Offsets(0, 0),),
) -> Step:
    """Pack a small array whole, or a job for each of its `pieces`, in the sum's type unless it is given another."""
    copy = tables.add(plan_transfer(raw, dimensions, dtype or problem.sum_dtype, problem.operand_dtype, tables))
    return Step(_pack_routine(), *tables.list([_Chunk(copy, offset + each.packed, each.raw, 0) for each in pieces]))


def plan_vectors(problem: Problem, vectors: Sequence[tuple[View, int]], nbytes: int, tables: Tables) -> Packing:
    """Pack 1-D arrays, each at its offset."""
    size = problem.sum_dtype.itemsize
    steps = [
        plan_copy(problem, view, [Dimension(view.shape[0], size, view.strides[0])], tables, offset)
        for view, offset in vectors
    ]
    return packing_of(problem, steps, nbytes, vectors)


def plan_bias(problem: Problem, tables: Tables) -> list[Step]:
    return [*plan_vectors(problem, [(problem.bias, 0)], 0, tables).steps] if problem.bias else []


def plan_packing(problem: Problem, blocks: Sequence[Block], layout: Format, tables: Tables) -> Packing:
    steps, start = plan_bias(problem, tables), bias_bytes(problem)
    if problem.w is None:
        return packing_of(problem, steps, start)
    padded = blocks[0].outputs < layout.width
    inputs = problem.group_inputs if padded else inputs_per_job(problem)
    copy = plan_block(problem, blocks[0], layout, inputs, tables)
    steps.append(_block_jobs(problem.w, blocks, layout, inputs, copy, start, padded, tables))
    return packing_of(problem, steps, start + len(blocks) * layout.nbytes, layout, blocks[0])


def inputs_per_job(problem: Problem) -> int:
    return min(problem.group_inputs, max(tuning.PACKED_ROWS_PER_JOB // problem.taps, tuning.LEAST_PACKED_INPUTS))


def _block_jobs(
    w: View,
    blocks: Sequence[Block],
    layout: Format,
    inputs: int,
    copy: Transfer,
    start: int,
    clears: bool,
    tables: Tables,
) -> Step:
    address = tables.add(copy)
    jobs = [
        _Chunk(
            address,
            packed=start + number * layout.nbytes + first * layout.strides[3],
            raw=block_offset(w, block) + first * w.strides[4],
            clear_bytes=layout.nbytes if clears else 0,
        )
        for number, block in enumerate(blocks)
        for first in starts(w.shape[4], inputs)
    ]
    return Step(_pack_routine(), *tables.list(jobs))


@helper
def transfer(copy: Transfer, context: Context, raw_offset: int, packed: int) -> None:
    outer, middle, inner = copy.outer, copy.middle, copy.inner
    for number in range(copy.offsets.length):
        offsets = item(Offsets, copy.offsets.address, number)
        target = packed + offsets.packed, outer.packed_pitch, middle.packed_pitch, inner.packed_pitch
        source = (
            locate(context, copy.raw) + raw_offset + offsets.raw,
            outer.raw_pitch,
            middle.raw_pitch,
            inner.raw_pitch,
        )
        if copy.unpacks:
            target, source = source, target
        copy.move(
            target[0], target[1], target[2], target[3], source[0], source[1], source[2], source[3],
            outer.length, middle.length, inner.length,
        )  # fmt: skip


@routine
def _pack_routine() -> Job:
    def pack(jobs: int, context: Context, number: int) -> None:
        chunk = item(_Chunk, jobs, number)
        packed = context.shared + chunk.packed
        clear(packed, chunk.clear_bytes)
        transfer(record(Transfer, chunk.transfer), context, chunk.raw, packed)

    return pack
