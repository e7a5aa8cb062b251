"""For NumPy's arrays, a cheap key finds the likely plan, whose compiled code checks that the operands fit it."""

from collections.abc import Sequence
from typing import Any

from numpy import ndarray  # quicker to look up than `np.ndarray`

from convjit import dispatch
from convjit.backend import Packs
from convjit.problem import Operation
from convjit.shortcut import PlanTable, remember, spell, spells_exactly

_plans: PlanTable = {}


def attempt(
    operation: Operation, operands: Sequence[Any], options: Any, packs: Packs | None, options_key: bytes | None
) -> ndarray | None:
    """The result, or None if the call has to go the long way. x must be a NumPy array."""
    x, second, bias, residual, out = operands
    key = (
        operation, options_key or spell(options), x.shape, x.strides, x.dtype,
        type(second) is ndarray and second.shape, bias is None, residual is None, out is None,
    )  # fmt: skip
    if (found := _plans.get(key)) and (plan := found[0]()):
        result = plan.new_result() if out is None else out
        if not found[1]((x, second, bias, residual, result), packs):
            return result
    if (options_key or spells_exactly(options)) and (plan := checking_plan(operation, operands, options)):
        remember(_plans, key, plan, plan.checking_run.__call__)  # the bound method is quicker to call
    return None


def checking_plan(operation: Operation, operands: Sequence[Any], options: Any) -> dispatch.Plan | None:
    """The call's plan, if it has one that checks its operands."""
    plan = dispatch.find_plan(operation, options, operands) if all(map(_is_plain_array, operands)) else None
    return plan if plan and plan.checking_run else None


def _is_plain_array(array: Any) -> bool:
    return array is None or (type(array) is ndarray and array.dtype.isnative and array.dtype.kind != "b")
