"""Mends the sums of a pass whose padding must not count.

Cores multiply padding like any other cell, which makes NaN of an infinite weight. Such a weight leaves no sum of its
channel finite, so one look at each channel of a box finds it. The sums that meet padding are then taken again.
"""

from typing import NamedTuple, Protocol

import numpy as np

from convjit.backend.cpu.runtime.jit import helper, routine
from convjit.backend.cpu.runtime.memory import quotient, stack_bytes
from convjit.backend.cpu.runtime.records import Record, record, size_of
from convjit.backend.cpu.runtime.schedule import Context, Place, locate, place
from convjit.backend.cpu.simd import Value, convert, load, multiply_add, store, unrolled
from convjit.backend.cpu.tiling.boxes import Box, Cuts, Strip
from convjit.problem import Problem
from convjit.problem.dtypes import FLOAT64, INT64


class _Axis(NamedTuple):
    size: int
    kernel: int
    dilation: int
    spacing: int  # positions from one output of a box to the next
    x_pitch: int
    w_pitch: int


class Mending(NamedTuple):
    x: Place
    w: Place
    z: _Axis
    y: _Axis
    x_axis: _Axis
    inputs: int  # of a group, as are the outputs
    outputs: int
    image_pitch: int
    channel_pitch: int
    group_pitch: int  # these three are the weights'
    input_pitch: int
    output_pitch: int


class Mend(Protocol):
    def __call__(self, plan: Mending, context: Context, box: Box, first_output: int, outputs: int) -> None: ...


class _Taps(NamedTuple):
    """Those of one output that meet the input along an axis, and the offsets of the first."""

    length: int
    x: int
    w: int


class _Window(NamedTuple):
    z: _Taps
    y: _Taps
    x: _Taps


def plan_mending(problem: Problem, cuts: Cuts) -> Mending:
    x, w = problem.x, problem.w
    assert w is not None
    z, y, x_axis = (
        _Axis(axis.size, axis.kernel, axis.dilation, axis.stride * cut.subgrids, x_pitch, w_pitch)
        for axis, cut, x_pitch, w_pitch in zip(problem.axes, cuts, x.strides[1:4], w.strides[:3], strict=True)
    )
    groups = problem.group_inputs, problem.group_outputs
    return Mending(place(x), place(w), z, y, x_axis, *groups, x.strides[0], x.strides[4], *w.strides[3:])


def mend_routine(problem: Problem) -> Mend:
    assert problem.w is not None
    return _mend_routine(problem.x.dtype, problem.w.dtype, problem.operand_dtype, problem.sum_dtype)


@helper
def _find_taps(axis: _Axis, strip: Strip, output: int, taps: Record) -> int:
    """Fill in `taps`, and return how many others lie on the padding."""
    position = strip.position + output * axis.spacing
    first = quotient(max(-position, 0) + axis.dilation - 1, axis.dilation)
    stop = min(quotient(max(axis.size - position, 0) + axis.dilation - 1, axis.dilation), axis.kernel)
    taps.length = max(stop - first, 0)
    taps.x, taps.w = (position + first * axis.dilation) * axis.x_pitch, first * axis.w_pitch
    return axis.kernel - taps.length


@routine
def _mend_routine(x_dtype: np.dtype, w_dtype: np.dtype, operand_dtype: np.dtype, sum_dtype: np.dtype) -> Mend:
    # A running total is a float64, which Numba's code holds as its bits.
    new_window = stack_bytes(size_of(_Window))

    @unrolled
    def add_product(total: Value, cell_at: Value, weight_at: Value) -> Value:
        cell = convert(convert(load(cell_at, x_dtype), sum_dtype), FLOAT64)
        weight = convert(convert(load(weight_at, w_dtype), operand_dtype), FLOAT64)
        return multiply_add(cell, weight, total.cast("bitcast", FLOAT64)).cast("bitcast", INT64)

    @unrolled
    def is_nan(total: Value) -> Value:
        return total.cast("bitcast", FLOAT64).is_nan().cast("zext", INT64)

    @unrolled
    def is_finite(address: Value) -> Value:
        return (load(address, sum_dtype).apply("fabs") < float("inf")).cast("zext", INT64)

    @unrolled
    def put_sum(address: Value, total: Value) -> None:
        store(address, convert(total.cast("bitcast", FLOAT64), sum_dtype))

    @helper
    def window_sum(plan: Mending, window: _Window, cells: int, weights: int) -> int:
        z, y, x, total = plan.z, plan.y, plan.x_axis, 0
        cells, weights = cells + window.z.x + window.y.x + window.x.x, weights + window.z.w + window.y.w + window.x.w
        for kz in range(window.z.length):
            for ky in range(window.y.length):
                for kx in range(window.x.length):
                    cell = (
                        cells + kz * z.dilation * z.x_pitch + ky * y.dilation * y.x_pitch + kx * x.dilation * x.x_pitch
                    )
                    weight = weights + kz * z.w_pitch + ky * y.w_pitch + kx * x.w_pitch
                    for number in range(plan.inputs):
                        total = add_product(
                            total, cell + number * plan.channel_pitch, weight + number * plan.input_pitch
                        )
                        if is_nan(total):
                            return total
        return total

    def mend(plan: Mending, context: Context, box: Box, first_output: int, outputs: int) -> None:
        window, strides = record(_Window, new_window()), box.strides
        for number in range(outputs):
            sums = box.target + number * strides.channel
            if is_finite(sums):
                continue
            group = quotient(first_output + number, plan.outputs)
            output = first_output + number - group * plan.outputs
            cells = locate(context, plan.x) + box.image * plan.image_pitch + group * plan.inputs * plan.channel_pitch
            weights = locate(context, plan.w) + group * plan.group_pitch + output * plan.output_pitch
            for z in range(box.z.length):
                for y in range(box.y.length):
                    padded = _find_taps(plan.z, box.z, z, window.z) + _find_taps(plan.y, box.y, y, window.y)
                    for x in range(box.x.length):
                        if padded + _find_taps(plan.x_axis, box.x, x, window.x):
                            total = window_sum(plan, window, cells, weights)
                            put_sum(sums + z * strides.z + y * strides.y + x * strides.x, total)

    return mend
