"""The few calls into the CUDA driver that both GPU back ends and every kind of array share."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
    """Memory of the current device that belongs to no array library. Freeing it waits for the work that uses it."""

    def __init__(self, nbytes: int) -> None:
        with outside_graphs():
            status, pointer = api().cuMemAlloc(nbytes or 1)
        if status == _OUT_OF_MEMORY:
            raise MemoryError(f"The GPU has no room for {nbytes:,} more bytes.")
        self.pointer = int(_checked((status, pointer)))
        weakref.finalize(self, _free, api(), _context(current_device()), self.pointer).atexit = False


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


def identity() -> tuple[bytes, int]:
    """What tells the current device, and its driver's CUDA version, from all others."""
    uuid = _checked(api().cuDeviceGetUuid(_checked(api().cuDeviceGet(current_device()))))
    return uuid.bytes, _checked(api().cuDriverGetVersion())


def device_of(pointer: int) -> int:
    attribute = api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(_checked(api().cuPointerGetAttribute(attribute, pointer))) if pointer else current_device()


def is_current(device: int) -> bool:
    return int(api().cuCtxGetCurrent()[1] or 0) == _context(device)


def call_on(device: int, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` with `device` current, and leave the thread's device as it was."""
    if is_current(device):
        return function(*arguments)
    before = int(_checked(api().cuCtxGetCurrent()))
    _checked(api().cuCtxSetCurrent(_context(device)))
    try:
        return function(*arguments)
    finally:
        if before or device:  # a thread without a context is on device 0, and CuPy now counts on finding one there
            _checked(api().cuCtxSetCurrent(before))


def copy_to_device(pointer: int, address: int, nbytes: int, stream: int) -> None:
    if is_capturing(stream):
        raise ValueError("A CUDA graph cannot record a copy from the host: put every array on the GPU, or in a Conv.")
    if nbytes:
        _checked(api().cuMemcpyHtoDAsync(pointer, address, nbytes, stream))


def copy_to_host(address: int, pointer: int, nbytes: int, stream: int) -> None:
    if is_capturing(stream):
        raise ValueError("A CUDA graph cannot record a call that reads GPU memory on the host.")
    if nbytes:
        _checked(api().cuMemcpyDtoHAsync(address, pointer, nbytes, stream))
    synchronize(stream)


def synchronize(stream: int) -> None:
    with outside_graphs():
        _checked(api().cuStreamSynchronize(stream))


def order(first: int, then: int) -> None:
    """Make stream `then` wait for the work that is now queued on `first`. The host does not wait."""
    event = _record_event(first)
    _checked(api().cuStreamWaitEvent(then, event, 0))
    _checked(api().cuEventDestroy(event))


def keep_until_done(owner: Any, stream: int) -> None:
    """Hold `owner` until the work now queued on `stream` has run. A later call lets it go."""
    event = _record_event(stream)
    with _HELD_LOCK, outside_graphs():
        while _HELD and api().cuEventQuery(_HELD[0][0])[0] != _NOT_READY:
            _checked(api().cuEventDestroy(_HELD.popleft()[0]))
        _HELD.append((event, owner))


def is_capturing(stream: int) -> bool:
    """Whether work on `stream` goes into a CUDA graph."""
    return stream > LEGACY_STREAM and bool(int(_checked(api().cuStreamIsCapturing(stream))))


def capture(stream: int) -> tuple[int, Any]:
    """The number of the capture that `stream` is in, which no other ever has, and its graph."""
    status, state, number, graph, *_ = api().cuStreamGetCaptureInfo(stream)
    if _checked((status, state)) != api().CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE:
        raise RuntimeError("An earlier error has spoilt this stream's graph capture.")
    return int(number), graph


def call_at_end(graph: Any, function: int, argument: int) -> None:
    """Have the driver call a C function once `graph`, its copies and their launches are all gone."""
    unawaited = int(api().CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
    handed_over = int(api().CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE)
    signal = _checked(api().cuUserObjectCreate(argument, function, 1, unawaited))
    _checked(api().cuGraphRetainUserObject(graph, signal, 1, handed_over))


@contextmanager
def outside_graphs(driver: Any = None) -> Iterator[None]:
    """Lets this thread allocate, free and wait for other streams without spoiling a capture, its own or another's."""
    driver = driver or api()
    _, mode = driver.cuThreadExchangeStreamCaptureMode(driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        yield
    finally:
        if mode is not None:
            driver.cuThreadExchangeStreamCaptureMode(mode)


def stream_number(stream: int) -> int:
    """A number that no other stream ever has. A handle is reused, and is the same for all default streams.

    Asking for that of a recording stream spoils its capture, so a graph's pool goes by handles.
    """
    return int(_checked(api().cuStreamGetId(stream)))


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


def _record_event(stream: int) -> Any:
    event = _checked(api().cuEventCreate(api().CUevent_flags.CU_EVENT_DISABLE_TIMING))
    _checked(api().cuEventRecord(event, stream))
    return event


def _free(driver: Any, context: int, pointer: int) -> None:
    """Any thread may come here at any time. In a forked child, or after a fault, there is nothing to free."""
    if not driver.cuCtxPushCurrent(context)[0]:
        with outside_graphs(driver):
            driver.cuMemFree(pointer)
        driver.cuCtxPopCurrent()


def _checked(answer: tuple[Any, ...]) -> Any:
    """The value from a driver call's (status, value)."""
    if answer[0]:
        forked = answer[0].name == "CUDA_ERROR_NOT_INITIALIZED"
        advice = " CUDA does not survive a fork: start workers with 'spawn'." if forked else ""
        raise RuntimeError(f"The CUDA driver reports {answer[0].name}.{advice}")
    return answer[-1]
