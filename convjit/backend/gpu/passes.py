"""Which passes the GPU's kernels are given."""

from math import prod

from convjit import lowering
from convjit.problem import Problem

_MOST_READS = 64  # of one input cell, by all the windows over it
_MOST_TAPS = 1024  # for one thread, since long windows leave few outputs to share out
_MOST_FUSED_TAPS = 128  # of a 2-D separable filter's two kernels, which the stencil applies one after the other


def lower(problem: Problem, spare: int) -> list[Problem]:
    return lowering.lower(problem, spare, _takes_whole)


def _takes_whole(problem: Problem) -> bool:
    depth, *plane = problem.axes
    if problem.factors and depth.kernel == 1:
        return sum(axis.span for axis in plane) <= _MOST_FUSED_TAPS
    reads = prod(axis.kernel * axis.outputs / axis.size for axis in problem.axes)
    return problem.taps <= _MOST_READS or (reads <= _MOST_READS and problem.taps <= _MOST_TAPS)
