"""`convjit::call`, the operator behind every layer and every public call that PyTorch has to know about."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from convjit import dispatch
from convjit.arrays import host
from convjit.problem import FIRST, OUT, Operation
from convjit.problem.bare import check_bare
from convjit.problem.dtypes import check_dtype
from convjit.torch import gradients
from convjit.torch.kernel import LIBRARY, OPERANDS
from convjit.torch.recipe import SIZE_OPTIONS, as_size, decode, encode

_AUTOCAST = ("conv1d", "conv2d", "conv3d", "Conv", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d")


def is_needed(operands: Sequence[Any]) -> bool:
    """Whether PyTorch has to see the call: for a gradient, a trace or autocast, or since x has no data."""
    x = operands[FIRST]
    if torch.compiler.is_compiling() or _needs_gradient(operands):
        return True
    if operands[OUT] is not None or not isinstance(x, Tensor):
        return False
    return type(x) is not Tensor or x.is_meta or torch.jit.is_tracing() or _autocast_type(x) is not None


def execute(operation: Operation, operands: Sequence[Any], options: Mapping[str, Any]) -> Tensor:
    """`dispatch.execute` as an operator. Operands of other kinds become tensors, and so does the result."""
    if not torch.compiler.is_compiling():
        for name, value in (*zip(operation.operand_names, operands, strict=True), *options.items()):
            check_bare(value, name)
    if operands[OUT] is not None:
        if _needs_gradient(operands):
            raise ValueError("out cannot be used when an operand needs a gradient; leave it out, or use no_grad().")
        return torch.compiler.disable(dispatch.execute)(operation, operands, options)
    tensors = _as_tensors(operands[:OUT], operation.operand_names)
    if tensors[FIRST] is None:
        raise TypeError(f"{operation.inputs[FIRST]} must be an array, not None.")
    size = None
    for name in SIZE_OPTIONS:
        if name in operation.defaults and (size := as_size(options.get(name))) is not None:
            options = {**options, name: None}
    return call(*tensors, encode(operation.name, options), size)


def rejoin(joined: np.ndarray, kernels: Sequence[Any]) -> Any:
    """A separable filter's kernels end to end: `joined`, or the same in the graph if one needs a gradient."""
    if not _needs_gradient(kernels):
        return joined
    return torch.cat([kernel.flatten() for kernel in _as_tensors(kernels, ["kernels"] * len(kernels))])


def _needs_gradient(operands: Sequence[Any]) -> bool:
    for operand in operands:
        if not isinstance(operand, Tensor):
            continue
        if (operand.requires_grad and torch.is_grad_enabled()) or unpack_dual(operand).tangent is not None:
            return True
    return False


def _as_tensors(operands: Sequence[Any], names: Sequence[str]) -> list[Any]:
    tensors = list(operands)
    for slot, operand in enumerate(operands):
        if operand is not None and not isinstance(operand, Tensor):
            tensors[slot] = _as_tensor(operand, names[slot], next(t for t in operands if isinstance(t, Tensor)))
    return tensors


def _as_tensor(array: Any, name: str, like: Tensor) -> Tensor:
    if hasattr(array, "__cuda_array_interface__"):
        return torch.as_tensor(array, device=like.device)
    array = host.as_input(array, name)
    check_dtype(name, array.dtype)
    return host.like(array.copy(), like).to(like.device)


def _autocast_type(x: Tensor) -> torch.dtype | None:
    device = "cuda" if x.is_cuda else "cpu"
    casts = torch.is_autocast_enabled(device) and x.is_floating_point() and x.dtype != torch.float64
    return torch.get_autocast_dtype(device) if casts else None


def _call(
    first: Tensor,
    second: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    text: str,
    size: Sequence[int] | None,
    channels_last: bool | None = None,
) -> Tensor:
    """With `channels_last`, a layer chooses the memory format of its result."""
    recipe = decode(text)
    # Kernels round the other operands to x's type as they read them, so only x needs the cast.
    if (dtype := _autocast_type(first)) is not None and recipe.operation.name in _AUTOCAST:
        first = first.to(dtype)
    target = recipe.target((first, second, bias, residual), size, channels_last)
    return gradients.apply(first, second, bias, residual, recipe, target)


LIBRARY.define(
    f"call({OPERANDS}, str recipe, SymInt[]? size, bool? channels_last=None) -> Tensor",
    tags=torch.Tag.pt2_compliant_tag,
)
LIBRARY.impl("call", _call, "CompositeImplicitAutograd")
call = torch.ops.convjit.call.default
