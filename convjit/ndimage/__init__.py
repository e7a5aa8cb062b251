"""The filters of `scipy.ndimage`, with its arguments, modes and types, for every kind of array that convjit takes.

An integer result is rounded once and saturates. `docs/scipy.md` lists the other differences.

Examples
--------
>>> from convjit import ndimage
>>> ndimage.maximum_filter([1, 5, 2, 0, 0], size=3)
array([5, 5, 5, 2, 0])
"""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from convjit import xarray
from convjit.api.kinds import astype, dtype_of, take
from convjit.api.types import Array, Modes, PerAxis
from convjit.arrays import device
from convjit.ndimage import designs
from convjit.ndimage.running import apply
from convjit.problem.dtypes import FLOAT32, FLOAT64

__all__ = [
    "convolve",
    "convolve1d",
    "correlate",
    "correlate1d",
    "gaussian_filter",
    "gaussian_filter1d",
    "gaussian_gradient_magnitude",
    "gaussian_laplace",
    "laplace",
    "maximum_filter",
    "maximum_filter1d",
    "minimum_filter",
    "minimum_filter1d",
    "prewitt",
    "sobel",
    "uniform_filter",
    "uniform_filter1d",
]

Axis = int | str  # a DataArray's may be named
Axes = Axis | Sequence[Axis] | None
Sigma = float | Sequence[float]


def correlate(
    input: Array,
    weights: Array,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    origin: PerAxis = 0,
    *,
    axes: Axes = None,
) -> Array:
    """Correlate with a kernel that is longer than one cell on up to three axes. Complex weights are conjugated."""
    return _correlate(input, weights, output, mode, cval, origin, axes, flip=False)


def convolve(
    input: Array,
    weights: Array,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    origin: PerAxis = 0,
    *,
    axes: Axes = None,
) -> Array:
    """Convolve with a kernel that is longer than one cell on up to three axes."""
    return _correlate(input, weights, output, mode, cval, origin, axes, flip=True)


def correlate1d(
    input: Array,
    weights: Array,
    axis: Axis = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
) -> Array:
    """Correlate along one axis. Complex weights are conjugated."""
    weights, _ = _weights(weights, input, axis, conjugate=True)
    return apply(designs.weighted1d, input, output, cval, axis, weights.shape, mode, origin, False, kernel=weights)


def convolve1d(
    input: Array,
    weights: Array,
    axis: Axis = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
) -> Array:
    """Convolve along one axis."""
    weights, _ = _weights(weights, input, axis, conjugate=False)
    return apply(designs.weighted1d, input, output, cval, axis, weights.shape, mode, origin, True, kernel=weights)


def gaussian_filter(
    input: Array,
    sigma: Sigma,
    order: PerAxis = 0,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    truncate: float = 4.0,
    *,
    radius: PerAxis | None = None,
    axes: Axes = None,
) -> Array:
    """Smooth with a Gaussian, or with its derivative of the given `order` along each axis."""
    return apply(designs.gaussian, input, output, cval, axes, sigma, order, mode, truncate, radius)


def gaussian_filter1d(
    input: Array,
    sigma: float,
    axis: Axis = -1,
    order: int = 0,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | None = None,
) -> Array:
    """`gaussian_filter` along one axis."""
    return apply(designs.gaussian1d, input, output, cval, axis, sigma, order, mode, truncate, radius)


def uniform_filter(
    input: Array,
    size: PerAxis = 3,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    origin: PerAxis = 0,
    *,
    axes: Axes = None,
) -> Array:
    """The mean of a box around each cell."""
    return apply(designs.box, input, output, cval, axes, "average", size, mode, origin)


def uniform_filter1d(
    input: Array,
    size: int,
    axis: Axis = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
) -> Array:
    """`uniform_filter` along one axis."""
    return apply(designs.box1d, input, output, cval, axis, "average", size, mode, origin)


def minimum_filter(
    input: Array,
    size: PerAxis | None = None,
    footprint: Array = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    origin: PerAxis = 0,
    *,
    axes: Axes = None,
) -> Array:
    """The minimum of a box around each cell, or of the cells under a flat footprint. NaN passes through."""
    return _select("minimum", input, size, footprint, output, mode, cval, origin, axes)


def minimum_filter1d(
    input: Array,
    size: int,
    axis: Axis = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
) -> Array:
    """`minimum_filter` along one axis."""
    return apply(designs.box1d, input, output, cval, axis, "minimum", size, mode, origin)


def maximum_filter(
    input: Array,
    size: PerAxis | None = None,
    footprint: Array = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    origin: PerAxis = 0,
    *,
    axes: Axes = None,
) -> Array:
    """The maximum of a box around each cell, or of the cells under a flat footprint. NaN passes through."""
    return _select("maximum", input, size, footprint, output, mode, cval, origin, axes)


def maximum_filter1d(
    input: Array,
    size: int,
    axis: Axis = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
) -> Array:
    """`maximum_filter` along one axis."""
    return apply(designs.box1d, input, output, cval, axis, "maximum", size, mode, origin)


def sobel(input: Array, axis: Axis = -1, output: Any = None, mode: Modes = "reflect", cval: complex = 0.0) -> Array:
    """The difference [-1, 0, 1] along `axis`, smoothed by [1, 2, 1] along every other."""
    return apply(designs.edges, input, output, cval, axis, 2, mode)


def prewitt(input: Array, axis: Axis = -1, output: Any = None, mode: Modes = "reflect", cval: complex = 0.0) -> Array:
    """The difference [-1, 0, 1] along `axis`, smoothed by [1, 1, 1] along every other."""
    return apply(designs.edges, input, output, cval, axis, 1, mode)


def laplace(
    input: Array, output: Any = None, mode: Modes = "reflect", cval: complex = 0.0, *, axes: Axes = None
) -> Array:
    """The sum of the second differences along `axes`."""
    return apply(designs.laplace, input, output, cval, axes, mode)


def gaussian_laplace(
    input: Array,
    sigma: Sigma,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    *,
    axes: Axes = None,
    truncate: float = 4.0,
    radius: PerAxis | None = None,
) -> Array:
    """The sum of the second derivatives of a Gaussian along `axes`."""
    return apply(designs.gaussian_laplace, input, output, cval, axes, sigma, mode, truncate, radius)


def gaussian_gradient_magnitude(
    input: Array,
    sigma: Sigma,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    *,
    axes: Axes = None,
    truncate: float = 4.0,
    radius: PerAxis | None = None,
) -> Array:
    """The length of the gradient along `axes`, by the derivatives of a Gaussian."""
    return apply(designs.gaussian_gradient_magnitude, input, output, cval, axes, sigma, mode, truncate, radius)


def _weights(weights: Array, input: Array, axes: Any, conjugate: bool) -> tuple[Array, Any]:
    """Weights in floating point, as SciPy takes them whatever their type, and the axes that they lie along."""
    if type(weights) is np.ndarray and weights.dtype is FLOAT64:
        return weights, axes
    weights, axes = xarray.lay_kernel(weights, "weights", input, axes)
    weights = take(weights, "weights")
    dtype = dtype_of(weights)
    if dtype.kind != "c":
        return weights if dtype == FLOAT32 else astype(weights, FLOAT64), axes
    weights = astype(weights, np.dtype("complex128"))
    return weights.conj() if conjugate else weights, axes


def _correlate(
    input: Array, weights: Array, output: Any, mode: Any, cval: Any, origin: Any, axes: Any, flip: bool
) -> Array:
    weights, axes = _weights(weights, input, axes, conjugate=not flip)
    zeros = weights.size - int(np.count_nonzero(weights)) if type(weights) is np.ndarray else None
    return apply(designs.weighted, input, output, cval, axes, weights.shape, mode, origin, flip, zeros, kernel=weights)


def _select(
    reduction: str, input: Array, size: Any, footprint: Array, output: Any, mode: Any, cval: Any, origin: Any, axes: Any
) -> Array:
    if footprint is not None:
        if size is not None:
            warnings.warn("ignoring size because footprint is set", UserWarning, stacklevel=3)
        footprint, axes = xarray.lay_kernel(footprint, "footprint", input, axes)
        cells = device.as_host_input(footprint, "footprint").astype(bool, copy=False)
        count, size = np.count_nonzero(cells), cells.shape
        if not count:
            raise ValueError("All-zero footprint is not supported.")
        if count < cells.size:
            kernel = cells.astype(FLOAT64)
            return apply(designs.footprint, input, output, cval, axes, reduction, size, mode, origin, kernel=kernel)
    elif size is None:
        raise RuntimeError("no footprint provided: give a size or a footprint.")
    return apply(designs.box, input, output, cval, axes, reduction, size, mode, origin)
