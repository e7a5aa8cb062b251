"""Bias, residual and activation for a tile that has channels in its lanes, while its sums are still in registers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from convjit.backend.cpu.runtime.memory import Tables
from convjit.backend.cpu.simd import Register, Value, load, when
from convjit.backend.cpu.simd.activations import activate
from convjit.problem import Problem, Reduction
from convjit.problem.activations import slopes_of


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


def can_finish(problem: Problem, converts: bool = False) -> bool:
    """Whether a tile can write the result itself, and finds any residual at a fixed distance from it.

    Unless the tile `converts`, it writes only the sum's type.
    """
    y, residual = problem.y, problem.residual
    if (y.dtype != problem.sum_dtype and not converts) or y.strides[4] != y.dtype.itemsize:
        return False
    if problem.reduction is Reduction.AVERAGE or problem.skip_padding:  # their sums have more to go through first
        return False
    return residual is None or (
        residual.dtype == y.dtype == problem.operand_dtype
        and all(size == 1 or a == b for size, a, b in zip(y.shape, y.strides, residual.strides, strict=True))
    )


def left_to_finish(problem: Problem) -> Problem:
    """The problem as finish sees it, after a core that has applied the epilogue and written the result's type."""
    return replace(problem, sum_dtype=problem.y.dtype, bias=None, residual=None, activation=None)


def plan_slopes(problem: Problem, tile_width: int, tables: Tables) -> int:
    """With room for a tile to load whole vectors."""
    return tables.keep(slopes_of(problem.activation, problem.y.shape[4] + tile_width, problem.sum_dtype))
