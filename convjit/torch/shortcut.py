"""The short way to a call that is like an earlier one. It decides the speed of small layers.

Only the parsed call is kept. Weights are packed each time, since a change through `.data` leaves no mark on them.
"""

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any

from convjit import dispatch
from convjit.torch.calls import Operands, TensorCall
from convjit.torch.recipe import holds_array
from convjit.torch_internals import PLAIN_TYPES, guard, is_intercepted, is_observed, is_plain, kernel_settings

_MOST_VARIANTS = 4  # of strides and types, for the same settings and shape


def is_direct(operands: Operands) -> bool:
    """Whether nothing but autograd would see an operator, so that we may save its cost."""
    if is_intercepted() or is_observed():
        return False
    return all(operand is None or is_plain(operand) for operand in operands)


def direct_call(settings: Hashable, operands: Operands, parse: Callable[[Operands], Any]) -> TensorCall | None:
    """`parse(operands)` if the call is direct, or None. `settings` are all else that `parse` depends on."""
    x, w, bias, residual = operands
    if type(x) not in PLAIN_TYPES or is_intercepted() or is_observed():
        return None
    given = (x,) if w is None else (x, w) if bias is None else (x, w, bias)
    if residual is not None:
        given += (residual,)
    try:
        variants = _variants(settings, x.shape, w is None, bias is None, residual is None, *kernel_settings())
    except TypeError:  # a size is symbolic, or a setting is a list, which may change in place
        return None
    for fits, call in variants:
        if fits(*given):
            return call
    if not is_direct(operands) or holds_array(settings):
        return None
    if call := parse(operands):
        variants[:] = (guard(given), call), *variants[: _MOST_VARIANTS - 1]
    return call


@lru_cache(maxsize=2 * dispatch.KEPT_PLANS)
def _variants(*_key: Any) -> list[tuple[Callable[..., bool], TensorCall]]:
    return []
