"""Overlap-save: a job takes one tile through stage, the FFT and finish, for a band of output channels in turn."""

from math import inf
from typing import NamedTuple

import numpy as np

from convjit.backend import Kernel
from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels import planar
from convjit.backend.cpu.kernels.fft import layout
from convjit.backend.cpu.kernels.fft.estimates import begin_kernel, transform_kernel
from convjit.backend.cpu.kernels.fft.floats import INFINITY
from convjit.backend.cpu.kernels.fft.layout import Input, Result, prepare_result, stage_cells
from convjit.backend.cpu.kernels.fft.parts import WHOLE
from convjit.backend.cpu.kernels.fft.remedies import NON_FINITE, Remedy, remedy_routine
from convjit.backend.cpu.kernels.fft.shape import Shape, Task, choose_shape
from convjit.backend.cpu.kernels.fft.tile import OpenTile, Tile, Types
from convjit.backend.cpu.kernels.fft.transform import radices
from convjit.backend.cpu.runtime.jit import helper, routine
from convjit.backend.cpu.runtime.link import Packing, Pass
from convjit.backend.cpu.runtime.machine import FUSES_MULTIPLY_ADD, LINE
from convjit.backend.cpu.runtime.memory import List, Tables, address, clear, quotient
from convjit.backend.cpu.runtime.records import Record, item, record, size_of
from convjit.backend.cpu.runtime.schedule import Context, Job, Step, pause_if_late
from convjit.backend.cpu.tiling.blocks import Band, bands_of, blocks_in_groups
from convjit.backend.cpu.tiling.boxes import Box, Cuts, Strides, find_box
from convjit.backend.cpu.transfer.mend import Mend, Mending, mend_routine, plan_mending
from convjit.backend.cpu.transfer.move import Mover, Side, mover
from convjit.backend.cpu.transfer.pack import Transfer, bias_bytes, plan_bias, transfer
from convjit.counts import ceil_div
from convjit.problem import Problem, Reduction


class _Kernels(NamedTuple):
    """A prepared kernel is its taps, a line with a `Head`, and the spectrum."""

    weights: Transfer
    group_outputs: int
    group_pitch: int
    output_pitch: int
    distinct: int
    begin: Job
    parts: int  # that each is then transformed in
    are_shared: bool  # or else each tile prepares its own
    start: int  # in shared or scratch memory
    pitch: int


class _Thinning(NamedTuple):
    """With a stride along x, a channel's sums go to a box of their own, from which the wanted ones are moved."""

    move: Mover | None
    box: int  # these two are scratch
    sums: int
    strides: Strides


class _Tiled(NamedTuple):
    tile: Tile
    kernels: _Kernels
    input: Input
    result: Result
    bands: List
    remedy: Remedy
    thinning: _Thinning
    mend: Mend | None
    mending: Mending
    cells: int  # these five are scratch
    data: int
    spare: int
    part: int
    ones: int


def declines(problem: Problem) -> str | None:
    if reason := planar.declines(problem):
        return reason
    if problem.w is None or problem.reduction is not Reduction.MULTIPLY:
        return "it computes weighted sums"
    if problem.precision == "highest":
        return "precision='highest' rules it out"
    if Types.of(problem).products_round and problem.precision != "fast" and not FUSES_MULTIPLY_ADD:
        return "without a fused multiply-add, it takes float64 only under precision='fast'"
    return None


def cost(problem: Problem) -> float:
    return _shape(problem).cycles if problem.taps >= tuning.FEWEST_FFT_TAPS else inf


def plan(problem: Problem) -> Pass:
    tables, shape = Tables(), _shape(problem)
    bands = bands_of(blocks_in_groups(problem, 1), _count_bands(problem))
    tile, boxes = layout.plan_tile(problem, shape, tables), layout.count_boxes(problem, shape.cuts)
    kernels = _plan_kernels(problem, shape, tile, boxes, tables)
    tiled = _Tiled(
        tile=tile,
        kernels=kernels,
        input=layout.plan_input(problem, shape, tables),
        result=layout.plan_result(problem, shape.cuts, bands, tables),
        bands=tables.list(bands),
        remedy=remedy_routine(Types.of(problem)),
        thinning=_plan_thinning(problem, shape.cuts, tables),
        mend=mend_routine(problem) if problem.skip_padding else None,
        mending=plan_mending(problem, shape.cuts),
        cells=tables.scratch(tile.cells_bytes),
        data=tables.scratch(tile.finer.words * tile.word_bytes),
        spare=tables.scratch(LINE + tile.finer.words * tile.word_bytes),
        part=tables.scratch(tile.cells_bytes),
        ones=tables.scratch(0 if problem.skip_zeros else tile.taps_bytes),
    )
    data, shared = tables.add(tiled), kernels.distinct * kernels.are_shared
    steps = plan_bias(problem, tables)
    if shared:
        steps += [Step(kernels.begin, data, shared), Step(_transform_routine(), data, shared * kernels.parts)]
    jobs, nbytes = Step(_job_routine(), data, boxes * len(bands)), bias_bytes(problem) + shared * kernels.pitch
    # No spectrum outlives the call, since a layer would then keep another for each size of its input.
    if nbytes <= tuning.PRIVATE_SPECTRA_BYTES:
        return Pass(tables, [jobs], shape.cycles, Packing(steps, nbytes))
    return Pass(tables, [*steps, jobs], shape.cycles, shared_bytes=nbytes)


def _distinct_kernels(problem: Problem) -> int:
    """A filter has the same one for every channel."""
    assert problem.w is not None
    return problem.group_outputs * (problem.groups if problem.w.strides[3] else 1)


def _count_bands(problem: Problem) -> int:
    """Channels that share cache lines are finished together."""
    y = problem.y
    return ceil_div(y.shape[4], tuning.FFT_BAND_CHANNELS if abs(y.strides[4]) < abs(y.strides[3]) else 1)


def _shape(problem: Problem) -> Shape:
    x, bands, types = problem.x, _count_bands(problem), Types.of(problem)
    task = Task(
        axes=problem.axes,
        inputs=problem.group_inputs,
        jobs=problem.batch * bands,
        outputs=problem.y.shape[4] / bands,
        kernels=_distinct_kernels(problem),
        digits=np.finfo(types.rounding).nmant + 1 if types.are_floats and problem.precision != "fast" else 0,
        is_scattered=x.strides[3] != x.dtype.itemsize,
    )
    return choose_shape(task)


def _plan_kernels(problem: Problem, shape: Shape, tile: Tile, boxes: int, tables: Tables) -> _Kernels:
    assert problem.w is not None
    distinct, nbytes = _distinct_kernels(problem), tile.taps_bytes + LINE + shape.words * tile.word_bytes
    are_shared = boxes * problem.y.shape[4] > distinct and (distinct - 1) * nbytes <= tuning.MOST_SPECTRA_BYTES
    return _Kernels(
        weights=layout.plan_weights(problem, shape, tables),
        group_outputs=problem.group_outputs,
        group_pitch=problem.w.strides[3],
        output_pitch=problem.w.strides[5],
        distinct=distinct,
        begin=_begin_routine(),
        parts=radices(shape.length)[0],
        are_shared=are_shared,
        start=bias_bytes(problem) if are_shared else tables.scratch(nbytes),
        pitch=nbytes,
    )


def _plan_thinning(problem: Problem, cuts: Cuts, tables: Tables) -> _Thinning:
    dtype, size, thins = problem.sum_dtype, problem.sum_dtype.itemsize, cuts.x.cell_stride > 1
    row, spacing = layout.read_columns(cuts) * size, cuts.x.cell_stride * size
    strides = Strides(cuts.z.extent * cuts.y.extent * row, cuts.y.extent * row, row, spacing, 0)
    move = mover(Side(dtype, (size, None)), Side(dtype, (spacing, None))) if thins else None
    return _Thinning(move, tables.scratch(size_of(Box)), tables.scratch(strides.image * thins), strides)


@helper
def _kernel_at(kernels: _Kernels, context: Context, number: int) -> int:
    return kernels.start + (context.shared + number * kernels.pitch if kernels.are_shared else context.scratch)


@routine
def _begin_routine() -> Job:
    def begin(plan: _Tiled, context: Context, number: int) -> None:
        tile, kernels = plan.tile, plan.kernels
        taps, group = _kernel_at(kernels, context, number), quotient(number, kernels.group_outputs)
        output = number - group * kernels.group_outputs
        clear(taps, tile.taps_bytes)
        transfer(kernels.weights, context, group * kernels.group_pitch + output * kernels.output_pitch, taps)
        begin_kernel(tile, tile.first, taps, taps + tile.taps_bytes)

    return begin


@routine
def _transform_routine() -> Job:
    def transform_part(plan: _Tiled, context: Context, job: int) -> None:
        number = quotient(job, plan.kernels.parts)
        kernel = _kernel_at(plan.kernels, context, number) + plan.tile.taps_bytes
        transform_kernel(plan.tile.first, kernel, job - number * plan.kernels.parts, 1)

    return transform_part


@helper
def _correlate_channel(plan: _Tiled, context: Context, box: Box, work: Record, target: int) -> None:
    tile, kernels, scratch = plan.tile, plan.kernels, context.scratch
    number = work.channel % kernels.distinct
    work.taps = _kernel_at(kernels, context, number)
    work.kernel, work.cells, work.data = work.taps + tile.taps_bytes, scratch + plan.cells, scratch + plan.data
    if not kernels.are_shared:
        kernels.begin(plan, context, number)
        transform_kernel(tile.first, work.kernel, 0, kernels.parts)
    work.spare, work.part, work.ones = scratch + plan.spare, scratch + plan.part, scratch + plan.ones
    work.way, work.ceiling, work.spent, work.step = address(tile.first), INFINITY, 0, NON_FINITE
    clear(work.cells, tile.cells_bytes)
    stage_cells(plan.input, context, box, quotient(work.channel, kernels.group_outputs), work.cells)
    tile.estimate(tile, work, WHOLE)
    if plan.thinning.move:
        dense = record(Box, scratch + plan.thinning.box)
        dense.z, dense.y, dense.strides = box.z, box.y, plan.thinning.strides
        dense.x.length = (box.x.length - 1) * plan.result.cuts.x.cell_stride + 1
        plan.result.read_box(tile, work, dense, 0, scratch + plan.thinning.sums)
    else:
        plan.result.read_box(tile, work, box, 0, target)


@helper
def _thin(thinning: _Thinning, context: Context, box: Box, target: int) -> None:
    dense, strides = thinning.strides, box.strides
    for z in range(box.z.length):
        if thinning.move:
            thinning.move(
                target + z * strides.z, strides.y, strides.x, 0,
                context.scratch + thinning.sums + z * dense.z, dense.y, dense.x, 0, box.y.length, box.x.length, 1,
            )  # fmt: skip


@routine
def _job_routine() -> Job:
    def filter_tile(plan: _Tiled, context: Context, job: int) -> None:
        result, number = plan.result, quotient(job, plan.bands.length)
        box, work = record(Box, context.scratch + result.box), record(OpenTile, context.scratch + result.work)
        channels = item(Band, plan.bands.address, job - number * plan.bands.length).channels
        first = channels.first_output
        if not context.resumes:
            if not find_box(result.cuts, number, box):
                return
            prepare_result(result, context, box, first)
            work.channel = first
        while work.channel < first + channels.outputs:
            target = box.target + (work.channel - first) * box.strides.channel
            if work.listed:
                work.step = plan.remedy(plan.tile, work)
            else:
                _correlate_channel(plan, context, box, work, target)
            if not work.listed:
                _thin(plan.thinning, context, box, target)
                work.channel += 1
            # What the doubts cost depends on the data, so no plan can bound it.
            if pause_if_late(context):
                return
        if plan.mend:
            plan.mend(plan.mending, context, box, first, channels.outputs)
        result.finish_box(result.finish, context, box, first, channels.outputs)

    return filter_tile


KERNEL = Kernel("fft", declines, cost, plan)
