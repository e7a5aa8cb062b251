"""The lengthwise kernel: the taps of a row in the lanes. It suits long windows that are few, or that lie far apart.

The kernel's rows are cut into segments, whose dot products are added up in 64 bits. A long kernel's segments are shared
out between jobs, and a second step adds up the shares.
"""

from math import inf, prod

import numpy as np

from convjit.backend import Kernel
from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels import planar
from convjit.backend.cpu.kernels.lengthwise.job import (
    STRIP,
    Along,
    Design,
    Lengthwise,
    RowStrip,
    job_routine,
    total_routine,
)
from convjit.backend.cpu.kernels.lengthwise.products import Types, products_routine
from convjit.backend.cpu.runtime.link import Pass
from convjit.backend.cpu.runtime.machine import LINE, lanes
from convjit.backend.cpu.runtime.memory import Tables
from convjit.backend.cpu.runtime.records import WORD, size_of
from convjit.backend.cpu.runtime.schedule import Step, place
from convjit.backend.cpu.tiling.boxes import Strides
from convjit.backend.cpu.transfer.gather import plan_border
from convjit.backend.cpu.transfer.move import Side, mover
from convjit.counts import ceil_div, round_up
from convjit.problem import Problem, Reduction


def declines(problem: Problem) -> str | None:
    if reason := planar.declines(problem):
        return reason
    if problem.w is None or problem.reduction is not Reduction.MULTIPLY:
        return "it computes weighted sums"
    if problem.bias or problem.residual or problem.activation or problem.skip_padding:
        return "it has no bias, residual or activation, and multiplies the padding"
    return None if problem.group_inputs == 1 else "it needs groups of one input channel"


def _design(problem: Problem) -> Design:
    axis, outputs = problem.axes[2], prod(problem.y.shape)
    segment = min(tuning.LENGTHWISE_SEGMENT_VECTORS * lanes(problem.sum_dtype), axis.kernel)
    row_segments, row_strips = ceil_div(axis.kernel, segment), ceil_div(axis.outputs, STRIP)
    segments = problem.taps // axis.kernel * row_segments
    most = min(tuning.MOST_LENGTHWISE_PARTIALS // outputs, tuning.LONGEST_LENGTHWISE_CHAIN)
    least = ceil_div(segments, tuning.LONGEST_LENGTHWISE_CHAIN)
    shares = max(min(problem.taps // tuning.LENGTHWISE_SHARE_TAPS, most), least)
    return Design(segment, row_segments, segments, shares, row_strips, outputs // axis.outputs * row_strips)


def _tap_pitches(problem: Problem) -> list[tuple[np.dtype, int]]:
    """The type of the cells and of the weights, and the bytes from one tap's to the next one's."""
    assert problem.w is not None
    return [(problem.x.dtype, problem.x.strides[3] * problem.axes[2].dilation), (problem.w.dtype, problem.w.strides[2])]


def cost(problem: Problem) -> float:
    axis, design, outputs = problem.axes[2], _design(problem), prod(problem.y.shape)
    if axis.kernel < tuning.FEWEST_LENGTHWISE_TAPS:
        return inf
    vectors = problem.taps // axis.kernel * ceil_div(axis.kernel, lanes(problem.sum_dtype))
    moving = design.segments * tuning.MOVE_CYCLES + problem.taps * tuning.LINED_UP_CELL_CYCLES
    cells, weights = (moving * (pitch != dtype.itemsize) for dtype, pitch in _tap_pitches(problem))
    per_output = vectors * tuning.LENGTHWISE_VECTOR_CYCLES + design.segments * tuning.LENGTHWISE_SUM_CYCLES + cells
    per_strip = design.segments * tuning.LENGTHWISE_SEGMENT_CYCLES + vectors * tuning.LENGTHWISE_WEIGHT_CYCLES + weights
    # The segments that meet the padding are gathered cell by cell.
    padded = sum(
        min((each.lead + max(each.end - each.size, 0)) / each.stride / each.outputs, 1) for each in problem.axes
    )
    gathered = min(padded, 1) * problem.taps * tuning.LENGTHWISE_GATHERED_CELL_CYCLES
    return outputs * (per_output + gathered) + design.strips * per_strip


def plan(problem: Problem) -> Pass:
    assert problem.w is not None
    x, w, y, tables, design, cycles = problem.x, problem.w, problem.y, Tables(), _design(problem), cost(problem)
    types = Types(x.dtype, w.dtype, problem.operand_dtype, problem.sum_dtype, problem.skip_zeros)
    size, units = w.dtype.itemsize, design.shares * design.strips
    cycles = min(cycles, problem.taps * prod(y.shape) * tuning.LENGTHWISE_GATHERED_CELL_CYCLES)
    along_z, along_y, along_x = (
        Along(
            plan_border(axis, 1, axis.span, tables), axis.kernel, axis.stride, axis.dilation, axis.before, axis.outputs
        )
        for axis in problem.axes
    )
    line_up_cells, line_up_weights = (
        None if pitch == dtype.itemsize else mover(Side(dtype, (dtype.itemsize, None)), Side(dtype, (pitch, None)))
        for dtype, pitch in _tap_pitches(problem)
    )
    data = Lengthwise(
        design=design,
        z=along_z,
        y=along_y,
        x=along_x,
        channels=y.shape[4],
        group_outputs=problem.group_outputs,
        input=place(x),
        input_strides=Strides(*x.strides),
        weights=place(w),
        weight_strides=Strides(*w.permute(3, 0, 1, 2, 5).strides),
        result=place(y),
        result_strides=Strides(*y.strides),
        add_products=products_routine(types),
        line_up_cells=line_up_cells,
        line_up_weights=line_up_weights,
        write=mover(Side(y.dtype, (y.strides[3], None)), Side(types.totals, (WORD, None))),
        weight_size=size,
        fill=tables.keep(np.ascontiguousarray(problem.fill.T)),
        jobs=min(ceil_div(int(cycles) + 1, tuning.LENGTHWISE_JOB_CYCLES), units),
        partial_bytes=round_up(min(along_x.outputs, STRIP) * WORD, LINE),
        strip=tables.scratch(size_of(RowStrip)),
        totals=tables.scratch(STRIP * WORD),
        cells=tables.scratch(design.segment * x.dtype.itemsize),
        taps=tables.scratch(design.segment * size),
    )
    at = tables.add(data)
    steps = [Step(job_routine(x.dtype), at, data.jobs)]
    if design.shares == 1:
        return Pass(tables, steps, cycles)
    steps.append(Step(total_routine(types.totals), at, design.strips))
    return Pass(tables, steps, cycles, shared_bytes=units * data.partial_bytes)


KERNEL = Kernel("lengthwise", declines, cost, plan)
