"""A weight gradient, whatever its core: each job sums one band over one share of the boxes.

A core takes a stretch of boxes at a time, which is short enough to keep the error bound. If one stretch has all the
boxes, its sums go straight to the result. Otherwise each share adds up its stretches, and then the shares are added.
"""

from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels.gradient.division import Division, result_offsets
from convjit.backend.cpu.runtime.jit import helper, routine
from convjit.backend.cpu.runtime.link import Pass
from convjit.backend.cpu.runtime.machine import LINE, VECTOR_BYTES, lanes
from convjit.backend.cpu.runtime.memory import List, Tables, clear, get, quotient
from convjit.backend.cpu.runtime.records import item
from convjit.backend.cpu.runtime.schedule import Context, Job, Step
from convjit.backend.cpu.simd import Register, Value, convert, load, loop, store, unrolled, when
from convjit.backend.cpu.tiling.blocks import Band
from convjit.backend.cpu.tiling.jobs import Tiling
from convjit.backend.cpu.transfer.pack import Format, Transfer, block_dimensions, plan_transfer, transfer
from convjit.counts import ceil_div, round_up
from convjit.problem import Problem
from convjit.problem.dtypes import FLOAT32, FLOAT64, is_float


class SumBoxes(Protocol):
    """Sets `sums`, which has a `Format` for each of the band's blocks, to the gradient over these boxes."""

    def __call__(self, data: Any, context: Context, first: int, stop: int, band: Band, sums: int, /) -> None: ...


class Core(NamedTuple):
    sum_boxes: SumBoxes
    data: int
    stretch: int  # the most boxes that it takes


class _Shares(NamedTuple):
    core: Core
    boxes: int
    shares: int
    rounds: int  # a long share is summed in several steps, so that no job outlasts Ctrl-C
    round: int
    is_alone: bool
    bands: List
    unpack: Transfer
    raw_offsets: int
    block_bytes: int  # of the core's sums
    total_bytes: int  # of a block of a share's, which may be of a wider type
    share_bytes: int
    sums: int  # scratch


def format_of(problem: Problem, division: Division, width: int) -> Format:
    """Rows are in the order of the result's, so that they unpack in long runs. A spare one follows."""
    assert problem.w is not None
    w = problem.w
    order = (3, 0, 1, 2) if abs(w.strides[4]) > abs(w.strides[2]) else (0, 1, 2, 3)
    layout = Format.of(problem, width, order, division.inputs)
    return layout._replace(nbytes=round_up(layout.nbytes + width * problem.sum_dtype.itemsize, LINE))


def sharing_cycles(problem: Problem, division: Division, width: int) -> float:
    nbytes = division.block_count * format_of(problem, division, width).nbytes
    return nbytes * (tuning.PACKED_BYTE_CYCLES + (division.shares > 1) * division.shares * tuning.PARTIAL_BYTE_CYCLES)


def plan_shares(
    problem: Problem, division: Division, tiling: Tiling, width: int, core: Core, tables: Tables, cycles: float
) -> Pass:
    assert problem.w is not None
    w, dtype, bands = problem.w, problem.sum_dtype, division.all_bands()
    jobs = tiling.stacks * len(bands)
    rounds = max(min(int(cycles / jobs / tuning.MOST_CYCLES_PER_JOB) + 1, tiling.boxes_per_job), 1)
    is_long = rounds > 1 or tiling.boxes_per_job > core.stretch
    total_dtype = FLOAT64 if is_long and dtype == FLOAT32 else dtype
    block_bytes = format_of(problem, division, width).nbytes
    total_bytes = block_bytes * total_dtype.itemsize // dtype.itemsize
    totals = format_of(replace(problem, sum_dtype=total_dtype), division, width)
    dimensions = block_dimensions(w, division.blocks[0], totals, division.inputs, total_dtype.itemsize)
    data = _Shares(
        core=core,
        boxes=tiling.boxes,
        shares=tiling.stacks,
        rounds=rounds,
        round=0,
        is_alone=tiling.stacks == 1 and not is_long,
        bands=tables.list(bands),
        unpack=plan_transfer(w, dimensions, total_dtype, total_dtype, tables, unpack=True),
        raw_offsets=tables.list(result_offsets(problem, division)).address,
        block_bytes=block_bytes,
        total_bytes=total_bytes,
        share_bytes=division.block_count * total_bytes,
        sums=tables.scratch(division.band_blocks * block_bytes),
    )
    share = _share_routine(dtype, total_dtype)
    steps = [Step(share, tables.add(data._replace(round=number)), jobs) for number in range(rounds)]
    if data.is_alone:
        return Pass(tables, steps, cycles)
    if data.shares > 1:
        additions = ceil_div(data.share_bytes, tuning.BYTES_PER_ADDITION)
        steps.append(Step(_addition_routine(total_dtype), tables.add(data), additions))
    steps.append(Step(_unpacking_routine(), tables.add(data), len(bands)))
    return Pass(tables, steps, cycles, shared_bytes=data.shares * data.share_bytes)


@helper
def _unpack(plan: _Shares, context: Context, band: Band, totals: int) -> None:
    for number in range(band.first_block, band.stop_block):
        packed = totals + (number - band.first_block) * plan.total_bytes
        transfer(plan.unpack, context, get(plan.raw_offsets, number), packed)


@routine
def _share_routine(dtype: np.dtype, total_dtype: np.dtype) -> Job:
    width, growth = lanes(total_dtype), total_dtype.itemsize // dtype.itemsize

    @unrolled
    def add_stretch(totals: Value, sums: Value, nbytes: Value, accumulates: Value) -> None:
        for offset in loop(0, nbytes, width * dtype.itemsize):
            total = Register(convert(load(sums + offset, dtype, width), total_dtype))
            with when(accumulates > 0):
                total.value += load(totals + offset * growth, total_dtype, width)
            store(totals + offset * growth, total.value)

    def sum_share(plan: _Shares, context: Context, job: int) -> None:
        core, sums, share = plan.core, context.scratch + plan.sums, quotient(job, plan.bands.length)
        band = item(Band, plan.bands.address, job - share * plan.bands.length)
        part, parts = share * plan.rounds + plan.round, plan.shares * plan.rounds
        start, stop = quotient(part * plan.boxes, parts), quotient((part + 1) * plan.boxes, parts)
        totals = context.shared + share * plan.share_bytes + band.first_block * plan.total_bytes
        nbytes, first = (band.stop_block - band.first_block) * plan.block_bytes, start
        while first < stop or first == start:
            if first < stop:
                core.sum_boxes(core.data, context, first, min(first + core.stretch, stop), band, sums)
            else:
                clear(sums, nbytes)
            if plan.is_alone:
                _unpack(plan, context, band, sums)
            else:
                add_stretch(totals, sums, nbytes, plan.round > 0 or first > start)
            first += core.stretch

    return sum_share


@routine
def _addition_routine(dtype: np.dtype) -> Job:
    wide = FLOAT64 if is_float(dtype) else dtype

    @unrolled
    def add_up(start: Value, stop: Value, shares: Value, share_bytes: Value) -> None:
        for address in loop(start, stop, VECTOR_BYTES):
            total = Register(convert(load(address, dtype, lanes(dtype)), wide))
            for share in loop(1, shares):
                total.value += convert(load(address + share * share_bytes, dtype, lanes(dtype)), wide)
            store(address, convert(total.value, dtype))

    def add_shares(plan: _Shares, context: Context, job: int) -> None:
        first, start = context.shared, job * tuning.BYTES_PER_ADDITION
        stop = min(start + tuning.BYTES_PER_ADDITION, plan.share_bytes)
        add_up(first + start, first + stop, plan.shares, plan.share_bytes)

    return add_shares


@routine
def _unpacking_routine() -> Job:
    def unpack_band(plan: _Shares, context: Context, job: int) -> None:
        band = item(Band, plan.bands.address, job)
        _unpack(plan, context, band, context.shared + band.first_block * plan.total_bytes)

    return unpack_band
