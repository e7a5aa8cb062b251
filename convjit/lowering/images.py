"""Turns a pool or a separable filter over many small images into one over a single image, whose channels they are.

Short rows leave vectors empty and are mostly overhead. Two transposing copies can cost less than that.
"""

from dataclasses import replace
from math import prod

from convjit.lowering.cellwise import copy
from convjit.problem import Problem, Spec, View


def _layout(view: View) -> tuple[int, ...] | None:
    """The order of its axes in memory, if it has no gaps and its images are outermost."""
    for order in (0, 4, 1, 2, 3), (0, 1, 2, 3, 4):
        dense = Spec.dense(view.shape, view.dtype, order).strides
        if all(size == 1 or a == b for size, a, b in zip(view.shape, view.strides, dense, strict=True)):
            return order
    return None


def count_images(problem: Problem) -> int:
    """How many could be interleaved. Each planar channel is an image."""
    order = _layout(problem.x)
    if order is None or order != _layout(problem.y) or problem.w or len(problem.padding_value) > 1:
        return 1
    if prod(problem.x.shape[1:4]) == 1:  # lone pixels would look planar afterwards too, and be interleaved for ever
        return 1
    return problem.batch * (problem.x.shape[4] if order[1] == 4 else 1)


def interleave(problem: Problem, spare: int) -> list[Problem]:
    """Passes that solve `problem` when run in order. Slots from `spare` down are for temporaries."""
    images, channels = count_images(problem), problem.batch * problem.x.shape[4]

    def sides(view: View, slot: int) -> tuple[View, View, View]:
        """The view and its temporary as matrices of cells by images, and the temporary as one image."""
        shape, size = (1, 1, 1, prod(view.shape) // images, images), view.dtype.itemsize
        apart = view._replace(shape=shape, strides=(0, 0, 0, size, shape[3] * size))
        together, image = (Spec.dense(each, view.dtype) for each in (shape, (1, *view.shape[1:4], channels)))
        return apart, View.of(slot, together, range(5)), View.of(slot, image, range(5))

    (x_apart, x_together, x), (y_apart, y_together, y) = sides(problem.x, spare), sides(problem.y, spare - 1)
    return [
        copy(x_apart, x_together, problem.sum_dtype),
        replace(problem, x=x, y=y, groups=channels),
        copy(y_together, y_apart, problem.sum_dtype),
    ]
