"""Pools, `pad` and filters treat each channel on its own, so their gradients are depthwise convolutions."""

from collections.abc import Sequence
from math import prod
from typing import Any

from torch import Tensor

from convjit.geometry import UNIT_AXIS, Axis
from convjit.torch.gradients.convolution import product
from convjit.torch.recipe import Recipe, Target, decode, encode


def to_planes(array: Tensor, spatial: Sequence[int]) -> Tensor:
    """The array as (batch, channels, *spatial), where channels are the last of the other axes."""
    moved = array.movedim((*spatial,), (*range(-len(spatial), 0),))
    others = moved.shape[: -len(spatial)] or (1,)
    return moved.reshape(prod(others[:-1]), others[-1], *moved.shape[-len(spatial) :])


def from_planes(planes: Tensor, spatial: Sequence[int], shape: Sequence[int]) -> Tensor:
    others = [extent for axis, extent in enumerate(shape) if axis not in spatial]
    return planes.reshape(*others, *planes.shape[2:]).movedim((*range(-len(spatial), 0),), (*spatial,))


def only(number: int, axes: Sequence[Axis]) -> list[Axis]:
    """One step of a window that is applied axis by axis, from the last: the axes after `number` are already done."""
    sizes = [axis.outputs if other > number else axis.size for other, axis in enumerate(axes)]
    return [axes[number] if n == number else UNIT_AXIS._replace(size=s, outputs=s) for n, s in enumerate(sizes)]


def sliding(name: str, axes: Sequence[Axis], **options: Any) -> Recipe:
    """The operation `name` on planes, with its window placed by `axes`."""
    ignored = None if "pool" in name else "zeros"  # a sum ignores a cell by adding zero
    window = {
        "layout": "channels_first",
        "stride": [axis.stride for axis in axes],
        "dilation": [axis.dilation for axis in axes],
        "padding": [(axis.before, max(axis.after, axis.end - axis.size)) for axis in axes],  # with a pool's overhang
        "padding_mode": [ignored if axis.mode == "ignore" else axis.mode for axis in axes],
    }
    return decode(encode(name, window | options, len(axes)))


def spread(grad: Tensor, taps: Tensor, axes: Sequence[Axis], **options: Any) -> Tensor:
    """The input gradient of a depthwise convolution that has the same `taps` for every channel."""
    batch, channels = grad.shape[:2]
    recipe = sliding("conv_grad_input", axes, groups=channels, **options)
    target = Target.dense((batch, channels, *(axis.size for axis in axes)), grad.dtype, like=grad.stride())
    return product(grad, taps.expand(channels, 1, *(axis.kernel for axis in axes)), recipe, target)
