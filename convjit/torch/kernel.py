"""`convjit::kernel`, the operator that computes. It is all that a compiled graph sees of the back ends."""

from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from convjit.problem import Reduction
from convjit.torch.calls import parse
from convjit.torch.recipe import decode

LIBRARY = torch.library.Library("convjit", "DEF")
OPERANDS = "Tensor first, Tensor? second, Tensor? bias, Tensor? residual"


def _allocate(first: Tensor, *arguments: Any) -> Tensor:
    shape, strides, dtype = arguments[-3:]
    return torch.empty_strided(shape, strides, dtype=dtype, device=first.device)


def _compute(*arguments: Any) -> Tensor:
    *operands, text, shape, strides, _ = arguments
    return parse(operands, decode(text), shape, strides).compute(*operands)


def _count_flops(*arguments: Any, out_val: Tensor) -> int:
    """Two for each product of a direct sum, as PyTorch counts its own convolutions. It counts nothing for pools."""
    *operands, text, shape, strides, _ = arguments
    call = parse(operands, decode(text), shape, strides)
    sliding = call.sliding
    if sliding.reduction is not Reduction.MULTIPLY or not call.problems:
        return 0
    taps = [axis.kernel for axis in sliding.axes]
    if sliding.groups is None:
        return 2 * out_val.numel() * (sum(taps) if sliding.separable else prod(taps))
    return 2 * prod(taps) * sum(prod(problem.y.shape) * problem.group_inputs for problem in call.problems)


LIBRARY.define(
    f"kernel({OPERANDS}, str recipe, SymInt[] shape, SymInt[] strides, ScalarType dtype) -> Tensor",
    tags=torch.Tag.pt2_compliant_tag,
)
LIBRARY.impl("kernel", _compute, "CompositeExplicitAutograd")
torch.library.register_fake("convjit::kernel", _allocate, lib=LIBRARY)
register_flop_formula(torch.ops.convjit.kernel, get_raw=True)(_count_flops)
kernel = torch.ops.convjit.kernel.default
