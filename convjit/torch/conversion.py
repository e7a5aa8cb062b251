"""`convert`: a model's `torch.nn` convolutions, pools and linear layers as ours."""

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
from convjit.torch import layers, stand_ins, subclasses
from convjit.torch.stand_ins import STAND_INS, Border, sides_of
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
    """A copy of `model` that runs our kernels. It shares the parameters and buffers, and has the same keys.

    Convolutions are converted, with their subclasses and parametrised forms; one warning names any that are left. Pools
    and linear layers run our kernels on large CPU tensors. In a `Sequential`, a padding layer is folded into the
    convolution or pool that follows, and an `Identity` takes its place.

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
    left, folds = defaultdict(list), {}
    for name, layer in [*model.named_modules()]:
        if type(layer) in STAND_INS and "forward" not in vars(layer) and stand_ins.has_plain_result(layer):
            layer.__class__ = STAND_INS[type(layer)]
            if uses[id(layer)] == 1 and stand_ins.takes_border(layer):
                folds[id(layer)] = _fold_into_pool
        if not _is_pytorchs_convolution(layer):
            continue
        if obstacle := _obstacle(layer):
            left[obstacle].append(name or type(layer).__name__)
            continue
        if not subclasses.has_own_forward(type(layer)):
            if layer.padding_mode != "zeros":  # then `torch.nn` goes by this list, even if `padding` has been changed
                layer.padding = layers.padding_attribute(sides_of(border_padding(layer)), len(layer.kernel_size))
            if uses[id(layer)] == 1 and not layer.transposed:
                folds[id(layer)] = _fold_into_convolution
        layer.__class__ = subclasses.converted_class(layer)
    for module in model.modules():
        if isinstance(module, nn.Sequential) and getattr(module.forward, "__func__", None) is nn.Sequential.forward:
            for (name, pad), (_, layer) in pairwise([*children(module).items()]):
                if id(layer) in folds and _may_move(pad, layer) and folds[id(layer)](pad, layer):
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


def _may_move(pad: nn.Module, layer: nn.Module) -> bool:
    """Whether `pad` only pads the layer's spatial axes, and no hook would see a difference."""
    if type(pad) not in _PADS or "forward" in vars(pad) or has_hooks(pad) or has_hooks(layer):
        return False
    return len(pad.padding) == 2 * layer._rank and min(pad.padding) >= 0


def _fold_into_pool(pad: nn.Module, layer: nn.Module) -> bool:
    mode = _PADS[type(pad)]
    layer._border = Border((*pad.padding,), "constant" if mode == "zeros" else mode, getattr(pad, "value", None))
    return True


def _fold_into_convolution(pad: nn.Module, layer: nn.Module) -> bool:
    """Give `layer` the padding of `pad`, if the result is the same."""
    mode, rank = _PADS[type(pad)], layer._rank
    # A circular layer makes its input contiguous, even where it pads nothing.
    if layer.padding == "same" or layer.padding_mode == "circular" != mode:
        return False
    own: Any = parse_padding(0 if layer.padding == "valid" else layer.padding, rank, None)
    value = getattr(pad, "value", 0)
    mode = "zeros" if mode == "constant" and value == 0 else mode
    if any(chain(*own)) and not mode == layer.padding_mode == "zeros":
        return False
    sides = [(a + before, b + after) for (a, b), (before, after) in zip(own, sides_of(pad.padding), strict=True)]
    layer.padding, layer.padding_mode, layer.padding_value = layers.padding_attribute(sides, rank), mode, value
    layer._folded = (*sides_of(pad.padding),)
    return True
