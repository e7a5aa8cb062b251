"""Cuts one axis of a result into chunks, and finds the slices of the input's chunks that each one reads."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from convjit.geometry import Axis, source_index


class ChunkSlice(NamedTuple):
    """Cells `start` to `stop - 1` of the chunk numbered `chunk`."""

    chunk: int
    start: int
    stop: int


class OutputChunk(NamedTuple):
    """The window gives `outputs` when it slides over `slices`, laid end to end, with this `padding`."""

    outputs: range
    slices: tuple[ChunkSlice, ...]
    padding: tuple[int, int]


def split(axis: Axis, chunks: Sequence[int]) -> list[OutputChunk]:
    """One for each input chunk in which a window is anchored. With SAME padding and stride 1, the sizes are equal."""
    edges = [0, *accumulate(chunks)]
    anchor = min(axis.lead, axis.span - 1)
    cuts = (-((anchor - axis.before - edge) // axis.stride) for edge in edges if 0 < edge < axis.size)
    bounds = sorted({0, axis.outputs, *(cut for cut in cuts if 0 < cut < axis.outputs)})
    return [_output_chunk(axis, range(*outputs), edges) for outputs in pairwise(bounds)]


def _output_chunk(axis: Axis, outputs: range, edges: Sequence[int]) -> OutputChunk:
    start = outputs[0] * axis.stride - axis.before
    stop = outputs[-1] * axis.stride - axis.before + axis.span
    uncropped = axis._replace(after=max(stop - axis.size, 0))
    # A slab that holds the edge, and all that the border copies, has the same padding as the whole input.
    border = source_index(uncropped, np.r_[start:0, axis.size : stop])
    cells = np.r_[np.clip([start, stop - 1], 0, axis.size - 1), border[border >= 0]]
    low, high = int(cells.min()), int(cells.max()) + 1
    runs = [(low, high)]
    if axis.mode == "circular" and high - low > stop - start:
        # That slab would be the whole axis, so fetch the far side's cells as a halo instead.
        low, high = start, stop
        first, last = source_index(uncropped, np.array([start, stop - 1])).tolist()
        runs = [(first, last + 1)] if first <= last else [(first, axis.size), (0, last + 1)]
    slices = tuple(part for run in runs for part in _slices(*run, edges))
    # The overhang of `ceil_mode` stays outside the padding.
    return OutputChunk(outputs, slices, (low - start, min(stop, axis.size + axis.after) - high))


def _slices(start: int, stop: int, edges: Sequence[int]) -> Iterator[ChunkSlice]:
    for chunk in range(bisect_right(edges, start) - 1, bisect_left(edges, stop)):
        first, end = edges[chunk], edges[chunk + 1]
        if first < end:
            yield ChunkSlice(chunk, max(start, first) - first, min(stop, end) - first)
