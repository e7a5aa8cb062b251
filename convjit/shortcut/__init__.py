"""The short ways through a call that is like an earlier one. They decide the speed of small calls.

`host` has the one for NumPy's arrays and `cupy` that for CuPy's. Here are their table, and what keys may hold.
"""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

from convjit.dispatch import Plan

VALUES_ONLY = 2  # the last version of marshal's format whose bytes do not depend on reference counts

# Plans by a shortcut's own key, each with what else the shortcut keeps.
PlanTable = dict[Hashable, tuple[Callable[[], Any], Any]]


def is_plain_value(value: Any) -> bool:
    """Whether marshal keeps its type. It writes a NumPy number or array as bare bytes, which another's may equal."""
    if type(value) in (dict, list, tuple):
        return all(map(is_plain_value, value.values() if type(value) is dict else value))
    return value is None or type(value) in (bool, int, float, complex, str)


def remember(table: PlanTable, key: Hashable, plan: Plan, extra: Any = None) -> None:
    """The entry goes when the plan does, so the dispatcher alone bounds the number of plans."""
    table[key] = weakref.ref(plan, lambda _: table.pop(key, None)), extra
