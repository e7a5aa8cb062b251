"""The suite's arrays as each kind of GPU array, with their strides, their misalignment and their guard cells."""

from contextlib import contextmanager, nullcontext
from functools import cached_property
from importlib import import_module

import numpy as np
from numpy.lib.array_utils import byte_bounds

from convjit.arrays import device, driver, libraries


class CuPy:
    """Each kind makes a block of bytes, and views of it, and can put its work on a stream other than the default."""

    name = "cupy"

    def holds(self, array):
        return array.size and array.dtype.isnative and array.flags.aligned and array.dtype.kind in "biufV"

    def block(self, nbytes):
        cupy = import_module("cupy")
        return cupy.ndarray((nbytes,), np.dtype("uint8"), cupy.cuda.alloc(nbytes), (1,))

    def view(self, block, offset, like):
        return type(block)(like.shape, like.dtype, block.data + offset, like.strides)

    @cached_property
    def stream(self):
        return import_module("cupy").cuda.Stream(non_blocking=True)

    def side_stream(self):
        return self.stream


class Torch(CuPy):
    name = "torch"

    def holds(self, array):
        return super().holds(array) and min(array.strides, default=0) >= 0

    def block(self, nbytes):
        torch = import_module("torch")
        return torch.empty(nbytes, dtype=torch.uint8, device="cuda")

    def view(self, block, offset, like):
        cells = block.view(getattr(import_module("torch"), like.dtype.name))
        return cells.as_strided(like.shape, [step // like.itemsize for step in like.strides], offset // like.itemsize)

    @cached_property
    def stream(self):
        return import_module("torch").cuda.Stream()

    def side_stream(self):
        return import_module("torch").cuda.stream(self.stream)


class Numba(Torch):
    name = "numba"

    def holds(self, array):
        return super().holds(array) and array.ndim > 0

    def block(self, nbytes):
        return import_module("numba.cuda").device_array(nbytes, np.uint8, stream=self.stream)

    def view(self, block, offset, like):
        return type(block)(like.shape, like.strides, like.dtype, self.stream, block.gpu_data.view(offset))

    @cached_property
    def stream(self):
        return import_module("numba.cuda").stream()

    def side_stream(self):
        return nullcontext()  # its arrays carry the stream


@contextmanager
def on_device(kind, arrays, needed):
    """The device's copies of `arrays`, by id. Whatever is then done to their memory is done to the host's as well.

    An array that the kind cannot hold stays on the host, and so do all if it is one of those `needed` on the device.
    """
    moved, blocks = {}, {}
    for array in filter(kind.holds, arrays if all(map(kind.holds, needed)) else ()):
        owner = array.base if isinstance(array.base, np.ndarray) else array
        first, last = byte_bounds(owner)
        if first not in blocks:
            block = kind.block((last - first) // 16 * 16 + 32)
            seen = libraries.view(block)
            start, stream = seen.pointer + first % 16, seen.stream
            driver.call_on(stream.device, driver.copy_to_device, start, first, last - first, stream.handle)
            blocks[first] = block, owner, start, stream
        moved[id(array)] = kind.view(blocks[first][0], array.ctypes.data - first + first % 16, array)
    yield moved
    for first, (_, owner, start, stream) in blocks.items():
        if owner.flags.writeable:
            nbytes = byte_bounds(owner)[1] - first
            driver.call_on(stream.device, driver.copy_to_host, first, start, nbytes, stream.handle)


def to_host(result):
    seen = libraries.view(result)
    return result if seen is None else device.download(seen)
