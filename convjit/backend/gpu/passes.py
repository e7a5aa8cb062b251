"""Which passes the GPU's kernels are given."""

from math import prod

from convjit import lowering
from convjit.counts import ceil_div
from convjit.geometry import copies_input
from convjit.lowering.transposes import count_phases
from convjit.problem import Direction, Problem

_MOST_READS = 64  # of one input cell, by all the windows over it
_MOST_TAPS = 1024  # for one thread, since long windows leave few outputs to share out
_MOST_FUSED_TAPS = 128  # of a 2-D separable filter's two kernels, which the stencil applies one after the other
_MOST_PHASES = 64  # of a transpose, each a launch
_MOST_PADDED = 16  # how many times more products its forward passes may take, by multiplying padding


def lower(problem: Problem, spare: int) -> list[Problem]:
    return lowering.lower(problem, spare, _takes_whole)


def _takes_whole(problem: Problem) -> bool:
    if problem.direction is Direction.INPUT_GRADIENT:
        padded = prod(
            ceil_div(axis.kernel, axis.stride) * axis.size / axis.kernel / axis.outputs for axis in problem.axes
        )
        unfit = count_phases(problem) > _MOST_PHASES or padded > _MOST_PADDED
        return unfit and not any(map(copies_input, problem.axes))
    depth, *plane = problem.axes
    if problem.factors and depth.kernel == 1:
        return sum(axis.span for axis in plane) <= _MOST_FUSED_TAPS
    reads = prod(axis.kernel * axis.outputs / axis.size for axis in problem.axes)
    return problem.taps <= _MOST_READS or (reads <= _MOST_READS and problem.taps <= _MOST_TAPS)
