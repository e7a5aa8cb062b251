"""The operators that a tracer records for a call. Each comes down to `convjit::kernel` and PyTorch's own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from convjit import torch_internals
from convjit.problem.layout import result_spec
from convjit.torch import rules, standard
from convjit.torch.calls import Operands, array_spec, parse
from convjit.torch.kernel import LIBRARY, OPERANDS
from convjit.torch.memory import format_strides
from convjit.torch.recipe import decode, filled

_AUTOCAST = ("conv1d", "conv2d", "conv3d", "Conv", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d")


def autocast(name: str, operands: Operands) -> Operands:
    """Kernels round the other operands to x's type as they read them, so only x needs the cast."""
    x, *others = operands
    device = "cuda" if x.is_cuda else "cpu"
    casts = torch.is_autocast_enabled(device) and x.is_floating_point() and x.dtype != torch.float64
    return (x.to(torch.get_autocast_dtype(device)), *others) if casts and name in _AUTOCAST else operands


def _call(
    first: Tensor,
    second: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    text: str,
    size: Sequence[int] | None,
    channels_last: bool | None = None,
) -> Tensor:
    """With `channels_last`, the caller chooses the memory format of the result."""
    recipe = decode(text)
    operands, strides = autocast(recipe.operation.name, (first, second, bias, residual)), None
    if torch_internals.is_exporting_to_onnx():
        return standard.compute(recipe.operation, operands, recipe.sized(size))
    if channels_last is not None:
        strides = format_strides(parse(operands, recipe, size).result.shape, channels_last)
    return rules.step(operands, recipe, size, strides)


def _call_with(first: Tensor, second: Any, bias: Any, residual: Any, text: str, values: Sequence[Tensor]) -> Tensor:
    """`call`, for a recipe with blanks. `torch.jit.trace` records it whole, so each run fills them afresh."""
    return _call(first, second, bias, residual, filled(text, values), None)


def _write(out: Tensor, result: Tensor) -> Tensor:
    """`copy_`, where `out` must fit as it must outside a trace."""
    shape, _, dtype = array_spec(result.shape, result.stride(), result.dtype)
    result_spec(shape, dtype, None, array_spec(out.shape, out.stride(), out.dtype))
    return out.copy_(result)


for _name, _schema, _function in (
    ("call", f"({OPERANDS}, str recipe, SymInt[]? size, bool? channels_last=None) -> Tensor", _call),
    ("call_with", f"({OPERANDS}, str recipe, Tensor[] values) -> Tensor", _call_with),
    ("write", "(Tensor(a!) out, Tensor result) -> Tensor(a!)", _write),
):
    LIBRARY.define(_name + _schema, tags=torch.Tag.pt2_compliant_tag)
    for _key in "CompositeImplicitAutograd", "FuncTorchBatchedDecomposition", "Functionalize":
        LIBRARY.impl(_name, _function, _key)
call = torch.ops.convjit.call.default
call_with = torch.ops.convjit.call_with.default
write = torch.ops.convjit.write.default
