"""Questions about sizes and padding, answered without data."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Unpack

import numpy as np

from convjit.api.types import ConvOptions, PaddingArgument, PerAxis, WindowOptions
from convjit.geometry.analysis import read_counts, widen_field
from convjit.problem import OPERATIONS, Spec
from convjit.problem.convolution import Layer, check_layer
from convjit.problem.dtypes import FLOAT32
from convjit.problem.options import parse_shape
from convjit.problem.queries import stack_axes, window_axes


class ReceptiveField(NamedTuple):
    """What the outputs of one layer see of the first layer's input: numbers, or one per axis."""

    field: Any  #: how many input cells wide an output's view is
    jump: Any  #: the input cells between the views of neighbouring outputs
    offset: Any  #: the centre of the first output's view, where 0 is the first input cell
    size: Any  #: the layer's output size, or None without an input size


def output_shape(x_shape: Sequence[int], w_shape: Sequence[int], **options: Unpack[ConvOptions]) -> tuple[int, ...]:
    """The shape of a convolution's result.

    Parameters
    ----------
    x_shape, w_shape : sequence of int
        A `w_shape` with one or two entries is a bare kernel's; any other has two channel axes.
    **options
        As in `conv2d`.

    Returns
    -------
    tuple of int

    Examples
    --------
    >>> output_shape((1, 5, 5, 3), (3, 3, 3, 7), stride=2, padding="SAME")
    (1, 3, 3, 7)
    """
    x_shape, w_shape = parse_shape("x_shape", x_shape), parse_shape("w_shape", w_shape)
    layer = Layer.parse(None, "x_shape", x_shape, w_shape, OPERATIONS["Conv"].complete(options))
    shape = layer.forward(x_shape)[1]
    check_layer(Spec.dense(w_shape, FLOAT32), None, layer.options)
    return shape


def resolve_padding(
    size: PerAxis, kernel: PerAxis, *, padding: PaddingArgument, stride: PerAxis = 1, dilation: PerAxis = 1
) -> tuple[tuple[int, int], ...]:
    """The cells that `padding` puts before and after each axis.

    Parameters
    ----------
    size, kernel : int or one per axis
        The spatial sizes of the input and the kernel.
    padding, stride, dilation
        As in `conv2d`.

    Returns
    -------
    tuple of (before, after)

    Examples
    --------
    >>> resolve_padding((224, 225), 3, padding="SAME", stride=2)
    ((0, 1), (1, 1))
    """
    axes = window_axes(size, kernel, {"padding": padding, "stride": stride, "dilation": dilation})
    return tuple((axis.before, axis.after) for axis in axes)


def coverage(size: PerAxis, kernel: PerAxis, **options: Unpack[WindowOptions]) -> np.ndarray:
    """How many times a convolution reads each input pixel.

    Parameters
    ----------
    size, kernel : int or one per axis
    **options
        `stride`, `padding`, `dilation` and `padding_mode`, as in `conv2d`. A read of a padded cell counts for the
        pixel that it copies.

    Returns
    -------
    numpy.ndarray
        Of shape `size`.

    Examples
    --------
    >>> coverage(5, 3, padding="SAME")
    array([2, 3, 3, 3, 2])
    """
    return read_counts(window_axes(size, kernel, options))


def receptive_field(layers: Sequence[Mapping[str, Any]], input_size: PerAxis | None = None) -> list[ReceptiveField]:
    """The receptive field after each layer of a stack.

    Parameters
    ----------
    layers : sequence of dict
        Each has `kernel`, and may have `stride`, `dilation` and `padding`, as in `conv2d`.
    input_size : int or one per axis, optional
        Without it, SAME padding is resolved for a size that the strides divide.

    Returns
    -------
    list of ReceptiveField
        Named tuples of `field`, `jump`, `offset` and `size`: numbers, or tuples if any argument is given per axis.

    Examples
    --------
    >>> receptive_field([{"kernel": 3, "stride": 2, "padding": 1}, {"kernel": 3}], 32)[-1]
    ReceptiveField(field=7, jump=2, offset=2.0, size=14)
    """
    stack, per_axis = stack_axes(layers, input_size)
    states = [(1, 1, 0.0)] * 3
    fields = []
    for axes in stack:
        states = [widen_field(*state, axis) for state, axis in zip(states, axes, strict=False)]
        columns = [*zip(*states, strict=True), tuple(axis.outputs for axis in axes)]
        field = ReceptiveField(*(column if per_axis else column[0] for column in columns))
        fields.append(field._replace(size=None) if input_size is None else field)
    return fields
