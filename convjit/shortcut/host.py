"""For NumPy's arrays, compiled code makes the key that finds a plan, and checks that the operands fit it."""

from collections.abc import Callable, Sequence
from typing import Any

from numpy import ndarray

from convjit import dispatch
from convjit.backend import Packs
from convjit.dispatch import Options
from convjit.problem import Operation
from convjit.shortcut import PlanTable, remember

_MOST_ENTRIES = 4 * dispatch.KEPT_PLANS  # one plan may have any number of keys

_plans: PlanTable = {}  # each with its checking run, its second operand if the key stands for one, and its options


# The first plan that checks its operands brings the real one, so that no other back end needs the CPU's.
_fingerprint: Callable[[Any, Any, Any], bytes] = lambda *_: b""  # noqa: E731


def attempt(
    operation: Operation, operands: Sequence[Any], options: Options, packs: Packs | None, options_key: bytes | None
) -> ndarray | None:
    """The result, or None if the call has to go the long way. x must be a NumPy array."""
    key = _fingerprint(operation, operands, options_key or options)
    if not key and (pickled := dispatch.options_key(options)):
        key = _fingerprint(operation, operands, pickled)
    if (found := _plans.get(key)) and (plan := found[0]()):
        x, second, bias, residual, out = operands
        result = plan.new_result() if out is None else out
        return None if found[1][0]((x, second, bias, residual, result), packs) else result
    if plan := _checking_plan(operation, operands, options):
        _remember(key or _fingerprint(operation, operands, options_key or options), plan, None, options)
    return None


def attempt_separable(
    join: Callable[[Any, Options], tuple[Operation, Any, Options]], x: ndarray, kernels: Any, out: Any, options: Options
) -> ndarray | None:
    """The same for a list of kernels, whose values are in the key: a small image takes less time than a look at them.

    `join` gives the call that they come to, and must not keep hold of them.
    """
    if not (key := _fingerprint(join, (x, kernels, out), options)):
        return None
    if (found := _plans.get(key)) and (plan := found[0]()):
        run, kernel, _ = found[1]
    else:
        operation, kernel, options = join(kernels, options)
        if not (plan := _checking_plan(operation, (x, kernel, None, None, out), options)):
            return None
        run = plan.checking_run
        _remember(key, plan, kernel, options)
    result = plan.new_result() if out is None else out
    return None if run((x, kernel, None, None, result), None) else result


def _checking_plan(operation: Operation, operands: Sequence[Any], options: Options) -> dispatch.Plan | None:
    """The call's plan, if it has one that checks its operands."""
    global _fingerprint
    plan = dispatch.find_plan(operation, options, operands) if all(map(_is_plain_array, operands)) else None
    if plan and plan.checking_run:
        _fingerprint = plan.checking_run.fingerprinter()
        return plan
    return None


def _remember(key: bytes, plan: dispatch.Plan, kernel: ndarray | None, options: Options) -> None:
    """The options hold alive what the key has the address of."""
    if len(_plans) >= _MOST_ENTRIES:
        _plans.clear()
    if key:
        remember(_plans, key, plan, (plan.checking_run.__call__, kernel, {**options}))  # the bound method is quicker


def _is_plain_array(array: Any) -> bool:
    return array is None or (type(array) is ndarray and array.dtype.isnative and array.dtype.kind != "b")
