"""Our activations as PyTorch's operators."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "relu6": functional.relu6,
    "leaky_relu": functional.leaky_relu,
    "gelu": functional.gelu,
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}

# (gradient, output) -> the gradient before the activation. One that is missing here needs the sum, so is not fused.
_aten = torch.ops.aten
SLOPES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "relu": lambda grad, y: _aten.threshold_backward.default(grad, y, 0),
    "relu6": lambda grad, y: _aten.hardtanh_backward.default(grad, y, 0, 6),
    "leaky_relu": lambda grad, y: _aten.leaky_relu_backward.default(grad, y, 0.01, True),
    "sigmoid": _aten.sigmoid_backward.default,
    "tanh": _aten.tanh_backward.default,
}
