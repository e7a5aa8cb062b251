"""Arrays and calls for the tests that watch the emulated driver."""

from types import SimpleNamespace

import numpy as np

from convjit.arrays import device, driver, libraries
from tests.gpu.emulator import fake_cupy

STREAM = 7
X, W = (np.random.default_rng(0).integers(-4, 5, shape).astype("f") for shape in ((2, 12, 12, 48), (3, 3, 48, 64)))


def upload(array, gpu=0):
    seen = driver.call_on(gpu, device.upload, array, libraries.Stream(libraries.CUPY, gpu, STREAM))
    return fake_cupy.ndarray(seen.shape, seen.dtype, seen.owner, seen.strides)


class Foreign(SimpleNamespace):
    """An array that offers only the CUDA array interface, and was made on `stream`."""

    def __init__(self, array, stream):
        cells = {"shape": array.shape, "strides": array.strides, "typestr": array.dtype.str}
        self.array = upload(array)
        self.__cuda_array_interface__ = {**cells, "data": (self.array.data.ptr, False), "stream": stream}


class OnItsOwnStream(SimpleNamespace):
    """What convjit sees of a Numba array."""

    __cuda_ndarray__ = True

    def __init__(self, array, stream):
        super().__init__(shape=array.shape, strides=array.strides, dtype=array.dtype, stream=stream)
        self.gpu_data = upload(array)
        self.device_ctypes_pointer = SimpleNamespace(value=self.gpu_data.data.ptr)


def warm(log, call):
    """The result of a second call, and what it asked for."""
    call()
    log.clear()
    return call(), list(log)
