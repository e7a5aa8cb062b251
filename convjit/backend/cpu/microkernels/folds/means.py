"""Turns a row's sums into means."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from convjit.backend.cpu.simd import Value, convert, load, splat


class Division(NamedTuple):
    dtype: np.dtype
    by_reciprocals: bool  # the lists of counts hold those


def divider(division: Division | None, factors: Any, row: Value, width: int) -> Callable[..., Value]:
    """A function of a vector, its first element's place in the row, and its count of lanes if not all are used."""
    if division is None:
        return lambda sums, _element, _count: sums
    dtype = division.dtype
    row_count = load(factors.row_counts + row * factors.row_count_pitch, dtype)
    scale = splat(load(factors.plane_count, dtype) * row_count, width)

    def divide(sums: Value, element: Value, count: Value | None) -> Value:
        counts = load(factors.column_counts + element * dtype.itemsize, dtype, width, count) * scale
        return convert(sums, dtype) * counts if division.by_reciprocals else convert(sums, dtype) / counts

    return divide
