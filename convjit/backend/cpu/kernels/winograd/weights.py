"""Packs transformed weights, and notes which blocks of them Winograd must not be used on.

A block holds a flag and a row of floors (`signs.py`) for each chunk of its inputs, and then the weights by (slot,
input, output). A flag is set if some output has a tap that is zero throughout the chunk: such a tap may be a mask, and
a transform would let its pixel leak.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels.winograd.algebra import Scheme
from convjit.backend.cpu.kernels.winograd.signs import Floors
from convjit.backend.cpu.kernels.winograd.transforms import TransformWeights, weight_routine
from convjit.backend.cpu.microkernels.product import ProductTile
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.link import Packing
from convjit.backend.cpu.runtime.machine import LINE, VECTOR_BYTES, lanes
from convjit.backend.cpu.runtime.memory import List, Tables, clear, get, put, quotient
from convjit.backend.cpu.runtime.records import WORD, item
from convjit.backend.cpu.runtime.schedule import Context, Job, Step
from convjit.backend.cpu.simd import (
    Register,
    Value,
    constant,
    convert,
    load,
    loop,
    maximum,
    minimum,
    select,
    splat,
    store,
    unrolled,
)
from convjit.backend.cpu.tiling.blocks import Block
from convjit.backend.cpu.transfer.pack import (
    Format,
    Transfer,
    bias_bytes,
    block_offset,
    packing_of,
    plan_bias,
    plan_block,
    transfer,
)
from convjit.counts import round_up, starts
from convjit.problem import Problem


class PackedBlocks(NamedTuple):
    start: int  # in shared memory
    floors: Floors
    header_bytes: int
    block_bytes: int


class _WeightTransform(NamedTuple):
    transform: TransformWeights
    first_tap: int
    slots: int


class _Weights(NamedTuple):
    packed: PackedBlocks
    blocks: List  # the offset of each in the raw weights
    chunks: List  # the first input of each
    raw_input_pitch: int
    copy: Transfer
    staged: int  # scratch
    clear_bytes: int
    taps: int
    tap_bytes: int
    row_bytes: int
    input_bytes: int  # of a transformed row
    output_bytes: int
    z_pitch: int
    y_pitch: int
    x_pitch: int
    pieces: List


def plan_weights(
    problem: Problem, scheme: Scheme, blocks: Sequence[Block], tile: ProductTile, tables: Tables
) -> tuple[Packing, PackedBlocks]:
    assert problem.w is not None
    dtype, inputs, width = problem.sum_dtype, problem.group_inputs, tile.width
    input_bytes = width * tile.dot.packed.itemsize
    chunk, row_bytes = min(inputs, tuning.WINOGRAD_INPUT_CHUNK), width * dtype.itemsize
    staged, chunks = Format.of(problem, width, inputs=chunk), starts(inputs, chunk)
    floors = Floors(round_up(len(chunks) * WORD, LINE), len(chunks))
    header_bytes = round_up(floors.start + len(chunks) * row_bytes, LINE)
    packed = PackedBlocks(bias_bytes(problem), floors, header_bytes, header_bytes + scheme.slots * inputs * input_bytes)
    pieces = [
        _WeightTransform(
            weight_routine(tile.dot, width, scheme.patch, piece.taps),
            int(np.dot(piece.first, staged.strides[:3])),
            tables.list([slot * inputs * input_bytes for slot in piece.slots]).address,
        )
        for piece in scheme.pieces
    ]
    z_pitch, y_pitch, x_pitch = (pitch * stride for pitch, stride in zip(staged.strides, scheme.strides, strict=False))
    data = _Weights(
        packed=packed,
        blocks=tables.list([block_offset(problem.w, block) for block in blocks]),
        chunks=tables.list(chunks),
        raw_input_pitch=problem.w.strides[4],
        copy=plan_block(problem, blocks[0], staged, chunk, tables),
        staged=tables.scratch(staged.nbytes),
        clear_bytes=staged.nbytes if blocks[0].outputs < width else 0,
        taps=problem.taps,
        tap_bytes=chunk * row_bytes,
        row_bytes=row_bytes,
        input_bytes=input_bytes,
        output_bytes=blocks[0].outputs * dtype.itemsize,
        z_pitch=z_pitch,
        y_pitch=y_pitch,
        x_pitch=x_pitch,
        pieces=tables.list(pieces),
    )
    steps = [*plan_bias(problem, tables), Step(_pack_routine(dtype), tables.add(data), len(blocks) * len(chunks))]
    return packing_of(
        problem, steps, packed.start + len(blocks) * packed.block_bytes, *scheme[:3], staged, tile.dot
    ), packed


@routine
def _pack_routine(dtype: np.dtype) -> Job:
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

    @unrolled
    def put_floors(
        floors: Value, first: Value, stop: Value, row_bytes: Value, outputs: Value, tap_bytes: Value
    ) -> None:
        """The first tap nearly always shows a negative weight for every output."""
        spare = constant([*range(width)], dtype, width) >= splat(convert(outputs, dtype), width)
        lowest = Register(select(spare, -1, constant(0, dtype, width)))
        for tap in loop(first, stop, tap_bytes):
            for row in loop(tap, tap + tap_bytes * minimum((lowest.value >= 0).any(), 1), row_bytes):
                lowest.value = minimum(lowest.value, load(row, dtype, width))
        store(floors, select(lowest.value < 0, -np.inf, lowest.value.like(0)))

    def pack_chunk(plan: _Weights, context: Context, job: int) -> None:
        number = quotient(job, plan.chunks.length)
        chunk = job - number * plan.chunks.length
        first = get(plan.chunks.address, chunk)
        staged, block = (
            context.scratch + plan.staged,
            context.shared + plan.packed.start + number * plan.packed.block_bytes,
        )
        clear(staged, plan.clear_bytes)
        transfer(plan.copy, context, get(plan.blocks.address, number) + first * plan.raw_input_pitch, staged)
        masked = 0
        for tap in range(plan.taps):
            for offset in range(0, plan.output_bytes, VECTOR_BYTES):
                start, outputs = staged + tap * plan.tap_bytes + offset, quotient(plan.output_bytes - offset, size)
                masked |= has_zero_tap(start, plan.tap_bytes, plan.row_bytes, outputs)
        put(block, chunk, masked)
        floors, stop = block + plan.packed.floors.start + chunk * plan.row_bytes, staged + plan.taps * plan.tap_bytes
        for offset in range(0, plan.row_bytes, VECTOR_BYTES):
            outputs = quotient(max(plan.output_bytes - offset, 0), size)
            put_floors(floors + offset, staged + offset, stop, plan.row_bytes, outputs, plan.tap_bytes)
        for index in range(plan.pieces.length):
            piece = item(_WeightTransform, plan.pieces.address, index)
            piece.transform(
                staged + piece.first_tap, plan.z_pitch, plan.y_pitch, plan.x_pitch, plan.tap_bytes,
                block + plan.packed.header_bytes + first * plan.input_bytes, piece.slots,
            )  # fmt: skip

    return pack_chunk
