"""For `ndimage` and `signal`: the few steps that they take on arrays of any kind, and of all SciPy's types."""

import sys
from typing import Any

import numpy as np

from convjit import hosting, xarray
from convjit.api.route import is_lazy
from convjit.arrays import device, host, libraries
from convjit.problem.bare import check_bare
from convjit.problem.dtypes import named


def take(array: Any, name: str, honours_mask: bool = False) -> Any:
    """`array` with a shape and a type, and no labels. It stays where it is, and lazy if it is."""
    if type(array) is np.ndarray:
        return array
    array = xarray.unlabel(array, name)
    if host.is_tensor(array):  # which its adapter checks
        return array
    if not (isinstance(array, np.ma.MaskedArray) or is_lazy(array) or libraries.view(array)):
        return host.as_numpy(array, name)
    check_bare(array, name, honours_mask)
    return array


def give(result: Any, x: Any) -> Any:
    """The way back from `take(x)`."""
    if type(x) is np.ndarray:
        return result
    if type(result) is np.ndarray:
        result = host.like(result, xarray.unlabel(x, "x"), typed=True)
    return xarray.label(result, x)


def dtype_of(array: Any) -> np.dtype:
    dtype = array.dtype
    return dtype if isinstance(dtype, np.dtype) else named(str(dtype))


def shape_of(array: Any) -> tuple[int, ...]:
    """A shape that a plan may depend on, unlike the one that `torch.jit.trace` gives."""
    if host.is_tensor(array) and namespace(array).jit.is_tracing():
        raise TypeError(
            "This call depends on sizes in a way that cannot be traced by torch.jit.trace; use torch.export."
        )
    return array.shape


def astype(array: Any, dtype: np.dtype) -> Any:
    if host.is_tensor(array):
        return array.to(getattr(namespace(array), dtype.name))
    if dtype_of(array) == dtype:
        return array
    return (array if hasattr(array, "astype") else device.as_host_input(array, "array")).astype(dtype)


def namespace(array: Any) -> Any:
    """The module whose functions keep the array's kind. NumPy's hand CuPy and Dask arrays to their own."""
    return sys.modules["torch"] if host.is_tensor(array) else np


def beside(array: Any, other: Any) -> Any:
    """`array` where `other` lives, and of its kind, so that a result can be computed from it in the other's place."""
    if type(array) is type(other) or is_lazy(array) or is_lazy(other) or getattr(array, "requires_grad", False):
        return array
    cells, seen = device.as_host_input(array, "array"), libraries.view(other)
    if seen is None:
        return host.like(cells, other)
    return device.upload_as_own(cells, seen.stream)


def is_masked(array: Any) -> bool:
    """Whether it is a masked array, or its chunks are."""
    if is_lazy(array):
        array = hosting.imported("convjit.dask.internals").sample(array)
    return isinstance(array, np.ma.MaskedArray)
