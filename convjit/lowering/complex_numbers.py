"""Turns a problem with complex operands into real ones, on strided views of their two parts.

Each way to pick a part of every multiplicand is one term. With n imaginary picks, it is multiplied by i to the n.
"""

from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from convjit.lowering import cellwise
from convjit.problem import SECOND, Direction, Problem, Spec, View
from convjit.problem.dtypes import real_type

SLOTS = 2  # a negated multiplicand, and a term that cannot be added where it is made

_TARGETS = {Direction.FORWARD: "y", Direction.INPUT_GRADIENT: "x", Direction.WEIGHT_GRADIENT: "w"}


def is_complex(problem: Problem) -> bool:
    return _target(problem).dtype.kind == "c"


def split(problem: Problem, spare: int) -> list[Problem]:
    """Real problems, with temporaries in `spare` and the slot below it."""
    fields = {name: getattr(problem, name) for name in ("x", "y", "w") if name != _TARGETS[problem.direction]}
    multiplicands = {key: view for key, view in (*fields.items(), *enumerate(problem.factors)) if view}
    picks = list(product(*(range(1 + (view.dtype.kind == "c")) for view in multiplicands.values())))
    passes = []
    for part in 0, 1:
        target = _part(_target(problem), part)
        addends: dict[str, Any] = {name: _addend(getattr(problem, name), part) for name in ("bias", "residual")}
        terms = [dict(zip(multiplicands, pick, strict=True)) for pick in picks if sum(pick) % 2 == part]
        if not terms:
            passes.append(replace(cellwise.fill(_five(target), problem.sum_dtype), **addends))
        for term in terms:
            views = {key: _part(multiplicands[key], picked) for key, picked in term.items()}
            if sum(term.values()) % 4 >= 2:
                key = next(key for key, view in views.items() if view.slot == SECOND)
                negated = _dense_like(views[key], spare, problem.operand_dtype)
                passes.append(_cellwise(views[key], negated, problem, activation="negative"))
                views[key] = negated
            value = np.imag(problem.padding_value) if term.get("x") else np.real(problem.padding_value)
            real = _with_views(replace(problem, padding_value=(*value.tolist(),), bias=None, residual=None), views)
            passes += [_into(real, target, **addends)] if term is terms[0] else _added_to(real, target, spare - 1)
    return passes


def _target(problem: Problem) -> View:
    return getattr(problem, _TARGETS[problem.direction])


def _part(view: View, part: int) -> View:
    return view._replace(offset=view.offset + part * view.dtype.itemsize // 2, dtype=real_type(view.dtype))


def _addend(view: View | None, part: int) -> View | None:
    return _part(view, part) if view and (view.dtype.kind == "c" or part == 0) else None


def _with_views(problem: Problem, views: dict[Any, Any]) -> Problem:
    factors = tuple(views.get(number) for number in range(len(problem.factors)))
    return replace(problem, factors=factors, **{key: view for key, view in views.items() if isinstance(key, str)})


def _into(problem: Problem, target: View, **addends: Any) -> Problem:
    views: dict[str, Any] = addends | {_TARGETS[problem.direction]: target}
    return replace(problem, **views)


def _added_to(problem: Problem, target: View, slot: int) -> list[Problem]:
    if problem.direction is Direction.FORWARD:
        return [_into(problem, target, residual=target)]
    term = _dense_like(target, slot, target.dtype)
    return [_into(problem, term), _cellwise(term, target, problem, residual=_five(target))]


def _dense_like(view: View, slot: int, dtype: np.dtype) -> View:
    """A temporary of the same shape. A w's groups lie just outside its outputs, as `_five` needs."""
    order = (0, 1, 2, 4, 3, 5) if len(view.shape) == 6 else None
    return View.of(slot, Spec.dense(view.shape, dtype, order), range(len(view.shape)))


def _cellwise(source: View, target: View, problem: Problem, **fields: Any) -> Problem:
    return cellwise.copy(_five(source), _five(target), problem.sum_dtype, **fields)


def _five(view: View) -> View:
    """Any view as (N, D, H, W, C). In every w, the groups continue the outputs."""
    shape, strides = view.shape, view.strides
    if len(shape) == 1:
        return view._replace(shape=(1, 1, 1, *shape, 1), strides=(0, 0, 0, *strides, 0))
    if len(shape) == 5:
        return view
    step = strides[5] if shape[5] > 1 else strides[3]
    return view._replace(shape=(shape[4], *shape[:3], shape[3] * shape[5]), strides=(strides[4], *strides[:3], step))
