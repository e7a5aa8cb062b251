"""What a padding choice does to a network: how often pixels are read, and how far an output sees."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from convjit.geometry.axis import Axis
from convjit.geometry.boundary import source_index


def read_counts(axes: Sequence[Axis]) -> np.ndarray:
    """How many (output, tap) pairs read each input cell."""
    return reduce(np.multiply.outer, map(_axis_read_counts, axes))


def _axis_read_counts(axis: Axis) -> np.ndarray:
    counts = np.zeros(axis.size, np.int64)
    starts = np.arange(axis.outputs) * axis.stride - axis.before
    for tap in range(axis.kernel):
        index = source_index(axis, starts + tap * axis.dilation)
        np.add.at(counts, index[index >= 0], 1)
    return counts


def widen_field(field: int, jump: int, offset: float, axis: Axis) -> tuple[int, int, float]:
    """The field's width, the step between fields and the first field's centre, in input cells, after one more layer."""
    return field + (axis.span - 1) * jump, jump * axis.stride, offset + ((axis.span - 1) / 2 - axis.before) * jump
