"""Random, aligned arrays for the races, and their layouts."""

from math import prod
from typing import Any

import numpy as np

NUMPY_MODES: dict[str, Any] = {
    "zeros": "constant",
    "reflect": "reflect",
    "symmetric": "symmetric",
    "replicate": "edge",
    "circular": "wrap",
}


def empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Aligned to a cache line, as the peers' own arrays are."""
    size = prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + 64, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % 64)


def aligned(array: np.ndarray) -> np.ndarray:
    """A C-ordered copy, unless the array already is one."""
    if array.flags.c_contiguous and array.ctypes.data % 64 == 0:
        return array
    copy = empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def random(shape: tuple[int, ...], dtype: Any = "float32", seed: int = 0) -> np.ndarray:
    """Normal floats, or integers over their type's whole range."""
    rng, array = np.random.default_rng(seed), empty(shape, dtype)
    if array.dtype.kind in "iu":
        array[...] = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    else:
        array[...] = rng.standard_normal(shape, np.float32)
    return array


def blur(*shape: int, dtype: Any = "float32") -> np.ndarray:
    """A kernel of positive random taps that add up to one."""
    taps = np.abs(random(shape, dtype, seed=1))
    return taps / taps.sum()


def padded_indices(size: int, pads: tuple[int, int], mode: str) -> np.ndarray:
    """The input index that each cell of a padded axis holds, or -1 for a zero."""
    return np.pad(np.arange(1, size + 1), pads, NUMPY_MODES[mode]) - 1


def to_first(x: np.ndarray) -> np.ndarray:
    return np.moveaxis(x, -1, 1)


def to_last(x: Any) -> np.ndarray:
    return np.moveaxis(np.asarray(x), 1, -1)


def to_oihw(w: np.ndarray) -> np.ndarray:
    return np.moveaxis(w, (-1, -2), (0, 1))


def channels_first(x: np.ndarray) -> np.ndarray:
    return aligned(to_first(x))
