"""Convolution and correlation of two arrays. The dispatcher chooses between direct sums and an FFT."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from convjit import xarray
from convjit.api.kinds import astype, beside, dtype_of, give, namespace, shape_of, take
from convjit.api.route import route
from convjit.api.types import Array
from convjit.arrays import device
from convjit.signal.overlap import Style, plan_overlap

_CONVOLVE, _CORRELATE, _SPECTRAL = Style(), Style(correlates=True), Style(spectral=True)
_CORRELATE2D = Style(correlates=True, as_correlate2d=True)
_BORDERS = {
    **dict.fromkeys(("fill", "pad"), "constant"),
    **dict.fromkeys(("wrap", "circular"), "circular"),
    **dict.fromkeys(("symm", "symmetric"), "symmetric"),
}


def convolve(in1: Array, in2: Array, mode: str = "full", method: str = "auto") -> Array:
    """Convolve two arrays of the same rank. With ``method="direct"``, each output is as accurate as its own sum."""
    return _combine(_CONVOLVE, in1, in2, mode, method)


def correlate(in1: Array, in2: Array, mode: str = "full", method: str = "auto") -> Array:
    """Cross-correlate two arrays of the same rank. in2 is conjugated."""
    return _combine(_CORRELATE, in1, in2, mode, method)


def fftconvolve(in1: Array, in2: Array, mode: str = "full", axes: int | str | Sequence[Any] | None = None) -> Array:
    """Convolve along `axes`, in floating point. Along the other axes, the arrays are broadcast."""
    return _combine(_SPECTRAL, in1, in2, mode, "fft", axes if axes is None else xarray.number_axes(axes, in1))


def oaconvolve(in1: Array, in2: Array, mode: str = "full", axes: int | str | Sequence[Any] | None = None) -> Array:
    """The same as `fftconvolve`, which cuts a long array into blocks by itself."""
    return fftconvolve(in1, in2, mode, axes)


def convolve2d(in1: Array, in2: Array, mode: str = "full", boundary: str = "fill", fillvalue: complex = 0) -> Array:
    """Convolve two images, where `boundary` says what lies around in1."""
    return _combine_images(_CONVOLVE, in1, in2, mode, boundary, fillvalue)


def correlate2d(in1: Array, in2: Array, mode: str = "full", boundary: str = "fill", fillvalue: complex = 0) -> Array:
    """Cross-correlate two images, where `boundary` says what lies around in1. in2 is conjugated."""
    return _combine_images(_CORRELATE2D, in1, in2, mode, boundary, fillvalue)


def _combine_images(style: Style, in1: Array, in2: Array, mode: str, boundary: Any, fillvalue: Any) -> Array:
    first, second = _take_both(in1, in2)
    if not len(first.shape) == len(second.shape) == 2:
        raise ValueError(f"in1 and in2 must both be 2-D arrays, not {(*first.shape,)} and {(*second.shape,)}.")
    border = _BORDERS.get(boundary.lower()) if isinstance(boundary, str) else None
    if border is None:
        raise ValueError(f"boundary={boundary!r} is unknown: acceptable boundary flags are 'fill', 'wrap' and 'symm'.")
    fill = 0
    if border == "constant" and not (type(fillvalue) is int and fillvalue == 0):
        fill = _parse_fill(fillvalue, np.result_type(dtype_of(first), dtype_of(second)))
    border = "zeros" if border == "constant" and not fill else border
    return give(_combine(style, first, second, mode, "direct", None, border, fill), in1)


def _take_both(in1: Array, in2: Array) -> tuple[Array, Array]:
    return take(in1, "in1"), take(xarray.lay_kernel(in2, "in2", in1, None)[0], "in2")


def _parse_fill(fillvalue: Any, dtype: np.dtype) -> Any:
    cells = device.as_host_input(fillvalue, "fillvalue")
    if cells.size != 1:
        raise ValueError(f"`fillvalue` must be scalar or an array with one element, not of shape {cells.shape}.")
    with np.errstate(all="ignore"):
        cast = (cells if dtype.kind == "c" else cells.real).astype(dtype).item()
    if cells.dtype.kind == "c" != dtype.kind or (dtype.kind in "iu" and not abs(cast - cells.item()) < 1):
        raise ValueError(f"could not cast `fillvalue` directly to the output type: {fillvalue!r} is no {dtype}.")
    return cast


def _combine(
    style: Style, in1: Array, in2: Array, mode: str, method: str, axes: Any = None, border: str = "zeros", fill: Any = 0
) -> Array:
    if type(in1) is type(in2) is np.ndarray and in1.size and in2.size and in1.ndim == in2.ndim:
        overlap = plan_overlap(style, in1.shape, in2.shape, in1.dtype, in2.dtype, mode, method, axes, border, fill)
        if overlap.is_direct:
            return route(overlap.operation, (in1, in2, None, None, None), overlap.options, None, overlap.options_key)
    first, second = _take_both(in1, in2)
    ndim = len(first.shape)
    if ndim != len(second.shape):
        raise ValueError(f"in1 and in2 should have the same dimensionality, not {ndim} and {len(second.shape)} axes.")
    if 0 in first.shape or 0 in second.shape:
        if not style.spectral:
            raise ValueError(f"in1 and in2 cannot be empty, as {(*first.shape,)} or {(*second.shape,)} is.")
        return beside(np.empty(0), first)
    types = dtype_of(first), dtype_of(second)
    overlap = plan_overlap(style, shape_of(first), shape_of(second), *types, mode, method, axes, border, fill)
    if overlap.conjugates is not None:
        first, second = (first, second.conj()) if overlap.conjugates else (first.conj(), second)
    x, kernel = first, second
    if overlap.swaps:
        x, kernel = second, first
        if style.correlates:
            x = namespace(x).flip(x, tuple(range(ndim)))
        x = beside(x, kernel)
    if overlap.crop is not None:
        x = x[overlap.crop]
    if overlap.spread is not None:
        x = namespace(x).broadcast_to(x, overlap.spread)
    if overlap.kernel_index is not None:
        kernel = kernel[overlap.kernel_index]
    operands = astype(x, overlap.x_type), astype(kernel, overlap.kernel_type), None, None, None
    result = route(overlap.operation, operands, overlap.options, None, overlap.options_key)
    if len(result.shape) > ndim:
        result = result[(slice(None),) * ndim + (0,)]
    return give(result if overlap.computed_type == overlap.result_type else astype(result, overlap.result_type), in1)
