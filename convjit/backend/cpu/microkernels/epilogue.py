"""Bias, residual and activation for a tile that has channels in its lanes, while its sums are still in registers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from convjit.backend.cpu.microkernels.dots import Dot
from convjit.backend.cpu.runtime.jit import helper
from convjit.backend.cpu.runtime.machine import lanes
from convjit.backend.cpu.runtime.memory import Tables
from convjit.backend.cpu.runtime.records import Record
from convjit.backend.cpu.runtime.schedule import Context, Place, locate, place
from convjit.backend.cpu.simd import Register, Value, constant, convert, either, load, splat, store, when
from convjit.backend.cpu.simd.activations import activate
from convjit.backend.cpu.tiling.blocks import Block
from convjit.problem import Problem, Reduction
from convjit.problem.activations import slopes_of
from convjit.problem.dtypes import INT32


class Epilogue(NamedTuple):
    """The addresses of a tile's first channel in the bias, or 0, and in the slopes."""

    bias: Value
    slopes: Value

    def add_bias(self, rows: Sequence[Sequence[Register]]) -> None:
        """Each row is a pixel's vectors."""
        with when(self.bias > 0):
            for number, column in enumerate(zip(*rows, strict=True)):
                bias = _vector(self.bias, number, column[0].value)
                for total in column:
                    total.value += bias

    def activated(self, activation: str | None, total: Value, number: int) -> Value:
        return activate(activation, total, lambda: _vector(self.slopes, number, total))


def _vector(start: Value, number: int, like: Value) -> Value:
    return load(start + number * (like.lanes or 1) * like.dtype.itemsize, like.dtype, like.lanes)


class Ending(NamedTuple):
    """How a block's sums reach their targets."""

    partials: int  # in each thread's scratch: a row of the tile for each pixel, for the sums between panels
    bias: int = 0  # these two are at the block's first channel
    slopes: int = 0
    has_residual: bool = False
    to_residual: int = 0  # bytes from each target
    first_lane: int = 0  # the lanes to write, if `stop_lane` is not 0
    stop_lane: int = 0


class EndTypes(NamedTuple):
    """The epilogue's type, and that of the targets and residuals."""

    sum: np.dtype
    target: np.dtype

    @classmethod
    def of(cls, problem: Problem, finishes: bool) -> "EndTypes":
        return cls(problem.sum_dtype, problem.y.dtype if finishes else problem.sum_dtype)


class Finishing(NamedTuple):
    """What gives each block of a pass its `Ending`."""

    finishes: bool
    has_bias: bool
    slopes: int
    has_residual: bool
    residual: Place
    result: Place
    width: int
    sum_size: int
    target_size: int

    @classmethod
    def of(cls, problem: Problem, finishes: bool, width: int, tables: Tables) -> "Finishing":
        types = EndTypes.of(problem, finishes)
        return cls(
            finishes=finishes,
            has_bias=finishes and problem.bias is not None,
            slopes=plan_slopes(problem, width, tables),
            has_residual=finishes and problem.residual is not None,
            residual=place(problem.residual),
            result=place(problem.y),
            width=width,
            sum_size=types.sum.itemsize,
            target_size=types.target.itemsize,
        )


@helper
def set_ending(ending: Record, plan: Finishing, context: Context, block: Block, written: int) -> None:
    """All but its `partials`, for a block that follows the output channels before `written`."""
    channel = block.first_output * plan.sum_size
    ending.bias, ending.slopes = context.shared + channel if plan.has_bias else 0, plan.slopes + channel
    ending.has_residual = plan.has_residual
    ending.to_residual = locate(context, plan.residual) - locate(context, plan.result)
    # A last block that steps back must not finish any channel again, since the residual may be the result,
    # or the channel another band's.
    ending.first_lane = written - block.first_output
    ending.stop_lane = block.outputs if ending.first_lane or (plan.finishes and block.outputs < plan.width) else 0


def end_sums(
    totals: Sequence[Sequence[Value]], targets: Sequence[Value], ending: Any, dot: Dot, types: EndTypes,
    activation: str | None,
) -> None:  # fmt: skip
    """Write each row of vectors to its target, in order. `ending` has the fields of an `Ending`, as values.

    Every residual is read before any result is written, since a target may stand in a tile twice.
    """
    epilogue, width, stop_lane = Epilogue(ending.bias, ending.slopes), lanes(dot.accumulator), ending.stop_lane
    sums = [[Register(convert(total, types.sum)) for total in row] for row in totals]
    places = [
        (target + vector * width * types.target.itemsize, vector, total)
        for target, row in zip(targets, sums, strict=True)
        for vector, total in enumerate(row)
    ]
    epilogue.add_bias(sums)
    with when(ending.has_residual > 0), either(stop_lane > 0) as (some, every):
        with some:
            for target, vector, total in places:
                residual = load(target + ending.to_residual, types.target, width, stop_lane - vector * width)
                total.value += convert(residual, types.sum)
        with every:
            for target, _, total in places:
                total.value += convert(load(target + ending.to_residual, types.target, width), types.sum)
    results = [
        (target, vector, dot.rounded(epilogue.activated(activation, total.value, vector), types.target))
        for target, vector, total in places
    ]
    with either(stop_lane > 0) as (some, every):
        with some:
            first, stop = (splat(convert(lane, INT32), width) for lane in (ending.first_lane, stop_lane))
            for target, vector, result in results:
                numbers = constant([*range(vector * width, (vector + 1) * width)], INT32, width)
                store(target, result, mask=(numbers >= first) & (numbers < stop))
        with every:
            for target, _, result in results:
                store(target, result)


def can_finish(problem: Problem, converts: bool = False) -> bool:
    """Whether a tile can apply the epilogue, and finds any residual at a fixed distance from its target.

    A tile that `converts` writes the result's type, even where finish must then move it. Others write only the result.
    """
    y, residual = problem.y, problem.residual
    if y.dtype != problem.sum_dtype and not converts:
        return False
    if y.strides[4] != y.dtype.itemsize and (residual is not None or not converts):
        return False
    counts_differ = problem.reduction is Reduction.AVERAGE and any(
        len(axis.full_windows) < axis.outputs for axis in problem.axes
    )
    if counts_differ or problem.skip_padding:  # their sums have more to go through first
        return False
    return residual is None or (
        residual.dtype == y.dtype == problem.operand_dtype
        and all(size == 1 or a == b for size, a, b in zip(y.shape, y.strides, residual.strides, strict=True))
    )


def left_to_finish(problem: Problem) -> Problem:
    """The problem as finish sees it, after a core that has divided, applied the epilogue and converted."""
    reduction = problem.reduction if problem.reduction.selects else Reduction.MULTIPLY
    return replace(problem, reduction=reduction, sum_dtype=problem.y.dtype, bias=None, residual=None, activation=None)


def plan_slopes(problem: Problem, tile_width: int, tables: Tables) -> int:
    """With room for a tile to load whole vectors."""
    return tables.keep(slopes_of(problem.activation, problem.y.shape[4] + tile_width, problem.sum_dtype))
