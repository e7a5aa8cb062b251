"""Transposed convolution and gradients."""

from collections.abc import Sequence
from typing import Unpack

from convjit.api.route import route
from convjit.api.types import Array, ConvOptions, LinearOptions, PerAxis
from convjit.problem import OPERATIONS


def conv_transpose2d(
    x: Array,
    w: Array,
    bias: Array = None,
    *,
    output_size: PerAxis | None = None,
    out: Array = None,
    **options: Unpack[ConvOptions],
) -> Array:
    """The exact adjoint of `conv2d` with the same w and options, then bias and activation.

    Parameters
    ----------
    x : array
        Shaped like the forward convolution's result.
    w : array
        The forward convolution's weights, which is how TensorFlow and PyTorch store transposed filters.
    bias : array, optional
        One number per channel of the result.
    output_size : int or one per axis, optional
        One of the sizes that convolve to x's. The default is ``n * stride`` for SAME, and otherwise the smallest.
    out, **options
        As in `conv2d`. A border mode folds the overhang back in.

    Returns
    -------
    array

    Examples
    --------
    >>> conv_transpose2d([[1.0, 2]], [[1, 10, 100]], stride=(1, 2), padding="SAME")
    array([[  1.,  10., 102.,  20.]])
    """
    return route(OPERATIONS["conv_transpose2d"], (x, w, bias, None, out), {**options, "output_size": output_size})


def conv_transpose1d(
    x: Array,
    w: Array,
    bias: Array = None,
    *,
    output_size: PerAxis | None = None,
    out: Array = None,
    **options: Unpack[ConvOptions],
) -> Array:
    """The exact adjoint of `conv1d`.

    Parameters
    ----------
    x, w, bias, output_size, out, **options
        As in `conv_transpose2d`, with one spatial axis.

    Returns
    -------
    array
    """
    return route(OPERATIONS["conv_transpose1d"], (x, w, bias, None, out), {**options, "output_size": output_size})


def conv_transpose3d(
    x: Array,
    w: Array,
    bias: Array = None,
    *,
    output_size: PerAxis | None = None,
    out: Array = None,
    **options: Unpack[ConvOptions],
) -> Array:
    """The exact adjoint of `conv3d`.

    Parameters
    ----------
    x, w, bias, output_size, out, **options
        As in `conv_transpose2d`, with three spatial axes.

    Returns
    -------
    array
    """
    return route(OPERATIONS["conv_transpose3d"], (x, w, bias, None, out), {**options, "output_size": output_size})


def conv_grad_input(
    dy: Array, w: Array, x_shape: Sequence[int], *, out: Array = None, **options: Unpack[LinearOptions]
) -> Array:
    """The gradient of a convolution with respect to its input.

    Parameters
    ----------
    dy : array
        The gradient with respect to the result.
    w : array
        The weights. A 1-D or 2-D w is a bare kernel; any other has two channel axes.
    x_shape : sequence of int
    out, **options
        As in `conv2d`, without `activation`.

    Returns
    -------
    array
        Of shape `x_shape`.

    Examples
    --------
    >>> conv_grad_input([1.0, 1, 1], [1, 1, 1], (3,), padding="SAME", padding_mode="reflect")
    array([2., 5., 2.])
    """
    return route(OPERATIONS["conv_grad_input"], (dy, w, None, None, out), {**options, "x_shape": x_shape})


def conv_grad_weight(
    x: Array, dy: Array, w_shape: Sequence[int], *, out: Array = None, **options: Unpack[LinearOptions]
) -> Array:
    """The gradient of a convolution with respect to its weights.

    Parameters
    ----------
    x : array
        The input.
    dy : array
        The gradient with respect to the result.
    w_shape : sequence of int
        With one or two entries it is a bare kernel's; any other has two channel axes.
    out, **options
        As in `conv2d`, without `activation`. A non-zero `padding_value` counts.

    Returns
    -------
    array
        Of shape `w_shape`.

    Examples
    --------
    >>> conv_grad_weight([1.0, 2, 3], [1, 1, 1], (3,), padding="SAME")
    array([3., 6., 5.])
    """
    return route(OPERATIONS["conv_grad_weight"], (x, dy, None, None, out), {**options, "w_shape": w_shape})
