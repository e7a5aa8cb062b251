"""Lays weights out for a core, in its sum type, whatever their own type and strides.

The packed memory holds the bias, and then a `Format` for each block of output channels. Lanes beyond a block's last
channel are zero.
"""

from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from convjit.backend.cpu.runtime.jit import helper, routine
from convjit.backend.cpu.runtime.machine import LINE
from convjit.backend.cpu.runtime.memory import List, Tables, call, clear, item, record
from convjit.backend.cpu.runtime.schedule import Phase, Place, locate, place, shared_memory
from convjit.backend.cpu.tiling.blocks import Block
from convjit.backend.cpu.transfer.move import Side, mover
from convjit.counts import round_up, starts
from convjit.problem import Problem, View

_ROWS_PER_JOB = 576
_CACHED_BYTES = 8 << 20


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
    unpacks: bool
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
    """Phases that fill `nbytes` of shared memory. Two with the same `key` fill it alike from the same weights."""

    phases: list[Phase]
    nbytes: int
    key: tuple


def bias_bytes(problem: Problem) -> int:
    return round_up(problem.y.shape[4] * problem.sum_dtype.itemsize, LINE) if problem.bias else 0


def packing_cycles(problem: Problem, rows: float) -> float:
    """To pack and first read `rows` rows of weights for each input channel."""
    nbytes = rows * problem.group_inputs * problem.y.shape[4] * problem.sum_dtype.itemsize if problem.w else 0
    # Weights that are packed for one call and outgrow the caches make a trip to memory and back.
    return nbytes / 16 + (0 if problem.reuses_weights else max(nbytes - _CACHED_BYTES, 0) / 3)


def plan_transfer(
    raw: View, dimensions: Sequence[Dimension], dtype: np.dtype, via: np.dtype, tables: Tables, unpack: bool = False
) -> Transfer:
    """The last dimension is the packed memory's innermost."""
    start = Offsets(0, 0)
    merged: list[Dimension] = []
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
    return Transfer(place(raw), unpack, move, outer, middle, inner, tables.list(offsets))


def block_dimensions(w: View, block: Block, layout: Format, inputs: int, item_size: int) -> list[Dimension]:
    """The dimensions of one block's weights, for `inputs` input channels."""
    outputs = min(block.outputs, w.shape[5])
    taps = [Dimension(w.shape[axis], layout.steps[axis], w.strides[axis]) for axis in range(3)]
    groups = Dimension(block.outputs // outputs, outputs * item_size, w.strides[3])
    return [
        *taps,
        Dimension(inputs, layout.steps[3], w.strides[4]),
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


def plan_vectors(problem: Problem, vectors: Sequence[tuple[View, int]], nbytes: int, tables: Tables) -> Packing:
    """Pack 1-D arrays, each at its offset."""
    jobs, dtype = [], problem.sum_dtype
    for view, offset in vectors:
        dimension = Dimension(view.shape[0], dtype.itemsize, view.strides[0])
        jobs.append(
            _Job(tables.add(plan_transfer(view, [dimension], dtype, problem.operand_dtype, tables)), offset, 0, 0)
        )
    return Packing([Phase(_pack_routine(), *tables.list(jobs))], nbytes, (*vectors, dtype))


def plan_bias(problem: Problem, tables: Tables) -> list[Phase]:
    return plan_vectors(problem, [(problem.bias, 0)], 0, tables).phases if problem.bias else []


def plan_packing(problem: Problem, blocks: Sequence[Block], layout: Format, tables: Tables) -> Packing:
    phases, start = plan_bias(problem, tables), bias_bytes(problem)
    if problem.w is None:
        return Packing(phases, start, ("bias", problem.sum_dtype))
    padded = blocks[0].outputs < layout.width
    inputs = problem.group_inputs if padded else _inputs_per_job(problem)
    copy = plan_block(problem, blocks[0], layout, inputs, tables)
    phases.append(_block_jobs(problem.w, blocks, layout, inputs, copy, start, padded, tables))
    key = (layout, blocks[0], problem.sum_dtype, problem.operand_dtype)
    return Packing(phases, start + len(blocks) * layout.nbytes, key)


def plan_unpacking(problem: Problem, blocks: Sequence[Block], layout: Format, dtype: np.dtype, tables: Tables) -> Phase:
    """The way back, for a weight gradient of type `dtype` in shared memory."""
    assert problem.w is not None
    inputs = _inputs_per_job(problem)
    dimensions = block_dimensions(problem.w, blocks[0], layout, inputs, dtype.itemsize)
    copy = plan_transfer(problem.w, dimensions, dtype, dtype, tables, unpack=True)
    return _block_jobs(problem.w, blocks, layout, inputs, copy, 0, False, tables)


def _inputs_per_job(problem: Problem) -> int:
    return min(problem.group_inputs, max(_ROWS_PER_JOB // problem.taps, 16))


def _block_jobs(
    w: View,
    blocks: Sequence[Block],
    layout: Format,
    inputs: int,
    copy: Transfer,
    start: int,
    clears: bool,
    tables: Tables,
) -> Phase:
    address = tables.add(copy)
    jobs = [
        _Job(
            address,
            packed=start + number * layout.nbytes + first * layout.steps[3],
            raw=block_offset(w, block) + first * w.strides[4],
            clear_bytes=layout.nbytes if clears else 0,
        )
        for number, block in enumerate(blocks)
        for first in starts(w.shape[4], inputs)
    ]
    return Phase(_pack_routine(), *tables.list(jobs))


@helper
def transfer(copy: Transfer, run: int, raw_offset: int, packed: int) -> None:
    outer, middle, inner = copy.outer, copy.middle, copy.inner
    for number in range(copy.offsets.length):
        offsets = item(Offsets, copy.offsets.address, number)
        to = packed + offsets.packed, outer.packed_step, middle.packed_step, inner.packed_step
        at = locate(run, copy.raw) + raw_offset + offsets.raw, outer.raw_step, middle.raw_step, inner.raw_step
        if copy.unpacks:
            to, at = at, to
        call(
            copy.move, to[0], to[1], to[2], to[3], at[0], at[1], at[2], at[3], outer.length, middle.length, inner.length
        )


@routine
def _pack_routine() -> Callable[..., int]:
    def pack(jobs: int, run: int, _scratch: int, number: int) -> int:
        job = item(_Job, jobs, number)
        packed = shared_memory(run) + job.packed
        clear(packed, job.clear_bytes)
        transfer(record(Transfer, job.transfer), run, job.raw, packed)
        return 0

    return pack
