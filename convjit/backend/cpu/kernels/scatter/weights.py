"""Packs each slab's weights as blocks of a tile's width of columns, by (block, input, column)."""

from typing import NamedTuple

from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels.scatter.design import Design, finishing
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.link import Packing
from convjit.backend.cpu.runtime.machine import skewed
from convjit.backend.cpu.runtime.memory import Tables, clear, quotient
from convjit.backend.cpu.runtime.schedule import Context, Job, Step
from convjit.backend.cpu.transfer.move import Mover, Side, mover
from convjit.backend.cpu.transfer.pack import (
    Dimension,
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
    """A job lays a chunk of one slab's inputs out as a matrix, and then cuts that into the blocks."""

    packed: Packed
    inputs: int
    chunk: int
    slabs: int  # of a group
    group_pitch: int  # these three are the raw weights'
    slab_pitch: int
    input_pitch: int
    copy: Transfer
    move: Mover
    item_size: int
    width: int
    column_bytes: int  # of all the columns
    matrix_pitch: int
    matrix: int  # scratch


def plan_weights(problem: Problem, design: Design, tables: Tables) -> tuple[Packing, Packed]:
    w, dtype, width = problem.w, problem.sum_dtype, design.tile.width
    assert w is not None
    inputs, size, columns = problem.group_outputs, dtype.itemsize, design.slab * problem.taps
    finish, blocks = finishing(problem), ceil_div(columns, width)
    packed = Packed(bias_bytes(finish), blocks, width * size, inputs * width * size)
    matrix_pitch = skewed(blocks * packed.row_bytes)
    chunk = min(inputs, tuning.LEAST_PACKED_INPUTS, max(4 * tuning.L2_ROOM // matrix_pitch, 1))
    taps, channels = [*zip(w.shape[:3], w.strides[:3], strict=True)], [(design.slab, w.strides[4])]
    dimensions, pitch = [Dimension(chunk, matrix_pitch, w.strides[5])], columns * size
    for length, raw_pitch in channels + taps if design.planar else taps + channels:
        pitch //= length
        dimensions.append(Dimension(length, pitch, raw_pitch))
    side, slabs = Side(dtype, (None, size)), problem.x.shape[4] // design.slab
    data = _Weights(
        packed=packed,
        inputs=inputs,
        chunk=chunk,
        slabs=w.shape[4] // design.slab,
        group_pitch=w.strides[3],
        slab_pitch=design.slab * w.strides[4],
        input_pitch=w.strides[5],
        copy=plan_transfer(w, dimensions, dtype, problem.operand_dtype, tables),
        move=mover(side, side),
        item_size=size,
        width=width,
        column_bytes=columns * size,
        matrix_pitch=matrix_pitch,
        matrix=tables.scratch(chunk * matrix_pitch),
    )
    steps = [*plan_bias(finish, tables), Step(_pack_routine(), tables.add(data), slabs * ceil_div(inputs, chunk))]
    nbytes = packed.start + slabs * blocks * packed.block_bytes
    return packing_of(problem, steps, nbytes, "scatter", design.planar, design.slab, packed, finish.sum_dtype), packed


@routine
def _pack_routine() -> Job:
    def pack_chunk(plan: _Weights, context: Context, job: int) -> None:
        packed, matrix, chunks = plan.packed, context.scratch + plan.matrix, quotient(plan.inputs - 1, plan.chunk) + 1
        slab = quotient(job, chunks)
        group, first = quotient(slab, plan.slabs), min((job - slab * chunks) * plan.chunk, plan.inputs - plan.chunk)
        raw = group * plan.group_pitch + (slab - group * plan.slabs) * plan.slab_pitch + first * plan.input_pitch
        transfer(plan.copy, context, raw, matrix)
        spare_bytes = packed.blocks * packed.row_bytes - plan.column_bytes
        for row in range(plan.chunk if spare_bytes else 0):
            clear(matrix + row * plan.matrix_pitch + plan.column_bytes, spare_bytes)
        target = context.shared + packed.start + slab * packed.blocks * packed.block_bytes + first * packed.row_bytes
        plan.move(
            target, packed.block_bytes, packed.row_bytes, plan.item_size,
            matrix, packed.row_bytes, plan.matrix_pitch, plan.item_size, packed.blocks, plan.chunk, plan.width,
        )  # fmt: skip

    return pack_chunk
