"""A `DataArray` in, a `DataArray` out. The call runs on its data, so it is lazy if they are."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from convjit.problem import FIRST, OUT, RESIDUAL, SECOND, Operation, Spec
from convjit.problem.filters import parse_axes
from convjit.problem.options import is_sequence


def is_labelled(array: Any) -> bool:
    xarray = sys.modules.get("xarray")
    return xarray is not None and isinstance(array, xarray.DataArray | xarray.Variable | xarray.Dataset)


def execute(run: Callable[..., Any], operation: Operation, operands: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """`run` the operation on the operands' data."""
    x, second, out = operands[FIRST], operands[SECOND], operands[OUT]
    data = [
        unlabel(operand, name, x if slot >= RESIDUAL or operation.gives_weights else None)
        for slot, (operand, name) in enumerate(zip(operands, operation.operand_names, strict=True))
    ]
    if any(_shared_names(second, x)) and not operation.gives_weights:
        data[SECOND] = _weights_by_name(operation, x, second, options).data
    result = run(operation, data, options)
    if out is not None:
        return out
    return result if operation.gives_weights else label(result, x)


def unlabel(array: Any, name: str, x: Any = None) -> Any:
    """The data of a labelled array, and any other array itself. Dimensions that x has too are put in x's order."""
    if not is_labelled(array):
        return array
    if not _has_named_axes(array):
        raise TypeError(f"{name} is a Dataset; pass one of its variables, or use Dataset.map.")
    if is_labelled(x) and set(array.dims) == set(x.dims):
        return array.transpose(*x.dims).data
    if any(names := _shared_names(array, x)) and len(names) == len(x.dims):
        _check_lies_along(names, name, x.dims)
    return array.data


def number_axes(axes: Any, x: Any) -> Any:
    """`axes` with the names of x's dimensions as their numbers."""
    if is_sequence(axes):
        return tuple(number_axes(axis, x) for axis in axes)
    return x.get_axis_num(axes) if isinstance(axes, str) and _has_named_axes(x) else axes


def named_axes(axes: Any, x: Any) -> tuple[int, ...]:
    """The numbers of `axes` if they are several names of x's dimensions, and otherwise none."""
    are_names = is_labelled(x) and is_sequence(axes) and all(isinstance(axis, str) for axis in axes)
    return number_axes(axes, x) if are_names else ()


def lay_kernel(kernel: Any, name: str, x: Any, axes: Any) -> tuple[Any, Any]:
    """A filter's kernel, with the dimensions that it shares with x in the order of `axes`; and those axes.

    They default to the kernel's dimensions. If it shares none, both come back as they are.
    """
    if not any(names := _shared_names(kernel, x)):
        return kernel, axes
    order, along = _lay(names, name, x, axes)
    return kernel.transpose(*(kernel.dims[axis] for axis in order)), along


def lay_factors(kernels: Any, x: Any, axes: Any) -> tuple[Any, Any]:
    """`lay_kernel` for the 1-D kernels of a separable filter."""
    names = [next(filter(None, _shared_names(kernel, x)), None) for kernel in kernels] if is_sequence(kernels) else []
    if not any(names):
        return kernels, axes
    order, along = _lay(names, "kernels", x, axes)
    return [kernels[number] for number in order], along


def keeps_order(w: Any, x: Any) -> bool:
    """Whether a convolution takes these weights' axes as they come."""
    order = _order(_shared_names(w, x), dims_of(x))
    return order == sorted(order)


def dims_of(array: Any) -> tuple[str, ...]:
    return (*array.dims,) if is_labelled(array) else ()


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


def _has_named_axes(array: Any) -> bool:
    """A `Dataset` is labelled too, but has no axes. `unlabel` refuses it."""
    return is_labelled(array) and not hasattr(type(array), "data_vars")


def _shared_names(array: Any, x: Any) -> list[str | None]:
    """For each axis of a labelled array, its name if x has that too. xarray's default names say nothing."""
    if not (_has_named_axes(array) and _has_named_axes(x)):
        return []
    return [dim if dim in x.dims and dim != f"dim_{axis}" else None for axis, dim in enumerate(array.dims)]


def _lay(names: Sequence[str | None], name: str, x: Any, axes: Any) -> tuple[list[int], tuple[str, ...]]:
    """The order to take a kernel's axes in, and the dimensions of x that they then lie along."""
    if axes is None and all(names):
        axes = [dim for dim in x.dims if dim in names]
    along = tuple(x.dims[axis] for axis in parse_axes(number_axes(axes, x), len(names), x.shape))
    order = _order(names, along)
    _check_lies_along([names[axis] for axis in order], name, along)
    return order, along


def _weights_by_name(operation: Operation, x: Any, w: Any, options: Mapping[str, Any]) -> Any:
    """In both layouts, a convolution's weights have their spatial and channel axes in the order of x's."""
    w = w.transpose(*(w.dims[axis] for axis in _order(_shared_names(w, x), x.dims)))
    specs = [Spec.dense(array.shape, array.dtype.newbyteorder("=")) for array in (x, w)]
    sliding = operation.describe([*specs, None, None, None], options).sliding
    spatial, channels = sliding.spatial_axes, () if sliding.channel_axis is None else (sliding.channel_axis,) * 2
    outputs_first = (0, sliding.channel_axis) in sliding.weight_axes
    along = tuple(x.dims[axis] for axis in (channels + spatial if outputs_first else spatial + channels))
    _check_lies_along(_shared_names(w, x), operation.inputs[SECOND], along)
    return w


def _order(names: Sequence[str | None], dims: Sequence[str]) -> list[int]:
    """The axes whose names are among `dims` change places, to follow their order. The others stay."""
    moved = iter([names.index(dim) for dim in dims if dim in names])
    return [next(moved) if name in dims else axis for axis, name in enumerate(names)]


def _check_lies_along(names: Sequence[str | None], name: str, along: Sequence[str]) -> None:
    for own, dim in zip(names, along, strict=True):
        if own and own != dim:
            raise ValueError(
                f"The dimension {own!r} of {name} would lie along {dim!r}, as its axes follow {along}. "
                "Name its dimensions after those, or pass its values to have it read by position."
            )
