"""A call seen along each axis of x, and the smaller call that computes one chunk of its result."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from convjit.dask.chunks import OutputChunk
from convjit.geometry import Axis, make_axis
from convjit.problem import Call, Sliding
from convjit.problem.activations import Leaky
from convjit.problem.options import Options


class Tiling(NamedTuple):
    """Every axis of x has a window: one cell along a batch, and one group along a convolution's channels."""

    windows: tuple[Axis, ...]
    yields: tuple[int, ...]  # how many cells of the result each position of a window makes
    sliding: Sliding
    options: Options

    @classmethod
    def of(cls, call: Call, x_shape: Sequence[int], options: Options) -> "Tiling":
        sliding = call.sliding
        windows = [make_axis(size, 1, 1, 1, "VALID") for size in x_shape]
        if sliding.groups and (channels := sliding.channel_axis) is not None:
            group_inputs = x_shape[channels] // sliding.groups
            windows[channels] = make_axis(x_shape[channels], group_inputs, group_inputs, 1, "VALID")
        for axis, window in zip(sliding.spatial_axes, sliding.axes, strict=True):
            windows[axis] = window
        yields = tuple(size // window.outputs for size, window in zip(call.result.shape, windows, strict=True))
        return cls((*windows,), yields, sliding, options)

    def extent(self, axis: int, chunk: OutputChunk) -> int:
        """The size of the chunk's result along `axis`."""
        return len(chunk.outputs) * self.yields[axis]

    def chunk_options(self, chunks: Sequence[OutputChunk]) -> dict[str, Any]:
        """The options for the call on one tile, given its chunk along each axis."""
        sliding = self.sliding
        options = {**self.options, "padding": [chunks[axis].padding for axis in sliding.spatial_axes]}
        if sliding.channel_axis is not None:
            groups, width = chunks[sliding.channel_axis].outputs, self.windows[sliding.channel_axis].kernel
            if sliding.groups:
                options["groups"] = len(groups)
            if len(sliding.padding_value) > 1:
                options["padding_value"] = sliding.padding_value[groups.start * width : groups.stop * width]
            if isinstance(sliding.activation, Leaky) and len(slopes := sliding.activation.slopes) > 1:
                outputs = self.yields[sliding.channel_axis]
                options["activation"] = "prelu", slopes[groups.start * outputs : groups.stop * outputs]
        return options
