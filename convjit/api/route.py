"""The one routing step: Dask arrays and tensors with gradients go to their adapter, all else to the dispatcher."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

from convjit import dispatch, xarray
from convjit.arrays.host import is_tensor
from convjit.backend import Packs
from convjit.dispatch import plain_spec
from convjit.problem import Operation


def route(operation: Operation, operands: Sequence[Any], options: dispatch.Options, packs: Packs | None = None) -> Any:
    first, second, bias, residual, out = operands
    if residual is None and out is None and (spec := plain_spec(first)):
        specs = spec, plain_spec(second), plain_spec(bias), None, None
        if False not in specs and (key := dispatch.options_key(options)):
            return dispatch.run_plain(dispatch.cached_plan(operation, key, *specs), first, second, bias, packs)
    if any(map(xarray.is_labelled, operands)):
        return xarray.execute(partial(route, packs=packs), operation, operands, options)
    if any(map(is_lazy, operands)):
        from convjit import dask

        return dask.execute(operation, operands, options)
    if any(map(is_tensor, operands)):
        from convjit.torch import autograd

        if autograd.is_needed(operands):
            return autograd.execute(operation, operands, options)
    return dispatch.execute(operation, operands, options, packs)


def is_lazy(array: Any) -> bool:
    dask_array = sys.modules.get("dask.array")
    return dask_array is not None and isinstance(array, dask_array.Array)
