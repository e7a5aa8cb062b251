"""A masked array in, a masked array out. Kernels read the mask where it lies, beside the data."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from convjit import dispatch
from convjit.api.recording import note, recording
from convjit.arrays import device
from convjit.problem import FIRST, OUT, SECOND, Operation
from convjit.problem.bare import check_bare
from convjit.problem.dtypes import is_float
from convjit.problem.factors import factors_of
from convjit.problem.missing import check_kernel_sum


def execute(operation: Operation, operands: Sequence[Any], options: Mapping[str, Any]) -> np.ma.MaskedArray:
    """One call gives the values. A second marks the windows in which no cell counted, if there can be any."""
    x, kernel, out = operands[FIRST], operands[SECOND], operands[OUT]
    check_bare(x, operation.inputs[FIRST], honours_mask=operation.takes_masks)
    check_bare(x.data, operation.inputs[FIRST])
    if out is not None:
        check_bare(out, "out", honours_mask=True)
        if not isinstance(out, np.ma.MaskedArray):
            raise TypeError("x is a masked array, whose mask would be lost in an out that is not one.")
        if out.hardmask:
            raise ValueError("out has a hard mask, which would hide results; call out.soften_mask().")
        if np.shares_memory(np.ma.getmask(out), np.ma.getmask(x)):
            raise ValueError("out shares its mask with x, whose mask would be overwritten; call out.unshare_mask().")
    if getattr(kernel, "requires_grad", False):
        raise TypeError("x is a masked array, which gives the kernel no gradient; detach the kernel.")
    if len(operation.inputs) > SECOND:
        check_kernel_sum(factors_of(device.as_host_input(kernel, "kernel"), options))
    inputs = x.data, kernel, np.broadcast_to(np.ma.getmask(x), x.shape), None
    run: Any = dispatch.execute if (requests := recording.get()) is None else partial(note, requests)
    values = run(operation, (*inputs, None if out is None else out.data), options)
    empty = np.isnan(values) if is_float(values.dtype) else values == 0  # what an empty window gives
    if requests is not None or empty.any():
        del empty  # before there are two
        empty = run(operation, (*inputs, None), {**options, "marks_empty": True})
    if out is None:
        return np.ma.MaskedArray(values, empty, fill_value=x.fill_value if values.dtype == x.dtype else None)
    if requests is None:
        out.mask = empty
    return out
