"""Where a value's cells lie. Shapes and strides are held in meta tensors, so PyTorch works out each view."""

from collections.abc import Iterator, Sequence
from itertools import product, takewhile
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from convjit.problem import Spec, View
from convjit.problem.dtypes import parse_dtype
from convjit.torch.freeze.graph import memory_order


class Cells(NamedTuple):
    slot: int
    layout: Tensor

    @classmethod
    def of(cls, slot: int, tensor: Tensor) -> "Cells":
        return cls(slot, torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta"))

    @property
    def view(self) -> View:
        layout, size = self.layout, self.layout.itemsize
        strides = tuple(step * size for step in layout.stride())
        return View(self.slot, layout.storage_offset() * size, (*layout.shape,), strides, parse_dtype(layout.dtype))

    @property
    def spec(self) -> Spec:
        return Spec(*self.view[2:])

    @property
    def order(self) -> list[int]:
        return memory_order(self.layout.shape, self.layout.stride())

    @property
    def distinct(self) -> int:
        """How many cells there are in memory."""
        return prod(size for size, step in zip(self.layout.shape, self.layout.stride(), strict=True) if step)

    def seen_as(self, layout: Tensor) -> "Cells":
        return Cells(self.slot, layout)

    def reshaped(self, shape: Sequence[int]) -> "Cells | None":
        """None if that takes a copy."""
        try:
            return self.seen_as(self.layout.view(shape))
        except RuntimeError:
            return None


def channels_last(ndim: int, channel_axis: int | None = 1) -> list[int]:
    return sorted(range(ndim), key=lambda axis: axis == channel_axis)


def merge_axes(views: Sequence[View]) -> list[View]:
    """Views of one shape on as few axes as they all allow, in the memory order of the first."""
    shape: list[int] = []
    steps: list[list[int]] = []  # for each axis, those of all the views
    for axis in memory_order(views[0].shape, views[0].strides):
        size, strides = views[0].shape[axis], [view.strides[axis] for view in views]
        if size > 1 and steps and steps[-1] == [stride * size for stride in strides]:
            shape[-1], steps[-1] = shape[-1] * size, strides
        elif size > 1:
            shape.append(size)
            steps.append(strides)
    return [view._replace(shape=(*shape,), strides=tuple(s[n] for s in steps)) for n, view in enumerate(views)]


def with_axis(view: View, axis: int, size: int, stride: int) -> View:
    """With a new axis in front of `axis`."""
    shape, strides = view.shape, view.strides
    return view._replace(shape=(*shape[:axis], size, *shape[axis:]), strides=(*strides[:axis], stride, *strides[axis:]))


def in_columns(views: Sequence[View], may_repeat: bool = True) -> Sequence[View]:
    """With a last axis along which no view has gaps, even if that takes one of a single cell."""
    if views[0].shape and all(
        view.strides[-1] == view.dtype.itemsize or (may_repeat and not view.strides[-1]) for view in views
    ):
        return views
    return [with_axis(view, len(view.shape), 1, 0) for view in views]


def with_axes(views: Sequence[View], count: int) -> Iterator[list[View]]:
    """Views of one shape, in parts that have `count` axes each."""
    missing = max(count - len(views[0].shape), 0)
    views = [v._replace(shape=(1,) * missing + v.shape, strides=(0,) * missing + v.strides) for v in views]
    for index in product(*map(range, views[0].shape[:-count])):
        offsets = (view.offset + sum(map(int.__mul__, index, view.strides)) for view in views)
        yield [
            View(v.slot, at, v.shape[-count:], v.strides[-count:], v.dtype)
            for v, at in zip(views, offsets, strict=True)
        ]


def as_pixels(both: Sequence[View]) -> Sequence[View]:
    """The target and source of a copy, ending in an axis of many pixels and one of few channels, if they can."""
    if len(both[0].shape) < 2:
        return [with_axis(view, len(view.shape), 1, view.dtype.itemsize) for view in both]
    shape = both[0].shape
    innermost = {len(shape) - 1, memory_order(shape, both[1].strides)[-1]}
    last = sorted(innermost, key=lambda axis: -shape[axis])
    return [view.permute(*(axis for axis in range(len(shape)) if axis not in innermost), *last) for view in both]


def split_for_moments(x: Cells, reduced: Sequence[int]) -> Cells | None:
    """x as (sets, rows, groups, members), if it lies in memory as `Moments` needs."""
    shape = x.layout.shape
    axes = [axis for axis in reversed(x.order) if shape[axis] > 1]
    members = [axis for axis in axes[:1] if axis in reduced]
    groups = [*takewhile(lambda axis: axis not in reduced, axes[len(members) :])]
    rows = [*takewhile(lambda axis: axis in reduced, axes[len(members) + len(groups) :])]
    sets = axes[len(members) + len(groups) + len(rows) :]
    sizes = [prod(shape[axis] for axis in part) for part in (sets, rows, groups, members)]
    split = x.seen_as(x.layout.permute(x.order)).reshaped(sizes)
    if split is None or not set(sets).isdisjoint(reduced):
        return None
    return split if split.layout[0, 0, 0 if not rows else slice(None)].is_contiguous() else None
