"""Forward convolution."""

from typing import Unpack

from convjit.api.route import route
from convjit.api.types import Array, ConvOptions
from convjit.problem import OPERATIONS


def conv2d(
    x: Array, w: Array, bias: Array = None, *, residual: Array = None, out: Array = None, **options: Unpack[ConvOptions]
) -> Array:
    """Cross-correlate images with filters: ``activation(conv(pad(x), w) + bias + residual)``, with no padded copy.

    Parameters
    ----------
    x : array
        NHWC, or NCHW with ``layout="channels_first"``. N may be left out, and a bare image takes a bare kernel.
    w : array
        HWIO, or OIHW with ``layout="channels_first"``. I is the input channels of one group.
    bias : array, optional
        One number per output channel.
    stride, dilation : int or one per axis, default 1
    padding : str, int, or one entry per axis, default "VALID"
        "VALID", "SAME", "SAME_UPPER", "SAME_LOWER", "FULL", "CAUSAL", a number of cells (negative crops), or for each
        axis any of those or ``(before, after)``.
    groups : int, default 1
        How many independent groups the channels are split into.
    padding_mode : str or one per axis, default "zeros"
        "zeros", "constant", "reflect", "symmetric", "replicate" ("edge") or "circular" ("wrap").
    padding_value : number or one per channel, default 0
        What "constant" pads with.
    layout : str, default "channels_last"
        "channels_last" or "channels_first".
    activation : str or tuple, optional
        "relu", "relu6", "leaky_relu", "elu", "gelu", "silu", "sigmoid", "tanh", "hardswish" or "hardsigmoid"; or
        ``("leaky_relu", slope)``, or ``("prelu", slopes)`` with one for each output channel.
    residual : array, optional
        Added before the activation; it has the result's shape.
    precision : str, default "high"
        "highest" (direct sums only), "high" (as accurate, with fewer multiplications) or "fast".
    out : array, optional
        Where to write. It may be a view, or `residual` itself.
    backend : str, default "auto"
        "auto" (where x lives), "cpu", "cuda", "cupy", "numba-cuda" or "numpy".

    Returns
    -------
    array
        In x's layout and on x's device; of x's kind, or NumPy's for a list or a pandas object.

    Examples
    --------
    >>> conv2d([[1.0, 2, 3, 4]], [[1, 1, 1]], padding="SAME", padding_mode="reflect")
    array([[ 5.,  6.,  9., 10.]])
    """
    return route(OPERATIONS["conv2d"], (x, w, bias, residual, out), options)


def conv1d(
    x: Array, w: Array, bias: Array = None, *, residual: Array = None, out: Array = None, **options: Unpack[ConvOptions]
) -> Array:
    """Cross-correlate signals with filters.

    Parameters
    ----------
    x, w : array
        NWC and WIO, or NCW and OIW with ``layout="channels_first"``, or a bare signal and a bare kernel.
    bias, residual, out, **options
        As in `conv2d`. `padding` may also be a bare ``(before, after)``.

    Returns
    -------
    array

    Examples
    --------
    >>> conv1d([1.0, 2, 3, 4], [1, 10], padding="CAUSAL")
    array([10., 21., 32., 43.])
    """
    return route(OPERATIONS["conv1d"], (x, w, bias, residual, out), options)


def conv3d(
    x: Array, w: Array, bias: Array = None, *, residual: Array = None, out: Array = None, **options: Unpack[ConvOptions]
) -> Array:
    """Cross-correlate volumes with filters.

    Parameters
    ----------
    x, w : array
        NDHWC and DHWIO, or NCDHW and OIDHW with ``layout="channels_first"``, or a bare volume and a bare kernel.
    bias, residual, out, **options
        As in `conv2d`. Per-axis options run (D, H, W).

    Returns
    -------
    array
    """
    return route(OPERATIONS["conv3d"], (x, w, bias, residual, out), options)
