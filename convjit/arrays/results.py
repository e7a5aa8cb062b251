"""New arrays for results in host memory."""

import ctypes
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial

import numpy as np

from convjit.problem import Spec

_CACHE_LINE = 64
_ALIGN_FROM = 3 << 16  # bytes; a smaller result gains less from whole-line stores than aligning it costs

# malloc reuses smaller blocks itself. Larger ones come fresh from the system, which takes longer to zero them than a
# filter takes to fill them. So the last such block that the caller let go of is kept for the next call.
_RECYCLED = range(30 << 20, (128 << 20) + 1)
_spare: deque[np.ndarray] = deque(maxlen=1)


def maker(spec: Spec) -> Callable[[], np.ndarray]:
    """`empty` for this spec, with the choices made beforehand."""
    if spec.nbytes < _ALIGN_FROM and spec == Spec.dense(spec.shape, spec.dtype):
        return partial(np.empty, spec.shape, spec.dtype)
    return partial(empty, spec, spec.nbytes)


def empty(spec: Spec, nbytes: int) -> np.ndarray:
    if nbytes < _ALIGN_FROM:
        return np.ndarray(spec.shape, spec.dtype, None, 0, spec.strides if nbytes else None)
    try:
        memory = _recycled(nbytes + _CACHE_LINE) if nbytes in _RECYCLED else np.empty(nbytes + _CACHE_LINE, np.uint8)
    except MemoryError:
        raise MemoryError(f"No memory for the result: shape {spec.shape}, {spec.dtype}, {nbytes:,} bytes.") from None
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory.data))  # several times as fast as `memory.ctypes.data`
    return np.ndarray(spec.shape, spec.dtype, memory, -address % _CACHE_LINE, spec.strides)


def _recycled(nbytes: int) -> np.ndarray:
    try:
        block = _spare.pop()
    except IndexError:
        block = None
    if block is None or block.size != nbytes:
        del block
        block = np.empty(nbytes, np.uint8)
    # Views refer to `lease` rather than to `block`, since a memoryview lies between the two.
    lease = np.frombuffer(block.data, np.uint8)
    weakref.finalize(lease, _spare.append, block).atexit = False
    return lease
