"""Copies of a model: one that owns its weights, and others that share them."""

from collections.abc import Callable
from copy import deepcopy
from itertools import chain

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from convjit import torch_internals


def snapshot(model: nn.Module) -> nn.Module:
    """A copy without gradients. Parametrized weights become plain ones, since such a module does not pickle."""
    copy = _copy(model, lambda tensor: tensor.detach().clone())
    for module in [module for module in copy.modules() if parametrize.is_parametrized(module)]:
        with torch.no_grad():
            values = {name: getattr(module, name) for name in module.parametrizations}
        # `remove_parametrizations` would change the class, which the copy shares with the model.
        module.__class__ = parametrize.type_before_parametrizations(module)
        del module.parametrizations
        torch_internals.forget_load_hooks(module)  # weight norm's is a local function
        for name, value in values.items():
            module.register_buffer(name, value)
    for parameter in copy.parameters():
        parameter.requires_grad = False
    return copy


def stand_in(model: nn.Module) -> nn.Module:
    """A copy with the same tensors, to take whatever a call leaves in its attributes."""
    return _copy(model, lambda tensor: tensor)


def tensors_of(model: nn.Module) -> list[Tensor]:
    attributes = (value for module in model.modules() for value in vars(module).values())
    return [value for value in chain(model.parameters(), model.buffers(), attributes) if isinstance(value, Tensor)]


@torch.no_grad()
def _copy(model: nn.Module, copy_tensor: Callable[[Tensor], Tensor]) -> nn.Module:
    def copied(tensor: Tensor) -> Tensor:
        copy = copy_tensor(tensor)
        return nn.Parameter(copy, False) if isinstance(tensor, nn.Parameter) and copy is not tensor else copy

    return deepcopy(model, {id(tensor): copied(tensor) for tensor in tensors_of(model)})
