"""A convolution and its two gradients each give one of x, w and y from the other two, and so do their gradients."""

from collections.abc import Callable
from enum import IntEnum
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from convjit.problem import OPERATIONS
from convjit.problem.layout import Layout
from convjit.problem.options import parse_activation, parse_layout
from convjit.torch.kernel import kernel
from convjit.torch.recipe import Recipe, Target, decode, encode


class Role(IntEnum):
    X = 0
    W = 1
    Y = 2


_GIVEN_BY = {Role.X: "conv_grad_input", Role.W: "conv_grad_weight", Role.Y: "Conv"}
_OPERANDS = {Role.X: (Role.Y, Role.W), Role.W: (Role.X, Role.Y), Role.Y: (Role.X, Role.W)}
_LINEAR_OPTIONS = OPERATIONS["Conv"].defaults.keys() - {"activation"}

# The gradient through each activation that can be told from its output. The others need the sum, so are not fused.
_aten = torch.ops.aten
_SLOPES: dict[str | None, Callable[[Tensor, Tensor], Tensor]] = {
    "relu": lambda grad, y: _aten.threshold_backward.default(grad, y, 0),
    "relu6": lambda grad, y: _aten.hardtanh_backward.default(grad, y, 0, 6),
    "leaky_relu": lambda grad, y: _aten.leaky_relu_backward.default(grad, y, 0.01, True),
    "sigmoid": _aten.sigmoid_backward.default,
    "tanh": _aten.tanh_backward.default,
}
_UNFUSED = {"gelu": functional.gelu, "silu": functional.silu}


class _Rule(NamedTuple):
    gives: Role
    activation: str | None
    inverses: dict[Role, Recipe]  # what gives each operand's gradient
    bias: Recipe


def convolve(first: Tensor, second: Tensor, bias: Any, residual: Any, recipe: Recipe, target: Target) -> Tensor:
    operands = first, second, bias, residual
    name = recipe.options.get("activation")
    if name and (activation := _UNFUSED.get(name.lower())) and _is_recorded(*operands):
        linear = decode(encode(recipe.operation.name, {**recipe.options, "activation": None}))
        return activation(_Product.apply(*operands, linear, target))
    return _Product.apply(*operands, recipe, target)


def product(first: Tensor, second: Tensor, recipe: Recipe, target: Target) -> Tensor:
    """A convolution or one of its gradients, as a step of a backward pass."""
    if _is_recorded(first, second):
        return _Product.apply(first, second, None, None, recipe, target)
    return kernel(first, second, None, None, recipe.text, *target)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, first: Tensor, second: Tensor, bias: Any, residual: Any, recipe: Recipe, target: Any) -> Any:
        result, needs = kernel(first, second, bias, residual, recipe.text, *target), ctx.needs_input_grad
        if any(needs):
            w_axes = len(target.shape) if "w_shape" in recipe.options else second.ndim
            ctx.rank = recipe.operation.rank or (w_axes if w_axes <= 2 else w_axes - 2)
            ctx.rule = rule = _rule(recipe, ctx.rank)
            ctx.memory = (first.shape, first.stride()), (second.shape, second.stride())
            ctx.bias_shape = bias.shape if needs[2] else None
            ctx.save_for_backward(
                first if needs[1] else None, second if needs[0] else None, result if rule.activation else None
            )
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rule, needs, (*operands, result) = ctx.rule, ctx.needs_input_grad, ctx.saved_tensors
        if rule.activation:
            grad = _SLOPES[rule.activation](grad, result)
        roles = _OPERANDS[rule.gives]
        known = {rule.gives: grad, **dict(zip(roles, operands, strict=True))}
        grads: list[Tensor | None] = [None, None, None, grad if needs[3] else None, None, None]
        for slot, (role, (shape, strides)) in enumerate(zip(roles, ctx.memory, strict=True)):
            if needs[slot]:
                first, second = (known[other] for other in _OPERANDS[role])
                first = first if first.dtype == grad.dtype else first.to(grad.dtype)
                grads[slot] = product(first, second, rule.inverses[role], Target.dense(shape, grad.dtype, strides))
        if needs[2]:
            sums = _channel_sums(grad, rule.bias, ctx.rank)
            grads[2] = sums if ctx.bias_shape else sums.sum()
        return (*grads,)


@lru_cache(maxsize=512)
def _rule(recipe: Recipe, rank: int) -> _Rule:
    options = recipe.options
    gives = Role.W if "w_shape" in options else Role.X if options.keys() & {"x_shape", "output_size"} else Role.Y
    linear = {name: value for name, value in options.items() if name in _LINEAR_OPTIONS}
    if gives is Role.X:  # an input gradient ignores the constant
        linear["padding_value"] = 0
    inverses = {role: decode(encode(_GIVEN_BY[role], linear, rank)) for role in _OPERANDS[gives]}
    bias = decode(encode("conv_grad_weight", {name: options[name] for name in ("layout", "backend")}, rank))
    return _Rule(gives, parse_activation(options.get("activation")), inverses, bias)


def _channel_sums(grad: Tensor, recipe: Recipe, rank: int) -> Tensor:
    """A bias is a one-tap weight on an input of ones. Unlike `Tensor.sum`, this is the same at any thread count."""
    layout = Layout(rank, grad.ndim, parse_layout(recipe.options["layout"]))
    ones = grad.new_ones(layout.reshaped(grad.shape, layout.size(grad.shape), 1))
    units, channels = (1,) * (rank + 1), layout.channels(grad.shape)
    shape = units[1:] if grad.ndim == rank else (*units, channels) if layout.channels_last else (channels, *units)
    return product(ones, grad, recipe, Target(shape, (1,) * len(shape), grad.dtype)).view(-1)


def _is_recorded(*operands: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(operand is not None and operand.requires_grad for operand in operands)
