"""A convolution and its two gradients each give one of x, w and y from the other two, and so do their gradients."""

from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache, partial
from typing import Any

from torch import Tensor

from convjit.torch.calls import TensorCall
from convjit.torch.recipe import Recipe, decode, encode
from convjit.torch.rules import Rule, derive, register


class Role(IntEnum):
    X = 0
    W = 1
    Y = 2


_GIVEN_BY = {Role.X: "conv_grad_input", Role.W: "conv_grad_weight", Role.Y: "Conv"}
_OPERANDS = {Role.X: (Role.Y, Role.W), Role.W: (Role.X, Role.Y), Role.Y: (Role.X, Role.W)}


def _keep_the_other(_call: TensorCall, first: Tensor, second: Tensor, needs: Sequence[bool]) -> tuple[Any, Any]:
    """The gradient of one factor of a product reads the other."""
    return first if needs[1] else None, second if needs[0] else None


def _backward(gives: Role, call: TensorCall, grad: Tensor, first: Any, second: Any, needs: Sequence[bool]) -> list[Any]:
    roles = _OPERANDS[gives]
    known = {gives: grad, roles[0]: first, roles[1]: second}
    grads: list[Any] = [None, None, _bias_gradient(call, grad) if needs[2] else None]
    for slot, role in enumerate(roles):
        if needs[slot]:
            left, right = (known[other] for other in _OPERANDS[role])
            left = left if left.dtype == grad.dtype else left.to(grad.dtype)
            recipe = _giving(role, call.recipe, len(call.sliding.axes), reads_constant=gives is not Role.X)
            grads[slot] = derive(recipe, left, right, call.operands[slot].shape, call.gradient_strides[slot])
    return grads


def _tangent(gives: Role, call: TensorCall, first: Tensor, second: Tensor, *tangents: Any) -> list[Tensor]:
    """The constant is no part of x, so x's tangent is padded with zeros."""
    terms, (shape, strides, dtype), rank = [], call.result, len(call.sliding.axes)
    for left, right, reads_constant in (tangents[0], second, False), (first, tangents[1], gives is not Role.X):
        if left is not None and right is not None:
            recipe = _giving(gives, call.recipe, rank, reads_constant)
            terms.append(derive(recipe, left.to(dtype), right, shape, strides))
    return terms


@lru_cache(maxsize=512)
def _giving(role: Role, recipe: Recipe, rank: int, reads_constant: bool) -> Recipe:
    """What gives `role` from the other two, with the window of `recipe`. An input gradient ignores the constant."""
    linear = recipe.shared_with("conv_grad_input", rank, x_shape=None, **{} if reads_constant else {"padding_value": 0})
    return linear.shared_with(_GIVEN_BY[role], rank)


def _bias_gradient(call: TensorCall, grad: Tensor) -> Tensor:
    """A bias is a one-tap weight on an input of ones. Unlike `Tensor.sum`, this is the same at any thread count."""
    channel_axis, rank = call.sliding.channel_axis, len(call.sliding.axes)
    ones = grad.new_ones([1 if axis == channel_axis else extent for axis, extent in enumerate(grad.shape)])
    units, is_last = (1,) * (rank + 1), channel_axis == grad.ndim - 1
    if channel_axis is None:
        shape = units[1:]
    else:
        shape = (*units, grad.shape[channel_axis]) if is_last else (grad.shape[channel_axis], *units)
    return derive(_summing(call.recipe, rank), ones, grad, shape).reshape(call.operands[2].shape)


@lru_cache(maxsize=512)
def _summing(recipe: Recipe, rank: int) -> Recipe:
    return decode(encode("conv_grad_weight", {name: recipe.options[name] for name in ("layout", "backend")}, rank))


def _rule(gives: Role) -> Rule:
    return Rule(_keep_the_other, partial(_backward, gives), partial(_tangent, gives), mixes_batch=gives is Role.W)


register(_rule(Role.Y), "convNd", "Conv")
register(_rule(Role.X), "conv_transposeNd", "conv_grad_input")
register(_rule(Role.W), "conv_grad_weight")
