"""A transpose is cut into boxes of its result. These are the pixels of dy whose taps reach a box."""

from dataclasses import replace
from math import prod
from typing import NamedTuple

from convjit.backend.cpu.runtime.jit import helper
from convjit.backend.cpu.runtime.memory import quotient
from convjit.backend.cpu.tiling.boxes import Strip
from convjit.counts import ceil_div
from convjit.geometry import UNIT_AXIS, Axis, copies_input
from convjit.problem import Direction, Problem


class Reach(NamedTuple):
    """Along one axis."""

    pixels: int
    stride: int
    before: int
    span: int

    @classmethod
    def along(cls, axis: Axis) -> "Reach":
        return cls(axis.outputs, axis.stride, axis.before, axis.span)


def declines(problem: Problem) -> str | None:
    if problem.direction is not Direction.INPUT_GRADIENT:
        return "it computes transposes and input gradients"
    return "it folds no border into the result" if any(map(copies_input, problem.axes)) else None


def as_forward(problem: Problem) -> Problem:
    """The transpose as finish sees it: a pass that writes y, cell by cell."""
    axes = tuple(UNIT_AXIS.over(axis.size) for axis in problem.axes)
    return replace(problem, direction=Direction.FORWARD, y=problem.x, axes=axes)


def overlaps(problem: Problem) -> int:
    """The most pixels of dy that add to one cell."""
    return prod(axis.overlap for axis in problem.axes)


def reaching(axis: Axis, cells: int) -> int:
    """The most pixels of dy whose taps reach that many adjacent cells."""
    return min(ceil_div(cells + axis.span - 1, axis.stride), axis.outputs)


@helper
def find_pixels(reach: Reach, strip: Strip) -> tuple[int, int]:
    """The first and the count of the pixels of dy whose taps reach the strip."""
    first = quotient(max(strip.first + reach.before - reach.span + reach.stride, 0), reach.stride)
    stop = quotient(max(strip.first + strip.length + reach.before + reach.stride - 1, 0), reach.stride)
    return first, max(min(stop, reach.pixels) - first, 0)
