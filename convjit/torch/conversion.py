"""`convert`: a model's `torch.nn` convolutions as ours."""

from collections import Counter
from copy import deepcopy
from itertools import chain, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from convjit.problem.window import parse_padding
from convjit.torch import layers

_NAMES = [f"{stem}{rank}d" for stem in ("Conv", "ConvTranspose") for rank in (1, 2, 3)]
_TWINS = {getattr(nn, name): getattr(layers, name) for name in _NAMES}
_MODES = {
    "Zero": "zeros",
    "Constant": "constant",
    "Reflection": "reflect",
    "Replication": "replicate",
    "Circular": "circular",
}
_PADS = {getattr(nn, f"{stem}Pad{rank}d"): mode for stem, mode in _MODES.items() for rank in (1, 2, 3)}


def convert(model: nn.Module) -> nn.Module:
    """A copy of `model` that runs our convolutions. It shares the parameters and buffers, and has the same keys.

    In a `Sequential`, a padding layer is folded into the convolution that follows, and an `Identity` takes its place.
    Whatever cannot be reproduced exactly, such as a subclass, is left as it is.

    Parameters
    ----------
    model : torch.nn.Module
        It is not changed.

    Returns
    -------
    torch.nn.Module
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    model = deepcopy(model, {id(part): part for module in model.modules() for part in _shared_parts(module)})
    uses = Counter(id(child) for module in model.modules() for child in module._modules.values())
    converted = [module for module in model.modules() if _is_reproducible(module)]
    for layer in converted:
        if layer.padding_mode != "zeros":  # then `torch.nn` goes by this list, even if `padding` has been changed
            layer.padding = layers.padding_attribute(
                _sides(layer._reversed_padding_repeated_twice), layer.weight.ndim - 2
            )
        layer.__class__ = _TWINS[type(layer)]
    foldable = {id(layer) for layer in converted if uses[id(layer)] == 1 and not layer.transposed}
    for module in model.modules():
        if isinstance(module, nn.Sequential) and getattr(module.forward, "__func__", None) is nn.Sequential.forward:
            for (name, pad), (_, layer) in pairwise(list(module._modules.items())):
                if id(layer) in foldable and _fold(pad, layer):
                    module._modules[name] = nn.Identity().train(pad.training)
    return model


def _shared_parts(module: nn.Module) -> list[Any]:
    if isinstance(module, torch.jit.ScriptModule):  # a copy would have parameters of its own
        return [module]
    held = chain(module.parameters(recurse=False), module.buffers(recurse=False), vars(module).values())
    return [value for value in held if isinstance(value, Tensor)]


def _is_reproducible(layer: nn.Module) -> bool:
    if type(layer) not in _TWINS:
        return False
    is_patched = any(hasattr(layer, name) for name in layers.EXTRA_OPTIONS) or {"forward", "_conv_forward"} & {
        *vars(layer)
    }
    weight = layer.weight
    return (
        not is_patched
        and type(weight) in (Tensor, nn.Parameter)
        and weight.is_floating_point()
        and weight.numel() > 0
        and weight.device.type in ("cpu", "cuda", "meta")
    )


def _fold(pad: nn.Module, layer: nn.Module) -> bool:
    """Give `layer` the padding of `pad`, if the result is the same and no hook would see a difference."""
    mode, rank = _PADS.get(type(pad)), len(layer.kernel_size)
    if mode is None or "forward" in vars(pad) or _has_hooks(pad) or _has_hooks(layer):
        return False
    if len(pad.padding) != 2 * rank or min(pad.padding) < 0 or layer.padding == "same":
        return False
    if layer.padding_mode == "circular" != mode:  # which makes its input contiguous, even where it pads nothing
        return False
    own: Any = parse_padding(0 if layer.padding == "valid" else layer.padding, rank, None)
    value = getattr(pad, "value", 0)
    mode = "zeros" if mode == "constant" and value == 0 else mode
    if any(chain(*own)) and not mode == layer.padding_mode == "zeros":
        return False
    sides = [(a + before, b + after) for (a, b), (before, after) in zip(own, _sides(pad.padding), strict=True)]
    layer.padding, layer.padding_mode, layer.padding_value = layers.padding_attribute(sides, rank), mode, value
    layer._folded = (*_sides(pad.padding),)
    return True


def _sides(flat: Any) -> list[tuple[int, int]]:
    """(before, after) for each axis, from PyTorch's flat list, which starts at the last axis."""
    return list(zip(flat[::2], flat[1::2], strict=True))[::-1]


def _has_hooks(module: nn.Module) -> bool:
    return any((module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks))
