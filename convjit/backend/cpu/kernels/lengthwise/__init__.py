"""The lengthwise kernel: the taps of a row in the lanes. It suits long windows that are few, or that lie far apart.

The kernel's rows are cut into segments, whose dot products are added up in 64 bits. A long kernel's segments are shared
out between jobs, and a second step adds up the shares. A few interleaved channels share the lanes.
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
from convjit.geometry import Axis
from convjit.problem import Problem, Reduction


def declines(problem: Problem) -> str | None:
    if reason := planar.declines(problem):
        return reason
    if problem.w is None or problem.reduction is not Reduction.MULTIPLY:
        return "it computes weighted sums"
    if problem.bias or problem.residual or problem.activation or problem.skip_padding:
        return "it has no bias, residual or activation, and multiplies the padding"
    return None if problem.group_inputs == 1 else "it needs groups of one input channel"


def _together(problem: Problem) -> int:
    """All channels, if they are few and a window's row has no gaps."""
    x, channels, size = problem.x, problem.x.shape[4], problem.x.dtype.itemsize
    is_dense = x.strides[3:] == (channels * size, size) and problem.axes[2].dilation == problem.group_outputs == 1
    return channels if is_dense and channels <= min(tuning.MOST_LENGTHWISE_CHANNELS, lanes(problem.sum_dtype)) else 1


def _design(problem: Problem) -> Design:
    axis, outputs, together = problem.axes[2], prod(problem.y.shape), _together(problem)
    segment = min(tuning.LENGTHWISE_SEGMENT_VECTORS * (lanes(problem.sum_dtype) // together), axis.kernel)
    row_segments, row_strips = ceil_div(axis.kernel, segment), ceil_div(axis.outputs, STRIP)
    segments = problem.taps // axis.kernel * row_segments
    most = min(tuning.MOST_LENGTHWISE_PARTIALS // outputs, tuning.LONGEST_LENGTHWISE_CHAIN)
    least = ceil_div(segments, tuning.LONGEST_LENGTHWISE_CHAIN)
    shares = max(min(problem.taps // tuning.LENGTHWISE_SHARE_TAPS, most), least)
    strips = outputs // (axis.outputs * together) * row_strips
    return Design(together, segment, row_segments, segments, shares, row_strips, strips)


def _side(dtype: np.dtype, pitch: int, channel_pitch: int, together: int) -> Side:
    return Side(dtype, (pitch, channel_pitch if together > 1 else None))


def _dense(dtype: np.dtype, together: int) -> Side:
    return _side(dtype, together * dtype.itemsize, dtype.itemsize, together)


def _operands(problem: Problem, together: int) -> tuple[Side, Side]:
    """The cells and the weights, by tap and channel."""
    x, w = problem.x, problem.w
    assert w is not None
    cells = _side(x.dtype, x.strides[3] * problem.axes[2].dilation, x.strides[4], together)
    return cells, _side(w.dtype, w.strides[2], w.strides[3], together)


def _padded_share(axis: Axis) -> float:
    """Of the windows."""
    return 1 - len(axis.inner_windows) / axis.outputs


def cost(problem: Problem) -> float:
    (z, y, x), design = problem.axes, _design(problem)
    together, segments = design.together, design.segments
    if x.kernel * together < tuning.FEWEST_LENGTHWISE_TAPS:
        return inf
    vectors = problem.taps // x.kernel * ceil_div(x.kernel, lanes(problem.sum_dtype) // together)
    moving = segments * tuning.MOVE_CYCLES + problem.taps * tuning.LINED_UP_CELL_CYCLES
    cells, weights = (moving * (side != _dense(side.dtype, together)) for side in _operands(problem, together))
    per_window = vectors * tuning.LENGTHWISE_VECTOR_CYCLES + segments * tuning.LENGTHWISE_SUM_CYCLES + cells
    per_strip = segments * tuning.LENGTHWISE_SEGMENT_CYCLES + vectors * tuning.LENGTHWISE_WEIGHT_CYCLES + weights
    # Padding is gathered cell by cell. It is about a third of a window that meets it.
    gathering = problem.taps * (1 + together) * tuning.LENGTHWISE_GATHERED_CELL_CYCLES / 3
    per_window += _padded_share(x) * (gathering + segments * tuning.LENGTHWISE_SEGMENT_CYCLES)
    per_strip += min(_padded_share(z) + _padded_share(y), 1) * gathering
    return prod(problem.y.shape) // together * per_window + design.strips * per_strip


def plan(problem: Problem) -> Pass:
    assert problem.w is not None
    x, w, y, tables, design, cycles = problem.x, problem.w, problem.y, Tables(), _design(problem), cost(problem)
    types = Types(x.dtype, w.dtype, problem.operand_dtype, problem.sum_dtype, problem.skip_zeros, design.together)
    size, units, together = w.dtype.itemsize, design.shares * design.strips, design.together
    cycles = min(cycles, problem.taps * prod(y.shape) * tuning.LENGTHWISE_GATHERED_CELL_CYCLES)
    along_z, along_y, along_x = (
        Along(
            plan_border(axis, 1, axis.span, tables), axis.kernel, axis.stride, axis.dilation, axis.before, axis.outputs
        )
        for axis in problem.axes
    )
    cells, weights = _operands(problem, together)
    dense_cells, dense_weights = _dense(x.dtype, together), _dense(w.dtype, together)
    data = Lengthwise(
        design=design,
        z=along_z,
        y=along_y,
        x=along_x,
        channels=y.shape[4] // together,
        group_outputs=problem.group_outputs,
        input=place(x),
        input_strides=Strides(*x.strides),
        weights=place(w),
        weight_strides=Strides(*w.permute(3, 0, 1, 2, 5).strides),
        result=place(y),
        result_strides=Strides(*y.strides),
        add_products=products_routine(types),
        reads_in_place=cells == dense_cells,
        line_up_cells=mover(dense_cells, cells, together),
        line_up_weights=None if weights == dense_weights else mover(dense_weights, weights, together),
        write=mover(_side(y.dtype, y.strides[3], y.strides[4], together), _dense(types.totals, together), together),
        weight_size=size,
        fill=tables.keep(problem.fill),
        fill_row=x.shape[4] * x.dtype.itemsize,
        jobs=min(ceil_div(int(cycles) + 1, tuning.LENGTHWISE_JOB_CYCLES), units),
        partial_bytes=round_up(min(along_x.outputs, STRIP) * together * WORD, LINE),
        strip=tables.scratch(size_of(RowStrip)),
        totals=tables.scratch(STRIP * together * WORD),
        cells=tables.scratch(design.segment * together * x.dtype.itemsize),
        taps=tables.scratch(design.segment * together * size),
    )
    at = tables.add(data)
    steps = [Step(job_routine(x.dtype), at, data.jobs)]
    if design.shares == 1:
        return Pass(tables, steps, cycles)
    steps.append(Step(total_routine(types.totals), at, design.strips))
    return Pass(tables, steps, cycles, shared_bytes=units * data.partial_bytes)


KERNEL = Kernel("lengthwise", declines, cost, plan)
