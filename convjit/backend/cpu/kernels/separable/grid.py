"""A problem as stacks of planes of rows, in the order of its input's memory."""

from math import inf
from typing import NamedTuple

from convjit.backend.cpu import tuning
from convjit.backend.cpu.runtime.machine import VECTOR_BYTES
from convjit.geometry import UNIT_AXIS, Axis
from convjit.problem import Problem, View


class Dimension(NamedTuple):
    axis: Axis
    x_pitch: int
    y_pitch: int
    factor: View | None = None

    @property
    def is_plain(self) -> bool:
        """Whether each output reads its own cell and no other."""
        return self.factor is None and self.axis.is_plain

    @property
    def reduces(self) -> bool:
        return self.factor is not None or self.axis.kernel > 1


class Grid(NamedTuple):
    """Images are numbered along two plain dimensions. A row's pixels lie along `x`, and each has some `channels`."""

    images: Dimension
    channel_images: Dimension  # the channels, if they have padding values of their own and are not in the pixels
    z: Dimension
    y: Dimension
    x: Dimension
    channels: Dimension

    @classmethod
    def of(cls, problem: Problem) -> "Grid":
        x, y, factors = problem.x, problem.y, factors_of(problem) or (None,) * 3
        axes = UNIT_AXIS.over(x.shape[0]), *problem.axes, UNIT_AXIS.over(x.shape[4])
        *others, channels = map(Dimension, axes, x.strides, y.strides, (None, *factors, None))
        own_fill = len(problem.padding_value) > 1
        dimensions = _merged(others if own_fill else [*others, channels], x.dtype.itemsize)
        windows = sum(not dimension.is_plain for dimension in dimensions)
        if not own_fill:
            in_pixels = len(dimensions) > 1 and dimensions[-1].is_plain and _follows(*dimensions[-2:])
            wide = in_pixels and windows == 1 and _makes_rows(dimensions[-2], dimensions[-1], x.dtype.itemsize)
            channels = dimensions.pop() if in_pixels and not wide else _UNIT
        in_pixels = bool(dimensions) and _follows(dimensions[-1], channels)
        dimensions = [*[_UNIT] * 5, *dimensions]
        # Windows need a place among the last three.
        while sum(not dimension.is_plain for dimension in dimensions[:-1]) > 2:
            dimensions.insert(0, dimensions.pop())
        row = dimensions.pop()
        *_, images, more_images, planes, rows = sorted(
            dimensions, key=lambda dimension: (dimension is not _UNIT, not dimension.is_plain)
        )
        if own_fill and not in_pixels:
            return cls(more_images, channels, planes, rows, row, _UNIT)
        return cls(images, more_images, planes, rows, row, channels)

    def holds_rows(self, x_pitch: int, channel_pitch: int, size: int) -> bool:
        """Whether an array with these steps has the elements of a row side by side."""
        channels = self.channels.axis.size
        return (x_pitch == channels * size or self.x.axis.size == self.x.axis.outputs == 1) and (
            channel_pitch == size or channels == 1
        )


_UNIT = Dimension(UNIT_AXIS, 0, 0)


def factors_of(problem: Problem) -> tuple[View | None, ...]:
    """A 1-D kernel or None for each axis, if all channels share one kernel that is their outer product."""
    w, windows = problem.w, [number for number, axis in enumerate(problem.axes) if axis.kernel > 1]
    if w is None or len(windows) != 1 or w.shape[4:] != (1, 1) or (w.shape[3] > 1 and w.strides[3]):
        return problem.factors
    return tuple(w.permute(number) if number in windows else None for number in range(3))


def _follows(outer: Dimension, inner: Dimension) -> bool:
    return outer.x_pitch == inner.x_pitch * inner.axis.size


def _makes_rows(pixels: Dimension, channels: Dimension, item_size: int) -> bool:
    """Whether each pixel is best taken as a row. Under a stride it would be a line of its own anyway."""
    is_strided = pixels.axis.stride > 1 and pixels.axis.kernel < tuning.SHORTEST_WIDE_TOTAL
    return channels.axis.size * item_size >= (VECTOR_BYTES if is_strided else tuning.WIDE_PIXEL_BYTES)


def _merged(dimensions: list[Dimension], item_size: int) -> list[Dimension]:
    """Outermost first, without single cells, and with neighbours joined where that changes no window."""
    merged: list[Dimension] = []
    for outer in sorted(dimensions, key=lambda dimension: -(abs(dimension.x_pitch) or inf))[::-1]:
        if merged and (joined := _joined(outer, merged[0], item_size)):
            merged[0] = joined
        elif not outer.is_plain or outer.axis.size > 1:
            merged.insert(0, outer)
    return merged


def _joined(outer: Dimension, inner: Dimension, item_size: int) -> Dimension | None:
    axis, cells = inner.axis, outer.axis.size * inner.axis.size
    if not _follows(outer, inner) or outer.factor or inner.factor:
        return None
    # A few channels fill vectors only as part of a row, so such rows are pooled down first.
    if outer.axis.is_whole and axis.is_whole and not item_size < inner.x_pitch < tuning.WIDE_PIXEL_BYTES:
        return inner._replace(axis=UNIT_AXIS._replace(size=cells, kernel=cells))
    if axis.outputs == 1:
        axis, inner = axis._replace(stride=axis.size), inner._replace(y_pitch=outer.y_pitch)
    tiles = axis.before == 0 and not axis.is_padded and axis.outputs * axis.stride == axis.size
    if outer.is_plain and outer.axis.size > 1 and tiles and outer.y_pitch == inner.y_pitch * axis.outputs:
        return inner._replace(axis=axis._replace(size=cells, after=0, outputs=outer.axis.size * axis.outputs))
    return None
