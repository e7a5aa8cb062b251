"""Turns a convolution into a copy of each window, and one pointwise pass whose weights are the same array.

It suits a few pixels under many weights, which are cheaper to read where they lie than to pack.
"""

from dataclasses import replace
from itertools import product

from convjit.geometry import UNIT_AXIS
from convjit.lowering.cellwise import copy
from convjit.problem import Direction, Problem, Reduction, Spec, View


def can_unfold(problem: Problem) -> bool:
    """Whether each output's weights lie without gaps, by input and then by tap."""
    w = problem.w
    is_plain = problem.direction is Direction.FORWARD and problem.reduction is Reduction.MULTIPLY
    if w is None or not is_plain or problem.skip_padding or problem.skip_zeros or problem.missing or problem.taps == 1:
        return False
    dense = Spec.dense(w.shape, w.dtype, (3, 5, 4, 0, 1, 2))
    return all(w.shape[axis] == 1 or w.strides[axis] == dense.strides[axis] for axis in (0, 1, 2, 4))


def unfold(problem: Problem, spare: int) -> list[Problem]:
    """Passes that solve `problem` when run in order. Slot `spare` is for a temporary."""
    x, w, taps = problem.x, problem.w, problem.taps
    assert w is not None
    windows = View.of(spare, Spec.dense((*problem.y.shape[:4], x.shape[4] * taps), x.dtype), range(5))
    passes = []
    for number, tap in enumerate(product(*(range(0, axis.span, axis.dilation) for axis in problem.axes))):
        axes = tuple(
            axis._replace(kernel=1, dilation=1, before=axis.before - offset, after=axis.after + offset + 1 - axis.span)
            for axis, offset in zip(problem.axes, tap, strict=True)
        )
        cells = windows.take(4, number, x.shape[4], taps)
        passes.append(copy(x, cells, problem.sum_dtype, axes=axes, padding_value=problem.padding_value))
    shape, strides = (
        (1, 1, 1, w.shape[3], w.shape[4] * taps, w.shape[5]),
        (0, 0, 0, w.strides[3], w.dtype.itemsize, w.strides[5]),
    )
    axes = tuple(UNIT_AXIS.over(axis.outputs) for axis in problem.axes)
    return [
        *passes,
        replace(problem, x=windows, w=w._replace(shape=shape, strides=strides), axes=axes, padding_value=(0,)),
    ]
