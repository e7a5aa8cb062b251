"""The gradients of filters."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from convjit.geometry import Axis
from convjit.problem.filters import parse_axes
from convjit.problem.window import Window
from convjit.torch.gradients.convolution import product
from convjit.torch.gradients.planes import from_planes, only, sliding, spread, to_planes
from convjit.torch.kernel import kernel
from convjit.torch.recipe import Recipe, Target


class Filter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor, recipe: Recipe, target: Target) -> Tensor:
        ctx.options, ctx.shape = recipe.options, x.shape
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, taps)
        return kernel(x, taps, None, None, recipe.text, *target)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        options, (x, taps) = ctx.options, ctx.saved_tensors
        if not grad.numel():
            return grad.new_zeros(ctx.shape), grad.new_zeros(taps.shape), None, None
        size = options.get("lengths", taps.shape)
        spatial = parse_axes(options["axes"], len(size), ctx.shape)
        axes = Window.parse(options, len(size), None).over([ctx.shape[axis] for axis in spatial], size)
        factors = [_oriented(factor, options) for factor in _factors(taps, options)]
        grad, x_grad, taps_grad = to_planes(grad, spatial), None, None
        if ctx.needs_input_grad[0]:
            x_grad = grad
            for number, factor in enumerate(factors):
                window = only(number, axes) if len(factors) > 1 else axes
                x_grad = spread(x_grad, factor, window, precision=options["precision"], backend=options["backend"])
            x_grad = from_planes(x_grad, spatial, ctx.shape)
        if ctx.needs_input_grad[1]:
            whole, parts = _kernel_gradient(to_planes(x, spatial).to(grad.dtype), grad, axes, options), []
            for number, factor in enumerate(factors):
                weighted: Any = prod(factors[:number] + factors[number + 1 :], start=whole)
                parts.append(_oriented(weighted.sum_to_size(factor.shape), options).flatten())
            taps_grad = torch.cat(parts).view(taps.shape)
        return x_grad, taps_grad, None, None


def _factors(taps: Tensor, options: Mapping[str, Any]) -> list[Tensor]:
    """The tensors whose broadcast product is the kernel."""
    if "lengths" not in options:
        return [taps]
    parts = taps.split(options["lengths"])
    return [part.view([-1 if axis == own else 1 for axis in range(len(parts))]) for own, part in enumerate(parts)]


def _oriented(taps: Tensor, options: Mapping[str, Any]) -> Tensor:
    return taps.flip((*range(taps.ndim),)) if options["flip"] else taps


def _kernel_gradient(x: Tensor, grad: Tensor, axes: Sequence[Axis], options: Mapping[str, Any]) -> Tensor:
    shared = {name: options[name] for name in ("padding_value", "precision", "backend")}
    recipe = sliding("conv_grad_weight", axes, groups=x.shape[1], **shared)
    shape = (x.shape[1], 1, *(axis.kernel for axis in axes))
    return product(x, grad, recipe, Target.dense(shape, grad.dtype, like=[1] * len(shape))).sum((0, 1))
