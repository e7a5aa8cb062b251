"""The gradients of filters."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from convjit.problem import Sliding
from convjit.problem.factors import split_factors
from convjit.torch.calls import TensorCall
from convjit.torch.gradients.planes import from_planes, on_planes, only, spread, to_planes
from convjit.torch.rules import Rule, derive, register


def _keep(_call: TensorCall, x: Tensor, taps: Tensor, needs: Sequence[bool]) -> tuple[Any, Tensor]:
    return x if needs[1] else None, taps


def _backward(call: TensorCall, grad: Tensor, x: Any, taps: Tensor, needs: Sequence[bool]) -> tuple[Any, ...]:
    sliding, shape = call.sliding, call.operands[0].shape
    if not grad.numel():
        return grad.new_zeros(shape), grad.new_zeros(taps.shape), None
    wide = torch.promote_types(grad.dtype, torch.float32)  # a filter's taps are not rounded to a 16-bit x's type
    factors = [_oriented(factor, sliding) for factor in _factors(taps, sliding)]
    grad, x_grad, taps_grad = to_planes(grad, sliding.spatial_axes).to(wide), None, None
    if needs[0]:
        x_grad = grad
        for number, factor in enumerate(factors):
            x_grad = spread(call, x_grad, factor, only(number, sliding.axes) if sliding.separable else sliding.axes)
        x_grad = from_planes(x_grad, sliding.spatial_axes, shape)
    if needs[1]:
        whole, parts = _kernel_gradient(call, to_planes(x, sliding.spatial_axes).to(grad.dtype), grad), []
        for number, factor in enumerate(factors):
            weighted: Any = prod(factors[:number] + factors[number + 1 :], start=whole)
            parts.append(_oriented(weighted.sum_to_size(factor.shape), sliding).flatten())
        taps_grad = torch.cat(parts).view(taps.shape)
    return x_grad, taps_grad, None


def _tangent(call: TensorCall, x: Tensor, taps: Tensor, x_tangent: Any, taps_tangent: Any) -> list[Tensor]:
    """A filter is linear in x without its constant, and in each factor."""
    terms, shape = [], call.result.shape
    if x_tangent is not None:
        terms.append(derive(call.recipe.changed(padding_value=0), x_tangent, taps, shape))
    if taps_tangent is not None:
        factors = _factors(taps, call.sliding)
        for number, tangent in enumerate(_factors(taps_tangent, call.sliding)):
            varied = [factor.flatten() for factor in (*factors[:number], tangent, *factors[number + 1 :])]
            terms.append(derive(call.recipe, x, torch.cat(varied).view(taps.shape), shape))
    return terms


def _factors(taps: Tensor, sliding: Sliding) -> list[Tensor]:
    """The tensors whose broadcast product is the kernel."""
    if not sliding.separable:
        return [taps]
    return split_factors(taps, [axis.kernel for axis in sliding.axes])


def _oriented(taps: Tensor, sliding: Sliding) -> Tensor:
    return taps.flip((*range(taps.ndim),)) if sliding.flip else taps


def _kernel_gradient(call: TensorCall, x: Tensor, grad: Tensor) -> Tensor:
    axes, channels = call.sliding.axes, x.shape[1]
    recipe = on_planes(call, "conv_grad_weight", axes, groups=int(channels), padding_value=call.sliding.padding_value)
    return derive(recipe, x, grad, (channels, 1, *(axis.kernel for axis in axes))).sum((0, 1))


register(Rule(_keep, _backward, _tangent), "filterNd", "separable_filter")
