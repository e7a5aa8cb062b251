"""Filters: one kernel along chosen axes of an array of any rank, as a depthwise problem."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise, product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from convjit.geometry import UNIT_AXIS, Axis
from convjit.problem.dtypes import filter_types, for_length, is_float, magnitude, parse_dtype
from convjit.problem.layout import result_spec
from convjit.problem.model import FIRST, OUT, SECOND, Call, Problem, Sliding, Spec, View
from convjit.problem.options import PRECISIONS, is_sequence, parse_flag, parse_int, parse_name, plain
from convjit.problem.window import Window, parse_padding_value

# An innermost axis longer than this is a row of pixels to the kernels, rather than channels.
_MOST_CHANNELS = 64


class _Dimension(NamedTuple):
    """An axis of x and y, or several merged; `filtered` is its place in the kernel, if it has one."""

    axis: Axis
    x_step: int
    y_step: int
    filtered: int | None = None


_UNIT = _Dimension(UNIT_AXIS, 0, 0)


def filter_(rank: int | None, operands: Sequence[Any], options: Mapping[str, Any]) -> Call:
    """With `lengths`, the filter is separable and the kernel holds its 1-D factors end to end."""
    x, kernel, _, _, out = operands
    size = options.get("lengths", kernel.shape)
    if rank is not None and len(size) != rank:
        raise ValueError(f"kernel has shape {size}; filter{rank}d takes a {rank}-D kernel.")
    filtered = parse_axes(options["axes"], len(size), x.shape)
    window = Window.parse(options, len(size), None)
    axes = window.over([x.shape[axis] for axis in filtered], size)
    requested = None if options["dtype"] is None else parse_dtype(options["dtype"])
    terms = prod(size)
    if "lengths" in options and not is_float(kernel.dtype):  # each tap of the whole is a product of factors
        terms *= magnitude(kernel.dtype) ** (len(size) - 1)
    types = for_length(filter_types(x.dtype, kernel.dtype, terms, requested, options.get("gain")), prod(kernel.shape))
    outputs = {number: axis.outputs for number, axis in zip(filtered, axes, strict=True)}
    shape = tuple(outputs.get(number, extent) for number, extent in enumerate(x.shape))
    order = sorted(range(len(shape)), key=lambda number: -abs(x.strides[number]))
    result = result_spec(shape, types.result, None if 0 in x.strides else order, out)

    others = [number for number in range(len(shape)) if number not in filtered]
    value = parse_padding_value(options["padding_value"], window.mode, x.shape[others[-1]] if others else 1, x.dtype)
    flip, precision = parse_flag("flip", options["flip"]), parse_name("precision", options["precision"], PRECISIONS)
    sliding = Sliding((*filtered,), max(others, default=None), axes, value, flip=flip, separable="lengths" in options)
    if 0 in shape:
        return Call(result, (), sliding)
    dimensions = [_Dimension(_unfiltered(extent), x.strides[n], result.strides[n]) for n, extent in enumerate(shape)]
    for place, (number, axis) in enumerate(zip(filtered, axes, strict=True)):
        dimensions[number] = dimensions[number]._replace(axis=axis, filtered=place)
    five, leftover = _arrange(dimensions, others[-1] if len(value) > 1 else None)
    channels = five[4].axis.size
    weights = _weights(kernel, options.get("lengths"), [dimension.filtered for dimension in five[1:4]], channels, flip)

    def problem(index: Sequence[int]) -> Problem:
        x_offset = sum(i * dimension.x_step for i, dimension in zip(index, leftover, strict=True))
        y_offset = sum(i * dimension.y_step for i, dimension in zip(index, leftover, strict=True))
        return Problem(
            View(FIRST, x_offset, tuple(d.axis.size for d in five), tuple(d.x_step for d in five), x.dtype),
            View(OUT, y_offset, tuple(d.axis.outputs for d in five), tuple(d.y_step for d in five), result.dtype),
            tuple(dimension.axis for dimension in five[1:4]),
            channels,
            types.sum,
            types.operand,
            padding_value=value,
            precision=precision,
            skip_zeros=options["skip_zeros"],
            unwraps=types.unwraps,
            **weights,
        )

    indices = product(*(range(dimension.axis.size) for dimension in leftover))
    return Call(result, tuple(map(problem, indices)), sliding)


def join_factors(kernels: Any, as_array: Callable[[Any, str], np.ndarray]) -> tuple[np.ndarray, tuple[int, ...]]:
    """The 1-D kernels of a separable filter end to end, and their lengths. OpenCV's column vectors count as 1-D."""
    wanted = "kernels must be a sequence of one to three 1-D kernels, one per axis, such as [k, k]"
    if not hasattr(kernels, "__len__") or getattr(kernels, "ndim", 1) == 0:
        raise TypeError(f"{wanted}, not {kernels!r}.")
    if getattr(kernels, "shape", ()) in ((2, 2), (3, 3)):
        raise ValueError(f"{wanted}. A square array may be one 2-D kernel: pass it to filter2d, or pass list(kernels).")
    factors = [kernel if type(kernel) is np.ndarray else as_array(kernel, "kernels") for kernel in kernels]
    lengths = tuple([factor.size for factor in factors if factor.size in factor.shape])
    if not 1 <= len(lengths) == len(factors) <= 3:
        raise ValueError(f"{wanted}; the shapes given are {[factor.shape for factor in factors]}.")
    try:
        return np.concatenate(factors, axis=None), lengths
    except np.exceptions.DTypePromotionError:
        raise TypeError(f"kernels have no common type: {[str(factor.dtype) for factor in factors]}.") from None


def split_factors(joined: Any, lengths: Sequence[int]) -> list[Any]:
    """The factors that lie end to end in an array or tensor, shaped so that their product is the whole kernel."""
    ends = enumerate(pairwise(accumulate(lengths, initial=0)))
    return [joined[start:stop].reshape(-1, *(1,) * (len(lengths) - 1 - axis)) for axis, (start, stop) in ends]


def gain_of(factors: Sequence[np.ndarray]) -> int:
    """A power of two, so that kernels share plans, above the sum of the magnitudes of the factors' outer product."""
    return 1 << prod(max(sum(map(abs, factor.ravel().tolist())), 1) for factor in factors).bit_length()


def parse_axes(value: Any, rank: int, shape: Sequence[int]) -> list[int]:
    """The axes of x that a filter runs along, counted from the front."""
    ndim, value = len(shape), plain(value)
    if ndim < rank:
        raise ValueError(f"x has shape {(*shape,)}; a {rank}-D filter needs at least {rank} axes.")
    entries = range(rank) if value is None else value if is_sequence(value) else [value]
    axes = [parse_int("axes", entry, -ndim, ndim - 1) % ndim for entry in entries]
    if len(axes) != rank or len(set(axes)) != rank:
        raise ValueError(f"axes={value!r} must name {rank} different axes of x, one for each axis of the kernel.")
    return axes


def _unfiltered(extent: int) -> Axis:
    return UNIT_AXIS._replace(size=extent, outputs=extent)


def _arrange(dimensions: list[_Dimension], channel_axis: int | None) -> tuple[list[_Dimension], list[_Dimension]]:
    """Deal the dimensions out as (N, D, H, W, C), following memory, and return those that find no place as well."""
    channel = None if channel_axis is None else dimensions.pop(channel_axis)
    merged: list[_Dimension] = []
    for inner in sorted(dimensions, key=lambda dimension: -abs(dimension.x_step)):
        extent, outer = inner.axis.size, merged[-1] if merged else None
        if inner.filtered is not None:
            merged.append(inner)
        elif outer and outer.filtered is None and outer[1:3] == (inner.x_step * extent, inner.y_step * extent):
            merged[-1] = inner._replace(axis=_unfiltered(extent * outer.axis.size))
        elif extent > 1:
            merged.append(inner)
    rank, last = sum(dimension.filtered is not None for dimension in merged), merged[-1]
    if channel is None and last.filtered is None and (last.axis.size <= _MOST_CHANNELS or rank == 3):
        channel = merged.pop()
    leftover = [merged.pop(0)] if merged[0].filtered is None else []
    while len(merged) > 3:
        leftover.append(merged.pop(next(i for i, dimension in enumerate(merged) if dimension.filtered is None)))
    leftover.sort(key=lambda dimension: dimension.axis.size)
    batch = leftover.pop() if leftover else _UNIT
    return [batch, *[_UNIT] * (3 - len(merged)), *merged, channel or _UNIT], leftover


def _weights(
    kernel: Spec, lengths: Sequence[int] | None, places: Sequence[int | None], channels: int, flip: bool
) -> dict[str, Any]:
    """The `Problem` field that holds the kernel, with its axes at `places` of (D, H, W)."""
    step = -1 if flip else 1
    if lengths is None:
        w = View.of(SECOND, kernel, [*places, None, None, None]).take(3, 0, channels)
        for axis, taps in enumerate(w.shape[:3]):
            w = w.take(axis, taps - 1 if flip else 0, taps, step)
        return {"w": w}
    whole = View.of(SECOND, kernel, [0])
    ends = zip(accumulate(lengths), lengths, strict=True)
    factors = [whole.take(0, end - 1 if flip else end - taps, taps, step) for end, taps in ends]
    return {"factors": tuple(None if place is None else factors[place] for place in places)}
