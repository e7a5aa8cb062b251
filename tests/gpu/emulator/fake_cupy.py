"""A stand-in for the part of CuPy that convjit and its tests call.

As in CuPy, each thread has a current stream, and each stream a pool that hands a freed block to the next request of its
size, whether or not a graph still uses it.
"""

import ctypes
import threading
import weakref
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from tests.gpu.emulator import native
from tests.gpu.emulator.fake_driver import DRIVER

_CURRENT = threading.local()
_SPARE = defaultdict(list)  # addresses, by device, stream and size


def _checked(answer):
    if answer[0]:
        raise (MemoryError if answer[0].name.endswith("MEMORY") else RuntimeError)(answer[0].name)
    return answer[-1]


def _start_runtime():
    if not DRIVER.cuCtxGetCurrent()[1]:
        DRIVER.cuCtxSetCurrent(DRIVER.cuDevicePrimaryCtxRetain(0)[1])


@dataclass(eq=False)
class UnownedMemory:
    ptr: int
    size: int
    owner: object
    device_id: int


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr, self.device_id = mem, mem.ptr + offset, mem.device_id

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)


@dataclass(eq=False)
class ndarray:
    shape: tuple
    dtype: np.dtype
    data: MemoryPointer
    strides: tuple


class Stream:
    def __init__(self, non_blocking=False, ptr=None):
        _start_runtime()
        self.ptr = _checked(DRIVER.cuStreamCreate(non_blocking)) if ptr is None else ptr

    def __enter__(self):
        self._before, _CURRENT.stream = _current_stream(), self
        return self

    def __exit__(self, *_):
        _CURRENT.stream = self._before

    def begin_capture(self):
        DRIVER.begin_capture(self.ptr)

    def end_capture(self):
        return DRIVER.end_capture(self.ptr)

    def synchronize(self):
        _checked(DRIVER.cuStreamSynchronize(self.ptr))


def _current_stream(_device=-1):
    return getattr(_CURRENT, "stream", SimpleNamespace(ptr=0))


def _alloc(nbytes):
    _start_runtime()
    spare = _SPARE[DRIVER.device, _current_stream().ptr, nbytes]
    try:
        ctypes.memset(pointer := spare.pop(), 0xFF, nbytes)  # so that no earlier result passes for a new one
    except IndexError:
        pointer = _checked(DRIVER.cuMemAlloc(nbytes or 1))
    memory = UnownedMemory(pointer, nbytes, None, DRIVER.device)
    weakref.finalize(memory, spare.append, pointer)
    return MemoryPointer(memory, 0)


def free_all_blocks():
    _start_runtime()
    for spare in _SPARE.copy().values():
        while spare:
            _checked(DRIVER.cuMemFree(spare.pop()))


cuda = SimpleNamespace(
    **{kind.__name__: kind for kind in (MemoryPointer, Stream, UnownedMemory)},
    alloc=_alloc,
    runtime=SimpleNamespace(getDeviceCount=lambda: 2),
    get_current_stream=_current_stream,
)


class RawModule:
    def __init__(self, *, path):
        self._library = Path(_checked(DRIVER.cuModuleLoad(path))).read_bytes().decode()

    def get_function(self, name):
        return RawKernel(name, self._library)


class RawKernel:
    max_dynamic_shared_size_bytes = 48 * 1024
    shared_size_bytes = 0

    def __init__(self, name, library):
        self._name, self._library, self._device = name, library, DRIVER.device

    def kernel(self, grid, block, args, shared_mem, stream):
        ((blocks,), (threads,), (argument,)) = grid, block, args
        assert 0 < blocks < 2**31
        assert 0 < threads <= 1024
        assert shared_mem <= self.max_dynamic_shared_size_bytes <= DRIVER.gpu.shared_bytes
        assert (type(argument), argument.size) == (np.ndarray, 1)
        assert argument.nbytes <= 4096
        assert DRIVER.device == self._device
        copy = argument.copy()

        def run():
            native.launch(self._library, copy.ctypes.data, blocks, threads, shared_mem)

        _checked(DRIVER.queue(self._name, stream.ptr, run))
