"""`convjit::kernel`, the operator that computes. It is all that a compiled graph sees of the back ends."""

from typing import Any

import torch
from torch import Tensor

from convjit import dispatch
from convjit.torch.recipe import decode

LIBRARY = torch.library.Library("convjit", "DEF")
OPERANDS = "Tensor first, Tensor? second, Tensor? bias, Tensor? residual"


def _allocate(first: Tensor, *arguments: Any) -> Tensor:
    shape, strides, dtype = arguments[-3:]
    return torch.empty_strided(shape, strides, dtype=dtype, device=first.device)


def _compute(first: Tensor, second: Any, bias: Any, residual: Any, text: str, *target: Any) -> Tensor:
    recipe, out = decode(text), _allocate(first, *target)
    return dispatch.execute(recipe.operation, (first, second, bias, residual, out), recipe.sized(target[0]))


LIBRARY.define(
    f"kernel({OPERANDS}, str recipe, SymInt[] shape, SymInt[] strides, ScalarType dtype) -> Tensor",
    tags=torch.Tag.pt2_compliant_tag,
)
LIBRARY.impl("kernel", _compute, "CompositeExplicitAutograd")
torch.library.register_fake("convjit::kernel", _allocate, lib=LIBRARY)
kernel = torch.ops.convjit.kernel.default
