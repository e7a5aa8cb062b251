"""Operands on a GPU: checking them, and copying arrays there and back."""

import sys
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from convjit.arrays import driver, graphs, host, libraries, pool
from convjit.arrays.libraries import DeviceArray, Stream
from convjit.problem import Spec
from convjit.problem.bare import check_bare
from convjit.problem.model import outermost_first


class _Addresses(np.ndarray):
    """A device array's addresses, for NumPy to compare. Reading them would crash, so a traceback must not try."""

    def __repr__(self) -> str:
        return f"<device memory {self.shape}>"

    __str__ = __repr__


def as_input(array: Any, name: str) -> DeviceArray | np.ndarray:
    """`array` where it lives, without a copy."""
    seen = libraries.view(array)
    if seen is None:
        return host.as_input(array, name)
    if seen.foreign:
        check_bare(array, name)
    _check_aligned(seen, name)
    return seen


def as_host_input(array: Any, name: str) -> np.ndarray:
    """`array` in host memory; if it is on a GPU, this copies it and waits."""
    seen = as_input(array, name)
    return download(seen) if isinstance(seen, DeviceArray) else seen


def as_output(out: Any, x: DeviceArray | np.ndarray) -> DeviceArray | np.ndarray:
    seen = libraries.view(out)
    if place(seen) != place(x):
        raise ValueError(f"out is on {place(seen)}, but the result is on {place(x)}, where x is.")
    if host.is_tensor(out):  # so that autograd notices if it had saved the old values
        sys.modules["torch"].autograd.graph.increment_version(out)
    if seen is None:
        return host.as_output(out)
    if seen.foreign:
        check_bare(out, "out")
    if not seen.writeable:
        raise ValueError("out is read-only; pass a writeable array.")
    _check_aligned(seen, "out")
    return seen


def place(array: Any) -> str:
    return f"GPU {array.stream.device}" if isinstance(array, DeviceArray) else "the host"


def check_overlap(arrays: Sequence[Any], names: Sequence[str]) -> None:
    """`host.check_overlap`, for operands whose `out` is on a GPU."""
    host.check_overlap([_addresses(a) if isinstance(a, DeviceArray) else None for a in arrays], names)


def compact(array: np.ndarray) -> np.ndarray:
    """`array` itself if it is one gapless, forward run of memory, and otherwise such a copy in the same order."""
    return array if array.transpose(outermost_first(array.strides)).flags.c_contiguous else array.copy("K")


def upload(array: np.ndarray, stream: Stream) -> DeviceArray:
    """A copy that work queued on `stream` may use. The stream's device is current."""
    # The driver reads pinned memory after it returns, when the caller may have changed it; a copy is never pinned.
    array = compact(array) if stream.library is libraries.DRIVER else array.copy("K")
    return _copy_in(array, stream, *stream.scratch(array.nbytes))


def upload_as_own(array: np.ndarray, stream: Stream) -> Any:
    """`upload`, as an array of the stream's library."""
    array = array.copy()
    made = stream.library.empty(Spec.of(array), array.nbytes, stream)
    return _copy_in(array, stream, *made).owner


def side_stream() -> Stream:
    """For setting up on the current device: it waits for none of the caller's work, and is in no graph."""
    return Stream(libraries.DRIVER, device := driver.current_device(), driver.side_stream(device))


def resident(array: np.ndarray) -> DeviceArray:
    """A copy that any stream of the current device may use. The host waits for the copy, but not for queued work."""
    graphs.forget_ended()
    array, stream, memory = compact(array), side_stream(), pool.allocate(array.nbytes)
    with driver.outside_graphs():
        copy = _copy_in(array, stream, memory, memory.pointer)
    driver.synchronize(stream.handle)
    return copy


def download(array: DeviceArray) -> np.ndarray:
    """A host copy with the same strides, once the array's stream has finished."""
    first, nbytes = span(array)
    memory, stream = np.empty(nbytes, np.uint8), array.stream
    driver.call_on(stream.device, driver.copy_to_host, memory.ctypes.data, first, nbytes, stream.handle)
    if not nbytes:
        return np.empty(array.shape, array.dtype)
    return np.ndarray(array.shape, array.dtype, memory, array.pointer - first, array.strides)


def write_back(copy: np.ndarray, array: DeviceArray) -> None:
    """Send what `download` returned back to where it came from. The array's device is current."""
    first, nbytes = span(array)
    driver.copy_to_device(first, byte_bounds(copy)[0], nbytes, array.stream.handle)


def span(array: DeviceArray) -> tuple[int, int]:
    """The lowest address, and the bytes from there to the end."""
    if 0 in array.shape:
        return array.pointer, 0
    reaches = [(extent - 1) * pitch for extent, pitch in zip(array.shape, array.strides, strict=True)]
    return array.pointer + sum(min(reach, 0) for reach in reaches), sum(map(abs, reaches)) + array.dtype.itemsize


def _copy_in(array: np.ndarray, stream: Stream, owner: Any, pointer: int) -> DeviceArray:
    driver.copy_to_device(pointer, array.ctypes.data, array.nbytes, stream.handle)
    return DeviceArray(array.shape, array.strides, array.dtype, pointer, stream, owner)


def _check_aligned(array: DeviceArray, name: str) -> None:
    bits = array.pointer
    for pitch in array.strides:
        bits |= pitch
    if bits % array.dtype.itemsize and 0 not in array.shape:
        raise ValueError(f"{name} is not aligned to its {array.dtype.itemsize}-byte cells, as a GPU needs; copy it.")


def _addresses(array: DeviceArray) -> np.ndarray:
    cells = {"shape": array.shape, "strides": array.strides, "typestr": array.dtype.str}
    interface = SimpleNamespace(__array_interface__={**cells, "version": 3, "data": (array.pointer or 1, False)})
    return np.asarray(interface).view(_Addresses)
