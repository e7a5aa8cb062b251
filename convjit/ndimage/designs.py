"""Each of SciPy's filters as windows along axes. Every function takes the input's number of axes first."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial.hermite_e import hermeval

from convjit.ndimage.arguments import parse_axes, parse_axis, parse_mode, parse_number, parse_origin, per_axis
from convjit.problem import Reduction
from convjit.problem.options import LARGEST_OPTION


class Line(NamedTuple):
    """A window along one axis."""

    axis: int
    padding: tuple[int, int]
    mode: str
    taps: np.ndarray | None = None  # for a factor of a separable kernel

    @property
    def size(self) -> int:
        return sum(self.padding) + 1


class Design(NamedTuple):
    """The sum of `terms`, each a window along some axes."""

    terms: Sequence[Sequence[Line]]
    reduction: Reduction = Reduction.MULTIPLY
    kernel_index: tuple[Any, ...] | None = None  # what picks the lines' axes from a kernel that the caller gives
    flip: bool = False
    zero_taps: int | None = 0  # how many there are to skip, or None if they cannot be counted
    magnitude: bool = False  # the result is the root of the sum of the terms' squares
    differentiates: bool = False  # its taps sum to zero, so it cannot leave out masked cells


def weighted(
    ndim: int, axes: Any, shape: tuple[int, ...], mode: Any, origin: Any, flip: bool, zeros: int | None
) -> Design:
    lines, index = _under_kernel("weights", ndim, axes, shape, mode, origin, flip)
    return Design([lines], kernel_index=index, flip=flip, zero_taps=zeros)


def weighted1d(ndim: int, axis: Any, shape: tuple[int, ...], mode: Any, origin: Any, flip: bool) -> Design:
    if len(shape) != 1 or not shape[0]:
        raise RuntimeError(f"no filter weights given: they must be 1-D and not empty, but have shape {shape}.")
    line = Line(parse_axis(axis, ndim), parse_origin(origin, shape[0], flip), parse_mode(mode))
    return Design([[line]], kernel_index=(), flip=flip)


def box(ndim: int, axes: Any, reduction: str, size: Any, mode: Any, origin: Any) -> Design:
    axes = parse_axes(axes, ndim)
    sizes, modes, origins = _each_axis(len(axes), size=size, mode=mode, origin=origin)
    lines = [
        Line(axis, parse_origin(origin, int(size)), parse_mode(mode))
        for axis, size, mode, origin in zip(axes, sizes, modes, origins, strict=True)
        if parse_number("size", size) > 1
    ]
    return Design([lines], Reduction(reduction))


def box1d(ndim: int, axis: Any, reduction: str, size: Any, mode: Any, origin: Any) -> Design:
    axis = parse_axis(axis, ndim)
    if operator.index(size) < 1:
        raise RuntimeError(f"incorrect filter size: it must be at least 1, not {size}.")
    return Design([[Line(axis, parse_origin(origin, size), parse_mode(mode))]], Reduction(reduction))


def footprint(ndim: int, axes: Any, reduction: str, shape: tuple[int, ...], mode: Any, origin: Any) -> Design:
    lines, index = _under_kernel("footprint", ndim, axes, shape, mode, origin, flip=False)
    return Design([lines], Reduction(reduction), index, zero_taps=None)


def gaussian(
    ndim: int, axes: Any, sigma: Any, order: Any, mode: Any, truncate: float = 4.0, radius: Any = None
) -> Design:
    axes = parse_axes(axes, ndim)
    sigmas, orders, modes, radii = _each_axis(len(axes), sigma=sigma, order=order, mode=mode, radius=radius)
    lines = [
        _centred(axis, _gaussian_taps(sigma, order, truncate, radius), mode)
        for axis, sigma, order, mode, radius in zip(axes, sigmas, orders, modes, radii, strict=True)
        if parse_number("sigma", sigma) > 1e-15
    ]
    return Design([lines], differentiates=any(orders))


def gaussian1d(ndim: int, axis: Any, sigma: Any, order: Any, mode: Any, truncate: float, radius: Any) -> Design:
    line = _centred(parse_axis(axis, ndim), _gaussian_taps(sigma, order, truncate, radius), mode)
    return Design([[line]], differentiates=bool(order))


def gaussian_laplace(ndim: int, axes: Any, sigma: Any, mode: Any, truncate: float, radius: Any) -> Design:
    axes = parse_axes(axes, ndim)
    sigmas = _by_axis("sigma", sigma, axes, ndim)
    return _gaussian_derivatives(
        ndim, axes, 2, tuple(sigmas.get(axis, 0) for axis in range(ndim)), mode, truncate, radius
    )


def gaussian_gradient_magnitude(ndim: int, axes: Any, sigma: Any, mode: Any, truncate: float, radius: Any) -> Design:
    axes = parse_axes(axes, ndim)
    return _gaussian_derivatives(ndim, axes, 1, sigma, mode, truncate, radius)._replace(magnitude=bool(axes))


def edges(ndim: int, axis: Any, middle_tap: int, mode: Any) -> Design:
    axis, modes = parse_axis(axis, ndim), per_axis("mode", mode, ndim)
    across = [_centred(other, [1, middle_tap, 1], modes[other]) for other in range(ndim) if other != axis]
    return Design([[_centred(axis, [-1, 0, 1], modes[axis]), *across]], differentiates=True)


def laplace(ndim: int, axes: Any, mode: Any) -> Design:
    axes = parse_axes(axes, ndim)
    modes = per_axis("mode", mode, len(axes))
    terms = [[_centred(axis, [1, -2, 1], mode)] for axis, mode in zip(axes, modes, strict=True)]
    return Design(terms or [[]], differentiates=True)


def _gaussian_derivatives(ndim: int, axes: Sequence[int], order: int, sigma: Any, mode: Any, *extent: Any) -> Design:
    """As in SciPy, each of `axes` has a term, which smooths along all the input's axes under that axis's mode."""
    terms = [
        gaussian(ndim, None, sigma, tuple(order * (other == axis) for other in range(ndim)), mode, *extent).terms[0]
        for axis, mode in zip(axes, per_axis("mode", mode, len(axes)), strict=True)
    ]
    return Design(terms or [[]], differentiates=True)


def _gaussian_taps(sigma: float, order: int, truncate: float, radius: Any) -> np.ndarray:
    """What correlates to a derivative of a Gaussian: a Hermite polynomial times the sampled, normalised bell."""
    if not parse_number("sigma", sigma):
        raise ZeroDivisionError("sigma must not be 0 along one axis; gaussian_filter skips such an axis.")
    radius = int(parse_number("truncate", truncate) * float(sigma) + 0.5) if radius is None else radius
    if not isinstance(radius, int) or not 0 <= radius <= LARGEST_OPTION:
        raise ValueError(f"Radius must be a nonnegative integer, at most {LARGEST_OPTION:,}, not {radius!r}.")
    if operator.index(order) < 0:
        raise ValueError(f"order must be non-negative, not {order}.")
    positions = np.arange(-radius, radius + 1) * (1 / sigma)
    with np.errstate(under="ignore"):
        bell = np.exp(-(positions**2) / 2)
        return hermeval(positions, [0] * order + [sigma**-order]) * bell / bell.sum()


def _centred(axis: int, taps: Any, mode: Any) -> Line:
    return Line(axis, parse_origin(0, len(taps)), parse_mode(mode), np.array(taps, float))


def _each_axis(count: int, **arguments: Any) -> list[tuple[Any, ...]]:
    return [per_axis(name, value, count) for name, value in arguments.items()]


def _by_axis(name: str, value: Any, axes: Sequence[int], ndim: int) -> dict[int, Any]:
    """For the arguments that SciPy reads in the order of `axes` only if that leaves an axis out."""
    return dict(zip(axes if len(axes) < ndim else range(ndim), per_axis(name, value, len(axes)), strict=True))


def _under_kernel(
    name: str, ndim: int, axes: Any, shape: tuple[int, ...], mode: Any, origin: Any, flip: bool
) -> tuple[list[Line], tuple[Any, ...]]:
    """The lines of a kernel's axes that are longer than one cell, and the index that leaves just those."""
    axes = parse_axes(axes, ndim)
    if len(shape) != len(axes) or 0 in shape:
        raise RuntimeError(
            f"{name}.ndim ({len(shape)}) must match len(axes) ({len(axes)}), with no axis empty; its shape is {shape}."
        )
    # In SciPy a kernel's axes lie along the sorted ones.
    origins = _by_axis("origin", origin, axes, ndim)
    lines = [
        Line(axis, parse_origin(origins[axis], size, flip), parse_mode(mode))
        for axis, size in zip(sorted(axes), shape, strict=True)
    ]
    long = [line for line in lines if line.size > 1] or lines[:1] or [Line(0, (0, 0), "constant")]
    if len(long) > 3:
        raise ValueError(
            f"{name} of shape {shape} is longer than one cell on {len(long)} axes; convjit takes at most three. "
            "Only separable filters, such as a Gaussian or a box, may have more."
        )
    index = tuple(slice(None) if line in long else 0 for line in lines) or (None,)
    return long, index if len(long) != len(lines) else ()
