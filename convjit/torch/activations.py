"""Our activations as PyTorch's operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from convjit.problem import Sliding
from convjit.problem.activations import Activation, Leaky, check_slopes, split_slopes

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "relu6": functional.relu6,
    "elu": functional.elu,
    "gelu": functional.gelu,
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "hardswish": functional.hardswish,
    "hardsigmoid": functional.hardsigmoid,
}

_aten = torch.ops.aten
_DERIVATIVES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "relu": lambda grad, y: _aten.threshold_backward.default(grad, y, 0),
    "relu6": lambda grad, y: _aten.hardtanh_backward.default(grad, y, 0, 6),
    "elu": lambda grad, y: _aten.elu_backward.default(grad, 1, 1, 1, True, y),
    "sigmoid": _aten.sigmoid_backward.default,
    "tanh": _aten.tanh_backward.default,
    "hardsigmoid": lambda grad, y: _aten.hardtanh_backward.default(grad, y, 0, 1) / 6,
}


def apply(sums: Tensor, sliding: Sliding) -> Tensor:
    activation = sliding.activation
    if not isinstance(activation, Leaky):
        return sums if activation is None else _FUNCTIONS[activation](sums)
    if len(activation.slopes) == 1:
        return functional.leaky_relu(sums, *activation.slopes)
    return prelu(sums, torch.tensor(activation.slopes, dtype=sums.dtype, device=sums.device), sliding.channel_axis)


def derivative(activation: Activation) -> Callable[[Tensor, Tensor], Tensor] | None:
    """(gradient, output) -> the gradient before the activation. None if that needs the sum, which rules out fusing."""
    if not isinstance(activation, Leaky):
        return _DERIVATIVES.get(activation)
    slope, *others = activation.slopes
    return None if others or slope < 0 else lambda grad, y: _aten.leaky_relu_backward.default(grad, y, slope, True)


def learned_slopes(activation: Any) -> Tensor | None:
    """Slopes that the caller gives as a tensor. They are an operand of their own, and so can have a gradient."""
    slopes = split_slopes(activation) if isinstance(activation, list | tuple) else None
    return slopes if isinstance(slopes, Tensor) else None


def prelu(sums: Tensor, slopes: Tensor, channel_axis: int | None) -> Tensor:
    check_slopes(slopes.numel(), 1 if channel_axis is None else sums.shape[channel_axis])
    slopes = slopes.to(sums.dtype).flatten()
    if channel_axis in (None, 1):
        return functional.prelu(sums, slopes)
    return functional.prelu(sums.movedim(channel_axis, 1), slopes).movedim(1, channel_axis)
