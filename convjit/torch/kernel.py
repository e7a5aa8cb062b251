"""`convjit::kernel`, the operator that computes. It is all that a compiled graph sees of the back ends."""

from collections.abc import Sequence

import torch
from torch import Tensor

from convjit import dispatch
from convjit.torch.recipe import decode

LIBRARY = torch.library.Library("convjit", "DEF")
OPERANDS = "Tensor first, Tensor? second, Tensor? bias, Tensor? residual"


def _allocate(
    first: Tensor,
    _second: Tensor | None,
    _bias: Tensor | None,
    _residual: Tensor | None,
    _recipe: str,
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
) -> Tensor:
    return first.new_empty_strided(shape, strides, dtype=dtype)


def _compute(
    first: Tensor,
    second: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    text: str,
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
) -> Tensor:
    recipe, out = decode(text), first.new_empty_strided(shape, strides, dtype=dtype)
    return dispatch.execute(recipe.operation, (first, second, bias, residual, out), recipe.sized(shape))


LIBRARY.define(
    f"kernel({OPERANDS}, str recipe, SymInt[] shape, SymInt[] strides, ScalarType dtype) -> Tensor",
    tags=torch.Tag.pt2_compliant_tag,
)
LIBRARY.impl("kernel", _compute, "CompositeExplicitAutograd")
torch.library.register_fake("convjit::kernel", _allocate, lib=LIBRARY)
kernel = torch.ops.convjit.kernel.default
