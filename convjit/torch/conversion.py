"""`convert`: a model's `torch.nn` convolutions as ours."""

import warnings
from collections import Counter, defaultdict
from copy import deepcopy
from itertools import chain, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.ao.nn import quantized
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize

from convjit.problem.window import parse_padding
from convjit.torch import layers, subclasses
from convjit.torch.subclasses import NAMES, TWINS
from convjit.torch_internals import COMPUTING_METHODS, PLAIN_TYPES, border_padding, children, has_hooks

_QUANTISED = tuple(getattr(quantized, name) for name in NAMES)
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

    Subclasses and parametrised layers are converted too. In a `Sequential`, a padding layer is folded into the
    convolution that follows, and an `Identity` takes its place. One warning names the convolutions that are left.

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
    uses = Counter(id(child) for module in model.modules() for child in children(module).values())
    left, foldable = defaultdict(list), set()
    for name, layer in [*model.named_modules()]:
        if not _is_pytorchs_convolution(layer):
            continue
        if obstacle := _obstacle(layer):
            left[obstacle].append(name or type(layer).__name__)
            continue
        if not subclasses.has_own_forward(type(layer)):
            if layer.padding_mode != "zeros":  # then `torch.nn` goes by this list, even if `padding` has been changed
                layer.padding = layers.padding_attribute(_sides(border_padding(layer)), len(layer.kernel_size))
            if uses[id(layer)] == 1 and not layer.transposed:
                foldable.add(id(layer))
        layer.__class__ = subclasses.converted_class(layer)
    for module in model.modules():
        if isinstance(module, nn.Sequential) and getattr(module.forward, "__func__", None) is nn.Sequential.forward:
            for (name, pad), (_, layer) in pairwise([*children(module).items()]):
                if id(layer) in foldable and _fold(pad, layer):
                    children(module)[name] = nn.Identity().train(pad.training)
    if left:
        listed = "; ".join(f"{', '.join(names)} ({obstacle})" for obstacle, names in left.items())
        warnings.warn(f"convert left these convolutions to PyTorch: {listed}.", stacklevel=2)
    return model


def _shared_parts(module: nn.Module) -> list[Any]:
    if isinstance(module, torch.jit.ScriptModule):  # a copy would have parameters of its own
        return [module]
    held = chain(module.parameters(recurse=False), module.buffers(recurse=False), vars(module).values())
    return [value for value in held if isinstance(value, Tensor)]


def _is_pytorchs_convolution(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return not any(module.children()) and "aten::conv" in str(getattr(module, "inlined_graph", "")).replace(
            "::_", "::"
        )
    return isinstance(module, (*TWINS, *_QUANTISED)) and not isinstance(module, (*TWINS.values(),))


def _obstacle(layer: nn.Module) -> str | None:
    """Why the layer cannot be converted."""
    if isinstance(layer, torch.jit.ScriptModule):
        return "compiled by TorchScript"
    if isinstance(layer, _QUANTISED):
        return "quantised"
    if isinstance(layer, LazyModuleMixin):
        return "lazy: run the model once before converting it"
    if patched := [name for name in COMPUTING_METHODS if name in vars(layer)]:
        return f"its {patched[0]} is set on the instance"
    if taken := [name for name in layers.ADDED_NAMES if hasattr(layer, name)]:
        return f"its attribute {taken[0]} means something else in our layers"
    # Reading a parametrised weight would compute it, which is a step of a spectral norm's iteration.
    is_derived = parametrize.is_parametrized(layer, "weight")
    for weight in layer.parametrizations.weight.parameters(recurse=False) if is_derived else [layer.weight]:
        if type(weight) not in PLAIN_TYPES:
            return f"its weight is a {type(weight).__name__}"
        if not subclasses.can_compute_with(weight) or not weight.numel():
            return f"its weight is {weight.dtype}, of shape {(*weight.shape,)}, on {weight.device}"
    return None


def _fold(pad: nn.Module, layer: nn.Module) -> bool:
    """Give `layer` the padding of `pad`, if the result is the same and no hook would see a difference."""
    mode, rank = _PADS.get(type(pad)), len(layer.kernel_size)
    if mode is None or "forward" in vars(pad) or has_hooks(pad) or has_hooks(layer):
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
