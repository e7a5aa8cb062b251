"""The gradients of pools and `pad`. A pool with a padding mode is `pad`, and then a pool that ignores its padding."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from convjit.geometry import Axis, period
from convjit.problem import FIRST, SECOND, Reduction
from convjit.torch.calls import TensorCall
from convjit.torch.gradients.planes import from_planes, on_planes, only, spread, to_planes
from convjit.torch.recipe import Recipe
from convjit.torch.rules import Rule, derive, register

# Beyond these, the extremes are found axis by axis.
_MOST_WINDOW_CELLS = 64
_MOST_OVERLAP = 9  # windows over a cell
_LEAST_CHANNELS = 3

_POOLS = {Reduction.MAXIMUM: "max_pool", Reduction.MINIMUM: "min_pool"}

_Stages = Sequence[tuple[Sequence[Axis], Tensor]]


def _backward(unpool: Callable[..., Tensor], call: TensorCall, grad: Tensor, x: Any, *_: Any) -> tuple[Any, ...]:
    """`unpool(call, grad, x)` gives the gradient of the planes."""
    shape, spatial_axes = call.operands[0].shape, call.sliding.spatial_axes
    if not grad.numel() or _is_cropped_away(call):
        return grad.new_zeros(shape) + grad[..., :0].sum(), None, None  # zeros that can be differentiated again
    return from_planes(unpool(call, to_planes(grad, spatial_axes), x), spatial_axes, shape), None, None


def _is_cropped_away(call: TensorCall) -> bool:
    """`ceil_mode` may give a window even then."""
    return any(first >= stop for first, stop in (axis.counted for axis in call.sliding.axes))


def _split(axis: Axis) -> tuple[Axis, Axis]:
    """A one-tap window that pads, and the window on its result."""
    before, after, mode = (0, 0, "zeros") if axis.mode == "ignore" else (axis.before, axis.after, axis.mode)
    if axis.mode == "ignore" and axis.after < 0:  # the overhang must not reach cropped cells
        after = axis.after
    padded = axis.size + before + after
    rest = axis._replace(size=padded, before=axis.before - before, after=axis.after - after, mode="ignore")
    return Axis(axis.size, 1, 1, 1, before, after, mode, padded), rest


def _window(call: TensorCall) -> list[Axis]:
    return [_split(axis)[1] for axis in call.sliding.axes]


def _on_border(name: str, call: TensorCall, planes: Tensor, value: Any = 0) -> Tensor:
    """The operation "pad" or "unpad", if the call has any padding."""
    border = [_split(axis)[0] for axis in call.sliding.axes]
    if not any(axis.before or axis.after for axis in border):
        return planes
    return derive(on_planes(call, name, border, padding_value=value), planes)


def _unaverage(call: TensorCall, grad: Tensor, _x: None) -> Tensor:
    axes, window = call.sliding.axes, _window(call)
    taps = prod(axis.kernel for axis in axes)
    if all(axis.is_whole for axis in axes):
        return (grad / taps).expand(-1, -1, *(axis.size for axis in axes))
    if grad.itemsize >= 4 and not any(axis.is_padded for axis in window):
        weight = grad.new_full((), 1 / taps)
    else:  # an empty window's share reaches no cell
        grad, weight = (grad / _counts(window, grad).clamp(min=1)).to(grad.dtype), grad.new_ones(())
    if any(axis.end > axis.size + axis.after and (period(axis) or axis.after < 0) for axis in axes):
        return _on_border("unpad", call, spread(call, grad, weight, window))  # since the overhang would reach cells
    return spread(call, grad, weight, axes)


def _average_tangent(call: TensorCall, _x: Tensor, _second: None, tangent: Tensor, _: None) -> list[Tensor]:
    """A window with no cell is NaN whatever x is."""
    tangent, spatial_axes = derive(call.recipe.changed(padding_value=0), tangent), call.sliding.spatial_axes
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


def _pool_recipe(call: TensorCall, name: str, axes: Sequence[Axis]) -> Recipe:
    window = tuple(int(axis.kernel) for axis in axes)
    return on_planes(call, name, axes, window=window, ceil_mode=False, reduction=call.sliding.reduction)


def _stages(call: TensorCall, x: Tensor) -> _Stages:
    """Windows that together make the pool's, and the keys that each chooses by.

    Going axis by axis, from the last, chooses the same cells. It reads each one less often, and it leaves an axis
    without a window for the vector lanes.
    """
    if call.operands[1] is not None:
        raise TypeError(
            f"{call.recipe.operation.name} has no gradient with a footprint; detach its input, or give a size."
        )
    sliding, axes = call.sliding, _window(call)
    keys = _on_border("pad", call, to_planes(x.detach(), sliding.spatial_axes), sliding.padding_value)
    cells = prod(max(axis.span, axis.stride) for axis in axes)
    overlap = prod(axis.kernel / axis.stride for axis in axes)
    if cells <= _MOST_WINDOW_CELLS and overlap <= _MOST_OVERLAP and keys.shape[1] >= _LEAST_CHANNELS:
        return [(axes, keys)]
    name, stages = f"{_POOLS[sliding.reduction]}{len(axes)}d", [(only(len(axes) - 1, axes), keys)]
    for number in reversed(range(len(axes) - 1)):
        done, keys = stages[-1]
        stages.append((only(number, axes), derive(_pool_recipe(call, name, done), keys)))
    return stages


def _select(name: str, call: TensorCall, values: Tensor, stages: _Stages) -> Tensor:
    dtype = values.dtype
    if len(stages) > 1:  # so that sums are rounded once
        values = values.to(torch.promote_types(dtype, torch.float32))
    for axes, keys in stages:
        values = derive(_pool_recipe(call, name, axes), values, keys)
    return values.to(dtype)


def _to_extremes(call: TensorCall, grad: Tensor, x: Tensor) -> Tensor:
    return _on_border("unpad", call, _select("to_extremes", call, grad, _stages(call, x)[::-1]))


def _from_extremes(call: TensorCall, x: Tensor, _second: None, tangent: Tensor, _: None) -> list[Tensor]:
    if not x.numel() or _is_cropped_away(call):
        return []
    spatial_axes = call.sliding.spatial_axes
    taken = _select("from_extremes", call, _on_border("pad", call, to_planes(tangent, spatial_axes)), _stages(call, x))
    return [from_planes(taken, spatial_axes, call.result.shape)]


def _moving(adjoint: str) -> Rule:
    """For what moves values between cells, perhaps by keys, which never have a gradient. A constant is not moved."""

    def backward(call: TensorCall, grad: Tensor, _values: None, keys: Any, _needs: Any) -> tuple[Any, ...]:
        return derive(call.recipe.shared_with(adjoint, len(call.sliding.axes), padding_value=0), grad, keys), None, None

    def tangent(call: TensorCall, _values: Tensor, keys: Any, values: Tensor | None, _: Any) -> list[Tensor]:
        return [] if values is None else [derive(call.recipe.changed(padding_value=0), values, keys)]

    return Rule(lambda _call, _values, keys, _needs: (None, keys), backward, tangent, batched=(FIRST, SECOND))


_AVERAGE = Rule(lambda *_: (None, None), partial(_backward, _unaverage), _average_tangent)
_EXTREME = Rule(lambda _call, x, *_: (x, None), partial(_backward, _to_extremes), _from_extremes)

register(_AVERAGE, "avg_poolNd", "uniform_filter")
register(_EXTREME, "max_poolNd", "maximum_filter", "min_poolNd", "minimum_filter")
register(_moving("unpad"), "pad")
register(_moving("pad"), "unpad")
register(_moving("to_extremes"), "from_extremes")
register(_moving("from_extremes"), "to_extremes")
