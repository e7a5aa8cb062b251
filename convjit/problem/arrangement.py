"""Arranges the axes of an array of any rank as the five of a `Problem`."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from convjit.geometry import UNIT_AXIS, Axis
from convjit.problem.model import FIRST, OUT, SECOND, Spec, View

# An innermost axis longer than this is a row of pixels to the kernels, rather than channels.
_MOST_CHANNELS = 64


class Dimension(NamedTuple):
    """An axis of x, or several merged. It has a pitch in each operand, and if filtered a `place` in the window."""

    axis: Axis
    strides: tuple[int, ...]
    place: int | None = None

    @classmethod
    def unfiltered(cls, extent: int, strides: Sequence[int]) -> "Dimension":
        return cls(UNIT_AXIS.over(extent), (*strides,))


_UNIT = Dimension.unfiltered(1, [0] * (OUT + 1))


def dimensions_of(operands: Sequence[Spec | None], filtered: Sequence[int], axes: Sequence[Axis]) -> list[Dimension]:
    """A dimension for each axis of x. Every operand that is given has x's axes."""
    x = operands[FIRST]
    assert x is not None
    dimensions = [
        Dimension.unfiltered(extent, [0 if spec is None else spec.strides[number] for spec in operands])
        for number, extent in enumerate(x.shape)
    ]
    for place, (number, axis) in enumerate(zip(filtered, axes, strict=True)):
        dimensions[number] = dimensions[number]._replace(axis=axis, place=place)
    return dimensions


class Arrangement(NamedTuple):
    """(N, D, H, W, C) in the order of memory, and the dimensions left over, each of whose cells is a problem."""

    five: Sequence[Dimension]
    leftover: Sequence[Dimension]

    @classmethod
    def of(cls, dimensions: Sequence[Dimension], channel: Dimension | None = None) -> "Arrangement":
        merged = _merge(dimensions)
        # Of a problem's axes, only the channels can have weights of their own.
        paired = [dimension for dimension in merged if dimension.place is None and dimension.strides[SECOND]]
        merged = [dimension for dimension in merged if dimension not in paired]
        paired.sort(key=lambda dimension: dimension.axis.size)
        if channel is None and paired:
            channel = paired.pop()
        rank, last = sum(dimension.place is not None for dimension in merged), merged[-1]
        if channel is None and last.place is None and (last.axis.size <= _MOST_CHANNELS or rank == 3):
            channel = merged.pop()
        leftover = [merged.pop(0)] if merged[0].place is None else []
        while len(merged) > 3:
            leftover.append(merged.pop(next(i for i, dimension in enumerate(merged) if dimension.place is None)))
        leftover.sort(key=lambda dimension: dimension.axis.size)
        batch = leftover.pop() if leftover else _UNIT
        return cls([batch, *[_UNIT] * (3 - len(merged)), *merged, channel or _UNIT], leftover + paired)

    @property
    def axes(self) -> tuple[Axis, ...]:
        return tuple(dimension.axis for dimension in self.five[1:4])

    @property
    def places(self) -> list[int | None]:
        return [dimension.place for dimension in self.five[1:4]]

    @property
    def channels(self) -> int:
        return self.five[4].axis.size

    def offsets(self) -> Iterator[list[int]]:
        """For each problem, where it starts in each operand."""
        for index in product(*(range(dimension.axis.size) for dimension in self.leftover)):
            pairs = list(zip(index, self.leftover, strict=True))
            yield [sum(i * dimension.strides[slot] for i, dimension in pairs) for slot in range(OUT + 1)]

    def inputs(self, slot: int, offsets: Sequence[int], dtype: np.dtype) -> View:
        """An operand that is shaped like x."""
        shape = tuple(dimension.axis.size for dimension in self.five)
        return View(slot, offsets[slot], shape, tuple(dimension.strides[slot] for dimension in self.five), dtype)

    def outputs(self, slot: int, offsets: Sequence[int], dtype: np.dtype) -> View:
        """An operand that is shaped like the result."""
        return self.inputs(slot, offsets, dtype)._replace(shape=tuple(d.axis.outputs for d in self.five))


def _merge(dimensions: Sequence[Dimension]) -> list[Dimension]:
    """Outermost in x first, with unfiltered neighbours as one where every operand allows it."""
    merged: list[Dimension] = []
    for inner in sorted(dimensions, key=lambda dimension: -abs(dimension.strides[FIRST])):
        extent, outer = inner.axis.size, merged[-1] if merged else None
        if inner.place is not None:
            merged.append(inner)
        elif outer and outer.place is None and outer.strides == tuple(pitch * extent for pitch in inner.strides):
            merged[-1] = Dimension.unfiltered(extent * outer.axis.size, inner.strides)
        elif extent > 1:
            merged.append(inner)
    return merged
