"""The few calls into the CUDA driver that both GPU back ends and every kind of array share."""

import threading
from collections import deque
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from convjit.errors import BackendUnavailableError

LEGACY_STREAM = 1  # the default stream's handle where 0 is not allowed
_OUT_OF_MEMORY, _NOT_READY = 2, 600

_HELD: deque[tuple[Any, Any]] = deque()
_HELD_LOCK = threading.Lock()


class Gpu(NamedTuple):
    """What tile choice and compilation know about a device."""

    name: str
    capability: int  # 90 for sm_90
    multiprocessors: int
    shared_bytes: int  # the most that one block may ask for


class Memory:
    """Device memory that belongs to no array library. Freeing it waits for the work that uses it."""

    pointer = 0

    def __init__(self, nbytes: int) -> None:
        self._free = api().cuMemFree
        if nbytes:
            status, pointer = api().cuMemAlloc(nbytes)
            if status == _OUT_OF_MEMORY:
                raise MemoryError(f"The GPU has no room for {nbytes:,} more bytes.")
            self.pointer = int(_checked((status, pointer)))

    def __del__(self) -> None:
        if self.pointer:
            self._free(self.pointer)


@cache
def api() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise BackendUnavailableError(f"the CUDA packages are missing ({error})") from error
    try:
        _checked(driver.cuInit(0))
    except RuntimeError as error:
        raise BackendUnavailableError(f"there is no NVIDIA driver, or no GPU ({error})") from error
    return driver


def current_device() -> int:
    return int(_checked(api().cuCtxGetDevice())) if int(_checked(api().cuCtxGetCurrent())) else 0


def current_gpu() -> Gpu:
    return _describe(current_device())


def device_of(pointer: int) -> int:
    attribute = api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(_checked(api().cuPointerGetAttribute(attribute, pointer))) if pointer else current_device()


def call_on(device: int, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` with `device` current, and leave the thread's device as it was."""
    before, wanted = int(_checked(api().cuCtxGetCurrent())), _context(device)
    if before == wanted:
        return function(*arguments)
    _checked(api().cuCtxSetCurrent(wanted))
    try:
        return function(*arguments)
    finally:
        if before or device:  # a thread without a context is on device 0, and CuPy now counts on finding one there
            _checked(api().cuCtxSetCurrent(before))


def copy_to_device(pointer: int, address: int, nbytes: int, stream: int) -> None:
    if is_capturing(stream):
        raise ValueError("A CUDA graph cannot record a copy from the host: put every array on the GPU, and warm up.")
    if nbytes:
        _checked(api().cuMemcpyHtoDAsync(pointer, address, nbytes, stream))


def copy_to_host(address: int, pointer: int, nbytes: int, stream: int) -> None:
    if nbytes:
        _checked(api().cuMemcpyDtoHAsync(address, pointer, nbytes, stream))
    synchronize(stream)


def synchronize(stream: int) -> None:
    _checked(api().cuStreamSynchronize(stream))


def order(first: int, then: int) -> None:
    """Make stream `then` wait for the work that is now queued on `first`. The host does not wait."""
    event = _checked(api().cuEventCreate(api().CUevent_flags.CU_EVENT_DISABLE_TIMING))
    _checked(api().cuEventRecord(event, first))
    _checked(api().cuStreamWaitEvent(then, event, 0))
    _checked(api().cuEventDestroy(event))


def keep_until_done(owner: Any, stream: int) -> None:
    """Hold `owner` until the work now queued on `stream` has run. A later call lets it go."""
    event = _checked(api().cuEventCreate(api().CUevent_flags.CU_EVENT_DISABLE_TIMING))
    _checked(api().cuEventRecord(event, stream))
    with _HELD_LOCK:
        while _HELD and api().cuEventQuery(_HELD[0][0])[0] != _NOT_READY:
            _checked(api().cuEventDestroy(_HELD.popleft()[0]))
        _HELD.append((event, owner))


def is_capturing(stream: int) -> bool:
    """Whether work on `stream` goes into a CUDA graph."""
    return stream > LEGACY_STREAM and bool(int(_checked(api().cuStreamIsCapturing(stream))))


@cache
def side_stream(_device: int) -> int:
    """A stream on the current device that waits for none of the caller's work."""
    return int(_checked(api().cuStreamCreate(api().CUstream_flags.CU_STREAM_NON_BLOCKING)))


@cache
def _context(device: int) -> int:
    """The device's primary context, which CuPy, Numba and PyTorch all work in."""
    return int(_checked(api().cuDevicePrimaryCtxRetain(_checked(api().cuDeviceGet(device)))))


@cache
def _describe(device: int) -> Gpu:
    handle = _checked(api().cuDeviceGet(device))

    def attribute(name: str) -> int:
        key = getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_checked(api().cuDeviceGetAttribute(key, handle)))

    return Gpu(
        _checked(api().cuDeviceGetName(256, handle)).partition(b"\0")[0].decode(),
        10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR"),
        attribute("MULTIPROCESSOR_COUNT"),
        attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
    )


def _checked(answer: tuple[Any, ...]) -> Any:
    """The value from a driver call's (status, value)."""
    if answer[0]:
        forked = answer[0].name == "CUDA_ERROR_NOT_INITIALIZED"
        advice = " CUDA does not survive a fork: start workers with 'spawn'." if forked else ""
        raise RuntimeError(f"The CUDA driver reports {answer[0].name}.{advice}")
    return answer[-1]
