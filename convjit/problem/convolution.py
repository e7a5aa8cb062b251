"""Convolution, its transpose and its gradients: one layer, described once, and written in three directions."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from convjit.geometry import Axis, most_reads, smallest_input
from convjit.problem.activations import parse_activation
from convjit.problem.dtypes import (
    COMPLEX128,
    INT64,
    INTEGERS,
    Types,
    check_activation,
    check_dtype,
    for_length,
    magnitude,
    may_wrap,
    product_types,
)
from convjit.problem.layout import Layout, result_spec
from convjit.problem.model import BIAS, FIRST, OUT, RESIDUAL, SECOND, Call, Direction, Problem, Sliding, Spec, View
from convjit.problem.options import (
    PRECISIONS,
    Options,
    is_sequence,
    parse_int,
    parse_layout,
    parse_name,
    parse_per_axis,
    parse_shape,
    plain,
)
from convjit.problem.window import Window, parse_padding_value, three_axes

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Layer:
    """What the weights' shape and the options say, before any input's size is known."""

    layout: Layout
    w_shape: Shape
    kernel: Shape
    inputs: int
    outputs: int
    groups: int
    window: Window
    options: Options

    @classmethod
    def parse(cls, rank: int | None, name: str, shape: Shape, w_shape: Shape, options: Options) -> "Layer":
        """`name` and `shape` are those of the array that meets the weights: x, or dy."""
        layout = _parse_layout(rank, name, shape, w_shape, options["layout"])
        kernel, group_inputs, outputs = layout.weight_sizes(w_shape)
        groups = parse_int("groups", options["groups"])
        if 0 in w_shape:
            raise ValueError(f"w has shape {w_shape}; every axis needs at least one entry.")
        window = Window.parse(options, layout.rank, layout.channels_last)
        return cls(layout, w_shape, kernel, group_inputs * groups, outputs, groups, window, options)

    def forward(self, x_shape: Shape) -> tuple[tuple[Axis, ...], Shape]:
        """The axes over an input of this shape, and the output's shape."""
        self.check_channels(x_shape)
        axes = self.window.over(self.layout.size(x_shape), self.kernel)
        return axes, self.layout.reshaped(x_shape, [axis.outputs for axis in axes], self.outputs)

    def check_channels(self, x_shape: Shape) -> None:
        channels = self.layout.channels(x_shape)
        if channels != self.inputs or self.outputs % self.groups:
            raise ValueError(self._channel_mismatch(x_shape, channels))

    def axes_between(self, x_shape: Shape, dy_shape: Shape) -> tuple[Axis, ...]:
        axes, y_shape = self.forward(x_shape)
        if dy_shape != y_shape:
            raise ValueError(f"dy has shape {dy_shape}, but x {x_shape} and w {self.w_shape} give {y_shape}.")
        return axes

    def problem(self, x: View, w: Spec, y: View, axes: Sequence[Axis], types: Types, **fields: Any) -> Problem:
        w_slot = OUT if fields.get("direction") is Direction.WEIGHT_GRADIENT else SECOND
        if fields.get("direction") is Direction.INPUT_GRADIENT:  # which ignores the constant, so any number will do
            parse_padding_value(self.options["padding_value"], self.window.mode, self.inputs, COMPLEX128)
        else:
            value = self.options["padding_value"]
            fields["padding_value"] = parse_padding_value(value, self.window.mode, self.inputs, x.dtype)
        return Problem(
            x,
            y,
            three_axes(axes),
            self.groups,
            types.sum,
            types.operand,
            w=self.layout.weight_view(w_slot, w, self.groups),
            precision=parse_name("precision", self.options["precision"], PRECISIONS),
            unwraps=types.unwraps,
            **fields,
        )

    def call(self, result: Spec, problem: Problem) -> Call:
        layout, axes = self.layout, problem.axes[-self.layout.rank :]
        spatial_axes, value = (*layout.spatial_axes,), problem.padding_value
        sliding = Sliding(spatial_axes, layout.channel_axis, axes, value, self.groups, problem.activation)
        if layout.channel_axis is not None:
            outputs_axis = len(self.w_shape) - 1 if layout.channels_last else 0
            sliding = sliding._replace(weight_axes=((outputs_axis, layout.channel_axis),))
        return Call(result, (problem,), sliding)

    def _channel_mismatch(self, x_shape: Shape, channels: int) -> str:
        layout, per_group = self.layout, self.inputs // self.groups
        if channels == self.inputs:
            message = f"groups={self.groups} does not divide the {self.outputs} output channels of w {self.w_shape}"
        else:
            message = (
                f"x {x_shape} has {channels} channels, but w {self.w_shape} with groups={self.groups} "
                f"takes {self.inputs}"
            )
        message += f" ({layout.describe()})."
        other = layout._replace(channels_last=not layout.channels_last)
        if other.channels(x_shape) == other.weight_sizes(self.w_shape)[1] * self.groups != 0:
            message += f" The shapes would fit layout='channels_{'last' if other.channels_last else 'first'}'."
        groups = channels // per_group
        if groups and groups * per_group == channels and self.outputs % groups == 0:
            message += f" The shapes would fit groups={groups}."
        if layout.channels_last and self.groups == channels == per_group > 1:
            message += f" For Keras's depthwise weights, use w.reshape({(*self.kernel, 1, -1)})."
        return message


def convolution(rank: int | None, operands: Sequence[Any], options: Options) -> Call:
    x, w, _, _, out = operands
    layer = Layer.parse(rank, "x", x.shape, w.shape, options)
    axes, shape = layer.forward(x.shape)
    types, epilogue = _epilogue(layer, operands, shape, terms=prod(w.shape) // layer.outputs)
    result = result_spec(shape, types.result, layer.layout.memory_order(x), out)
    view = layer.layout.view
    return layer.call(result, layer.problem(view(FIRST, x), w, view(OUT, result), axes, types, **epilogue))


def transpose(rank: int | None, operands: Sequence[Any], options: Options) -> Call:
    x, w = operands[:2]
    layer = Layer.parse(rank, "x", x.shape, w.shape, options)
    if layer.layout.channels(x.shape) != layer.outputs:
        raise ValueError(
            f"x {x.shape} has {layer.layout.channels(x.shape)} channels, but the transpose of w {w.shape} takes "
            f"{layer.outputs}: w is the forward convolution's, so x's channels meet its O axis "
            f"({layer.layout.describe()})."
        )
    size = _transposed_size(layer, x.shape, options["output_size"])
    return _input_gradient(layer, operands, layer.layout.reshaped(x.shape, size, layer.inputs))


def input_gradient(rank: int | None, operands: Sequence[Any], options: Options) -> Call:
    x_shape = parse_shape("x_shape", options["x_shape"])
    return _input_gradient(Layer.parse(rank, "x_shape", x_shape, operands[SECOND].shape, options), operands, x_shape)


def weight_gradient(rank: int | None, operands: Sequence[Any], options: Options) -> Call:
    x, dy, _, _, out = operands
    layer = Layer.parse(rank, "x", x.shape, parse_shape("w_shape", options["w_shape"]), options)
    axes = layer.axes_between(x.shape, dy.shape)
    types = product_types(x.dtype, dy.dtype, [], terms=max(prod(dy.shape) // layer.outputs, 1))
    result = result_spec(layer.w_shape, types.result, None, out)
    view = layer.layout.view
    problem = layer.problem(view(FIRST, x), result, view(SECOND, dy), axes, types, direction=Direction.WEIGHT_GRADIENT)
    return layer.call(result, problem)


def check_layer(w: Any, bias: Spec | None, options: Options) -> None:
    """Raise now what any call with these weights and options would."""
    layer = Layer.parse(None, "x", w.shape, w.shape, options)
    for name, spec in ("w", w), ("bias", bias):
        if spec is not None:
            check_dtype(name, spec.dtype)
    # There is no x yet, so one of the kernel's size and the weights' type stands in.
    x_shape, y_shape = (layer.layout.reshaped(w.shape, layer.kernel, count) for count in (layer.inputs, layer.outputs))
    layer.check_channels(x_shape)
    _epilogue(layer, (w, w, bias, None, None), y_shape, terms=1)
    parse_padding_value(options["padding_value"], layer.window.mode, layer.inputs, COMPLEX128)
    parse_name("precision", options["precision"], PRECISIONS)


def _input_gradient(layer: Layer, operands: Sequence[Any], x_shape: Shape) -> Call:
    dy, w, _, _, out = operands
    axes = layer.axes_between(x_shape, dy.shape)
    if dy.dtype in INTEGERS:
        taps = prod(layer.kernel) * prod(map(most_reads, axes))
    else:
        taps = prod(axis.overlap for axis in axes)
    types, epilogue = _epilogue(layer, operands, x_shape, terms=taps * layer.outputs // layer.groups)
    result = result_spec(x_shape, types.result, layer.layout.memory_order(dy), out)
    view, direction = layer.layout.view, Direction.INPUT_GRADIENT
    problem = layer.problem(view(OUT, result), w, view(FIRST, dy), axes, types, direction=direction, **epilogue)
    return layer.call(result, problem)


def _epilogue(layer: Layer, operands: Sequence[Any], shape: Shape, terms: int) -> tuple[Types, dict[str, Any]]:
    """The types of a result of `shape`, and the `Problem` fields for its bias, residual and activation."""
    x, w, bias, residual, _ = operands
    channels = layer.layout.channels(shape)
    activation = parse_activation(layer.options.get("activation"), channels)
    fields: dict[str, Any] = {"activation": activation}
    if bias is not None:
        # A lone number is more likely another library's third argument, a stride or `bias=True`.
        if bias.shape != (channels,) and (bias.shape, channels) != ((), 1):
            raise ValueError(f"bias has shape {bias.shape}; give one number per output channel, ({channels},).")
        fields["bias"] = View(BIAS, 0, (channels,), bias.strides or (0,), bias.dtype)
    if residual is not None:
        if residual.shape != shape:
            raise ValueError(f"residual has shape {residual.shape}, but the result's is {shape}.")
        fields["residual"] = layer.layout.view(RESIDUAL, residual)
    addends: list[np.dtype] = [spec.dtype for spec in (bias, residual) if spec is not None]
    types = product_types(x.dtype, w.dtype, addends, terms, activation not in (None, "relu", "relu6"))
    check_activation(activation, types.result)
    if activation and types.sum == INT64:  # it must not see the sign of a sum that has wrapped
        types = types._replace(unwraps=may_wrap(x.dtype, terms * magnitude(w.dtype)))
    return for_length(types, terms), fields


def _parse_layout(rank: int | None, name: str, shape: Shape, w_shape: Shape, layout: Any) -> Layout:
    channels_last = parse_layout(layout)
    if rank is None:
        if not 1 <= len(w_shape) <= 5:
            raise ValueError(f"w has shape {w_shape}; it needs 1 to 3 spatial axes and two channel axes.")
        rank = len(w_shape) if len(w_shape) <= 2 else len(w_shape) - 2
    parsed = Layout(rank, len(shape), channels_last)
    if (len(w_shape), len(shape)) in ((rank, rank), (rank + 2, rank + 1), (rank + 2, rank + 2)):
        return parsed
    message = (
        f"{name} {shape} and w {w_shape} do not make a {rank}-D convolution: {parsed.describe()}, and N may be left "
        f"out. A bare {rank}-D x takes a bare {rank}-D kernel."
    )
    if len(w_shape) == rank < len(shape):
        message += f" To apply one kernel to every channel, use filter{rank}d."
    raise ValueError(message)


def _transposed_size(layer: Layer, x_shape: Shape, output_size: Any) -> Shape:
    window, size = layer.window, layer.layout.size(x_shape)
    if 0 in size:
        raise ValueError(f"x's spatial size {size} must be at least 1.")
    least = list(map(smallest_input, size, layer.kernel, window.stride, window.dilation, window.padding))
    fits = [(max(first, 1), first + stride - 1) for first, stride in zip(least, window.stride, strict=True)]
    if any(low > high for low, high in fits):
        raise ValueError(f"padding={layer.options['padding']!r} crops the whole transpose of x {x_shape}; use less.")
    if output_size is None:
        same = (isinstance(padding, str) and padding.startswith("SAME") for padding in window.padding)
        return tuple(sizes[-1] if largest else sizes[0] for sizes, largest in zip(fits, same, strict=True))
    output_size = plain(output_size)
    if is_sequence(output_size) and len(output_size) == len(x_shape) > len(size):  # TensorFlow's output_shape
        whole = parse_shape("output_size", output_size)
        output_size = layer.layout.size(whole)
        if whole != (expected := layer.layout.reshaped(x_shape, output_size, layer.inputs)):
            raise ValueError(f"output_size={whole} has the wrong batch or channels; this size gives {expected}.")
    chosen = parse_per_axis("output_size", output_size, len(size), most=2**62)
    if not all(low <= extent <= high for extent, (low, high) in zip(chosen, fits, strict=True)):
        raise ValueError(
            f"output_size={chosen} does not convolve to x's size {size}; the sizes that fit run from "
            f"{tuple(sizes[0] for sizes in fits)} to {tuple(sizes[-1] for sizes in fits)}."
        )
    return chosen
