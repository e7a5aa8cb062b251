"""For `separable_filter` on a NumPy array, the key holds the kernels' values, and the entry what they come to.

A small image takes less time than a look at its kernels.
"""

import marshal
from collections.abc import Callable
from typing import Any

from numpy import ndarray

from convjit.dispatch import Options
from convjit.problem import Operation
from convjit.shortcut import VALUES_ONLY, PlanTable, is_plain_value, remember, spell, spells_exactly
from convjit.shortcut.host import checking_plan

_MOST_BYTES = 4096
_MOST_ENTRIES = 256  # one plan may serve any number of values

_plans: PlanTable = {}


def attempt(
    join: Callable[[Any, Options], tuple[Operation, Any, Options]], x: ndarray, kernels: Any, out: Any, options: Options
) -> ndarray | None:
    """The result, or None if the call has to go the long way. `join` must not keep hold of the kernels."""
    try:
        values = marshal.dumps(kernels, VALUES_ONLY)
    except ValueError:
        return None
    key: tuple = values, spell(options), x.shape, x.strides, x.dtype, type(out) is ndarray and out.strides
    for each in kernels:  # an array is written as bare bytes
        key += (each.dtype, each.shape) if type(each) is ndarray else (type(each),)
    if (found := _plans.get(key)) and (plan := found[0]()):
        run, kernel = found[1]
    else:
        is_plain = all(type(each) is ndarray or is_plain_value(each) for each in kernels) and spells_exactly(options)
        if not is_plain or len(values) > _MOST_BYTES:
            return None
        operation, kernel, options = join(kernels, options)
        if not (plan := checking_plan(operation, (x, kernel, None, None, out), options)):
            return None
        if len(_plans) >= _MOST_ENTRIES:
            _plans.clear()
        remember(_plans, key, plan, (run := plan.checking_run.__call__, kernel))
    result = plan.new_result() if out is None else out
    return None if run((x, kernel, None, None, result), None) else result
