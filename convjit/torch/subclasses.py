"""The class that `convert` gives to a convolution layer, which may be of any subclass of `torch.nn`'s.

A subclass with a `forward` of its own keeps it, and the functions of `torch.nn.functional` that it calls become ours.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from types import new_class
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from convjit import torch_internals
from convjit.problem import OPERATIONS
from convjit.torch import layers
from convjit.torch.autograd import invoke
from convjit.torch.recipe import per_axis

NAMES = [f"{stem}{rank}d" for stem in ("Conv", "ConvTranspose") for rank in (1, 2, 3)]
TWINS = {getattr(nn, name): getattr(layers, name) for name in NAMES}

_FORWARD = {"bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1}
_TRANSPOSED = {"bias": None, "stride": 1, "padding": 0, "output_padding": 0, "groups": 1, "dilation": 1}
# Each function's name here, and its optional parameters in order.
_FUNCTIONS = {
    getattr(torch, name): (name, defaults)
    for stem, defaults in (("conv", _FORWARD), ("conv_transpose", _TRANSPOSED))
    for name in (f"{stem}{rank}d" for rank in (1, 2, 3))
}


def converted_class(layer: nn.Module) -> type:
    """It is a subclass of the layer's own class, and of ours."""
    converted = _converted(parametrize.type_before_parametrizations(layer))
    if not parametrize.is_parametrized(layer):
        return converted
    # PyTorch puts the parametrised tensors in a class on top, and goes back to its first base when they are removed.
    return type(type(layer).__name__, (converted,), {**vars(type(layer)), "__module__": __name__})


def has_own_forward(kind: type) -> bool:
    return any(getattr(kind, name, None) is not method for name, method in _computing_methods(kind).items())


def can_compute_with(tensor: Any) -> bool:
    return (
        isinstance(tensor, Tensor)
        and tensor.is_floating_point()
        and tensor.layout == torch.strided
        and tensor.device.type in ("cpu", "cuda", "meta")
    )


def _base(kind: type) -> type:
    return next(base for base in kind.__mro__ if base in TWINS)


def _computing_methods(kind: type) -> dict[str, Any]:
    """Those of `torch.nn`'s own class."""
    return {name: getattr(_base(kind), name, None) for name in torch_internals.COMPUTING_METHODS}


@cache
def _converted(kind: type) -> type:
    if kind in TWINS:
        return TWINS[kind]
    twin = TWINS[_base(kind)]
    bases = (
        (_Rerouted, kind, type(twin.__name__, (twin,), _computing_methods(kind)))
        if has_own_forward(kind)
        else (kind, twin)
    )

    def reduce(layer: nn.Module, _protocol: int) -> tuple[Any, ...]:
        return _blank, (kind,), layer.__getstate__()  # since the new class cannot be imported

    return new_class(kind.__name__, bases, None, lambda body: body.update(__module__=__name__, __reduce_ex__=reduce))


def _blank(kind: type) -> Any:
    return object.__new__(_converted(kind))


class _Rerouted(nn.Module):
    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        with _Rerouting({name: getattr(self, name) for name in layers.EXTRA_OPTIONS}):
            return super().forward(*arguments, **keywords)


class _Rerouting(TorchFunctionMode):
    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__()
        self.options = options

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Sequence[Any] = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if function not in _FUNCTIONS or types:
            return function(*arguments, **keywords)
        name, defaults = _FUNCTIONS[function]
        given = {**defaults, **dict(zip(("input", "weight", *defaults), arguments, strict=False)), **keywords}
        x, w, bias = given.pop("input"), given.pop("weight"), given.pop("bias")
        if not can_compute_with(x) or not can_compute_with(w):
            return function(*arguments, **keywords)
        operation, padding = OPERATIONS[name], given["padding"]
        if not isinstance(padding, str):
            extra = per_axis(given.pop("output_padding", 0), operation.rank)
            padding = [(side, side - more) for side, more in zip(per_axis(padding, operation.rank), extra, strict=True)]
        options = {**given, **self.options, "padding": padding, "layout": "channels_first"}
        return invoke(operation, (x, w, bias, None), options, folded=())
