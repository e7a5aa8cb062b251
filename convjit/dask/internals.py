"""All that is used of Dask's private API. With `array.query-planning`, its arrays are another class."""

from collections.abc import Mapping, Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph


def sample(array: da.Array) -> Any:
    """An empty array of the chunks' kind."""
    return array._meta


def chunk_name(array: da.Array) -> str:
    """What the keys of the array's chunks start with. Planning renames an array when it makes the graph."""
    return next(flatten(array.__dask_keys__()))[0]


def assemble(
    name: str, tasks: Mapping[Any, Any], inputs: Sequence[da.Array], chunks: Sequence[tuple[int, ...]], dtype: np.dtype
) -> da.Array:
    """The array whose chunks are the tasks `(name, *index)`. They are of the same kind as the first input's."""
    meta = da.utils.meta_from_array(sample(inputs[0]), len(chunks), dtype)
    if not da.array_expr_enabled():
        return da.Array(HighLevelGraph.from_collections(name, tasks, inputs), name, chunks, meta=meta)
    from dask.array._array_expr._collection import from_graph

    graph = {key: task for array in inputs for key, task in array.__dask_graph__().items()} | dict(tasks)
    return from_graph(graph, meta, (*chunks,), [key for key in tasks if key[0] == name], name)
