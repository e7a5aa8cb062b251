"""A `DataArray` in, a `DataArray` out. The call runs on its data, so it is lazy if they are."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from convjit.problem import FIRST, OUT, RESIDUAL, Operation
from convjit.problem.options import is_sequence


def is_labelled(array: Any) -> bool:
    xarray = sys.modules.get("xarray")
    return xarray is not None and isinstance(array, xarray.DataArray | xarray.Variable | xarray.Dataset)


def execute(run: Callable[..., Any], operation: Operation, operands: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """`run` the operation on the operands' data."""
    x, out = operands[FIRST], operands[OUT]
    data = [
        unlabel(operand, name, x if slot >= RESIDUAL else None)
        for slot, (operand, name) in enumerate(zip(operands, operation.operand_names, strict=True))
    ]
    if "axes" in options:
        options = {**options, "axes": number_axes(options["axes"], x)}
    result = run(operation, data, options)
    if out is not None:
        return out
    return result if operation.gives_weights else label(result, x)


def unlabel(array: Any, name: str, x: Any = None) -> Any:
    """The data of a labelled array, and any other array itself. Dimensions that x has too are put in x's order."""
    if not is_labelled(array):
        return array
    if hasattr(type(array), "data_vars"):
        raise TypeError(f"{name} is a Dataset; pass one of its variables, or use Dataset.map.")
    return (array.transpose(*x.dims) if is_labelled(x) and set(array.dims) == set(x.dims) else array).data


def number_axes(axes: Any, x: Any) -> Any:
    """`axes` with the names of x's dimensions as their numbers."""
    if is_sequence(axes):
        return tuple(number_axes(axis, x) for axis in axes)
    return x.get_axis_num(axes) if isinstance(axes, str) and is_labelled(x) else axes


def named_axes(axes: Any, x: Any) -> tuple[int, ...]:
    """The numbers of `axes` if they are several names of x's dimensions, and otherwise none."""
    are_names = is_labelled(x) and is_sequence(axes) and all(isinstance(axis, str) for axis in axes)
    return number_axes(axes, x) if are_names else ()


def label(result: Any, x: Any) -> Any:
    """`result` with x's dimensions, name and attributes, and the coordinates of each axis whose size is unchanged."""
    if not is_labelled(x):
        return result
    xarray = sys.modules["xarray"]
    if isinstance(x, xarray.Variable):
        return xarray.Variable(x.dims, result, x.attrs)
    resized = {dim for dim, size in zip(x.dims, result.shape, strict=True) if size != x.sizes[dim]}
    kept = x.drop_vars([name for name, coordinate in x.coords.items() if resized & set(coordinate.dims)])
    labelled = xarray.DataArray(result, kept.coords, x.dims, attrs=x.attrs)
    labelled.name = x.name  # None too, where the constructor would take that of a Dask array
    return labelled
