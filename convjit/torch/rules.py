"""Each operation registers a `Rule`, and autograd and `torch.func` follow it, eagerly and through `convjit::kernel`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convjit import torch_internals
from convjit.problem import FIRST, RESIDUAL
from convjit.torch import activations, shortcut
from convjit.torch.calls import Operands, TensorCall, parse
from convjit.torch.kernel import LIBRARY, kernel
from convjit.torch.memory import along_channels
from convjit.torch.recipe import Recipe, decode


class Rule(NamedTuple):
    """Rules compute with `derive` and PyTorch's operators, so they can be traced and differentiated again."""

    # (call, first, second, needs) -> the first two operands, or None for one that `backward` will not read
    keep: Callable[..., tuple[Any, Any]]
    # (call, grad, first, second, needs) -> the gradients of the first three operands, before any activation
    backward: Callable[..., Sequence[Any]]
    # (call, first, second, first_tangent, second_tangent) -> terms whose sum is the tangent, before any bias
    tangent: Callable[..., list[Tensor]]
    mixes_batch: bool = False  # whether the result sums over the first operand's batch
    batched: tuple[int, ...] = (FIRST, RESIDUAL)  # the operands that have the result's batch


RULES: dict[str, Rule] = {}


def register(rule: Rule, *names: str) -> None:
    """A name that ends in "Nd" stands for the three ranks."""
    RULES.update({name.replace("Nd", f"{rank}d"): rule for name in names for rank in (1, 2, 3)})


def step(operands: Operands, recipe: Recipe, size: Any = None, strides: Any = None) -> Tensor:
    """Run a recipe so that whatever follows this thread's tensors sees it."""
    settings = recipe, size and (*size,), strides and (*strides,)
    if call := shortcut.direct_call(settings, operands, lambda operands: parse(operands, recipe, size, strides)):
        return run(operands, call, call.compute)
    return kernel(*operands, recipe.text, *parse(operands, recipe, size, strides).result)


def derive(recipe: Recipe, first: Tensor, second: Any = None, shape: Any = None, strides: Any = None) -> Tensor:
    """`step` for a rule, which needs no bias or residual."""
    return step((first, second, None, None), recipe, shape, strides)


def run(operands: Operands, call: TensorCall, compute: Callable[..., Tensor]) -> Tensor:
    """`compute(*operands)`, recorded if it may be differentiated."""
    if not _is_differentiated(operands):
        return compute(*operands)
    activation = call.sliding.activation
    if activation is None or activations.derivative(activation):
        return _apply(*operands, call, compute)
    sums = step(operands, call.recipe.changed(activation=None), call.result.shape, call.result.strides)
    return activations.apply(sums, call.sliding)


def _is_differentiated(operands: Operands) -> bool:
    if torch.is_grad_enabled():
        for operand in operands:
            if operand is not None and operand.requires_grad:
                return True
    return torch_internals.has_tangents()


def _rule(call: TensorCall) -> Rule:
    name, dtype = call.recipe.operation.name, call.result.dtype
    if name not in RULES:
        raise TypeError(f"{name} has no gradient; detach its operands.")
    if call.sliding.omits:
        raise TypeError(f"{name} has no gradient with nan_policy='omit'; detach its operands.")
    if not (dtype.is_floating_point or dtype.is_complex):
        raise TypeError(f"A result of dtype {dtype} cannot have a gradient; detach the operands, or use floats.")
    return RULES[name]


def _through_activation(call: TensorCall, grad: Tensor, result: Tensor) -> Tensor:
    derivative = call.sliding.activation and activations.derivative(call.sliding.activation)
    return derivative(grad, result) if derivative else grad


class _Convjit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, first: Tensor, second: Any, bias: Any, residual: Any, call: TensorCall, compute: Any) -> Any:
        ctx.call, needs = call, ctx.needs_input_grad
        kept = _rule(call).keep(call, first, second, needs) if True in needs else ()
        result = compute(first, second, bias, residual)
        ctx.save_for_backward(*kept, result if call.sliding.activation else None)
        if torch_internals.has_tangents():
            ctx.save_for_forward(first, second, result)
            ctx.set_materialize_grads(False)  # a tangent of zeros would cost a convolution, and make NaN of inf
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 6
        call, needs, (first, second, result) = ctx.call, ctx.needs_input_grad, ctx.saved_tensors
        grad = _through_activation(call, grad, result)
        if is_complex := grad.is_complex():  # rules are linear, and PyTorch's gradient is their conjugate's
            grad = grad.conj_physical()
        grads: Any = [*_rule(call).backward(call, grad, first, second, needs), grad if needs[3] else None]
        for slot in range(4) if is_complex else ():
            if needs[slot]:
                grads[slot] = grads[slot].conj_physical() if call.operands[slot].dtype.is_complex else grads[slot].real
        for slot, strides in enumerate(call.gradient_strides):
            if needs[slot] and grads[slot].stride() != strides:
                grads[slot] = grads[slot].new_empty_strided(grads[slot].shape, strides).copy_(grads[slot])
        return *grads, None, None

    @staticmethod
    def jvp(
        ctx: Any, first_tangent: Any, second_tangent: Any, bias_tangent: Any, residual_tangent: Any, *_: Any
    ) -> Any:
        call = ctx.call
        with torch_internals.forward_gradients(True):  # for outer transforms, which would otherwise get zeros
            first, second, result = map(torch_internals.primal, ctx.saved_tensors)
            terms = _rule(call).tangent(call, first, second, first_tangent, second_tangent)
            if bias_tangent is not None:
                terms.append(along_channels(bias_tangent, call.sliding.channel_axis, result.ndim))
            if residual_tangent is not None:
                terms.append(residual_tangent)
            tangent = sum(terms, torch.zeros_like(result)).to(result.dtype)
            return _through_activation(call, tangent, result)


_apply = torch_internals.bare_apply(_Convjit)


def _differentiate(*arguments: Any) -> Tensor:
    operands, (text, shape, strides, _) = arguments[:4], arguments[4:]

    def compute(*operands: Any) -> Tensor:
        with torch_internals.below_autograd():
            return kernel(*operands, *arguments[4:])

    if not _is_differentiated(operands):
        return compute(*operands)
    with torch_internals.one_level():
        return run(operands, parse(operands, decode(text), shape, strides), torch_internals.in_present_modes(compute))


LIBRARY.impl("kernel", _differentiate, "Autograd")
