"""`pad`: stage alone, gathering each box straight into the result."""

from typing import NamedTuple

import numpy as np

from convjit.backend import Kernel
from convjit.backend.cpu import tuning
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.link import Pass
from convjit.backend.cpu.runtime.machine import LINE
from convjit.backend.cpu.runtime.memory import Tables, quotient
from convjit.backend.cpu.runtime.records import NO_ROUTINE, record, size_of
from convjit.backend.cpu.runtime.schedule import Context, Job, Step, place
from convjit.backend.cpu.tiling.blocks import Block
from convjit.backend.cpu.tiling.boxes import Box, Cut, Cuts, Strides, find_box
from convjit.backend.cpu.tiling.jobs import fit_box, plan_jobs
from convjit.backend.cpu.transfer.costs import move_cycles
from convjit.backend.cpu.transfer.finish import Output, first_output_of
from convjit.backend.cpu.transfer.gather import Source
from convjit.backend.cpu.transfer.move import Side
from convjit.backend.cpu.transfer.stage import Staging, plan_source
from convjit.counts import ceil_div
from convjit.problem import Problem, Reduction


class _Copy(NamedTuple):
    cuts: Cuts
    boxes: int
    stacks: int
    channels: int
    band_channels: int
    source: Source
    result: Output
    box: int  # scratch


def declines(problem: Problem) -> str | None:
    selects = problem.reduction is Reduction.MAXIMUM and problem.taps == 1 and problem.x.dtype == problem.y.dtype
    return None if selects and not (problem.bias or problem.residual or problem.activation) else "it only pads"


def cost(problem: Problem) -> float:
    return problem.pixels * problem.y.shape[4] * problem.y.dtype.itemsize / LINE


def transposing_cycles(problem: Problem) -> float:
    """For a copy of one row of pixels between planar and interleaved channels."""
    (*_, pixels, channels), dtype = problem.y.shape, problem.y.dtype
    target, source = (Side(dtype, (view.strides[3], view.strides[4])) for view in (problem.y, problem.x))
    return move_cycles(target, source, channels, pixels, channels) + tuning.COPY_CYCLES_PER_LINE * cost(problem)


def plan(problem: Problem) -> Pass:
    y, tables, cycles = problem.y, Tables(), tuning.COPY_CYCLES_PER_LINE * cost(problem)
    channels, size = y.shape[4], y.dtype.itemsize
    planes = abs(y.strides[4]) > abs(y.strides[3])
    band_channels = (
        int(np.clip(tuning.COPY_PLANE_BYTES // (problem.pixels // problem.batch * size), 1, channels))
        if planes
        else channels
    )
    pixels = tuning.COPY_BOX_BYTES / (band_channels * size)
    cuts = fit_box([Cut.along(axis) for axis in problem.axes], pixels, np.inf, widest=pixels)
    tiling = plan_jobs(problem.batch, cuts, [Block(0, channels, 0, channels)], cycles, pixels, 1)
    strides = Strides(*y.strides)
    source = plan_source(problem, Staging(False, y.dtype, always_copy=True, into=y), tiling, tables)
    result = Output(place(y), strides, strides, NO_ROUTINE)
    data = _Copy(
        tiling.cuts,
        tiling.boxes,
        tiling.stacks,
        channels,
        band_channels,
        source,
        result,
        tables.scratch(size_of(Box)),
    )
    jobs = tiling.stacks * ceil_div(channels, band_channels)
    return Pass(tables, [Step(_job_routine(), tables.add(data), jobs)], cycles)


@routine
def _job_routine() -> Job:
    def copy_job(plan: _Copy, context: Context, job: int) -> None:
        box = record(Box, context.scratch + plan.box)
        bands = quotient(plan.channels + plan.band_channels - 1, plan.band_channels)
        stack = quotient(job, bands)
        first = (job - stack * bands) * plan.band_channels
        for number in range(quotient(stack * plan.boxes, plan.stacks), quotient((stack + 1) * plan.boxes, plan.stacks)):
            find_box(plan.cuts, number, box)
            channels, target = (
                min(plan.band_channels, plan.channels - first),
                first_output_of(plan.result, context, box, first),
            )
            plan.source.gather(plan.source, context, box, first, channels, target)

    return copy_job


KERNEL = Kernel("copy", declines, cost, plan)
