"""Dask arrays in, a lazy array out. Each chunk of the result is an ordinary call on one tile of x."""

from collections.abc import Sequence
from copy import deepcopy
from math import isnan
from typing import Any

import dask.array as da
import numpy as np

from convjit import dispatch
from convjit.arrays import device, host
from convjit.dask import graph, internals
from convjit.dask.tiling import Tiling
from convjit.problem import FIRST, MASK, OUT, SECOND, Direction, Operation, Spec
from convjit.problem.bare import check_bare
from convjit.problem.factors import factors_of
from convjit.problem.missing import check_kernel_sum


def execute(operation: Operation, operands: Sequence[Any], options: dispatch.Options) -> da.Array:
    """Validate the call now, and return its result as a graph."""
    if operands[OUT] is not None:
        raise TypeError("out cannot be used with Dask arrays, whose result is lazy; use result.store(target).")
    x, *others = operands[:OUT]
    if isinstance(x, np.ma.MaskedArray):  # beside a lazy operand
        x = da.from_array(x, -1, asarray=False)
    named = list(zip((x, *others), operation.operand_names, strict=False))
    arrays: list[Any] = [None if array is None else _as_input(array, name) for array, name in named]
    for slot, (array, name) in enumerate(named):
        if isinstance(array, da.Array):
            check_bare(internals.sample(array), f"Each chunk of {name}", slot == FIRST and operation.takes_masks)
    specs = [None if array is None else Spec.dense(array.shape, array.dtype) for array in arrays]
    x, kernel, described = arrays[FIRST], arrays[SECOND], [*specs, None]
    if isinstance(x, da.Array) and isinstance(internals.sample(x), np.ma.MaskedArray):
        described[MASK] = Spec.dense(x.shape, np.dtype(bool))
        if isinstance(kernel, np.ndarray):
            check_kernel_sum(factors_of(kernel, options))
    call = operation.describe(described, options)
    dispatch.backend_name(options.get("backend", "auto"))  # only the name: the workers may have other hardware
    result = call.result
    if not call.problems:
        return da.empty_like(x, result.dtype, shape=result.shape, chunks=-1)
    if any(problem.direction is not Direction.FORWARD for problem in call.problems):
        raise TypeError(
            f"{operation.name} does not take Dask arrays; convolutions, pools, filters and pad do. Compute the arrays "
            "first, or call it on chunks of whole images with dask.array.map_blocks."
        )
    tiling = Tiling.of(call, x.shape, deepcopy(options))
    return graph.build(operation, arrays, tiling, result.dtype)


def _as_input(array: Any, name: str) -> Any:
    """A Dask array, still lazy, or a NumPy array that can travel to any worker; of a type that the kernels read."""
    if not isinstance(array, da.Array):
        return device.as_host_input(array, name)
    if any(map(isnan, array.shape)):
        raise ValueError(f"{name} has chunks of unknown size; call {name}.compute_chunk_sizes() first.")
    return array.astype(host.as_input(np.empty(0, array.dtype), name).dtype)
