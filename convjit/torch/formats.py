"""The memory formats that `torch.nn` gives to a layer's result and gradients, which other code may `view`.

They follow from the steps that `torch.nn` takes: it pads, adds any missing axis, and chooses one of its kernels.
"""

from collections.abc import Sequence

import torch

from convjit import torch_internals
from convjit.geometry import UNIT_AXIS, Axis
from convjit.problem import Sliding
from convjit.torch.memory import TensorSpec, format_strides, preferring

Strides = tuple[int, ...]
_Sides = Sequence[Sequence[int]]


def like_nn(
    x: TensorSpec, w: TensorSpec, shape: Sequence[int], sliding: Sliding, folded: _Sides, transposed: bool, on_gpu: bool
) -> tuple[Strides, Strides, Strides]:
    """The strides of a result of `shape`, of x's gradient and of w's."""
    axes, rank = sliding.axes, len(sliding.axes)
    sides = [(0, 0)] * rank if transposed else folded or [*map(_separate_padding, axes)]
    copying = set() if transposed else {axis.mode for axis in axes} - {"zeros", "constant"}
    x_last = "circular" not in copying and looks_channels_last(x)  # the format that the padding step works in
    padded = x
    if copying or any(map(any, sides)):
        size = (*x.shape[:-rank], *(extent + sum(pair) for extent, pair in zip(x.shape[-rank:], sides, strict=True)))
        padded = TensorSpec(size, format_strides(size, x_last), x.dtype)
    image, weights = _as_image(padded, rank), _unsqueezed(w, 2) if rank == 1 else w
    last = looks_channels_last(image) or looks_channels_last(weights)
    last = last and _kernel_follows(image, weights, sliding, transposed, on_gpu)
    x_strides = format_strides(x.shape, x_last) if copying else _strides(x.shape, rank, last)
    return _strides(shape, rank, last), x_strides, preferring(w.strides, w.shape, _strides(w.shape, rank, last))


def _separate_padding(axis: Axis) -> tuple[int, int]:
    """What is padded before the convolution, which itself adds only zeros, and evenly."""
    own = max(min(axis.before, axis.after), 0) if axis.mode == "zeros" else 0
    return axis.before - own, axis.after - own


def _as_image(x: TensorSpec, rank: int) -> TensorSpec:
    """With a batch, and with two spatial axes at least. A signal is made contiguous."""
    x = x if len(x.shape) == rank + 2 else _unsqueezed(x, 0)
    if rank > 1:
        return x
    return _unsqueezed(x._replace(strides=preferring(x.strides, x.shape, format_strides(x.shape, False))), 2)


def _unsqueezed(tensor: TensorSpec, axis: int) -> TensorSpec:
    shape, strides = [*tensor.shape], [*tensor.strides]
    strides.insert(axis, shape[axis] * strides[axis])
    shape.insert(axis, 1)
    return TensorSpec(shape, strides, tensor.dtype)


def _strides(shape: Sequence[int], rank: int, channels_last: bool) -> Strides:
    """In the format of a batch, whether or not `shape` has one."""
    missing = rank + 2 - len(shape)
    return format_strides((*[1] * missing, *shape), channels_last)[missing:]


def looks_channels_last(tensor: TensorSpec) -> bool:
    """`suggest_memory_format`. Unlike `is_contiguous` it holds for a crop, and decides where both formats fit."""
    shape, strides, reach = tensor.shape, tensor.strides, 0
    if len(shape) < 4 or strides[1] == 0:
        return False
    for axis in 1, *range(len(shape) - 1, 1, -1):
        if strides[axis] < reach or shape[axis] == 0:
            return False
        reach = strides[axis] * shape[axis]
    return bool(strides[0] >= reach and reach != strides[1] and shape[0] != 0)


def _kernel_follows(x: TensorSpec, w: TensorSpec, sliding: Sliding, transposed: bool, on_gpu: bool) -> bool:
    """Whether the kernel that PyTorch would choose keeps channels last."""
    if on_gpu:
        return x.dtype != torch.float64 and torch.backends.cudnn.enabled
    x_shape, w_shape = ([*map(torch_internals.example_size, tensor.shape)] for tensor in (x, w))
    axes = [UNIT_AXIS] * (len(x_shape) - 2 - len(sliding.axes)) + [*sliding.axes]
    extra = [max(torch_internals.example_size(axis.size + axis.before - axis.end), 0) * transposed for axis in axes]
    # The padding does not sway the choice, as long as the kernel fits.
    padding = [0 if transposed else torch_internals.example_size(axis.span) // 2 for axis in axes]
    window = [axis.stride for axis in axes], padding, [axis.dilation for axis in axes]
    return torch_internals.keeps_channels_last(x_shape, w_shape, x.dtype, *window, transposed, extra, sliding.groups)
