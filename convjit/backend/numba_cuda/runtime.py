"""Compiling the Python kernels, and launching them on bare addresses."""

import threading
import warnings
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from importlib import import_module
from typing import Any

import numpy as np

from convjit.arrays import driver
from convjit.arrays.libraries import Stream
from convjit.backend.gpu.arguments import MOST_THREADS
from convjit.backend.gpu.program import Launch, Launcher, Tables

# What a kernel's arguments point at, after its record: x, weights, bias, residual, y, scratch, fill, borders, slopes.
POINTEES = ("X", "W", "Bias", "Residual", "Y", "Sum", "X", "Index", "Sum")

_FILTERS_LOCK = threading.Lock()  # two threads in `catch_warnings` at once could leave its filter in force


def bind(launch: Launch, record: np.ndarray, tables: Tables) -> Launcher:
    kernel = load(launch.kernel, (*variant(launch, record).items(),), driver.current_device())

    @lru_cache(maxsize=8)
    def configured(stream: int) -> Callable[..., None]:
        return configure(kernel, launch, stream)

    def queue(pointers: Sequence[int], stream: Stream) -> None:
        configured(stream.handle)(tables.record, *pointers, tables.fill, tables.borders, tables.slopes)

    return queue


def variant(launch: Launch, record: np.ndarray) -> dict[str, Any]:
    return {**launch.constants, "Index": record["problem"]["batch"].dtype, "Record": record.dtype}


def build(name: str, constants: dict[str, Any]) -> Callable[..., None]:
    """The kernel as a Python function, with its constants in its closure."""
    return import_module(f"{__package__}.kernels.{name}").build(constants)


def stored_as(dtype: np.dtype) -> np.dtype:
    """Kernels see 16-bit floats as their bits."""
    return np.dtype("uint16") if dtype.name in ("float16", "bfloat16") else dtype


def signature(constants: dict[str, Any]) -> tuple[Any, ...]:
    from numba.cuda import types
    from numba.cuda.np.numpy_support import from_dtype

    return from_dtype(constants["Record"]), *(
        types.CPointer(from_dtype(stored_as(constants[name]))) for name in POINTEES
    )


@cache
def load(name: str, constants: tuple[tuple[str, Any], ...], _device: int) -> Any:
    from numba import cuda

    named = dict(constants)
    types = signature(named)
    options = {"extensions": [_RecordAddress(types[-1])], "launch_bounds": (MOST_THREADS, min(named["RESIDENT"], 2))}
    return cuda.jit(types, **options)(build(name, named))


def configure(kernel: Any, launch: Launch, stream: int) -> Callable[..., None]:
    from numba import cuda

    with _FILTERS_LOCK, warnings.catch_warnings(action="ignore"):  # Numba warns of every small grid
        return kernel[launch.blocks, launch.threads, cuda.external_stream(stream) if stream else 0, launch.shared_bytes]


class _RecordAddress:
    """A record is passed by address, and ours are on the device already. Passing each field would cost 100 us."""

    def __init__(self, any_pointer: Any) -> None:
        self._pointer = any_pointer

    def prepare_args(self, _kind: Any, address: int, **_: Any) -> tuple[Any, int]:
        return self._pointer, address
