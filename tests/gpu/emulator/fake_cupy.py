"""A stand-in for the part of CuPy that convjit calls."""

from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from convjit.arrays import driver
from tests.gpu.emulator import native


@dataclass(frozen=True)
class MemoryPointer:
    ptr: int
    device_id: int
    mem: object

    def __add__(self, offset):
        return replace(self, ptr=self.ptr + offset)


@dataclass(eq=False)
class ndarray:
    shape: tuple
    dtype: np.dtype
    data: MemoryPointer
    strides: tuple


def _alloc(nbytes):
    memory = driver.call_on(driver.current_device(), driver.Memory, nbytes)
    return MemoryPointer(memory.pointer, driver.current_device(), memory)


cuda = SimpleNamespace(
    alloc=_alloc,
    runtime=SimpleNamespace(getDeviceCount=lambda: 2),
    get_current_stream=lambda _device=-1: SimpleNamespace(ptr=0),
)


class RawModule:
    def __init__(self, *, path):
        self._library = Path(path).read_bytes().decode()

    def get_function(self, name):
        return RawKernel(name, self._library)


class RawKernel:
    max_dynamic_shared_size_bytes = 48 * 1024
    shared_size_bytes = 0

    def __init__(self, name, library):
        self._name, self._library, self._device = name, library, driver.current_device()

    def kernel(self, grid, block, args, shared_mem, stream):
        ((blocks,), (threads,), (argument,)) = grid, block, args
        assert 0 < blocks < 2**31
        assert 0 < threads <= 256
        assert shared_mem <= self.max_dynamic_shared_size_bytes <= driver.current_gpu().shared_bytes
        assert (type(argument), argument.size) == (np.ndarray, 1)
        assert driver.current_device() == self._device
        driver.api().note(self._name, stream.ptr)
        native.launch(self._library, argument.ctypes.data, blocks, threads, shared_mem)
