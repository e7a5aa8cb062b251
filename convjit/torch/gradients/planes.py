"""Pools and filters treat each channel on its own, so their gradients work on planes, whatever the caller's axes."""

from collections.abc import Sequence
from math import prod
from typing import Any

from torch import Tensor

from convjit.geometry import UNIT_AXIS, Axis
from convjit.problem import OPERATIONS
from convjit.torch.calls import TensorCall
from convjit.torch.recipe import Recipe
from convjit.torch.rules import derive


def to_planes(array: Tensor, spatial: Sequence[int]) -> Tensor:
    """The array as (batch, channels, *spatial), where channels are the last of the other axes."""
    if (*spatial,) == (*range(2, array.ndim),):
        return array
    moved = array.movedim((*spatial,), (*range(-len(spatial), 0),))
    others = moved.shape[: -len(spatial)] or (1,)
    return moved.reshape(prod(others[:-1]), others[-1], *moved.shape[-len(spatial) :])


def from_planes(planes: Tensor, spatial: Sequence[int], shape: Sequence[int]) -> Tensor:
    if (*spatial,) == (*range(2, len(shape)),):
        return planes
    others = [extent for axis, extent in enumerate(shape) if axis not in spatial]
    return planes.reshape(*others, *planes.shape[2:]).movedim((*range(-len(spatial), 0),), (*spatial,))


def only(number: int, axes: Sequence[Axis]) -> list[Axis]:
    """One step of a window that is applied axis by axis, from the last: the axes after `number` are already done."""
    sizes = [axis.outputs if other > number else axis.size for other, axis in enumerate(axes)]
    return [axes[number] if n == number else UNIT_AXIS._replace(size=s, outputs=s) for n, s in enumerate(sizes)]


def on_planes(call: TensorCall, name: str, axes: Sequence[Axis], **options: Any) -> Recipe:
    """The operation `name` on planes, with its window placed by `axes`, and the back end and precision of `call`."""
    defaults = OPERATIONS[name].defaults
    window = {
        "layout": "channels_first",
        "stride": tuple(axis.stride for axis in axes),
        "dilation": tuple(axis.dilation for axis in axes),
        # With a pool's overhang. Options are constants, so a symbolic size is pinned as far as they depend on it.
        "padding": tuple((int(axis.before), int(max(axis.after, axis.end - axis.size))) for axis in axes),
        # By default a pool ignores its padding, and a sum does so by adding zeros.
        "padding_mode": tuple(defaults["padding_mode"] if axis.mode == "ignore" else axis.mode for axis in axes),
        "padding_value": 0,
    }
    return call.recipe.shared_with(name, len(axes), **window | options)


def spread(call: TensorCall, grad: Tensor, taps: Tensor, axes: Sequence[Axis]) -> Tensor:
    """The input gradient of a depthwise convolution that has the same `taps` for every channel."""
    batch, channels = grad.shape[:2]
    recipe = on_planes(call, "conv_grad_input", axes, groups=int(channels))
    shape, weights = (batch, channels, *(axis.size for axis in axes)), (channels, 1, *(axis.kernel for axis in axes))
    return derive(recipe, grad, taps.expand(weights), shape)
