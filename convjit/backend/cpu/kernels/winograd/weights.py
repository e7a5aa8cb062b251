"""Packs transformed weights, and notes which blocks of them Winograd must not be used on.

A block holds a flag for each chunk of its inputs, and then the weights by (slot, input, output). A flag is set if some
output has a tap that is zero throughout the chunk: such a tap may be a mask, and a transform would let its pixel leak.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from convjit.backend.cpu.kernels.winograd.algebra import Scheme
from convjit.backend.cpu.kernels.winograd.transforms import weight_routine
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.machine import LINE, VECTOR_BYTES, lanes
from convjit.backend.cpu.runtime.memory import WORD, List, Tables, call, clear, get, item, put, quotient, record
from convjit.backend.cpu.runtime.schedule import Phase, shared_memory
from convjit.backend.cpu.simd import Register, Value, constant, load, loop, maximum, minimum, unrolled
from convjit.backend.cpu.tiling.blocks import Block
from convjit.backend.cpu.transfer.pack import (
    Format,
    Packing,
    Transfer,
    bias_bytes,
    block_offset,
    plan_bias,
    plan_block,
    transfer,
)
from convjit.counts import round_up, starts
from convjit.problem import Problem

_CHUNK = 32


class PackedBlocks(NamedTuple):
    start: int  # in shared memory
    flags: int
    flag_bytes: int
    block_bytes: int


class _Piece(NamedTuple):
    transform: int
    first_tap: int
    slots: int


class _Weights(NamedTuple):
    packed: PackedBlocks
    blocks: List  # the offset of each in the raw weights
    chunks: List  # the first input of each
    raw_input_step: int
    copy: Transfer
    staged: int  # scratch
    clear_bytes: int
    taps: int
    tap_bytes: int
    row_bytes: int
    output_bytes: int
    z_step: int
    y_step: int
    x_step: int
    pieces: List


def plan_weights(
    problem: Problem, scheme: Scheme, blocks: Sequence[Block], width: int, tables: Tables
) -> tuple[Packing, PackedBlocks]:
    assert problem.w is not None
    dtype, inputs = problem.sum_dtype, problem.group_inputs
    chunk, row_bytes = min(inputs, _CHUNK), width * dtype.itemsize
    staged, chunks = Format.of(problem, width, inputs=chunk), starts(inputs, chunk)
    flag_bytes = round_up(len(chunks) * WORD, LINE)
    packed = PackedBlocks(bias_bytes(problem), len(chunks), flag_bytes, flag_bytes + scheme.slots * inputs * row_bytes)
    pieces = [
        _Piece(
            weight_routine(dtype, scheme.patch, piece.taps),
            int(np.dot(piece.first, staged.steps[:3])),
            tables.list([slot * inputs * row_bytes for slot in piece.slots]).address,
        )
        for piece in scheme.pieces
    ]
    z_step, y_step, x_step = (step * stride for step, stride in zip(staged.steps, scheme.strides, strict=False))
    data = _Weights(
        packed=packed,
        blocks=tables.list([block_offset(problem.w, block) for block in blocks]),
        chunks=tables.list(chunks),
        raw_input_step=problem.w.strides[4],
        copy=plan_block(problem, blocks[0], staged, chunk, tables),
        staged=tables.scratch(staged.nbytes),
        clear_bytes=staged.nbytes if blocks[0].outputs < width else 0,
        taps=problem.taps,
        tap_bytes=chunk * row_bytes,
        row_bytes=row_bytes,
        output_bytes=blocks[0].outputs * dtype.itemsize,
        z_step=z_step,
        y_step=y_step,
        x_step=x_step,
        pieces=tables.list(pieces),
    )
    phase = Phase(_pack_routine(dtype), tables.add(data), len(blocks) * len(chunks))
    key = ("winograd", *scheme[:3], staged, dtype, problem.operand_dtype)
    return Packing([*plan_bias(problem, tables), phase], packed.start + len(blocks) * packed.block_bytes, key), packed


@routine
def _pack_routine(dtype: np.dtype) -> Callable[..., int]:
    width, size = lanes(dtype), dtype.itemsize

    @unrolled
    def has_zero_tap(first: Value, nbytes: Value, row_bytes: Value, outputs: Value) -> Value:
        """Whether any of the first `outputs` lanes is zero in all the rows. One row nearly always settles it."""

        def zero_lanes(vector: Value) -> Value:
            return vector.equals(0).any() & (outputs.like(1) << minimum(outputs, width)) - 1

        zeros = Register(zero_lanes(load(first, dtype, width)))
        largest = Register(constant(0, dtype, width))
        for row in loop(first, first + nbytes * minimum(zeros.value, 1), row_bytes):
            largest.value = maximum(largest.value, load(row, dtype, width).apply("fabs"))
        return zeros.value & zero_lanes(largest.value)

    def pack_chunk(at: int, run: int, scratch: int, job: int) -> int:
        plan = record(_Weights, at)
        number = quotient(job, plan.chunks.length)
        chunk = job - number * plan.chunks.length
        first = get(plan.chunks.address, chunk)
        staged, block = scratch + plan.staged, shared_memory(run) + plan.packed.start + number * plan.packed.block_bytes
        clear(staged, plan.clear_bytes)
        transfer(plan.copy, run, get(plan.blocks.address, number) + first * plan.raw_input_step, staged)
        masked = 0
        for tap in range(plan.taps):
            for offset in range(0, plan.output_bytes, VECTOR_BYTES):
                start, outputs = staged + tap * plan.tap_bytes + offset, (plan.output_bytes - offset) // size
                masked |= has_zero_tap(start, plan.tap_bytes, plan.row_bytes, outputs)
        put(block, chunk, masked)
        for index in range(plan.pieces.length):
            piece = item(_Piece, plan.pieces.address, index)
            call(
                piece.transform, staged + piece.first_tap, plan.z_step, plan.y_step, plan.x_step, plan.tap_bytes,
                block + plan.packed.flag_bytes + first * plan.row_bytes, piece.slots,
            )  # fmt: skip
        return 0

    return pack_chunk
