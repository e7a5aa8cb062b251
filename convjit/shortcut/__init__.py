"""The short ways through a call that is like an earlier one. They decide the speed of small calls.

`host` has the one for NumPy's arrays and `cupy` that for CuPy's. Here are their table, and keys that Python makes.
"""

import marshal
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from convjit import dispatch
from convjit.dispatch import Options, Plan

VALUES_ONLY = 2  # the last version of marshal's format whose bytes do not depend on reference counts
_TYPES = type, np.dtype

# Plans by a shortcut's own key, each with what else the shortcut keeps.
PlanTable = dict[Hashable, tuple[Callable[[], Any], Any]]


def spell(options: Options) -> Hashable:
    """A key for the options that is quick to make. Look anything up by it, but store only where `spells_exactly`."""
    dtype = options.get("dtype")
    try:
        if dtype is not None and isinstance(dtype, _TYPES):  # which marshal does not take
            return marshal.dumps({**options, "dtype": None}, VALUES_ONLY), dtype
        return marshal.dumps(options, VALUES_ONLY)  # type: ignore[arg-type]
    except ValueError:
        return dispatch.options_key(options)


def spells_exactly(options: Options) -> bool:
    """Whether no other options have the same `spell`."""
    spelling = spell(options)
    if isinstance(spelling, tuple):
        return is_plain_value({**options, "dtype": None})
    return spelling is not None and (is_plain_value(options) or spelling == dispatch.options_key(options))


def is_plain_value(value: Any) -> bool:
    """Whether marshal keeps its type. It writes a NumPy number or array as bare bytes, which another's may equal."""
    if type(value) in (dict, list, tuple):
        return all(map(is_plain_value, value.values() if type(value) is dict else value))
    return value is None or type(value) in (bool, int, float, complex, str)


def remember(table: PlanTable, key: Hashable, plan: Plan, extra: Any = None) -> None:
    """The entry goes when the plan does, so the dispatcher alone bounds the number of plans."""
    table[key] = weakref.ref(plan, lambda _: table.pop(key, None)), extra
