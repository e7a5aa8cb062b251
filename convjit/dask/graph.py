"""The tasks: some cut halos, and one for each output chunk joins its slices into a tile and runs the call."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise, product
from math import prod
from operator import getitem
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.task_spec import List, Task, TaskRef

from convjit import dispatch, masked
from convjit.dask import internals
from convjit.dask.chunks import ChunkSlice, split
from convjit.dask.tiling import Tiling
from convjit.hosting import at_most_threads
from convjit.problem import Operation
from convjit.problem.bare import check_bare

# Of a chunk. Scheduling a task costs more than carrying a halo this thin, so one task cuts all those of a chunk.
_THIN = 1 / 128


def build(operation: Operation, operands: Sequence[Any], tiling: Tiling, dtype: np.dtype) -> da.Array:
    """The lazy result. `operands` are x, w, bias and residual; all but x may be None."""
    x, w, bias, residual = operands
    x = da.asanyarray(x)
    outputs = list(map(split, tiling.windows, x.chunks))
    chunks = [tuple(tiling.extent(axis, side) for side in along) for axis, along in enumerate(outputs)]
    # For each other operand: which of its axes run along which of the result's.
    follows: list[Mapping[Any, Any]] = [
        dict(tiling.sliding.weight_axes),
        {0: tiling.sliding.channel_axis},
        {axis: axis for axis in range(x.ndim)},
    ]
    others = [_Aligned(array, axes, chunks) for array, axes in zip((w, bias, residual), follows, strict=True)]
    arrays = [x, *(other.array for other in others)]
    token = tokenize(operation.name, arrays, tiling.options)
    name, x_name, tasks = f"{operation.name}-{token}", internals.chunk_name(x), {}

    halos: dict[Any, dict[tuple[ChunkSlice, ...], int]] = {}  # by task, the place of each of its halos in its result

    def fetch(parts: tuple[ChunkSlice, ...]) -> Task | TaskRef:
        index = tuple(part.chunk for part in parts)
        share = prod((part.stop - part.start) / sizes[part.chunk] for part, sizes in zip(parts, x.chunks, strict=True))
        if share == 1:
            return TaskRef((x_name, *index))
        # Cut in another task, a halo travels between workers without its chunk, and keeps no neighbour in memory.
        ends = () if share <= _THIN else (end for part in parts for end in (part.start, part.stop))
        key = (f"halo-{token}", *index, *ends)
        together = halos.setdefault(key, {})
        return Task(None, getitem, TaskRef(key), together.setdefault(parts, len(together)))

    for index in np.ndindex(*map(len, outputs)):
        sides = [along[number] for along, number in zip(outputs, index, strict=True)]
        slices = List(*map(fetch, product(*(side.slices for side in sides))))
        sizes = [[part.stop - part.start for part in side.slices] for side in sides]
        options, rest = tiling.chunk_options(sides), (other.chunk(index) for other in others)
        tasks[name, *index] = Task((name, *index), _compute_chunk, operation, options, slices, sizes, *rest)
    for key, together in halos.items():
        places = tuple(tuple(slice(part.start, part.stop) for part in parts) for parts in together)
        tasks[key] = Task(key, _cut, TaskRef((x_name, *key[1 : 1 + x.ndim])), places)
    return internals.assemble(name, tasks, [array for array in arrays if array is not None], chunks, dtype)


class _Aligned:
    """An operand, chunked like the result along the axes that follow the result's, and whole along the others."""

    def __init__(self, array: Any, follows: Mapping[Any, Any], chunks: Sequence[tuple[int, ...]]) -> None:
        self.array = array
        if array is not None:
            self._axes = [follows.get(axis) for axis in range(array.ndim)]
            own = tuple(-1 if axis is None else chunks[axis] for axis in self._axes)
            self.array = array.rechunk(own) if isinstance(array, da.Array) else da.from_array(array, own)
            self._name = internals.chunk_name(self.array)

    def chunk(self, index: Sequence[int]) -> TaskRef | None:
        if self.array is None:
            return None
        return TaskRef((self._name, *(0 if axis is None else index[axis] for axis in self._axes)))


def _cut(chunk: Any, places: Sequence[tuple[slice, ...]]) -> list[Any]:
    """Copies, since a view would keep the whole chunk in memory."""
    return [chunk[place].copy() for place in places]


def _compute_chunk(
    operation: Operation, options: dispatch.Options, slices: Sequence[Any], sizes: Sequence[Sequence[int]], *rest: Any
) -> Any:
    with at_most_threads(1):  # Dask already runs a task on each core
        tile = _join(slices, sizes)
        execute = masked.execute if isinstance(tile, np.ma.MaskedArray) else dispatch.execute
        return execute(operation, (tile, *rest, None), options)


def _join(slices: Sequence[Any], sizes: Sequence[Sequence[int]]) -> Any:
    """A grid of slices as one array of their kind, in one copy. CuPy has no `np.block`."""
    if len(slices) == 1:
        return slices[0]
    for part in slices:  # Dask knows the kind of its chunks only as far as it has been told
        check_bare(part, "x", honours_mask=True)
    tile = np.empty_like(max(slices, key=lambda part: part.size), shape=tuple(map(sum, sizes)))
    if any(isinstance(part, np.ma.MaskedArray) for part in slices):
        tile = np.ma.MaskedArray(tile, mask=False)
    places = ([slice(*ends) for ends in pairwise(accumulate(along, initial=0))] for along in sizes)
    for place, part in zip(product(*places), slices, strict=True):
        tile[place] = part
    return tile
