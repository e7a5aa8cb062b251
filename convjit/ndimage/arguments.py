"""SciPy's spellings of axes, modes, origins and outputs. Each mistake raises the type of error that SciPy's does."""

import operator
import warnings
from math import isfinite
from numbers import Real
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from convjit.problem.dtypes import named

_MODES = {
    "reflect": "symmetric",
    "constant": "constant",
    "nearest": "replicate",
    "mirror": "reflect",
    "wrap": "circular",
    "grid-mirror": "symmetric",
    "grid-constant": "constant",
    "grid-wrap": "circular",
}


def parse_axes(axes: Any, ndim: int) -> tuple[int, ...]:
    if axes is None:
        return tuple(range(ndim))
    numbers = tuple(map(_axis_number, axes if isinstance(axes, tuple) else (axes,)))
    if not all(-ndim <= number < ndim for number in numbers):
        raise np.exceptions.AxisError(f"axes={axes} is out of range for an input of {ndim} axes.")
    if len({number % ndim for number in numbers}) < len(numbers):
        raise ValueError(f"axes must be unique, not {axes}.")
    return tuple(number % ndim for number in numbers)


def parse_axis(axis: Any, ndim: int) -> int:
    return normalize_axis_index(_axis_number(axis), ndim)


def _axis_number(axis: Any) -> int:
    if isinstance(axis, str):
        raise TypeError(f"An axis can be a name, as {axis!r} is, only if the input is an xarray DataArray.")
    return operator.index(axis)


def per_axis(name: str, value: Any, count: int) -> tuple[Any, ...]:
    if not isinstance(value, tuple):
        return (value,) * count
    if len(value) != count:
        raise RuntimeError(f"{name}={value}: a sequence argument must have length equal to input rank, here {count}.")
    return value


def parse_number(name: str, value: Any) -> Any:
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a real number, not {value!r}.")
    if not isfinite(value):
        raise ValueError(f"{name} must be finite, not {value}.")
    return value


def parse_mode(mode: Any) -> str:
    """Our name for one of SciPy's."""
    if isinstance(mode, tuple):
        raise RuntimeError(f"A sequence of modes is not supported for non-separable filters, or for one axis: {mode}.")
    if not isinstance(mode, str) or mode.lower() not in _MODES:
        raise RuntimeError(f"boundary mode not supported: {mode!r} is not one of {', '.join(map(repr, _MODES))}.")
    return _MODES[mode.lower()]


def parse_origin(origin: Any, size: int, flip: bool = False) -> tuple[int, int]:
    """The padding that puts cell `size // 2 + origin` of a kernel, counted before any flip, over the output."""
    before = size // 2 + operator.index(origin)
    if not 0 <= before < size:
        raise ValueError(
            f"Invalid origin {origin}, or invalid origin for this size: a filter of {size} cells takes "
            f"{-(size // 2)} to {(size - 1) // 2}."
        )
    return (size - 1 - before, before) if flip else (before, size - 1 - before)


def names_a_type(output: Any) -> bool:
    return isinstance(output, type | np.dtype | str) or type(output).__name__ == "dtype"  # PyTorch's


def parse_output_type(output: Any, is_complex: bool) -> np.dtype:
    spelled = isinstance(output, str)
    dtype = np.dtype(output) if isinstance(output, type | np.dtype) else named(str(output))
    if is_complex and dtype.kind != "c" and not spelled:
        warnings.warn("promoting specified output dtype to complex", stacklevel=4)
        return np.promote_types(dtype, np.complex64)
    return dtype
