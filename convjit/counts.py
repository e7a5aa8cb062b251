"""Whole-number arithmetic for cutting things into pieces."""

from itertools import pairwise
from typing import Any


def ceil_div(count: Any, by: Any) -> Any:
    """Of whole numbers, or of arrays of them."""
    return -(-count // by)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def starts(count: int, width: int) -> list[int]:
    """Where pieces of `width` start to cover `count`. The last steps back rather than overhang, if it can."""
    return [min(start, max(count - width, 0)) for start in range(0, count, width)]


def split_taps(taps: int, stride: int, longest: int) -> list[tuple[int, int]]:
    """(first tap, count) of pieces with taps `stride` apart. Each slides over its cells as if the stride were 1."""
    pieces = []
    parts = ceil_div(ceil_div(taps, stride), longest)
    for phase in range(min(stride, taps)):
        count = ceil_div(taps - phase, stride)
        edges = [part * count // parts for part in range(parts + 1)]
        pieces += [(phase + start * stride, stop - start) for start, stop in pairwise(edges) if stop > start]
    return pieces


def covered(count: int, width: int) -> float:
    """How much work pieces of `width` do, for each unit that is needed."""
    return round_up(count, width) / count
