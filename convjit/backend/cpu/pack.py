"""Lays weights out for a core, in its sum type, whatever their own type and strides.

The packed memory holds the bias, and then a `Format` for each block of output channels. Lanes beyond a block's last
channel are zero.
"""

from collections.abc import Callable, Sequence
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np

from convjit.backend.cpu.jit import helper, routine
from convjit.backend.cpu.machine import LINE, round_up
from convjit.backend.cpu.memory import List, Tables, call, clear, get, item, record
from convjit.backend.cpu.move import Side, mover
from convjit.backend.cpu.schedule import Phase, Place, locate, place, shared_memory
from convjit.backend.cpu.tiling import Block, starts
from convjit.problem import Problem, View

_INPUTS_PER_JOB = 64


class Dimension(NamedTuple):
    length: int
    packed_step: int
    raw_step: int


class Offsets(NamedTuple):
    packed: int
    raw: int


class Transfer(NamedTuple):
    """A copy with any number of dimensions: one move over three of them, from each of `offsets`."""

    raw: Place
    move: int
    outer: Dimension
    middle: Dimension
    inner: Dimension
    offsets: List


class Format(NamedTuple):
    """The byte steps of (KD, KH, KW, input) in a block, whose innermost axis is `width` output channels."""

    steps: tuple[int, ...]
    width: int
    nbytes: int

    @classmethod
    def of(cls, problem: Problem, width: int, order: Sequence[int] = (0, 1, 2, 3), inputs: int = 0) -> "Format":
        """`order` lists those four axes from the outermost in."""
        lengths = [*(axis.kernel for axis in problem.axes), inputs or problem.group_inputs]
        steps, step = [0] * 4, width * problem.sum_dtype.itemsize
        for axis in reversed(order):
            steps[axis], step = step, step * lengths[axis]
        return cls((*steps,), width, step)


class _Job(NamedTuple):
    transfer: int
    packed: int
    raw: int
    clear_bytes: int


class Packing(NamedTuple):
    """A phase that fills `nbytes` of shared memory. Two with the same `key` fill it alike from the same weights."""

    phase: Phase
    nbytes: int
    key: tuple


def bias_bytes(problem: Problem) -> int:
    return round_up(problem.y.shape[4] * problem.sum_dtype.itemsize, LINE) if problem.bias else 0


def plan_transfer(
    raw: View, dimensions: Sequence[Dimension], dtype: np.dtype, via: np.dtype, tables: Tables, unpack: bool = False
) -> Transfer:
    """The last dimension is the packed memory's innermost."""
    start, merged = Offsets(0, 0), []
    for length, packed_step, raw_step in dimensions:
        if raw_step < 0:
            start = Offsets(start.packed + (length - 1) * packed_step, start.raw + (length - 1) * raw_step)
            packed_step, raw_step = -packed_step, -raw_step
        if length > 1:
            if merged and merged[-1][1:] == (packed_step * length, raw_step * length):
                length *= merged.pop().length
            merged.append(Dimension(length, packed_step, raw_step))
    merged.sort(key=lambda d: (d.packed_step == dtype.itemsize, d.raw_step == raw.dtype.itemsize, d.length))
    *looped, outer, middle, inner = [Dimension(1, 0, 0)] * (3 - len(merged)) + merged
    if middle.raw_step != raw.dtype.itemsize and outer.length > 1 and outer.raw_step < middle.raw_step:
        outer, middle = middle, outer
    offsets = [
        Offsets(
            start.packed + sum(i * d.packed_step for i, d in zip(index, looped, strict=True)),
            start.raw + sum(i * d.raw_step for i, d in zip(index, looped, strict=True)),
        )
        for index in product(*(range(d.length) for d in looped))
    ]
    packed_side, raw_side = Side(dtype, (None, inner.packed_step)), Side(raw.dtype, (middle.raw_step, inner.raw_step))
    move = mover(raw_side, packed_side) if unpack else mover(packed_side, raw_side, via=via)
    return Transfer(place(raw), move, outer, middle, inner, tables.list(offsets))


def block_dimensions(w: View, block: Block, layout: Format, inputs: int, item_size: int) -> list[Dimension]:
    """The dimensions of one block's weights, for `inputs` input channels."""
    outputs = min(block.outputs, w.shape[5])
    taps = [Dimension(w.shape[axis], layout.steps[axis], w.strides[axis]) for axis in range(3)]
    groups = Dimension(block.outputs // outputs, outputs * item_size, w.strides[3])
    return [*taps, Dimension(inputs, layout.steps[3], w.strides[4]), groups, Dimension(outputs, item_size, w.strides[5])]


def block_offset(w: View, block: Block) -> int:
    group, output = divmod(block.first_output, w.shape[5])
    return group * w.strides[3] + output * w.strides[5]


def plan_block(problem: Problem, block: Block, layout: Format, inputs: int, tables: Tables) -> Transfer:
    assert problem.w is not None
    dimensions = block_dimensions(problem.w, block, layout, inputs, problem.sum_dtype.itemsize)
    return plan_transfer(problem.w, dimensions, problem.sum_dtype, problem.operand_dtype, tables)


def plan_vector(problem: Problem, vector: View, tables: Tables) -> Transfer:
    dimension = Dimension(vector.shape[0], problem.sum_dtype.itemsize, vector.strides[0])
    return plan_transfer(vector, [dimension], problem.sum_dtype, problem.operand_dtype, tables)


def plan_vectors(problem: Problem, vectors: Sequence[tuple[View, int]], nbytes: int, tables: Tables) -> Packing:
    """Pack 1-D arrays, each at its offset."""
    jobs = [_Job(tables.add(plan_vector(problem, view, tables)), offset, 0, 0) for view, offset in vectors]
    return Packing(Phase(_pack_routine(), *tables.list(jobs)), nbytes, (*vectors, problem.sum_dtype))


def plan_packing(problem: Problem, blocks: Sequence[Block], layout: Format, tables: Tables) -> Packing:
    w, start = problem.w, bias_bytes(problem)
    if w is None:
        return plan_vectors(problem, [(problem.bias, 0)] if problem.bias else [], start, tables)
    padded = blocks[0].outputs < layout.width
    inputs = w.shape[4] if padded or prod(w.shape[:3]) * w.shape[4] < 1024 else min(w.shape[4], _INPUTS_PER_JOB)
    transfer = tables.add(plan_block(problem, blocks[0], layout, inputs, tables))
    jobs = [
        _Job(
            transfer,
            packed=start + number * layout.nbytes + first * layout.steps[3],
            raw=block_offset(w, block) + first * w.strides[4],
            clear_bytes=layout.nbytes if padded else 0,
        )
        for first in starts(w.shape[4], inputs)
        for number, block in enumerate(blocks)
    ]
    if problem.bias:
        jobs.append(_Job(tables.add(plan_vector(problem, problem.bias, tables)), 0, 0, 0))
    key = (layout, blocks[0], problem.sum_dtype, problem.operand_dtype)
    return Packing(Phase(_pack_routine(), *tables.list(jobs)), start + len(blocks) * layout.nbytes, key)


@helper
def transfer_in(transfer: Transfer, run: int, raw_offset: int, packed: int) -> None:
    outer, middle, inner = transfer.outer, transfer.middle, transfer.inner
    raw = locate(run, transfer.raw) + raw_offset
    for number in range(transfer.offsets.length):
        call(
            transfer.move,
            packed + get(transfer.offsets.address, 2 * number), outer.packed_step, middle.packed_step, inner.packed_step,
            raw + get(transfer.offsets.address, 2 * number + 1), outer.raw_step, middle.raw_step, inner.raw_step,
            outer.length, middle.length, inner.length,
        )  # fmt: skip


@routine
def _pack_routine() -> Callable[..., int]:
    def pack(jobs: int, run: int, _scratch: int, number: int) -> int:
        job = item(_Job, jobs, number)
        packed = shared_memory(run) + job.packed
        clear(packed, job.clear_bytes)
        transfer_in(record(Transfer, job.transfer), run, job.raw, packed)
        return 0

    return pack
