"""A stand-in for `cuda.bindings.driver`, with two GPUs whose memory is the host's.

Work is done as it is queued, unless its stream is recording a graph. Like the real driver, it refuses a thread that has
no context, and what is illegal during a capture spoils that capture.
"""

import ctypes
import mmap
import threading
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial, wraps
from itertools import count
from types import SimpleNamespace

from convjit.arrays.driver import Gpu

H100 = Gpu("emulated H100", capability=90, multiprocessors=132, shared_bytes=227 * 1024)

# Each enumeration's prefix and members. A test compares them with the real ones.
_MEMBERS = {
    "CUresult": (
        "CUDA_",
        {
            **{"SUCCESS": 0, "ERROR_OUT_OF_MEMORY": 2, "ERROR_INVALID_CONTEXT": 201, "ERROR_NOT_READY": 600},
            **{"ERROR_STREAM_CAPTURE_UNSUPPORTED": 900, "ERROR_STREAM_CAPTURE_INVALIDATED": 901},
            "ERROR_STREAM_CAPTURE_ISOLATION": 905,
        },
    ),
    "CUdevice_attribute": (
        "CU_DEVICE_ATTRIBUTE_",
        {
            **{"MULTIPROCESSOR_COUNT": 16, "COMPUTE_CAPABILITY_MAJOR": 75, "COMPUTE_CAPABILITY_MINOR": 76},
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 97,
        },
    ),
    "CUevent_flags": ("CU_EVENT_", {"DISABLE_TIMING": 2}),
    "CUpointer_attribute": ("CU_POINTER_ATTRIBUTE_", {"DEVICE_ORDINAL": 9}),
    "CUstream_flags": ("CU_STREAM_", {"NON_BLOCKING": 1}),
    "CUstreamCaptureMode": ("CU_STREAM_CAPTURE_MODE_", {"GLOBAL": 0, "RELAXED": 2}),
    "CUstreamCaptureStatus": ("CU_STREAM_CAPTURE_STATUS_", {"NONE": 0, "ACTIVE": 1, "INVALIDATED": 2}),
    "CUuserObject_flags": ("CU_USER_OBJECT_", {"NO_DESTRUCTOR_SYNC": 1}),
    "CUuserObjectRetain_flags": ("CU_GRAPH_USER_OBJECT_", {"MOVE": 1}),
}
ENUMS = {
    name: IntEnum(name, {prefix + member: value for member, value in members.items()})
    for name, (prefix, members) in _MEMBERS.items()
}
Status, _Mode = ENUMS["CUresult"], ENUMS["CUstreamCaptureMode"]
_OK = Status.CUDA_SUCCESS
_FIRST_CONTEXT = 1000
_mprotect = ctypes.CDLL(None).mprotect


@dataclass(eq=False)
class Graph:
    number: int
    work: list = field(default_factory=list)
    destructors: list = field(default_factory=list)
    spoilt: bool = False

    def launch(self):
        for work in self.work:
            work()

    def __del__(self):
        for destructor in self.destructors:
            destructor()


class _Thread(threading.local):
    def __init__(self):
        self.contexts, self.mode = [0], _Mode.CU_STREAM_CAPTURE_MODE_GLOBAL


def _needs_context(call):
    @wraps(call)
    def checked(self, *arguments):
        return call(self, *arguments) if self._thread.contexts[-1] else (Status.CUDA_ERROR_INVALID_CONTEXT, None)

    return checked


def _unsafe(call):
    """Illegal while any stream is recording, unless the thread has relaxed its capture mode."""

    @wraps(call)
    def checked(self, *arguments):
        if self.captures and self._thread.mode != _Mode.CU_STREAM_CAPTURE_MODE_RELAXED:
            return _spoil(self.captures.values(), Status.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
        return call(self, *arguments)

    return _needs_context(checked)


def _spoil(graphs, status):
    for graph in graphs:
        graph.spoilt = True
    return status, None


class Driver:
    def __init__(self):
        vars(self).update(ENUMS)
        self.gpu, self.version, self.room = H100, 13000, 2**36
        self.allocations = {}  # by address
        self.captures = {}  # the graph that each recording stream goes into
        self.busy = False  # whether events claim not to have happened yet
        self.log = None  # while it is a list, it gets what is allocated, queued and waited for
        self._events, self._thread, self._handles = {}, _Thread(), count(100)

    @property
    def device(self):
        return max(self._thread.contexts[-1] - _FIRST_CONTEXT, 0)

    def _note(self, *event):
        if self.log is not None:
            self.log.append(event)
        return (_OK,)

    @_needs_context
    def queue(self, name, stream, work):
        if (graph := self.captures.get(stream)) and graph.spoilt:
            return (Status.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED,)
        graph.work.append(work) if graph else work()
        return self._note(name, stream)

    def begin_capture(self, stream):
        self.captures[stream] = Graph(next(self._handles))

    def end_capture(self, stream):
        graph = self.captures.pop(stream)
        assert not graph.spoilt, "a call that is illegal during a capture has spoilt it"
        assert graph not in self.captures.values(), "a stream was drawn into the capture and never joined"
        return graph

    def cuDriverGetVersion(self):
        return _OK, self.version

    def cuDeviceGet(self, device):
        return _OK, device

    def cuDeviceGetName(self, length, _device):
        return _OK, self.gpu.name.encode().ljust(length, b"\0")

    def cuDeviceGetUuid(self, device):
        return _OK, SimpleNamespace(bytes=f"{self.gpu} {device}".encode())

    def cuDeviceGetAttribute(self, attribute, _device):
        return _OK, {
            "COMPUTE_CAPABILITY_MAJOR": self.gpu.capability // 10,
            "COMPUTE_CAPABILITY_MINOR": self.gpu.capability % 10,
            "MULTIPROCESSOR_COUNT": self.gpu.multiprocessors,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": self.gpu.shared_bytes,
        }[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def cuDevicePrimaryCtxRetain(self, device):
        return _OK, _FIRST_CONTEXT + device

    def cuCtxGetCurrent(self):
        return _OK, self._thread.contexts[-1]

    def cuCtxSetCurrent(self, context):
        self._thread.contexts[-1] = context
        return (_OK,)

    def cuCtxPushCurrent(self, context):
        self._thread.contexts.append(context)
        return (_OK,)

    def cuCtxPopCurrent(self):
        return _OK, self._thread.contexts.pop()

    @_needs_context
    def cuCtxGetDevice(self):
        return _OK, self.device

    def cuThreadExchangeStreamCaptureMode(self, mode):
        self._thread.mode, before = _Mode(mode), self._thread.mode
        return _OK, before

    @_unsafe
    def cuMemAlloc(self, nbytes):
        """NaN, ending at a page that may not be touched."""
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
        return *self._note("allocate", nbytes), pointer

    @_unsafe
    def cuMemFree(self, pointer):
        (allocation := self.allocations.pop(pointer)).pages.close()
        return self._note("free", allocation.nbytes)

    def cuPointerGetAttribute(self, _ordinal, pointer):
        return _OK, next(a.device for start, a in self.allocations.copy().items() if 0 <= pointer - start < a.nbytes)

    def cuMemcpyHtoDAsync(self, to, source, nbytes, stream):
        return self.queue("copy", stream, partial(ctypes.memmove, to, source, nbytes))

    cuMemcpyDtoHAsync = cuMemcpyHtoDAsync

    @_unsafe
    def cuModuleLoad(self, path):
        return _OK, path

    @_needs_context
    def cuStreamCreate(self, _flags):
        return _OK, next(self._handles)

    cuEventCreate = cuStreamCreate

    @_needs_context
    def cuStreamGetId(self, stream):
        if stream in self.captures:
            return _spoil([self.captures[stream]], Status.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
        return _OK, 2 * stream + self.device

    @_unsafe
    def cuStreamSynchronize(self, stream):
        if stream in self.captures:
            return _spoil([self.captures[stream]], Status.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
        return self._note("synchronize", stream)

    def cuStreamIsCapturing(self, stream):
        return self.cuStreamGetCaptureInfo(stream)[:2]

    def cuStreamGetCaptureInfo(self, stream):
        graph = self.captures.get(stream)
        return _OK, self.CUstreamCaptureStatus(1 + graph.spoilt if graph else 0), graph and graph.number, graph, [], 0

    def cuUserObjectCreate(self, argument, function, _references, _flags):
        return _OK, partial(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function), argument)

    def cuGraphRetainUserObject(self, graph, destructor, _references, _flags):
        graph.destructors.append(destructor)
        return (_OK,)

    def cuEventRecord(self, event, stream):
        self._events[event] = self.captures.get(stream)
        return self._note("record", stream)

    def cuStreamWaitEvent(self, stream, event, _flags):
        if (graph := self._events[event]) and stream not in self.captures:
            self.captures[stream] = graph
        if self.captures.get(stream) is not graph:
            return _spoil([self.captures[stream]], Status.CUDA_ERROR_STREAM_CAPTURE_ISOLATION)
        return self._note("wait", stream)

    @_unsafe
    def cuEventQuery(self, _event):
        return (Status.CUDA_ERROR_NOT_READY if self.busy else _OK,)

    def cuEventDestroy(self, event):
        self._events.pop(event, None)
        return (_OK,)


DRIVER = Driver()
