"""The short way through a call on NumPy arrays that is like an earlier one. It decides the speed of small calls.

A cheap key finds the likely plan, and the plan's compiled code checks that the operands really are those it is for.
"""

import marshal
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from convjit import dispatch
from convjit.backend import Packs
from convjit.problem import Operation

VALUES_ONLY = 2  # the last version of marshal's format whose bytes do not depend on reference counts

_plans: dict[Any, Callable[[], dispatch.Plan | None]] = {}  # weak, so that the dispatcher alone bounds their number


def attempt(
    operation: Operation, operands: Sequence[Any], options: Any, packs: Packs | None, options_key: bytes | None
) -> np.ndarray | None:
    """The result, or None if the call has to go the long way. x must be a NumPy array."""
    x, second, bias, residual, out = operands
    dtype = options.get("dtype")
    has_type = dtype is not None and isinstance(dtype, type | np.dtype)  # which marshal does not take
    spelling: bytes | None
    try:
        spelling = options_key or marshal.dumps({**options, "dtype": None} if has_type else options, VALUES_ONLY)
    except ValueError:
        spelling = options_key = dispatch.options_key(options)
    key = (
        operation, spelling, has_type and dtype, x.shape, x.strides, x.dtype,
        type(second) is np.ndarray and second.shape, bias is None, residual is None, out is None,
    )  # fmt: skip
    if (found := _plans.get(key)) and (plan := found()):
        result = plan.new_result() if out is None else out
        if not plan.run_checked((x, second, bias, residual, result), packs):
            return result
    is_exact = options_key or (spelling and is_plain_value({**options, "dtype": None} if has_type else options))
    if is_exact and all(map(_is_plain_array, operands)):
        plan = dispatch.find_plan(operation, options, operands)
        if plan.checks_operands:
            _plans[key] = weakref.ref(plan, lambda _: _plans.pop(key, None))
    return None


def _is_plain_array(array: Any) -> bool:
    return array is None or (type(array) is np.ndarray and array.dtype.isnative and array.dtype.kind != "b")


def is_plain_value(value: Any) -> bool:
    """marshal writes a NumPy number or array as bare bytes, which another type's may equal."""
    if type(value) in (dict, list, tuple):
        return all(map(is_plain_value, value.values() if type(value) is dict else value))
    return value is None or type(value) in (bool, int, float, complex, str)
