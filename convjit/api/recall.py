"""Remembers what was worked out from short lists of kernels, by their values."""

import marshal
from collections.abc import Callable
from typing import Any

import numpy as np

from convjit.shortcut import VALUES_ONLY, is_plain_value

_MOST_BYTES = 4096
_MOST_ENTRIES = 256

_known: dict[tuple[Any, ...], Any] = {}


def recall(study: Callable[[Any], Any], kernels: Any) -> Any:
    """`study(kernels)`, which must not keep hold of them."""
    try:
        key: tuple[Any, ...] = study, marshal.dumps(kernels, VALUES_ONLY)
    except ValueError:
        return study(kernels)
    for each in kernels:  # an array is written as bare bytes
        key += (each.dtype, each.shape) if type(each) is np.ndarray else (type(each),)
    if found := _known.get(key):
        return found
    found = study(kernels)
    if len(key[1]) <= _MOST_BYTES and all(type(each) is np.ndarray or is_plain_value(each) for each in kernels):
        if len(_known) >= _MOST_ENTRIES:
            _known.clear()
        _known[key] = found
    return found
