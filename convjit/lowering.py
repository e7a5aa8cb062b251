"""Turns an input gradient into forward passes, so that back ends need no kernel for it.

The gradient at a padded position gathers from dy. Positions one stride apart use the same taps, so each such phase is
a small forward convolution into a strided view of the result. The input's own positions write that view; border
positions then add to the cells that they were read from, run by run. Passes run in order, so no atomics are needed.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import gcd
from typing import NamedTuple

import numpy as np

from convjit.geometry import UNIT_AXIS, Axis, source_index
from convjit.problem import Direction, Problem, Reduction


class _Phase(NamedTuple):
    """One axis of a pass: its window on dy, and (first, count, step) of the taps it uses and the cells it writes."""

    axis: Axis
    taps: tuple[int, int, int]
    cells: tuple[int, int, int]
    adds: bool


def lower(problem: Problem) -> list[Problem]:
    """Forward or weight-gradient passes that solve `problem` when run in order."""
    if problem.direction is not Direction.INPUT_GRADIENT:
        return [problem]
    phases = [list(_phases(axis)) for axis in problem.axes]
    written = [sum(phase.axis.outputs for phase in along if not phase.adds) for along in phases]
    covered = written == [axis.size for axis in problem.axes]
    combinations = sorted(product(*phases), key=lambda parts: any(part.adds for part in parts))
    if covered and not any(part.adds for part in combinations[-1]):
        return [_forward_pass(problem, parts, final=True) for parts in combinations]
    passes = [] if covered else [_in_place(problem, clear=True)]
    passes += [_forward_pass(problem, parts, final=False) for parts in combinations]
    if problem.bias or problem.activation:
        passes.append(replace(_in_place(problem, clear=False), bias=problem.bias, activation=problem.activation))
    return passes


def _forward_pass(problem: Problem, parts: tuple[_Phase, ...], final: bool) -> Problem:
    assert problem.w is not None
    w, result = problem.w.permute(0, 1, 2, 3, 5, 4), problem.x
    for number, part in enumerate(parts):
        w, result = w.take(number, *part.taps), result.take(number + 1, *part.cells)
    return replace(
        problem,
        direction=Direction.FORWARD,
        x=problem.y,
        w=w,
        y=result,
        axes=tuple(part.axis for part in parts),
        padding_value=(0,),
        residual=result if any(part.adds for part in parts) else None,
        bias=problem.bias if final else None,
        activation=problem.activation if final else None,
    )


def _in_place(problem: Problem, clear: bool) -> Problem:
    """A one-tap pass from the result to itself. To clear it, shift it wholly into zero padding."""
    depth, *others = (UNIT_AXIS._replace(size=axis.size, outputs=axis.size) for axis in problem.axes)
    if clear:
        depth = depth._replace(before=depth.size, after=-depth.size)
    cells, types = problem.x, (problem.sum_dtype, problem.operand_dtype)
    return Problem(cells, cells, (depth, *others), cells.shape[4], *types, reduction=Reduction.MAXIMUM)


def _phases(axis: Axis) -> Iterator[_Phase]:
    common = gcd(axis.stride, axis.dilation)
    tap_step, dy_step = axis.stride // common, axis.dilation // common
    for start, length, cell, direction, adds in _runs(axis):
        for first_tap in range(min(tap_step, axis.kernel)):
            skip = (first_tap * axis.dilation - start - axis.before) % axis.stride
            count = len(range(skip, length, axis.stride))
            # The phase's first position meets tap `first_tap + i * tap_step` in output `newest - i * dy_step`.
            newest = (start + skip + axis.before - first_tap * axis.dilation) // axis.stride
            low = max(0, (newest - axis.outputs) // dy_step + 1)
            high = min((axis.kernel - 1 - first_tap) // tap_step, (newest + count - 1) // dy_step)
            if count and low <= high:
                taps, before = high - low + 1, high * dy_step - newest
                after = count + (taps - 1) * dy_step - axis.outputs - before
                yield _Phase(
                    Axis(axis.outputs, taps, 1, dy_step, before, after, "zeros", count),
                    taps=(first_tap + high * tap_step, taps, -tap_step),
                    cells=(cell + skip * direction, count, axis.stride * direction),
                    adds=adds,
                )


def _runs(axis: Axis) -> Iterator[tuple[int, int, int, int, bool]]:
    """(first position, length, first cell, direction, is border) for runs of positions that read adjacent cells."""
    yield 0, axis.size, 0, 1, False
    if axis.mode in ("zeros", "constant"):
        return
    for positions in np.arange(-axis.before, min(axis.end, 0)), np.arange(max(axis.size, -axis.before), axis.end):
        cells, start = source_index(axis, positions).tolist(), 0
        while start < len(cells):
            direction = -1 if cells[start + 1 : start + 2] == [cells[start] - 1] else 1
            stop = start + 1
            while stop < len(cells) and cells[stop] == cells[stop - 1] + direction:
                stop += 1
            yield int(positions[start]), stop - start, cells[start], direction, True
            start = stop
