"""The one routing step: Dask arrays and tensors with gradients go to their adapter, all else to the dispatcher."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from convjit import cupy_shortcut, dispatch, hosting, masked, shortcut, xarray
from convjit.api.recording import note, recording
from convjit.arrays.host import is_torch
from convjit.backend import Packs
from convjit.problem import Operation


def route(
    operation: Operation,
    operands: Sequence[Any],
    options: dispatch.Options,
    packs: Packs | None = None,
    options_key: bytes | None = None,
) -> Any:
    """A caller whose options never change can bring their `dispatch.options_key`."""
    if type(operands[0]) is np.ndarray:
        # torch.compile follows NumPy code too, and would go on into ours.
        if (compiler := sys.modules.get("torch.compiler")) and compiler.is_dynamo_compiling():
            return compiler.disable(route)(operation, operands, options, packs, options_key)
        result = shortcut.attempt(operation, operands, options, packs, options_key) if recording.get() is None else None
        if result is not None:
            return result
    elif type(operands[0]) is getattr(sys.modules.get("cupy"), "ndarray", None) and recording.get() is None:
        result = cupy_shortcut.attempt(operation, operands, options, packs, options_key)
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
    if any(map(is_torch, operands)) and (_is_compiling() or recording.get() is None):
        return torch_adapter().route(operation, operands, options, packs)
    if (requests := recording.get()) is not None:
        return note(requests, operation, operands, options)
    return dispatch.execute(operation, operands, options, packs)


def _is_compiling() -> bool:
    return sys.modules["torch"].compiler.is_dynamo_compiling()


def torch_adapter() -> Any:
    if not _is_compiling():  # which can follow only a plain import
        return hosting.imported("convjit.torch.autograd")
    from convjit.torch import autograd

    return autograd


def is_lazy(array: Any) -> bool:
    dask_array = sys.modules.get("dask.array")
    return dask_array is not None and isinstance(array, dask_array.Array)
