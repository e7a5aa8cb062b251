"""Each library's GPU arrays: where their memory is, which stream the library works on, and how to make a new one."""

import sys
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib import import_module
from importlib.util import find_spec
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from convjit.arrays import driver, graphs, host, pool
from convjit.errors import BackendUnavailableError
from convjit.problem import Spec

_UINT8 = np.dtype("uint8")
_DLPACK_CUDA, _DLPACK_MANAGED = 2, 13


@dataclass(frozen=True, slots=True)
class Stream:
    """Where a call's GPU work is queued, and whose allocator gives it memory."""

    library: "Library"
    device: int
    handle: int

    ptr = property(attrgetter("handle"))  # all that CuPy asks of a stream at a launch

    def empty(self, spec: Spec, nbytes: int) -> "DeviceArray":
        owner, pointer = self.library.empty(spec, nbytes, self)
        return DeviceArray(*spec, pointer, self, owner)

    def scratch(self, nbytes: int) -> tuple[Any, int]:
        """The owner and the address of memory for this stream's work. It may be dropped once that is queued."""
        if graph := graphs.recording(self.handle):
            return (lease := graph.pool.take(nbytes, self.handle)), lease.pointer
        return self.library.allocate(nbytes, self)


_stream = lru_cache(maxsize=64)(Stream)  # quicker than making one


class DeviceArray(NamedTuple):
    """An array in GPU memory. Strides are in bytes, and `owner` keeps the memory alive."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype
    pointer: int
    stream: Stream
    owner: Any
    writeable: bool = True
    foreign: bool = False  # its library knows nothing of `stream`, and may reuse the memory once `owner` is dropped


class Library:
    """Memory for a stream, whose device is current. Host arrays on a trip to the GPU have no other library."""

    def allocate(self, nbytes: int, stream: Stream) -> tuple[Any, int]:
        """The owner of some bytes, and their address."""
        return (lease := pool.SHARED.take(nbytes, driver.stream_number(stream.handle))), lease.pointer

    def empty(self, spec: Spec, nbytes: int, stream: Stream) -> tuple[Any, int]:
        """A new array of this library's, and its address."""
        return stream.scratch(nbytes)


class _Torch(Library):
    def view(self, array: Any) -> DeviceArray:
        if array.is_neg():
            array = array.resolve_neg()
        dtype, device = host.tensors().numpy_type(array.dtype), array.get_device()
        stream = _stream(self, device, host.tensors().current_stream(device))
        strides = tuple([pitch * dtype.itemsize for pitch in array.stride()])
        return DeviceArray(tuple(array.shape), strides, dtype, array.data_ptr(), stream, array)

    def allocate(self, nbytes: int, stream: Stream) -> tuple[Any, int]:
        return self.empty(Spec((nbytes,), (1,), _UINT8), nbytes, stream)

    def empty(self, spec: Spec, nbytes: int, stream: Stream) -> tuple[Any, int]:
        """While PyTorch records a graph, it gives memory that belongs to that graph."""
        strides = [pitch // spec.dtype.itemsize for pitch in spec.strides]
        array = sys.modules["torch"].empty_strided(spec.shape, strides, **_to_torch(spec.dtype, stream.device))
        return array, array.data_ptr()


class _CuPy(Library):
    def view(self, array: Any) -> DeviceArray:
        memory = array.data
        return DeviceArray(array.shape, array.strides, array.dtype, memory.ptr, self.stream(memory.device_id), array)

    def stream(self, device: int) -> Stream:
        return _stream(self, device, sys.modules["cupy"].cuda.get_current_stream(device).ptr)

    def allocate(self, nbytes: int, stream: Stream) -> tuple[Any, int]:
        return (memory := sys.modules["cupy"].cuda.alloc(nbytes)), memory.ptr

    def empty(self, spec: Spec, nbytes: int, stream: Stream) -> tuple[Any, int]:
        cupy = sys.modules["cupy"]
        if graph := graphs.recording(stream.handle):
            lease = graph.pool.take(nbytes, stream.handle)
            memory = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(lease.pointer, nbytes, lease, stream.device), 0)
        else:
            memory = cupy.cuda.alloc(nbytes)
        shape, strides, dtype = spec
        return cupy.ndarray(shape, dtype, memory, strides), memory.ptr


class _Numba(Library):
    """Numba has no current stream: each array carries one. It has no pool either, so its results lie in ours."""

    def view(self, array: Any) -> DeviceArray:
        pointer = array.device_ctypes_pointer.value or 0
        stream = _stream(self, driver.device_of(pointer), int(array.stream or 0))
        return DeviceArray(array.shape, array.strides, array.dtype, pointer, stream, array)

    def empty(self, spec: Spec, nbytes: int, stream: Stream) -> tuple[Any, int]:
        from numba import cuda

        queue = cuda.external_stream(stream.handle) if stream.handle else 0
        lease, pointer = stream.scratch(nbytes)
        memory = cuda.MemoryPointer(cuda.current_context(), driver.api().CUdeviceptr(pointer), nbytes, lease)
        return cuda.devicearray.DeviceNDArray(*spec, queue, memory), pointer


class _Foreign:
    """Anything else with DLPack or the CUDA array interface. It is read in place, and CuPy or Numba stands in."""

    def view(self, array: Any) -> DeviceArray:
        # Version 3 is the oldest that cuda.core takes, and 2 fits it.
        interface = {} if hasattr(array, "__dlpack_device__") else {**array.__cuda_array_interface__, "version": 3}
        device = driver.device_of(interface["data"][0]) if interface else int(array.__dlpack_device__()[1])
        if find_spec("cupy"):
            import_module("cupy")
            stream = CUPY.stream(device)
        else:
            stream = Stream(NUMBA, device, 0)
        if interface.get("stream") and not driver.call_on(device, graphs.can_wait, stream.handle, interface["stream"]):
            interface["stream"] = None
        exported = SimpleNamespace(__cuda_array_interface__=interface) if interface else array
        # To wait for the producer's stream takes an event, and so a context, which a new thread lacks.
        seen = driver.call_on(device, foreign_reader(), exported, stream.handle or driver.LEGACY_STREAM)
        spec = Spec.dense(seen.shape, seen.dtype)
        if seen.strides is not None:
            spec = spec._replace(strides=tuple(pitch * spec.dtype.itemsize for pitch in seen.strides))
        return DeviceArray(*spec, seen.ptr, stream, (seen, array), writeable=not seen.readonly, foreign=True)


TORCH, CUPY, NUMBA, FOREIGN, DRIVER = _Torch(), _CuPy(), _Numba(), _Foreign(), Library()


def foreign_reader() -> Any:
    try:
        from cuda.core.utils import StridedMemoryView
    except ImportError as error:
        raise BackendUnavailableError(
            f"arrays that offer only DLPack or the CUDA array interface cannot be read ({error}); they need "
            "`pip install 'cuda-core[cu13]'` (or cu12, with a driver older than 580)"
        ) from error
    return StridedMemoryView.from_any_interface


def view(array: Any) -> DeviceArray | None:
    """`array` without a copy, if it is in GPU memory."""
    if array is None or type(array) is np.ndarray:
        return None
    if isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ())):
        return CUPY.view(array)
    if host.is_tensor(array):
        return TORCH.view(array) if array.is_cuda else None
    if hasattr(array, "__cuda_ndarray__") and hasattr(array, "gpu_data"):
        return NUMBA.view(array)
    if hasattr(array, "__dlpack_device__"):
        return FOREIGN.view(array) if _is_on_gpu(array) else None
    return FOREIGN.view(array) if hasattr(array, "__cuda_array_interface__") else None


def like(result: DeviceArray, x: Any) -> Any:
    """`result` as the same kind of array as x, as far as x's library says how to make one."""
    if result.stream.library is NUMBA and isinstance(x, type(result.owner)):
        result.owner.stream = x.stream  # the object that keeps the stream alive
    if isinstance(x, type(result.owner)) or not hasattr(x, "__array_namespace__"):
        return result.owner
    return x.__array_namespace__().from_dlpack(result.owner) if hasattr(result.owner, "__dlpack__") else result.owner


def _is_on_gpu(array: Any) -> bool:
    try:
        return array.__dlpack_device__()[0] in (_DLPACK_CUDA, _DLPACK_MANAGED)
    except BufferError as error:
        raise TypeError(
            f"A {type(array).__name__} does not lie on one device that convjit can read ({error}). If it is sharded, "
            "gather it first: in JAX, with jax.device_put(x, jax.devices()[0])."
        ) from error


@cache
def _to_torch(dtype: np.dtype, device: int) -> dict[str, Any]:
    return {"dtype": host.tensors().torch_type(dtype), "device": sys.modules["torch"].device("cuda", device)}
