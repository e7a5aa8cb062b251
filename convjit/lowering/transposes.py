"""Turns an input gradient into forward passes, so that back ends need no kernel for it.

The gradient at a padded position gathers from dy. Positions one stride apart use the same taps, so each such phase is
a small forward convolution into a strided view of the result. The input's own positions write that view; border
positions then add to the cells that they were read from, run by run. Passes run in order, so no atomics are needed.

That takes too many passes for some wide borders, and would round a 16-bit result more than once. Then the gradient of
all padded positions goes to a temporary array of the sum type, whose borders are folded in one axis at a time.

Phases are many at a long stride, and mostly padding if the kernel is larger than dy. A back end takes those whole.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, islice, pairwise, product
from math import gcd, prod
from typing import NamedTuple

import numpy as np

from convjit.counts import ceil_div
from convjit.geometry import UNIT_AXIS, Axis, period, source_index
from convjit.lowering.cellwise import copy, fill, temporary
from convjit.problem import Direction, Problem, View
from convjit.problem.dtypes import is_float

_MOST_PASSES = 128


class _Run(NamedTuple):
    """Positions that read adjacent cells."""

    start: int
    length: int
    cell: int
    direction: int


class _Phase(NamedTuple):
    """One axis of a pass: its window on dy, and (first, count, step) of the taps it uses and the cells it writes."""

    axis: Axis
    taps: tuple[int, int, int]
    cells: tuple[int, int, int]
    adds: bool
    joined: int = 1  # how many neighbouring phases it stands for, as output channels


def lower(problem: Problem, spare: int, takes_whole: Callable[[Problem], bool]) -> list[Problem]:
    """Passes that solve `problem` when run in order. Slot `spare` is for a temporary."""
    if problem.w and (passes := _as_product(problem)):
        return passes
    if problem.w and takes_whole(problem):
        return [problem]
    runs = prod(len(list(islice(_runs(axis), _MOST_PASSES))) + 1 for axis in problem.axes)
    if runs > _MOST_PASSES or (runs > 1 and count_phases(problem) > _MOST_PASSES // 2):
        return _through_temporary(problem, spare, takes_whole)
    phases = [list(_phases(axis)) for axis in problem.axes]
    folds = any(phase.adds for along in phases for phase in along)
    written = [sum(phase.axis.outputs for phase in along if not phase.adds) for along in phases]
    covered = written == [axis.size for axis in problem.axes]
    finishes = bool(problem.bias or problem.activation)
    if problem.x.dtype != problem.sum_dtype and (folds or (finishes and not covered)):
        return _through_temporary(problem, spare, takes_whole)
    if problem.w and _cells_continue_channels(problem):
        phases[2] = _join(phases[2])
    combinations = sorted(product(*phases), key=lambda parts: any(part.adds for part in parts))
    if covered and not folds:
        return [_forward_pass(problem, parts, final=True) for parts in combinations]
    passes = [] if covered else [fill(problem.x, problem.sum_dtype)]
    passes += [_forward_pass(problem, parts, final=False) for parts in combinations]
    return [*passes, _finish(problem, problem.x)] if finishes else passes


def count_phases(problem: Problem) -> int:
    return prod(min(axis.stride // gcd(axis.stride, axis.dilation), axis.kernel) for axis in problem.axes)


def _as_product(problem: Problem) -> list[Problem]:
    """If dy is one pixel and its window is the result, the taps are more channels of one pointwise pass."""
    result, w = problem.x, problem.w
    assert w is not None
    fits = all(
        axis.outputs == 1 and axis.before == 0 and axis.size == axis.kernel == axis.span for axis in problem.axes
    )
    finishes = bool(problem.bias or problem.activation)
    if not fits or problem.groups > 1 or (finishes and result.dtype != problem.sum_dtype):
        return []
    dimensions = zip(result.shape[1:], result.strides[1:], (*w.strides[:3], w.strides[4]), strict=True)
    longer = sorted((each for each in dimensions if each[0] > 1), key=lambda each: abs(each[1]))
    if not longer or any(outer[1:] != (n * a, n * b) for (n, a, b), outer in pairwise(longer)):
        return []
    columns, (_, result_step, w_step), inputs = prod(result.shape[1:]), longer[0], problem.group_outputs
    pointwise = replace(
        problem,
        direction=Direction.FORWARD,
        x=_as_row(problem.y, inputs, problem.y.strides[4]),
        y=_as_row(result, columns, result_step),
        w=w._replace(shape=(1, 1, 1, 1, inputs, columns), strides=(0, 0, 0, 0, w.strides[5], w_step)),
        axes=(UNIT_AXIS, UNIT_AXIS, UNIT_AXIS._replace(size=problem.batch, outputs=problem.batch)),
        bias=None,
        activation=None,
    )
    return [pointwise, _finish(problem, result)] if finishes else [pointwise]


def _as_row(view: View, channels: int, step: int) -> View:
    """A batch as one row of pixels."""
    return view._replace(shape=(1, 1, 1, view.shape[0], channels), strides=(0, 0, 0, view.strides[0], step))


def _through_temporary(problem: Problem, spare: int, takes_whole: Callable[[Problem], bool]) -> list[Problem]:
    result = problem.x
    leads = [axis.lead if period(axis) else 0 for axis in problem.axes]
    axes = [
        axis._replace(size=lead + max(axis.end, axis.size), before=axis.before - lead, mode="zeros")
        if period(axis)
        else axis
        for axis, lead in zip(problem.axes, leads, strict=True)
    ]
    shape = (result.shape[0], *(axis.size for axis in axes), result.shape[4])
    cells = temporary(spare, shape, problem.sum_dtype, result)
    passes = lower(replace(problem, x=cells, axes=(*axes,), bias=None, activation=None), spare - 1, takes_whole)
    for number, (axis, lead) in enumerate(zip(problem.axes, leads, strict=True), 1):
        for start, length, cell, direction in _folds(axis):
            target = cells.take(number, lead + cell, length, direction)
            passes.append(copy(cells.take(number, lead + start, length), target, problem.sum_dtype, residual=target))
        cells = cells.take(number, lead, axis.size)
    return [*passes, _finish(problem, cells)]


def _forward_pass(problem: Problem, parts: tuple[_Phase, ...], final: bool) -> Problem:
    """The gradient of `pad` has no weights, so its passes copy."""
    w, result = problem.w and problem.w.permute(0, 1, 2, 3, 5, 4), problem.x
    for number, part in enumerate(parts):
        w, result = w and w.take(number, *part.taps), result.take(number + 1, *part.cells)
    channels, bias = result.shape[4] * parts[2].joined, problem.bias if final else None
    if w and problem.w and parts[2].joined > 1:
        w = _widen(w, channels, problem.w.strides[2] // result.shape[4])
        result = _widen(result, channels, problem.x.strides[3] // result.shape[4])
        bias = bias and _widen(bias, channels, 0)
    meets_padding = any(max(part.axis.before, part.axis.after) > 0 for part in parts)
    return replace(
        problem,
        direction=Direction.FORWARD,
        x=problem.y,
        w=w,
        y=result,
        axes=tuple(part.axis for part in parts),
        residual=result if any(part.adds for part in parts) else None,
        skip_padding=meets_padding and w is not None and is_float(problem.sum_dtype),
        bias=bias,
        activation=problem.activation if final else None,
    )


def _cells_continue_channels(problem: Problem) -> bool:
    """Whether the next cell along x lies where further channels would, in both the result and the weights."""
    x, w, channels = problem.x, problem.w, problem.x.shape[4]
    assert w is not None
    adjacent = x.strides[3] == channels * x.strides[4] and w.strides[2] == channels * w.strides[4]
    return problem.groups == 1 and (channels == 1 or (adjacent and not problem.bias))


def _join(phases: list[_Phase]) -> list[_Phase]:
    """Phases that read the same window of dy become one pass, so that a long stride needs few."""
    joined = phases[:1]
    for phase in phases[1:]:
        last = joined[-1]
        follows = (phase.taps[0], phase.cells[0]) == (last.taps[0] + last.joined, last.cells[0] + last.joined)
        if follows and phase.axis == last.axis and not phase.adds:
            joined[-1] = last._replace(joined=last.joined + 1)
        else:
            joined.append(phase)
    return joined


def _widen(view: View, channels: int, step: int) -> View:
    return view._replace(shape=(*view.shape[:-1], channels), strides=(*view.strides[:-1], step))


def _finish(problem: Problem, sums: View) -> Problem:
    fields = {"operand_dtype": problem.operand_dtype, "bias": problem.bias, "activation": problem.activation}
    return copy(sums, problem.x, problem.sum_dtype, **fields)


def _phases(axis: Axis) -> Iterator[_Phase]:
    common = gcd(axis.stride, axis.dilation)
    tap_step, dy_step = axis.stride // common, axis.dilation // common
    for number, (start, length, cell, direction) in enumerate(chain([_Run(0, axis.size, 0, 1)], _runs(axis))):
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
                    adds=number > 0,
                )


def _borders(axis: Axis) -> tuple[range, ...]:
    """The positions outside the input that read it, from the input outwards."""
    if not period(axis):
        return ()
    return range(min(axis.end, 0) - 1, -axis.before - 1, -1), range(max(axis.size, -axis.before), axis.end)


def _runs(axis: Axis, borders: tuple[range, ...] | None = None) -> Iterator[_Run]:
    for border in filter(None, _borders(axis) if borders is None else borders):
        low = min(border[0], border[-1])
        cells, start = source_index(axis, np.arange(low, low + len(border))), 0
        while start < len(cells):
            changes = np.diff(cells[start : start + axis.size])
            direction = -1 if changes[:1].tolist() == [-1] else 1
            length = 1 + int(np.append(changes == direction, False).argmin())
            yield _Run(low + start, length, int(cells[start]), direction)
            start += length


def _folds(axis: Axis) -> Iterator[_Run]:
    """Additions that gather the borders into the input. A border of many periods is first folded onto itself."""
    for border in _borders(axis):
        while len(border) > period(axis):
            kept = ceil_div(len(border), 2 * period(axis)) * period(axis)
            outer, border = border[kept:], border[:kept]
            start = min(outer[0], outer[-1])
            yield _Run(start, len(outer), start - kept * border.step, 1)
        yield from _runs(axis, (border,))
