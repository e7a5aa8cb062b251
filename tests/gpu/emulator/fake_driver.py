"""A stand-in for `cuda.bindings.driver`, with two GPUs whose memory is the host's. Work is done as it is queued."""

import ctypes
import mmap
import threading
from enum import IntEnum
from itertools import count
from types import SimpleNamespace

from convjit.arrays.driver import Gpu

H100 = Gpu("emulated H100", capability=90, multiprocessors=132, shared_bytes=227 * 1024)
Status = IntEnum("Status", {"CUDA_SUCCESS": 0, "CUDA_ERROR_OUT_OF_MEMORY": 2, "CUDA_ERROR_INVALID_CONTEXT": 201})
_OK = Status.CUDA_SUCCESS
_FIRST_CONTEXT = 1000
_mprotect = ctypes.CDLL(None).mprotect


class _Names:
    def __getattr__(self, name):
        return name


class Driver:
    CUdevice_attribute = CUevent_flags = CUpointer_attribute = CUstream_flags = _Names()

    def __init__(self):
        self.gpu, self.room = H100, 2**36
        self.allocations = {}  # by address
        self.capturing = set()  # the streams that are recording a graph
        self.busy = False  # whether events claim not to have happened yet
        self.log = None  # while it is a list, it gets what is queued and waited for
        self._thread, self._handles = threading.local(), count(100)

    @property
    def device(self):
        return max(self.cuCtxGetCurrent()[1] - _FIRST_CONTEXT, 0)

    def note(self, *event):
        if self.log is not None:
            self.log.append(event)
        return (_OK,)

    def cuDeviceGet(self, device):
        return _OK, device

    def cuDeviceGetName(self, length, _device):
        return _OK, self.gpu.name.encode().ljust(length, b"\0")

    def cuDeviceGetAttribute(self, name, _device):
        return _OK, {
            "COMPUTE_CAPABILITY_MAJOR": self.gpu.capability // 10,
            "COMPUTE_CAPABILITY_MINOR": self.gpu.capability % 10,
            "MULTIPROCESSOR_COUNT": self.gpu.multiprocessors,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": self.gpu.shared_bytes,
        }[name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def cuDevicePrimaryCtxRetain(self, device):
        return _OK, _FIRST_CONTEXT + device

    def cuCtxGetCurrent(self):
        return _OK, getattr(self._thread, "context", 0)

    def cuCtxSetCurrent(self, context):
        self._thread.context = context
        return (_OK,)

    def cuCtxGetDevice(self):
        return _OK, self.device

    def cuMemAlloc(self, nbytes):
        """NaN, ending at a page that may not be touched."""
        if not self.cuCtxGetCurrent()[1]:
            return Status.CUDA_ERROR_INVALID_CONTEXT, None
        if nbytes > self.room:
            return Status.CUDA_ERROR_OUT_OF_MEMORY, None
        usable = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        pages = mmap.mmap(-1, usable + 2 * mmap.PAGESIZE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        start = ctypes.addressof(ctypes.c_char.from_buffer(pages)) + mmap.PAGESIZE
        ctypes.memset(start, 0xFF, usable if usable < 2**30 else 0)  # a test of huge offsets touches few pages
        for guard in start - mmap.PAGESIZE, start + usable:
            _mprotect(ctypes.c_void_p(guard), mmap.PAGESIZE, 0)
        pointer = start + (usable - nbytes) // 16 * 16
        self.allocations[pointer] = SimpleNamespace(pages=pages, nbytes=nbytes, device=self.device)
        return _OK, pointer

    def cuMemFree(self, pointer):
        self.allocations.pop(pointer).pages.close()
        return (_OK,)

    def cuPointerGetAttribute(self, _ordinal, pointer):
        return _OK, next(a.device for start, a in self.allocations.items() if 0 <= pointer - start < a.nbytes)

    def cuMemcpyHtoDAsync(self, to, source, nbytes, stream):
        ctypes.memmove(to, source, nbytes)
        return self.note("copy", stream)

    cuMemcpyDtoHAsync = cuMemcpyHtoDAsync

    def cuStreamCreate(self, _flags):
        return _OK, next(self._handles)

    cuEventCreate = cuStreamCreate

    def cuStreamSynchronize(self, stream):
        return self.note("synchronize", stream)

    def cuStreamIsCapturing(self, stream):
        return _OK, int(stream in self.capturing)

    def cuEventRecord(self, _event, stream):
        return self.note("record", stream)

    def cuStreamWaitEvent(self, stream, _event, _flags):
        return self.note("wait", stream)

    def cuEventQuery(self, _event):
        return (600 if self.busy else _OK,)

    def cuEventDestroy(self, _event):
        return (_OK,)
