"""The same values in each way that a caller's array may lie in memory, with guard cells all round."""

import numpy as np

WRITEABLE_ORDERS = ("C", "channels first", "channels last", "Fortran", "crop", "stepped", "reversed", "unaligned")
ORDERS = (*WRITEABLE_ORDERS, "swapped", "broadcast", "read-only")

_GUARD = 0xFF  # NaN in every floating type, so a stray read spoils the result even under a zero weight


def guarded_bytes(size):
    """`size` bytes, with more guard bytes on each side than a vector holds."""
    return np.full(size + 512, _GUARD, np.uint8)[256 : 256 + size]


def place(values, order="C", allocate=guarded_bytes):
    """A copy of `values` that lies in memory in `order`. A "broadcast" one repeats its first slice instead."""
    if order == "broadcast" and values.ndim:
        return np.broadcast_to(place(values[:1], "C", allocate), values.shape)
    axes = list(range(values.ndim))
    if order == "Fortran":
        axes.reverse()
    elif order == "channels first" and values.ndim > 2:
        axes.insert(1, axes.pop())
    elif order == "channels last" and values.ndim > 2:
        axes.append(axes.pop(1))
    margin, step = int(order == "crop"), {"stepped": 2, "reversed": -1}.get(order, 1)
    shape = [values.shape[axis] * abs(step) + 2 * margin for axis in axes]
    dtype = values.dtype.newbyteorder() if order == "swapped" and values.dtype.kind in "iuf" else values.dtype
    skew = int(order == "unaligned")
    memory = allocate(int(np.prod(shape)) * dtype.itemsize + skew)
    whole = np.ndarray(shape, dtype, memory, skew)
    array = whole[*[slice(margin or None, -margin or None, step)] * values.ndim, ...].transpose(np.argsort(axes))
    array[...] = values
    array.flags.writeable = order != "read-only"
    return array


def guards_intact(array):
    """Whether nothing but its own cells was written in the block that `place` made for `array`."""
    block, cells = array.base, array.view(f"u{array.itemsize}")
    saved = cells.copy()
    cells[...] = np.iinfo(cells.dtype).max
    intact = bool((block == _GUARD).all())
    cells[...] = saved
    return intact
