"""Packs each slab's weights in blocks of columns: by (block, input, column), or by (column, input) for pixel lanes."""

from typing import NamedTuple

from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels.scatter.design import Design, finishing
from convjit.backend.cpu.kernels.scatter.matrix import column_pitch, matrix_dimensions
from convjit.backend.cpu.runtime.jit import helper, routine
from convjit.backend.cpu.runtime.link import Packing
from convjit.backend.cpu.runtime.memory import Tables, clear, quotient
from convjit.backend.cpu.runtime.records import NO_ROUTINE
from convjit.backend.cpu.runtime.schedule import Context, Job, Step, locate
from convjit.backend.cpu.transfer.finish import scratch_side
from convjit.backend.cpu.transfer.move import Mover, Side, mover
from convjit.backend.cpu.transfer.pack import (
    Dimension,
    Transfer,
    bias_bytes,
    packing_of,
    plan_bias,
    plan_copy,
    plan_transfer,
    transfer,
)
from convjit.counts import ceil_div
from convjit.problem import Problem, Spec


class Packed(NamedTuple):
    """Slabs lie in shared memory. But if they are packed late, each in turn takes the same scratch memory."""

    start: int
    blocks: int  # of a slab
    slab_bytes: int
    block_bytes: int
    is_late: bool = False


class LatePacking(NamedTuple):
    pack: Job
    data: int
    jobs: int  # for each slab


class _Weights(NamedTuple):
    """A job cuts a chunk of one slab's inputs into the blocks. If they are not a matrix, it makes one first."""

    packed: Packed
    inputs: int
    chunk: int
    parts: int  # jobs that share out the blocks of one chunk
    slabs: int  # of a group
    group_pitch: int  # these three are the raw weights'
    slab_pitch: int
    input_pitch: int
    copies: bool
    copy: Transfer
    move: Mover
    item_size: int
    width: int
    row_bytes: int
    columns: int
    row_pitch: int  # these two are the matrix's
    column_pitch: int
    matrix: int  # scratch


def plan_weights(problem: Problem, design: Design, tables: Tables) -> tuple[Packing, Packed, LatePacking]:
    finish, slabs = finishing(problem), problem.x.shape[4] // design.slab
    steps, start = plan_bias(finish, tables), bias_bytes(finish)
    step, packed = (_plan_columns if design.pixel_lanes else _plan_blocks)(problem, design, start, tables)
    if packed.is_late:
        return packing_of(problem, steps, start), packed, LatePacking(_pack_routine(), step.data, step.jobs // slabs)
    form = "scatter", design.planar, design.pixel_lanes, design.slab, packed, finish.sum_dtype
    return (
        packing_of(problem, [*steps, step], start + slabs * packed.slab_bytes, *form),
        packed,
        LatePacking(NO_ROUTINE, 0, 0),
    )


def _plan_columns(problem: Problem, design: Design, start: int, tables: Tables) -> tuple[Step, Packed]:
    assert problem.w is not None
    w, size = problem.w.permute(3, 4, 0, 1, 2, 5), problem.sum_dtype.itemsize
    dimensions = [*map(Dimension, w.shape, Spec.dense(w.shape, problem.sum_dtype).strides, w.strides)]
    columns, column_bytes = design.slab * problem.taps, problem.group_outputs * size
    packed = Packed(start, ceil_div(columns, design.block), columns * column_bytes, design.block * column_bytes)
    return plan_copy(problem, w, dimensions, tables, start), packed


def _plan_blocks(problem: Problem, design: Design, start: int, tables: Tables) -> tuple[Step, Packed]:
    w, dtype, width = problem.w, problem.sum_dtype, design.tile.width
    assert w is not None
    inputs, size, columns = problem.group_outputs, dtype.itemsize, design.slab * problem.taps
    blocks = ceil_div(columns, width)
    packed = Packed(start, blocks, blocks * inputs * width * size, inputs * width * size)
    if design.packs_late:
        packed = packed._replace(start=tables.scratch(packed.slab_bytes), is_late=True)
    chunk, *dimensions = matrix_dimensions(problem, design.planar, design.slab)
    raw_pitch, side = column_pitch(dimensions), scratch_side(dtype, True)
    if raw_pitch is None:
        pitches, move, parts = (size, chunk.packed_pitch), mover(side, side), 1
    else:
        pitches, rows = (raw_pitch, w.strides[5]), inputs if chunk.length == inputs else None
        move = mover(side, Side(w.dtype, pitches), rows, problem.operand_dtype)
        parts = ceil_div(chunk.length * chunk.packed_pitch, tuning.L2_ROOM)
    data = _Weights(
        packed=packed,
        inputs=inputs,
        chunk=chunk.length,
        parts=parts,
        slabs=w.shape[4] // design.slab,
        group_pitch=w.strides[3],
        slab_pitch=design.slab * w.strides[4],
        input_pitch=w.strides[5],
        copies=raw_pitch is None,
        copy=plan_transfer(w, [chunk, *dimensions], dtype, problem.operand_dtype, tables),
        move=move,
        item_size=size,
        width=width,
        row_bytes=width * size,
        columns=columns,
        row_pitch=pitches[1],
        column_pitch=pitches[0],
        matrix=tables.scratch(chunk.length * chunk.packed_pitch if raw_pitch is None else 0),
    )
    jobs = problem.x.shape[4] // design.slab * ceil_div(inputs, chunk.length) * parts
    return Step(_pack_routine(), tables.add(data), jobs), packed


@helper
def find_slab(packed: Packed, context: Context, slab: int) -> int:
    return packed.start + (context.scratch if packed.is_late else context.shared + slab * packed.slab_bytes)


@helper
def _cut_blocks(plan: _Weights, target: int, matrix: int, rows: int, first: int, stop: int) -> None:
    """A last block that is not full is filled up with zeros."""
    whole, block_bytes = min(quotient(plan.columns, plan.width), stop), plan.packed.block_bytes
    block_pitch, rest = plan.width * plan.column_pitch, plan.columns - whole * plan.width
    plan.move(
        target + first * block_bytes, block_bytes, plan.item_size, plan.row_bytes,
        matrix + first * block_pitch, block_pitch, plan.column_pitch, plan.row_pitch, whole - first, plan.width, rows,
    )  # fmt: skip
    if whole < stop:
        clear(target + whole * block_bytes, rows * plan.row_bytes)
        plan.move(
            target + whole * block_bytes, 0, plan.item_size, plan.row_bytes,
            matrix + whole * block_pitch, 0, plan.column_pitch, plan.row_pitch, 1, rest, rows,
        )  # fmt: skip


@routine
def _pack_routine() -> Job:
    def pack_chunk(plan: _Weights, context: Context, job: int) -> None:
        packed, chunks, chunk = plan.packed, quotient(plan.inputs - 1, plan.chunk) + 1, quotient(job, plan.parts)
        slab, part = quotient(chunk, chunks), job - chunk * plan.parts
        group, first = quotient(slab, plan.slabs), (chunk - slab * chunks) * plan.chunk
        raw = group * plan.group_pitch + (slab - group * plan.slabs) * plan.slab_pitch
        rows = min(plan.inputs - first, plan.chunk)
        matrix = locate(context, plan.copy.raw) + raw + first * plan.input_pitch
        if plan.copies:  # the last chunk steps back
            skipped = plan.chunk - rows
            transfer(plan.copy, context, raw + (first - skipped) * plan.input_pitch, context.scratch + plan.matrix)
            matrix = context.scratch + plan.matrix + skipped * plan.row_pitch
        target = find_slab(packed, context, slab) + first * plan.row_bytes
        first_block = quotient(part * packed.blocks, plan.parts)
        _cut_blocks(plan, target, matrix, rows, first_block, quotient((part + 1) * packed.blocks, plan.parts))

    return pack_chunk
