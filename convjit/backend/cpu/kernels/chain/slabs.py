"""Cuts an image into slabs along its outermost axis, and finds the rows that each layer of a chain computes for one."""

from collections.abc import Sequence
from itertools import pairwise

from convjit.geometry import Axis, period
from convjit.problem import Problem


def outer_axis(problem: Problem) -> int:
    return next((number for number, axis in enumerate(problem.axes) if axis.outputs > 1), 2)


def can_cut(axis: Axis) -> bool:
    """Whether every slab reads some of the input, and has all the cells that its border copies."""
    widest = (axis.span - 1) // 2 if period(axis) else axis.span - 1
    fits = 0 <= min(axis.before, axis.after) <= max(axis.before, axis.after) <= widest
    return fits and axis.mode != "circular" and axis.span < axis.size + (not period(axis))


def rows_read(axis: Axis, outputs: range) -> range:
    first = outputs.start * axis.stride - axis.before
    return range(max(first, 0), min(first + axis.cells_under(len(outputs)), axis.size))


def cut(axis: Axis, outputs: range) -> Axis:
    """The axis for these outputs alone, over the rows that they read."""
    rows, first = rows_read(axis, outputs), outputs.start * axis.stride - axis.before
    after = first + axis.cells_under(len(outputs)) - rows.stop
    return axis._replace(size=len(rows), before=rows.start - first, after=after, outputs=len(outputs))


def rows_written(problems: Sequence[Problem], number: int, last: range) -> list[range]:
    """By each problem along axis `number`, if the last one writes the rows `last`."""
    rows = [last]
    for problem in problems[:0:-1]:
        rows.insert(0, rows_read(problem.axes[number], rows[0]))
    return rows


def slabs_of(problems: Sequence[Problem], count: int) -> list[list[range]]:
    number = outer_axis(problems[-1])
    edges = (index * problems[-1].axes[number].outputs // count for index in range(count + 1))
    return [rows_written(problems, number, range(*pair)) for pair in pairwise(edges)]
