"""A call seen along each axis of x, and the smaller call that computes one block of its result."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from convjit.dask.blocks import Block
from convjit.dispatch import Options
from convjit.geometry import Axis, make_axis
from convjit.problem import Problem
from convjit.problem.filters import parse_axes
from convjit.problem.layout import Layout
from convjit.problem.options import parse_layout
from convjit.problem.window import Window


class Tiling(NamedTuple):
    """Every axis of x has a window: one cell along a batch, and one group along a convolution's channels."""

    windows: tuple[Axis, ...]
    spatial_axes: Sequence[int]  # in the order of `padding`
    channel_axis: int | None
    weight_axis: int | None  # the axis of w that runs along the result's channels
    group_outputs: int
    padding_value: tuple[float, ...]
    options: Options

    @classmethod
    def of(cls, problem: Problem, x_shape: Sequence[int], w_shape: Sequence[int], options: Options) -> "Tiling":
        """`problem` is the first that describes the call on dense operands, and `options` are complete."""
        windows = [make_axis(size, 1, 1, 1, "VALID") for size in x_shape]
        weight_axis = None
        if "axes" in options:  # a filter, whose problems have their axes merged and reordered
            kernel = options.get("lengths", w_shape)
            spatial_axes = parse_axes(options["axes"], len(kernel), x_shape)
            sliding = Window.parse(options, len(kernel), None).over([x_shape[axis] for axis in spatial_axes], kernel)
            channel_axis = max(set(range(len(x_shape))) - set(spatial_axes), default=None)
        else:
            rank = sum(map(bool, problem.x.strides[1:4]))  # the unit axes that fill up (D, H, W) have no stride
            layout = Layout(rank, len(x_shape), parse_layout(options["layout"]))
            spatial_axes, sliding, channel_axis = layout.spatial_axes, problem.axes[-rank:], layout.channel_axis
            if channel_axis is not None:
                group = problem.group_inputs
                windows[channel_axis] = make_axis(x_shape[channel_axis], group, group, 1, "VALID")
                weight_axis = len(w_shape) - 1 if layout.channels_last else 0
        for axis, window in zip(spatial_axes, sliding, strict=True):
            windows[axis] = window
        return cls(
            (*windows,), spatial_axes, channel_axis, weight_axis, problem.group_outputs, problem.padding_value, options
        )

    def extent(self, axis: int, block: Block) -> int:
        """The size of the block's result along `axis`."""
        return len(block.outputs) * (self.group_outputs if axis == self.channel_axis else 1)

    def block_options(self, blocks: Sequence[Block]) -> dict[str, Any]:
        """The options for the call on one tile, given its block along each axis."""
        options = {**self.options, "padding": [blocks[axis].padding for axis in self.spatial_axes]}
        if self.channel_axis is not None:
            groups, width = blocks[self.channel_axis].outputs, self.windows[self.channel_axis].kernel
            if "groups" in options:
                options["groups"] = len(groups)
            if len(self.padding_value) > 1:
                options["padding_value"] = self.padding_value[groups.start * width : groups.stop * width]
        return options
