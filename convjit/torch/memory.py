"""How tensors lie in memory."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from convjit.problem import Spec


class TensorSpec(NamedTuple):
    """A tensor without its values. Strides are in elements, and sizes may be symbolic."""

    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype


def _dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """Without gaps, with the axes in `order`, outermost first."""
    return Spec.dense(shape, np.dtype("uint8"), order).strides


def format_strides(shape: Sequence[int], channels_last: bool) -> tuple[int, ...]:
    """In one of PyTorch's two memory formats."""
    return _dense_strides(shape, (0, *range(2, len(shape)), 1) if channels_last else None)


def strides_like(shape: Sequence[int], like: Sequence[int]) -> tuple[int, ...]:
    """Without gaps, with the axes in the order of the strides `like`."""
    spread = [axis for axis, extent in enumerate(shape) if extent != 1]
    order = sorted(range(len(shape)), key=lambda axis: (like[axis], axis not in spread), reverse=True)
    return preferring(like, shape, _dense_strides(shape, order if all(like[axis] != 0 for axis in spread) else None))


def preferring(preferred: Sequence[int], shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """`strides`, or `preferred` if the two differ only on axes of one cell, and so place every cell alike."""
    alike = all(extent == 1 or one == other for extent, one, other in zip(shape, preferred, strides, strict=True))
    return (*(preferred if alike else strides),)


def along_channels(values: torch.Tensor, channel_axis: int | None, ndim: int) -> torch.Tensor:
    """A value for each channel, shaped to broadcast."""
    return values.reshape([-1 if axis == channel_axis else 1 for axis in range(ndim)])
