"""Turns a pool or a separable filter into passes through temporaries, so that its cost need not grow with its window.

Several axes become one pass for each. A pool's long axis becomes a pool of blocks and a pool over those. Each back end
says which problems it is better off taking whole.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count, pairwise, permutations
from math import gcd, isqrt
from typing import NamedTuple

import numpy as np

from convjit.counts import ceil_div
from convjit.geometry import UNIT_AXIS, Axis
from convjit.lowering.cellwise import copy, fill, temporary
from convjit.problem import Problem, Reduction, Spec, View
from convjit.problem.dtypes import FLOAT32, FLOAT64, is_float

_SHORTEST_BLOCK = 4
_COST_OF_A_REST = 1.5
_SEARCH = 100  # lengths of block that are tried, on either side of the root of the window


class Shares(NamedTuple):
    """For a back end with few threads, which reads a lone window fastest in a few long blocks."""

    least: int
    most_taps: int  # in each


def separate(
    problem: Problem, spare: int, takes_whole: Callable[[Problem], bool], shares: Shares | None = None
) -> list[Problem]:
    """Passes that solve `problem` when run in order. Slots from `spare` down are for temporaries."""
    slots = count(spare, -1)

    def passes(part: Problem) -> list[Problem]:
        if takes_whole(part):
            return [part]
        windows = [n for n, axis in enumerate(part.axes) if axis.kernel > 1 or (part.factors and part.factors[n])]
        if part.factors and len(windows) == 1:
            return [_with_whole_kernel(part, *windows)]
        if not windows:
            parts = []
        elif part.bias or part.residual or part.activation:
            parts = _finished_apart(part, slots)
        elif len(windows) == 1:
            parts = _in_blocks(part, windows[0], slots, shares)
        else:
            parts = (shares and _with_joined_axes(part)) or _one_axis_first(part, windows, slots)
        return [each for piece in parts for each in passes(piece)] or [part]

    return passes(problem)


def _temporary(like: View, axes: tuple[Axis, ...], dtype: np.dtype, slots: Iterator[int]) -> View:
    """For the outputs of `axes`, laid out as `like`."""
    shape = (like.shape[0], *(axis.outputs for axis in axes), like.shape[4])
    return temporary(next(slots), shape, dtype, like)


def _plain(view: View) -> tuple[Axis, ...]:
    return tuple(UNIT_AXIS.over(size) for size in view.shape[1:4])


def _with(axes: tuple[Axis, ...], number: int, axis: Axis) -> tuple[Axis, ...]:
    return (*axes[:number], axis, *axes[number + 1 :])


def _partial_type(problem: Problem) -> np.dtype:
    """What one pass hands to the next, so that the result is as good as a single pass's."""
    if problem.reduction is not Reduction.AVERAGE:
        return problem.x.dtype if problem.reduction.selects else problem.sum_dtype
    return FLOAT32 if is_float(problem.y.dtype) and problem.y.dtype != FLOAT64 else FLOAT64


def _from(problem: Problem, x: View, axes: tuple[Axis, ...]) -> Problem:
    """`problem`, going on from what an earlier pass left in x."""
    sum_dtype = FLOAT64 if x.dtype == FLOAT64 else problem.sum_dtype
    values = problem.fill[1, : len(problem.padding_value)].astype(x.dtype)
    return replace(problem, x=x, axes=axes, sum_dtype=sum_dtype, padding_value=(*values.tolist(),))


def _with_whole_kernel(problem: Problem, number: int) -> Problem:
    """A single factor is an ordinary filter, which more kernels take."""
    (factor,) = filter(None, problem.factors)
    axes = [0 if each == number else None for each in range(6)]
    w = View.of(factor.slot, Spec(factor.shape, factor.strides, factor.dtype), axes).take(3, 0, problem.groups)
    return replace(problem, w=w._replace(offset=factor.offset), factors=())


def _finished_apart(problem: Problem, slots: Iterator[int]) -> list[Problem]:
    sums = _temporary(problem.y, problem.axes, problem.sum_dtype, slots)
    epilogue = {name: getattr(problem, name) for name in ("bias", "residual", "activation", "operand_dtype")}
    finish = copy(sums, problem.y, problem.sum_dtype, **epilogue)
    return [replace(problem, y=sums, bias=None, residual=None, activation=None), finish]


def _with_joined_axes(problem: Problem) -> list[Problem]:
    """A pool with two whole axes as one, if the cells of such a pair follow each other evenly."""
    x, axes = problem.x, problem.axes
    for outer, inner in permutations(range(3), 2) if not problem.factors else ():
        follows = x.strides[outer + 1] == x.strides[inner + 1] * axes[inner].size
        if follows and all(axis.is_whole and axis.size > 1 for axis in (axes[outer], axes[inner])):
            cells = axes[outer].size * axes[inner].size
            joined = _with(_with(axes, outer, UNIT_AXIS), inner, UNIT_AXIS._replace(size=cells, kernel=cells))
            return [replace(problem, x=x.take(outer + 1, 0, 1).take(inner + 1, 0, cells), axes=joined)]
    return []


def _one_axis_first(problem: Problem, windows: list[int], slots: Iterator[int]) -> list[Problem]:
    """The first is one that leaves little behind: a whole row, or else the outermost."""
    x, axes = problem.x, problem.axes

    def preference(number: int) -> tuple[int, bool, int]:
        axis, pitch = axes[number], abs(x.strides[number + 1])
        return ceil_div(2 * axis.outputs, axis.size), not (axis.is_whole and pitch == x.dtype.itemsize), -pitch

    first = min(windows, key=preference)
    pads_now = not _padding_can_wait(problem, axes[first])
    now, later = [], []
    for number, axis in enumerate(axes):
        if number == first:
            now.append(axis)
            later.append(UNIT_AXIS.over(axis.outputs))
        elif pads_now and axis.mode in ("zeros", "constant") and axis.size + axis.before + axis.after > 0:
            padded = axis.size + axis.before + axis.after
            now.append(axis._replace(kernel=1, stride=1, dilation=1, outputs=padded))
            later.append(axis._replace(size=padded, before=0, after=0, mode="zeros"))
        else:
            now.append(UNIT_AXIS.over(axis.size))
            later.append(axis)
    between = _temporary(x, (*now,), _partial_type(problem), slots)
    own, others = (
        tuple(view if (number == first) == is_first else None for number, view in enumerate(problem.factors))
        for is_first in (True, False)
    )
    return [
        replace(problem, y=between, axes=(*now,), factors=own),
        replace(_from(problem, between, (*later,)), factors=others),
    ]


def _padding_can_wait(problem: Problem, first: Axis) -> bool:
    """Whether a window along `first` that lies in the other axes' zeros or constants comes to just those."""
    modes = {axis.mode for axis in problem.axes}
    if "constant" in modes and any(problem.padding_value) and (problem.factors or "zeros" in modes):
        return False
    return first.mode != "ignore" or not modes & {"zeros", "constant"}


def _in_blocks(problem: Problem, number: int, slots: Iterator[int], shares: Shares | None) -> list[Problem]:
    """A window is some whole blocks and a rest. Nothing is returned if that would not save work."""
    axis, dtype = problem.axes[number], _partial_type(problem)
    root, full = isqrt(axis.kernel), axis.full_windows
    if root < _SHORTEST_BLOCK:
        return []
    if problem.reduction is Reduction.AVERAGE and len(full) < axis.outputs:  # blocks must all weigh the same
        edges = sorted({0, full.start, full.stop, axis.outputs}) if full else []
        return [_some_outputs(problem, number, range(*pair)) for pair in pairwise(edges)]

    def blocks_of(length: int) -> tuple[Axis, Axis]:
        apart, blocks = length * axis.dilation, axis.kernel // length
        step = gcd(apart, axis.stride) if axis.outputs > 1 else apart
        stride = axis.stride // step if axis.outputs > 1 else 1
        size = (axis.outputs - 1) * stride + (blocks - 1) * apart // step + 1
        inner = axis._replace(kernel=length, stride=step, outputs=size)
        return inner, Axis(size, blocks, stride, apart // step, 0, 0, "zeros", axis.outputs)

    def work(length: int) -> float:
        """A rest takes more passes, so blocks that leave none may be further from the best length."""
        taps = sum(each.outputs * each.kernel for each in blocks_of(length))
        return taps * (_COST_OF_A_REST if axis.kernel % length else 1) + abs(length - root) / root

    is_shared = shares is not None and axis.outputs == 1 and root > shares.least
    lengths = range(max(root // 2, root - _SEARCH, _SHORTEST_BLOCK), root + min(root, _SEARCH))
    length = _share_length(axis.kernel, shares) if shares and is_shared else min(lengths, key=work)
    (inner, outer), rest = blocks_of(length), axis.kernel % length
    if inner.outputs * length > axis.outputs * axis.kernel:
        return []
    if is_shared and problem.reduction.selects:  # the rest is short, and blocks may overlap
        inner, rest = inner._replace(kernel=length + rest), 0
    blocks = _temporary(problem.x, _with(problem.axes, number, inner), dtype, slots)
    first = replace(problem, y=blocks, axes=_with(problem.axes, number, inner))
    second = _from(problem, blocks, _with(_plain(blocks), number, outer))
    if not rest:
        return [first, second]
    pairs = _temporary(problem.x, _with(problem.axes, number, axis.over(2 * axis.outputs)), dtype, slots)
    firsts, seconds = (pairs.take(number + 1, start, axis.outputs, 2) for start in (0, 1))
    last_taps = axis._replace(kernel=rest, before=axis.before - (axis.kernel - rest) * axis.dilation)
    in_twos = Axis(2 * axis.outputs, 2, 2, 1, 0, 0, "zeros", axis.outputs)
    joined = _from(problem, pairs, _with(_plain(pairs), number, in_twos))
    return [
        first,
        replace(second, y=firsts),
        replace(problem, y=seconds, axes=_with(problem.axes, number, last_taps)),
        *([joined] if problem.reduction.selects else _weighted(joined, number, rest / axis.kernel, slots)),
    ]


def _share_length(taps: int, shares: Shares) -> int:
    """If it can, it leaves no rest. Otherwise that is shorter than the number of blocks."""
    least = min(max(shares.least, ceil_div(taps, shares.most_taps)), isqrt(taps))
    counts = range(least, min(least + _SEARCH, isqrt(taps) + 1))
    return taps // next((blocks for blocks in counts if taps % blocks == 0), least)


def _weighted(mean: Problem, number: int, share: float, slots: Iterator[int]) -> list[Problem]:
    """A mean of two cells, of which the second has `share` of the weight."""
    weights = View.of(next(slots), Spec.dense([2], FLOAT64), [None, None, None, None, 0])
    factors = tuple(weights.permute(4) if each == number else None for each in range(3))
    return [
        fill(weights, FLOAT64, (1 - share, share)),
        replace(mean, reduction=Reduction.MULTIPLY, factors=factors, sum_dtype=FLOAT64, operand_dtype=FLOAT64),
    ]


def _some_outputs(problem: Problem, number: int, outputs: range) -> Problem:
    axis = problem.axes[number]
    axis = axis._replace(before=axis.before - outputs.start * axis.stride, outputs=len(outputs))
    return replace(
        problem, y=problem.y.take(number + 1, outputs.start, len(outputs)), axes=_with(problem.axes, number, axis)
    )
