"""The gradients of pools and `pad`. A pool with a padding mode is `pad`, and then a pool that ignores its padding."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from convjit.geometry import Axis, copies_input, period
from convjit.problem import FIRST, SECOND
from convjit.torch.calls import TensorCall
from convjit.torch.gradients.planes import from_planes, on_planes, only, spread, to_planes
from convjit.torch.recipe import Recipe
from convjit.torch.rules import Rule, register, step

_MOST_CELLS_AT_ONCE = 32
_LEAST_PLANES = 3


def _backward(unpool: Callable[..., Tensor], call: TensorCall, grad: Tensor, x: Any, *_: Any) -> tuple[Any, ...]:
    """`unpool(call, grad, x)` gives the gradient of the planes."""
    shape, spatial_axes = call.operands[0].shape, call.sliding.spatial_axes
    if not grad.numel():
        return grad.new_zeros(shape), None, None
    return from_planes(unpool(call, to_planes(grad, spatial_axes), x), spatial_axes, shape), None, None


def _unpad(call: TensorCall, grad: Tensor, _x: None = None) -> Tensor:
    """A border that copies nothing is cropped."""
    border = _border(call)
    if any(map(copies_input, border)):
        return spread(call, grad, grad.new_ones(()), border)
    return _pad(call, grad, [_one_tap(axis.outputs, -axis.before, -axis.after, "zeros") for axis in border], 0)


def _linear_tangent(call: TensorCall, _x: Tensor, _second: None, tangent: Tensor, _: None) -> list[Tensor]:
    return [step((tangent, None, None, None), call.recipe.changed(padding_value=0))]


def _border(call: TensorCall) -> list[Axis]:
    """The one-tap windows that pad, or none if there is no padding."""
    border = [_split(axis)[0] for axis in call.sliding.axes]
    return border if any(axis.before or axis.after for axis in border) else []


def _window(call: TensorCall) -> list[Axis]:
    return [_split(axis)[1] for axis in call.sliding.axes]


def _split(axis: Axis) -> tuple[Axis, Axis]:
    """A one-tap window that pads, and the window on its result."""
    before, after, mode = (0, 0, "zeros") if axis.mode == "ignore" else (axis.before, axis.after, axis.mode)
    if axis.mode == "ignore" and axis.after < 0 < axis.size + axis.after:  # the overhang must not reach cropped cells
        after = axis.after
    border = _one_tap(axis.size, before, after, mode)
    return border, axis._replace(
        size=border.outputs, before=axis.before - before, after=axis.after - after, mode="ignore"
    )


def _one_tap(size: int, before: int, after: int, mode: str) -> Axis:
    return Axis(size, 1, 1, 1, before, after, mode, size + before + after)


def _unaverage(call: TensorCall, grad: Tensor, _x: None) -> Tensor:
    axes, window = call.sliding.axes, _window(call)
    if grad.itemsize >= 4 and not any(axis.is_padded for axis in window):
        weight = grad.new_full((), 1 / prod(axis.kernel for axis in axes))
    else:  # an empty window's share reaches no cell
        grad, weight = (grad / _counts(window, grad).clamp(min=1)).to(grad.dtype), grad.new_ones(())
    if any(axis.end > axis.size + axis.after and (period(axis) or axis.after < 0) for axis in axes):
        return _unpad(call, spread(call, grad, weight, window))  # since the overhang would reach cells
    return spread(call, grad, weight, axes)


def _average_tangent(call: TensorCall, *arguments: Any) -> list[Tensor]:
    """A window with no cell is NaN whatever x is."""
    (tangent,), spatial_axes = _linear_tangent(call, *arguments), call.sliding.spatial_axes
    planes = torch.where(_counts(_window(call), tangent) > 0, to_planes(tangent, spatial_axes), 0)
    return [from_planes(planes, spatial_axes, tangent.shape)]


def _counts(axes: Sequence[Axis], like: Tensor) -> Tensor:
    """The cells that count in each window."""
    counts = torch.ones((), dtype=torch.promote_types(like.dtype.to_real(), torch.float32), device=like.device)
    for axis in axes:
        starts = torch.arange(axis.outputs, device=like.device) * axis.stride - axis.before
        positions = starts[:, None] + torch.arange(axis.kernel, device=like.device) * axis.dilation
        counts = counts[..., None] * ((positions >= 0) & (positions < axis.counted[1])).sum(1)
    return counts


def _pool_recipe(call: TensorCall, name: str, axes: Sequence[Axis], **options: Any) -> Recipe:
    return on_planes(call, name, axes, window=tuple(int(axis.kernel) for axis in axes), ceil_mode=False, **options)


def _pad(call: TensorCall, planes: Tensor, border: Sequence[Axis], value: Any) -> Tensor:
    if not border:
        return planes
    return step((planes, None, None, None), on_planes(call, "pad", border, padding_value=value))


def _padded(call: TensorCall, x: Tensor, value: Any) -> Tensor:
    return _pad(call, to_planes(x, call.sliding.spatial_axes), _border(call), value)


def _stages(call: TensorCall, x: Tensor) -> list[tuple[Sequence[Axis], Tensor]]:
    """Windows that together make the pool's, and the keys that each chooses by.

    Large windows and few planes go axis by axis, from the last. That chooses the same cells, and it leaves an axis
    without a window for the vector lanes.
    """
    if call.operands[1] is not None:
        raise TypeError(
            f"{call.recipe.operation.name} has no gradient with a footprint; detach its input, or give a size."
        )
    keys, axes = _padded(call, x.detach(), call.sliding.padding_value), _window(call)
    if prod(max(axis.span, axis.stride) for axis in axes) <= _MOST_CELLS_AT_ONCE and keys.shape[1] >= _LEAST_PLANES:
        return [(axes, keys)]
    stages = [(only(len(axes) - 1, axes), keys)]
    name = f"{call.sliding.reduction[:3]}_pool{len(axes)}d"
    for number in reversed(range(len(axes) - 1)):
        done, keys = stages[-1]
        stages.append((only(number, axes), step((keys, None, None, None), _pool_recipe(call, name, done))))
    return stages


def _select(name: str, call: TensorCall, values: Tensor, stages: Sequence[tuple[Sequence[Axis], Tensor]]) -> Tensor:
    dtype = values.dtype
    if len(stages) > 1:  # so that sums are rounded once
        values = values.to(torch.promote_types(dtype, torch.float32))
    for axes, keys in stages:
        values = step((values, keys, None, None), _pool_recipe(call, name, axes, reduction=call.sliding.reduction))
    return values.to(dtype)


def _to_extremes(call: TensorCall, grad: Tensor, x: Tensor) -> Tensor:
    return _unpad(call, _select("to_extremes", call, grad, _stages(call, x)[::-1]))


def _from_extremes(call: TensorCall, x: Tensor, _second: None, tangent: Tensor, _: None) -> list[Tensor]:
    if not x.numel():
        return []
    taken = _select("from_extremes", call, _padded(call, tangent, 0), _stages(call, x))
    return [from_planes(taken, call.sliding.spatial_axes, call.result.shape)]


def _selection(adjoint: str) -> Rule:
    """It is linear in its values, and its keys never have a gradient."""

    def backward(call: TensorCall, grad: Tensor, _values: None, keys: Tensor, _needs: Any) -> tuple[Any, ...]:
        return step((grad, keys, None, None), call.recipe.shared_with(adjoint, len(call.sliding.axes))), None, None

    def tangent(call: TensorCall, _values: Tensor, keys: Tensor, values: Tensor | None, _: Any) -> list[Tensor]:
        return [] if values is None else [step((values, keys, None, None), call.recipe)]

    return Rule(lambda _call, _values, keys, _needs: (None, keys), backward, tangent, batched=(FIRST, SECOND))


register(Rule(lambda *_: (None, None), partial(_backward, _unpad), _linear_tangent), "pad")
register(
    Rule(lambda *_: (None, None), partial(_backward, _unaverage), _average_tangent), "avg_poolNd", "uniform_filter"
)
register(
    Rule(lambda _call, x, *_: (x, None), partial(_backward, _to_extremes), _from_extremes),
    *("max_poolNd", "maximum_filter", "min_poolNd", "minimum_filter"),
)
register(_selection("to_extremes"), "from_extremes")
register(_selection("from_extremes"), "to_extremes")
