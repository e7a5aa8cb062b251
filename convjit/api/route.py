"""The one routing step: Dask arrays and tensors with gradients go to their adapter, all else to the dispatcher."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy import ndarray

from convjit import dispatch, hosting, masked, xarray
from convjit.api.recording import note, recording
from convjit.arrays.host import is_torch
from convjit.backend import Packs
from convjit.problem import Operation
from convjit.shortcut.cupy import attempt as attempt_on_cupy
from convjit.shortcut.host import attempt as attempt_on_host


def route(
    operation: Operation,
    operands: Sequence[Any],
    options: dispatch.Options,
    packs: Packs | None = None,
    options_key: bytes | None = None,
) -> Any:
    """A caller whose options never change can bring their `dispatch.options_key`."""
    if type(operands[0]) is ndarray:
        if compiler := hosting.tracing_compiler():  # which would go on into the planning
            return compiler.disable(route)(operation, operands, options, packs, options_key)
        result = attempt_on_host(operation, operands, options, packs, options_key) if recording.get() is None else None
        if result is not None:
            return result
    elif type(operands[0]) is getattr(sys.modules.get("cupy"), "ndarray", None) and recording.get() is None:
        result = attempt_on_cupy(operation, operands, options, packs, options_key)
        if result is not None:
            return result
    if any(map(xarray.is_labelled, operands)):
        return xarray.execute(partial(route, packs=packs), operation, operands, options)
    if any(map(is_lazy, operands)):
        if recording.get() is not None:
            raise TypeError(
                "An example must be in memory; for a Dask array, pass a chunk, as in x.blocks[0].compute()."
            )
        return hosting.imported("convjit.dask").execute(operation, operands, options)
    if isinstance(operands[0], np.ma.MaskedArray):
        return masked.execute(operation, operands, options)
    if any(map(is_torch, operands)) and (hosting.tracing_compiler() or recording.get() is None):
        return torch_adapter().route(operation, operands, options, packs)
    if (requests := recording.get()) is not None:
        return note(requests, operation, operands, options)
    return dispatch.execute(operation, operands, options, packs)


def torch_adapter() -> Any:
    if not hosting.tracing_compiler():  # which can follow only a plain import
        return hosting.imported("convjit.torch.autograd")
    from convjit.torch import autograd

    return autograd


def is_lazy(array: Any) -> bool:
    dask_array = sys.modules.get("dask.array")
    return dask_array is not None and isinstance(array, dask_array.Array)
