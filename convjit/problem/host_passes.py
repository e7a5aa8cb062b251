"""More kinds of pass, for whole networks. Only the CPU has kernels for them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import numpy as np

from convjit.problem.model import Problem, View


@dataclass(frozen=True)
class Formula:
    """`y = expression(operands)`, cell by cell.

    An expression is an operand's number, or a tuple of a function's name and the expressions that it is applied to.
    The views have four axes. Along the last, y has no gaps, and an operand has none or is broadcast. An operand may be
    the very cells that are written.
    """

    expression: Any
    operands: tuple[View, ...]
    y: View
    sum_dtype: np.dtype

    @property
    def views(self) -> list[View]:
        return [*self.operands, self.y]


@dataclass(frozen=True)
class Moments:
    """The statistics of x, which is (sets, rows, groups, members), over its rows and members.

    The members of a group have no gaps, and unless there is just one row, nor have a row's groups. y is (1, sets,
    groups) and gets the mean. With an `epsilon` it is (2, sets, groups), and also gets 1 / sqrt(variance + epsilon).
    Unless it `averages`, y gets the sum, and there is no epsilon.
    """

    x: View
    y: View
    epsilon: float | None
    averages: bool

    @property
    def views(self) -> list[View]:
        return [self.x, self.y]


@dataclass(frozen=True, eq=False)
class Resample:
    """Row i of y is x at `positions[i]`, on the line between its two nearest rows.

    Both are (sets, rows, lines, columns), with no gaps between columns. Sums are in the type of `positions`.
    """

    x: View
    y: View
    positions: np.ndarray

    @property
    def views(self) -> list[View]:
        return [self.x, self.y]


@dataclass(frozen=True)
class Chain:
    """Forward problems that each read the one before's y, which nothing else does. Those take no buffer.

    Each runs on the kernel of that name, for one of an image's `slabs` at a time.
    """

    problems: tuple[Problem, ...]
    kernels: tuple[str, ...]
    slabs: int

    @property
    def views(self) -> list[View]:
        between = {problem.y.slot for problem in self.problems[:-1]}
        return [view for problem in self.problems for view in problem.views if view.slot not in between]


@dataclass(frozen=True)
class Aim:
    """From here on, the slot of each cursor starts where its target does. The caller leaves those slots empty."""

    cursors: tuple[View, ...]
    targets: tuple[View, ...]

    @property
    def views(self) -> list[View]:
        return [*self.cursors, *self.targets]


@dataclass(frozen=True)
class Repeat:
    """`passes`, once for each of `count` microbatches. The targets of `aim` have a row for each."""

    passes: "tuple[AnyProblem, ...]"
    aim: Aim
    count: int

    @property
    def views(self) -> list[View]:
        return self.aim.views

    def unrolled(self) -> "Iterator[AnyProblem]":
        for number in range(self.count):
            yield replace(self.aim, targets=tuple(target.take(0, number, 1) for target in self.aim.targets))
            yield from self.passes


AnyProblem = Problem | Formula | Moments | Resample | Chain | Aim | Repeat


def with_views(value: Any, change: Callable[[View], View]) -> Any:
    """A pass, or any part of one, with each of its views changed."""
    if isinstance(value, View):
        return change(value)
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{field.name: with_views(getattr(value, field.name), change) for field in fields(value)})
    return tuple(with_views(part, change) for part in value) if type(value) is tuple else value
