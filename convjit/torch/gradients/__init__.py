"""Every operation's gradient, built from convolutions so that it is deterministic and can be differentiated again."""

from typing import Any

import torch
from torch import Tensor

from convjit.torch.gradients.convolution import convolve
from convjit.torch.gradients.filters import Filter
from convjit.torch.gradients.pooling import Pool
from convjit.torch.recipe import Recipe, Target


def apply(first: Tensor, second: Any, bias: Any, residual: Any, recipe: Recipe, target: Target) -> Tensor:
    """Compute `target`, and record how to differentiate it."""
    if "groups" in recipe.options:
        return convolve(first, second, bias, residual, recipe, target)
    if second is None:
        return Pool.apply(first, recipe, target)
    if not target.dtype.is_floating_point and torch.is_grad_enabled() and (first.requires_grad or second.requires_grad):
        raise TypeError(f"A result of dtype {target.dtype} cannot have a gradient; detach the operands, or use floats.")
    return Filter.apply(first, second, recipe, target)
