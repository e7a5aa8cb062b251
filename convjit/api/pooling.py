"""Pooling and padding."""

from collections.abc import Sequence
from typing import Any, Unpack

from convjit.api.route import route
from convjit.api.types import Array, PadOptions, PerAxis, PoolOptions
from convjit.problem import OPERATIONS


def max_pool2d(x: Array, window: PerAxis, *, out: Array = None, **options: Unpack[PoolOptions]) -> Array:
    """The maximum of each window. NaN passes through.

    Parameters
    ----------
    x : array
        NHWC, or NCHW with ``layout="channels_first"``. N may be left out, and so may both N and C.
    window : int or one per axis
    stride : int or one per axis, optional
        The default is the window.
    padding_mode : str or one per axis, optional
        By default padded cells are ignored, and a window with no cell gives -inf, or the lowest integer.
    ceil_mode : bool
        Keep a last, partial window, as PyTorch does. Its overhang never counts.
    nan_policy : "propagate" or "omit"
        With "omit", NaN cells do not count, and a window with no cell gives NaN. The masked cells of a masked array
        are always omitted.
    padding, dilation, padding_value, layout, out, backend
        As in `conv2d`.

    Returns
    -------
    array
        Of x's type.

    Examples
    --------
    >>> max_pool2d([[-1, -2, -3], [-4, -5, -6]], 2, padding="SAME")
    array([[-1, -3]])
    """
    return _pool("max_pool2d", x, window, out, options)


def max_pool1d(x: Array, window: PerAxis, *, out: Array = None, **options: Unpack[PoolOptions]) -> Array:
    """The maximum of each window of a signal.

    Parameters
    ----------
    x, window, out, **options
        As in `max_pool2d`, with one spatial axis.

    Returns
    -------
    array
    """
    return _pool("max_pool1d", x, window, out, options)


def max_pool3d(x: Array, window: PerAxis, *, out: Array = None, **options: Unpack[PoolOptions]) -> Array:
    """The maximum of each window of a volume.

    Parameters
    ----------
    x, window, out, **options
        As in `max_pool2d`, with three spatial axes.

    Returns
    -------
    array
    """
    return _pool("max_pool3d", x, window, out, options)


def min_pool2d(x: Array, window: PerAxis, *, out: Array = None, **options: Unpack[PoolOptions]) -> Array:
    """The minimum of each window. NaN passes through.

    Parameters
    ----------
    x, window, out, **options
        As in `max_pool2d`. A window with no cell gives inf, or the highest integer.

    Returns
    -------
    array
    """
    return _pool("min_pool2d", x, window, out, options)


def min_pool1d(x: Array, window: PerAxis, *, out: Array = None, **options: Unpack[PoolOptions]) -> Array:
    """The minimum of each window of a signal.

    Parameters
    ----------
    x, window, out, **options
        As in `min_pool2d`, with one spatial axis.

    Returns
    -------
    array
    """
    return _pool("min_pool1d", x, window, out, options)


def min_pool3d(x: Array, window: PerAxis, *, out: Array = None, **options: Unpack[PoolOptions]) -> Array:
    """The minimum of each window of a volume.

    Parameters
    ----------
    x, window, out, **options
        As in `min_pool2d`, with three spatial axes.

    Returns
    -------
    array
    """
    return _pool("min_pool3d", x, window, out, options)


def avg_pool2d(x: Array, window: PerAxis, *, out: Array = None, **options: Unpack[PoolOptions]) -> Array:
    """The mean of each window.

    Parameters
    ----------
    x, window, out, **options
        As in `max_pool2d`. By default padded cells do not count, as in TensorFlow, and a window with no cell gives
        NaN. PyTorch's average is ``padding_mode="zeros"``.

    Returns
    -------
    array
        Of x's type, or float32 for integers.

    Examples
    --------
    >>> avg_pool2d([[2.0, 4, 9]], (1, 2), padding="SAME")
    array([[3., 9.]])
    """
    return _pool("avg_pool2d", x, window, out, options)


def avg_pool1d(x: Array, window: PerAxis, *, out: Array = None, **options: Unpack[PoolOptions]) -> Array:
    """The mean of each window of a signal.

    Parameters
    ----------
    x, window, out, **options
        As in `avg_pool2d`, with one spatial axis.

    Returns
    -------
    array
    """
    return _pool("avg_pool1d", x, window, out, options)


def avg_pool3d(x: Array, window: PerAxis, *, out: Array = None, **options: Unpack[PoolOptions]) -> Array:
    """The mean of each window of a volume.

    Parameters
    ----------
    x, window, out, **options
        As in `avg_pool2d`, with three spatial axes.

    Returns
    -------
    array
    """
    return _pool("avg_pool3d", x, window, out, options)


def pad(x: Array, padding: int | Sequence[int | Sequence[int]], **options: Unpack[PadOptions]) -> Array:
    """A padded copy of x, at any width.

    Parameters
    ----------
    x : array
        With a batch and channels, with channels only, or bare.
    padding : int, or one entry per spatial axis
        Each entry is a number or ``(before, after)``; a negative number crops. An int means two axes.
    padding_mode, padding_value, layout, backend
        As in `conv2d`.

    Returns
    -------
    array

    Examples
    --------
    >>> pad([1, 2, 3], [(2, 1)], padding_mode="reflect")
    array([3, 2, 1, 2, 3, 2])
    """
    return route(OPERATIONS["pad"], (x, None, None, None, None), {**options, "padding": padding})


def _pool(name: str, x: Array, window: PerAxis, out: Array, options: Any) -> Array:
    """It adds to `options`, which is quicker than a copy."""
    options["window"] = window
    return route(OPERATIONS[name], (x, None, None, None, out), options)
