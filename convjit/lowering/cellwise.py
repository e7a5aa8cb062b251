"""Passes that take each cell on its own, and the temporaries that they work on."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from convjit.geometry import UNIT_AXIS
from convjit.problem import Problem, Reduction, Spec, View


def temporary(slot: int, shape: Sequence[int], dtype: np.dtype, like: View) -> View:
    """An (N, D, H, W, C) array without gaps, whose channels are innermost if they are in `like`."""
    order = (0, 1, 2, 3, 4) if abs(like.strides[4]) <= abs(like.strides[3]) else (0, 4, 1, 2, 3)
    return View.of(slot, Spec.dense(shape, dtype, order), range(5))


def copy(source: View, target: View, sum_dtype: np.dtype, **fields: Any) -> Problem:
    """`target = activation(source + bias + residual)`, with those given as `fields`."""
    axes = tuple(UNIT_AXIS.over(size) for size in source.shape[1:4])
    problem = Problem(source, target, axes, source.shape[4], sum_dtype, sum_dtype, reduction=Reduction.MAXIMUM)
    return replace(problem, **fields)


def fill(target: View, sum_dtype: np.dtype, values: tuple[float, ...] = (0,)) -> Problem:
    """Write one value, or one per channel, by shifting `target` wholly into its own padding."""
    problem = copy(target, target, sum_dtype, padding_value=values)
    depth, *others = problem.axes
    return replace(problem, axes=(depth._replace(before=depth.size, after=-depth.size, mode="constant"), *others))
