"""Runs a design on an array, and delivers the result as SciPy's `output` asks."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from convjit import xarray
from convjit.api.kinds import astype, dtype_of, give, is_masked, namespace, take
from convjit.api.recording import recording
from convjit.api.route import is_lazy, route
from convjit.arrays import device, host, libraries
from convjit.ndimage.arguments import names_a_type, parse_output_type
from convjit.ndimage.designs import Design
from convjit.ndimage.program import Program, compile_design
from convjit.problem.dtypes import FLOAT64

_LARGEST_UINT64 = float(2**64 - 2**11)  # that float64 holds


def apply(
    design: Callable[..., Design], input: Any, output: Any, cval: Any, axes: Any, *arguments: Any, kernel: Any = None
) -> Any:
    """Filter `input` with `design(input.ndim, axes, *arguments)`, and with the caller's kernel if it takes one."""
    if output is None and type(input) is np.ndarray and (kernel is None or kernel.dtype is FLOAT64):
        dtype = input.dtype
        instruction = compile_design(design, input.ndim, dtype, dtype, cval, axes, *arguments).only_instruction
        if instruction and input.size:
            operands = input, kernel if instruction.takes_kernel else instruction.kernel, None, None, None
            return route(instruction.operation, operands, instruction.options, None, instruction.options_key)
    x, out = input, None
    named: tuple[int, ...] = ()
    if type(x) is not np.ndarray:
        x = take(input, "input", honours_mask=True)
        named, axes = xarray.named_axes(axes, input), xarray.number_axes(axes, input)
    x_type = dtype = dtype_of(x)
    is_complex = x_type.kind == "c" or (kernel is not None and dtype_of(kernel).kind == "c")
    if output is None:
        if is_complex or not x_type.isnative:
            dtype = np.promote_types(x_type, np.complex64 if is_complex else x_type)
    elif names_a_type(output):
        dtype = parse_output_type(output, is_complex)
    else:
        out = _take_output(output, input, x)
        dtype = dtype_of(out)
    if is_complex and dtype.kind != "c":
        raise RuntimeError(f"output must have complex dtype, as the input or the weights do, not {dtype}.")
    # SciPy lays a kernel along the sorted axes. Names must mean the same however the dimensions lie.
    if named:
        axes = tuple(sorted(named))
        x, out = _move_axes(x, named, axes), _move_axes(out, named, axes)
    program = compile_design(design, len(x.shape), x_type, dtype, cval, axes, *arguments)
    if type(x) is not np.ndarray and not program.takes_masks and is_masked(x):
        raise TypeError(
            "input is a masked array, whose mask would be lost: masked cells can be left out of a minimum, a maximum, "
            "or a weighted mean along up to three axes. Fill them first."
        )
    if x_type != program.input_type:
        x = astype(x, program.input_type)
    if 0 in x.shape:
        result = astype(x, dtype)[...]
    elif (
        out is not None
        and dtype == program.result_type
        and x.shape
        and not program.joins_apart
        and _is_apart(out, x, kernel)
    ):
        _run(program, x, kernel, out)
        return output
    else:
        result = _run(program, x, kernel, None)
        if dtype != program.result_type:
            result = _convert(result, dtype)
    if out is None:
        return give(_move_axes(result, sorted(named), named), input)
    if recording.get() is None:  # or nothing was computed
        out[...] = result
    return output


def _move_axes(array: Any, source: Sequence[int], destination: Sequence[int]) -> Any:
    if array is None or [*source] == [*destination]:
        return array
    return namespace(array).moveaxis(array, (*source,), (*destination,))


def _is_apart(out: Any, x: Any, kernel: Any) -> bool:
    """Whether the last instruction can write `out` itself. SciPy lets it be the input."""
    if type(out) is type(x) is np.ndarray:
        return not (np.may_share_memory(x, out) or (type(kernel) is np.ndarray and np.may_share_memory(kernel, out)))
    if host.is_tensor(out) or not (libraries.view(x) and libraries.view(out)):
        return False
    try:
        device.check_overlap([*map(libraries.view, (x, kernel, None, None, out))], ("input", "weights"))
    except ValueError:
        return False
    return True


def _take_output(output: Any, input: Any, x: Any) -> Any:
    given = xarray.unlabel(output, "output", input)
    out = take(given, "output", honours_mask=is_masked(x))
    if is_lazy(x) or is_lazy(out):
        raise TypeError("With Dask arrays, whose result is lazy, output can only be a type; use result.store(target).")
    if is_masked(x) and not is_masked(out):
        raise TypeError("input is a masked array, whose mask would be lost in an output that is not one.")
    if out is not given and out.base is None:  # a copy, in which the result would be lost
        raise TypeError(f"output must be an array or a type, not a {type(output).__name__}.")
    if out.shape != x.shape:
        raise RuntimeError(f"output shape not correct: it is {(*out.shape,)}, and the input's is {(*x.shape,)}.")
    return out


def _run(program: Program, x: Any, kernel: Any, out: Any) -> Any:
    if not x.shape:
        return _run(program, x[None], kernel, None)[0, ...]
    if program.kernel_index:
        kernel = kernel[program.kernel_index]
    total, last = None, program.terms[-1][-1]
    for term in program.terms:
        y = x
        for instruction in term:
            weights = kernel if instruction.takes_kernel else instruction.kernel
            target = out if instruction is last else None
            if (
                target is None
                and instruction.adds
                and type(total) is np.ndarray
                and total.dtype == instruction.options["dtype"]
            ):
                target = total  # fresh memory would cost more than the filter
            operands = y, weights, None, total if instruction.adds else None, target
            y = route(instruction.operation, operands, instruction.options, None, instruction.options_key)
        total = y * y + (0 if total is None else total) if program.joins_apart else y
    return namespace(total).sqrt(total) if program.joins_apart else total


def _convert(result: Any, dtype: np.dtype) -> Any:
    """From a stand-in to the type that it stands for."""
    if dtype.kind == "u" and dtype.itemsize == 8:
        result = namespace(result).nan_to_num(result).round().clip(0, _LARGEST_UINT64)
    return astype(result, dtype)
