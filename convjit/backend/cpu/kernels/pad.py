"""`pad`: stage alone, gathering each box straight into the result."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from convjit.backend import Kernel
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.machine import L2_BYTES
from convjit.backend.cpu.runtime.memory import Tables, call, quotient, record, size_of
from convjit.backend.cpu.runtime.schedule import Phase, Program, place, useful_threads
from convjit.backend.cpu.tiling.blocks import Block
from convjit.backend.cpu.tiling.boxes import Box, Cut, Cuts, Steps, find_box
from convjit.backend.cpu.tiling.jobs import deal, fit_box
from convjit.backend.cpu.transfer.finish import Output, address_of
from convjit.backend.cpu.transfer.gather import Source
from convjit.backend.cpu.transfer.stage import Staging, plan_source
from convjit.counts import ceil_div
from convjit.problem import Problem, Reduction


class _Copy(NamedTuple):
    cuts: Cuts
    boxes: int
    stacks: int
    channels: int
    band_channels: int
    source: int
    result: Output
    box: int  # scratch


def declines(problem: Problem) -> str | None:
    selects = problem.reduction is Reduction.MAXIMUM and problem.taps == 1 and problem.x.dtype == problem.y.dtype
    return None if selects and not (problem.bias or problem.residual or problem.activation) else "it only pads"


def cost(problem: Problem) -> float:
    return problem.pixels * problem.y.shape[4] * problem.y.dtype.itemsize / 64


def plan(problem: Problem) -> Program:
    y, tables, cycles = problem.y, Tables(), 6 * cost(problem)
    channels, size = y.shape[4], y.dtype.itemsize
    planes = abs(y.strides[4]) > abs(y.strides[3])
    band_channels = (
        int(np.clip(L2_BYTES // 16 // (problem.pixels // problem.batch * size), 1, channels)) if planes else channels
    )
    pixels = L2_BYTES / 4 / (band_channels * size)
    cuts = fit_box([Cut.along(axis) for axis in problem.axes], pixels, np.inf, widest=pixels)
    tiling = deal(problem.batch, cuts, [Block(0, channels, 0, channels)], useful_threads(cycles), pixels, 1)
    steps = Steps(*y.strides)
    source = plan_source(problem, Staging(False, y.dtype, always_copy=True, into=y), tiling, tables)
    result = Output(place(y), steps, steps, 0)
    data = _Copy(
        tiling.cuts,
        tiling.boxes,
        tiling.stacks,
        channels,
        band_channels,
        tables.add(source),
        result,
        tables.scratch(size_of(Box)),
    )
    jobs = tiling.stacks * ceil_div(channels, band_channels)
    return Program(tables, [Phase(_job_routine(), tables.add(data), jobs)], cycles, jobs)


@routine
def _job_routine() -> Callable[..., int]:
    def copy_job(at: int, run: int, scratch: int, job: int) -> int:
        plan = record(_Copy, at)
        box, gather = record(Box, scratch + plan.box), record(Source, plan.source).gather
        bands = quotient(plan.channels + plan.band_channels - 1, plan.band_channels)
        stack = quotient(job, bands)
        first = (job - stack * bands) * plan.band_channels
        for number in range(quotient(stack * plan.boxes, plan.stacks), quotient((stack + 1) * plan.boxes, plan.stacks)):
            find_box(plan.cuts, number, box)
            channels, target = min(plan.band_channels, plan.channels - first), address_of(plan.result, run, box, first)
            call(gather, plan.source, run, scratch + plan.box, first, channels, target)
        return 0

    return copy_job


KERNEL = Kernel("copy", declines, cost, plan)
