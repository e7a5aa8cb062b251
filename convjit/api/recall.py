"""Remembers what was worked out from short lists of kernels, by their values."""

import marshal
from functools import lru_cache
from typing import Any

import numpy as np

from convjit.shortcut import VALUES_ONLY

_MOST_BYTES = 4096


def memory_of(kernels: Any) -> list[Any] | None:
    """A list that all equal kernels get, or None if these cannot have one. Add to it only if they `are_plain`."""
    if type(kernels) is not list and type(kernels) is not tuple:
        return None
    try:
        values = marshal.dumps(kernels, VALUES_ONLY)
    except ValueError:
        return None
    if len(values) > _MOST_BYTES:
        return None
    return _memory(values, *[(each.dtype, each.shape) if type(each) is np.ndarray else type(each) for each in kernels])


def are_plain(kernels: Any) -> bool:
    """Whether their bytes say all about them. Those of a NumPy number in a list do not tell its type."""
    return all(
        type(each) is np.ndarray or (type(each) in (list, tuple) and {*map(type, each)} <= {int, float})
        for each in kernels
    )


@lru_cache(maxsize=256)
def _memory(*_key: Any) -> list[Any]:
    return []
