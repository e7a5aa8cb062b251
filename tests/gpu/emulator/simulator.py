"""The Python kernels in Numba's simulator, on the emulated GPU's memory."""

import ctypes
import os
import sys
import threading
from contextlib import ExitStack, contextmanager
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import numba
import numpy as np

from convjit.backend import numba_cuda
from convjit.backend.numba_cuda import runtime
from tests.gpu.emulator import emulated_gpu

SWITCH = "NUMBA_ENABLE_CUDASIM"
_ONE_AT_A_TIME = threading.Lock()


def enable():
    """For the whole process, and before anything imports numba.cuda."""
    os.environ[SWITCH] = "1"
    numba.config.reload_config()  # Numba itself may have been imported already


@contextmanager
def simulated_gpu():
    with emulated_gpu(), patch.object(runtime, "load", _Kernel), patch.object(numba_cuda, "_check_packages"):
        yield


@cache
class _Kernel:
    def __init__(self, name, constants, _device):
        from numba import cuda

        self._constants = dict(constants)
        # Device functions stay plain functions, which are many times faster than the simulator's wrappers.
        with patch.object(cuda, "jit", lambda **_: lambda function: function):
            self._function = runtime.build(name, self._constants)

    def __getitem__(self, configuration):
        return lambda *addresses: self._launch(configuration, *addresses)

    def _launch(self, configuration, record, *addresses):
        from numba import cuda
        from numba.cuda.simulator.kernel import BlockThread
        from numba.cuda.simulator.kernelapi import FakeCUDAShared

        types = [runtime.stored_as(self._constants[name]) for name in runtime.POINTEES]
        arguments = _fields(_Pointer(record, self._constants["Record"])[0]), *map(_Pointer, addresses, types)
        with _ONE_AT_A_TIME, ExitStack() as stack:
            stack.enter_context(patch.object(FakeCUDAShared, "array", _shared_array))
            stack.enter_context(patch.object(BlockThread, "run", np.errstate(all="ignore")(BlockThread.run)))
            stack.callback(sys.setswitchinterval, sys.getswitchinterval())
            sys.setswitchinterval(1e-4)  # the simulator polls its threads
            cuda.jit(self._function)[configuration](*arguments)


def _shared_array(shared, _shape, dtype, alignment=None):
    """The simulator's own refuses an alignment."""
    return shared._dynshared.view(dtype)


class _Pointer:
    def __init__(self, address, dtype):
        self._address, self._dtype, self._bytes = address, dtype, ctypes.c_char * dtype.itemsize

    def _cell(self, index):
        return np.frombuffer(self._bytes.from_address(self._address + int(index) * self._dtype.itemsize), self._dtype)

    def __getitem__(self, index):
        return self._cell(index)[0]

    def __setitem__(self, index, value):
        self._cell(index)[0] = value


def _fields(record):
    if record.dtype.names is None:
        return np.int64(record)  # Numba's arithmetic on them is 64-bit
    return SimpleNamespace(**{name: _fields(record[name]) for name in record.dtype.names})
