"""Rearranges a pass's axes, without changing what it computes, so that cores see long rows."""

from dataclasses import replace
from typing import Any

from convjit.geometry import UNIT_AXIS
from convjit.problem import Problem, View


def simplify(problem: Problem) -> Problem:
    # A tile reads a stride beyond its last output, which for a single output can be far more than the input.
    problem = replace(
        problem, axes=tuple(axis._replace(stride=1) if axis.outputs == 1 else axis for axis in problem.axes)
    )
    if problem.factors or problem.missing:
        return problem
    for outer in 1, 0, 1:
        problem = _merge(problem, outer)
    return problem


def _merge(problem: Problem, outer: int) -> Problem:
    """Fold spatial axis `outer` into the next, if that is a single cell, or if both are adjacent and have no window."""
    first, second = problem.axes[outer : outer + 2]
    views = {name: view for name in ("x", "y", "residual") if (view := getattr(problem, name))}
    if second.is_plain and second.size == 1:
        merged, pitch_from = first, outer
    elif first.is_plain and second.is_plain:
        if any(view.strides[outer + 1] != view.strides[outer + 2] * second.size for view in views.values()):
            return problem
        size = first.size * second.size
        merged, pitch_from = UNIT_AXIS.over(size), outer + 1
    else:
        return problem

    def folded(view: View, offset: int) -> View:
        shape, strides, at = list(view.shape), list(view.strides), outer + offset
        shape[at : at + 2], strides[at : at + 2] = (1, shape[at] * shape[at + 1]), (0, strides[pitch_from + offset])
        return view._replace(shape=(*shape,), strides=(*strides,))

    axes = (*problem.axes[:outer], UNIT_AXIS, merged, *problem.axes[outer + 2 :])
    changes: dict[str, Any] = {name: folded(view, 1) for name, view in views.items()}
    return replace(problem, axes=axes, w=problem.w and folded(problem.w, 0), **changes)
