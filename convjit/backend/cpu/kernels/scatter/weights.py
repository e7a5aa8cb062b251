"""Packs each slab's weights as blocks of a tile's width of columns, by (block, input, column)."""

from typing import NamedTuple

from convjit.backend.cpu.kernels.scatter.design import Design, finishing
from convjit.backend.cpu.kernels.scatter.matrix import column_pitch, matrix_dimensions
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.link import Packing
from convjit.backend.cpu.runtime.memory import Tables, clear, quotient
from convjit.backend.cpu.runtime.schedule import Context, Job, Step, locate
from convjit.backend.cpu.transfer.move import Mover, Side, mover
from convjit.backend.cpu.transfer.pack import (
    Transfer,
    bias_bytes,
    packing_of,
    plan_bias,
    plan_transfer,
    transfer,
)
from convjit.counts import ceil_div
from convjit.problem import Problem


class Packed(NamedTuple):
    start: int  # in shared memory
    blocks: int  # of a slab
    row_bytes: int
    block_bytes: int


class _Weights(NamedTuple):
    """A job cuts a chunk of one slab's inputs into the blocks. Unless they are a matrix, it first copies them as one."""

    packed: Packed
    inputs: int
    chunk: int
    slabs: int  # of a group
    group_pitch: int  # these three are the raw weights'
    slab_pitch: int
    input_pitch: int
    copies: bool
    copy: Transfer
    move: Mover
    item_size: int
    width: int
    columns: int
    row_pitch: int  # these two are the matrix's
    column_pitch: int
    matrix: int  # scratch


def plan_weights(problem: Problem, design: Design, tables: Tables) -> tuple[Packing, Packed]:
    w, dtype, width = problem.w, problem.sum_dtype, design.tile.width
    assert w is not None
    inputs, size, columns = problem.group_outputs, dtype.itemsize, design.slab * problem.taps
    finish, blocks = finishing(problem), ceil_div(columns, width)
    packed = Packed(bias_bytes(finish), blocks, width * size, inputs * width * size)
    chunk, *dimensions = matrix_dimensions(problem, design.planar, design.slab)
    raw_pitch, side = column_pitch(dimensions), Side(dtype, (None, size))
    pitches = (chunk.packed_pitch, size) if raw_pitch is None else (w.strides[5], raw_pitch)
    move = mover(side, side) if raw_pitch is None else mover(side, Side(w.dtype, pitches), via=problem.operand_dtype)
    data = _Weights(
        packed=packed,
        inputs=inputs,
        chunk=chunk.length,
        slabs=w.shape[4] // design.slab,
        group_pitch=w.strides[3],
        slab_pitch=design.slab * w.strides[4],
        input_pitch=w.strides[5],
        copies=raw_pitch is None,
        copy=plan_transfer(w, [chunk, *dimensions], dtype, problem.operand_dtype, tables),
        move=move,
        item_size=size,
        width=width,
        columns=columns,
        row_pitch=pitches[0],
        column_pitch=pitches[1],
        matrix=tables.scratch(chunk.length * chunk.packed_pitch if raw_pitch is None else 0),
    )
    slabs = problem.x.shape[4] // design.slab
    steps = [
        *plan_bias(finish, tables),
        Step(_pack_routine(), tables.add(data), slabs * ceil_div(inputs, chunk.length)),
    ]
    nbytes = packed.start + slabs * blocks * packed.block_bytes
    return packing_of(problem, steps, nbytes, "scatter", design.planar, design.slab, packed, finish.sum_dtype), packed


@routine
def _pack_routine() -> Job:
    def pack_chunk(plan: _Weights, context: Context, job: int) -> None:
        packed, chunks = plan.packed, quotient(plan.inputs - 1, plan.chunk) + 1
        slab = quotient(job, chunks)
        group, first = quotient(slab, plan.slabs), (job - slab * chunks) * plan.chunk
        raw, rows = group * plan.group_pitch + (slab - group * plan.slabs) * plan.slab_pitch, plan.inputs - first
        matrix = locate(context, plan.copy.raw) + raw + first * plan.input_pitch
        if plan.copies:  # the last chunk steps back
            skipped = max(plan.chunk - rows, 0)
            transfer(plan.copy, context, raw + (first - skipped) * plan.input_pitch, context.scratch + plan.matrix)
            matrix = context.scratch + plan.matrix + skipped * plan.row_pitch
        target = context.shared + packed.start + slab * packed.blocks * packed.block_bytes + first * packed.row_bytes
        rows, whole, block_pitch = (
            min(rows, plan.chunk),
            quotient(plan.columns, plan.width),
            plan.width * plan.column_pitch,
        )
        plan.move(
            target, packed.block_bytes, packed.row_bytes, plan.item_size,
            matrix, block_pitch, plan.row_pitch, plan.column_pitch, whole, rows, plan.width,
        )  # fmt: skip
        if whole < packed.blocks:
            clear(target + whole * packed.block_bytes, rows * packed.row_bytes)
            plan.move(
                target + whole * packed.block_bytes, 0, packed.row_bytes, plan.item_size,
                matrix + whole * block_pitch, 0, plan.row_pitch, plan.column_pitch,
                1, rows, plan.columns - whole * plan.width,
            )  # fmt: skip

    return pack_chunk
