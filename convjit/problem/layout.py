"""Where the batch, spatial and channel axes lie in the caller's arrays."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from convjit.problem.model import Spec, View

LARGEST_RESULT = 2**47  # bytes: more than a process can address


class Layout(NamedTuple):
    """An input or result has `rank` spatial axes; with one more it has channels, and with two a batch as well."""

    rank: int
    ndim: int
    channels_last: bool

    @property
    def batch_axis(self) -> int | None:
        return 0 if self.ndim == self.rank + 2 else None

    @property
    def channel_axis(self) -> int | None:
        if self.ndim == self.rank:
            return None
        return self.ndim - 1 if self.channels_last else self.ndim - self.rank - 1

    @property
    def spatial_axes(self) -> list[int]:
        return [axis for axis in range(self.ndim) if axis not in (self.batch_axis, self.channel_axis)]

    def size(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(shape[axis] for axis in self.spatial_axes)

    def channels(self, shape: Sequence[int]) -> int:
        return 1 if self.channel_axis is None else shape[self.channel_axis]

    def reshaped(self, shape: Sequence[int], size: Sequence[int], channels: int) -> tuple[int, ...]:
        """`shape` with another spatial size and channel count."""
        changed = dict(zip([self.channel_axis, *self.spatial_axes], [channels, *size], strict=True))
        return tuple(changed.get(axis, extent) for axis, extent in enumerate(shape))

    def view(self, slot: int, spec: Spec) -> View:
        """The array as (N, D, H, W, C)."""
        return View.of(slot, spec, [self.batch_axis, *[None] * (3 - self.rank), *self.spatial_axes, self.channel_axis])

    def memory_order(self, like: Spec) -> list[int]:
        """Channels innermost if they are in `like`, and otherwise C order."""
        order, channel = list(range(self.ndim)), self.channel_axis
        strides = [abs(like.strides[axis]) for axis in self.spatial_axes if like.shape[axis] > 1]
        if (
            channel is not None
            and like.shape[channel] > 1
            and strides
            and 0 < abs(like.strides[channel]) < min(strides)
        ):
            order.append(order.pop(channel))
        return order

    def weight_sizes(self, shape: Sequence[int]) -> tuple[tuple[int, ...], int, int]:
        """The kernel's size, the inputs per group and the outputs of a weight array."""
        *kernel, inputs, outputs = (1 if axis is None else shape[axis] for axis in self._weight_axes)
        return (*kernel[3 - self.rank :],), inputs, outputs

    def weight_view(self, slot: int, spec: Spec, groups: int) -> View:
        """The weights as (KD, KH, KW, groups, inputs, outputs)."""
        view = View.of(slot, spec, self._weight_axes)
        *kernel, inputs, outputs = view.shape
        *tap_strides, input_pitch, output_pitch = view.strides
        return view._replace(
            shape=(*kernel, groups, inputs, outputs // groups),
            strides=(*tap_strides, output_pitch * (outputs // groups), input_pitch, output_pitch),
        )

    def describe(self) -> str:
        spatial = "DHW"[3 - self.rank :]
        if self.channels_last:
            return f"layout='channels_last' reads x as N{spatial}C and w as {spatial}IO"
        return f"layout='channels_first' reads x as NC{spatial} and w as OI{spatial}"

    @property
    def _weight_axes(self) -> list[int | None]:
        units, rank = [None] * (3 - self.rank), self.rank
        if self.channel_axis is None:
            return [*units, *range(rank), None, None]
        return [*units, *range(rank + 2)] if self.channels_last else [*units, *range(2, rank + 2), 1, 0]


def result_spec(shape: tuple[int, ...], dtype: np.dtype, order: Sequence[int] | None, out: Spec | None) -> Spec:
    """The array that a call writes: `out` if it fits, or a new one."""
    result = Spec.dense(shape, dtype, order)
    if result.nbytes > LARGEST_RESULT:
        raise ValueError(f"The result, of shape {shape}, would take {result.nbytes:,} bytes. Check padding and sizes.")
    if out is None:
        return result
    if out.shape != shape:
        raise ValueError(f"out has shape {out.shape}, but the result's is {shape}.")
    if out.dtype != dtype:
        raise TypeError(f"out has type {out.dtype}, but the result's is {dtype}. (A filter's is set by `dtype`.)")
    reach = out.dtype.itemsize
    for pitch, extent in sorted((abs(pitch), extent) for pitch, extent in zip(out.strides, shape, strict=True)):
        if extent > 1 and pitch < reach and 0 not in shape:
            raise ValueError(f"out may overlap itself (shape {shape}, strides {out.strides}); pass an ordinary array.")
        reach += pitch * (extent - 1)
    return out
