"""Remembers what `ndimage` and `signal` work out from arguments such as sizes and modes."""

import sys
from collections.abc import Callable
from functools import lru_cache, wraps
from types import FunctionType, NoneType
from typing import Any, TypeVar

import numpy as np

from convjit import hosting
from convjit.arrays import device, host
from convjit.problem.options import plain

Result = TypeVar("Result")

_CONSTANTS = (NoneType, bool, int, float, complex, str, FunctionType, np.dtype)
_KEPT = 256


def remembered(derive: Callable[..., Result]) -> Callable[..., Result]:
    """Keep what `derive` returns. It gets lists and arrays as tuples.

    Arguments that can be hashed as they are take the quick way, and all others are frozen first.
    """

    @lru_cache(_KEPT, typed=True)
    def for_frozen(*arguments: Any) -> Result:
        # torch.compile leaves a frame without arrays to Python, but would take up the NumPy code that it calls.
        is_loaded = "torch._dynamo" in sys.modules
        return (sys.modules["torch"].compiler.disable(derive) if is_loaded else derive)(*arguments)

    @lru_cache(_KEPT, typed=True)
    def for_constants(*arguments: Any) -> Result:
        # torch.compile looks past a cache, and would go on into the planning.
        if compiler := hosting.tracing_compiler():
            return compiler.disable(lookup)(*arguments)
        if not all(map(_is_constant, arguments)):
            raise TypeError("A tensor can be hashed, but it can also change.")
        return for_frozen(*map(_frozen, arguments))

    @wraps(derive)
    def lookup(*arguments: Any) -> Result:
        try:
            return for_constants(*arguments)
        except TypeError:
            pass  # an argument needs freezing; or `derive` raised this, and will again
        return for_frozen(*map(_frozen, arguments))

    return lookup


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if isinstance(value, tuple) else isinstance(value, (*_CONSTANTS, np.generic))


def _frozen(value: Any) -> Any:
    if type(value) in _CONSTANTS or isinstance(value, np.dtype) or hasattr(value, "_fields"):
        return value
    value = plain(device.as_host_input(value, "an argument") if host.is_tensor(value) else value)  # never a traced one
    return tuple(map(_frozen, value)) if np.iterable(value) and not isinstance(value, str | bytes) else value
