"""Filters: one kernel along chosen axes of an array of any rank, as a depthwise problem."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np

from convjit.geometry import UNIT_AXIS
from convjit.problem.arrangement import Arrangement, dimensions_of
from convjit.problem.dtypes import (
    FLOAT64,
    INTEGERS,
    Types,
    check_activation,
    filter_types,
    for_length,
    magnitude,
    parse_dtype,
    pool_types,
)
from convjit.problem.layout import result_spec
from convjit.problem.missing import parse_missing, with_marks
from convjit.problem.model import (
    FIRST,
    MASK,
    OUT,
    RESIDUAL,
    SECOND,
    Call,
    Missing,
    Problem,
    Reduction,
    Sliding,
    Spec,
    View,
    outermost_first,
)
from convjit.problem.options import PRECISIONS, is_sequence, parse_flag, parse_int, parse_name, plain
from convjit.problem.window import Window, parse_padding_value


def filter_(reduction: Reduction, rank: int | None, operands: Sequence[Any], options: Mapping[str, Any]) -> Call:
    """With `lengths`, the filter is separable and the kernel holds its 1-D factors end to end.

    A pool has a `window`, and its kernel, if any, is a footprint. With `kernel_axes`, the kernel's axes lie along those
    of x, which may be more than the filtered ones: each position on the others then has a kernel of its own.
    """
    x, kernel, mask, residual, out = operands
    kernel_axes = options.get("kernel_axes")
    if kernel_axes:
        size = tuple(kernel.shape[kernel_axes.index(number)] for number in options["axes"])
    else:
        size = options.get("window") or options.get("lengths") or kernel.shape
    if rank is not None and len(size) != rank:
        raise ValueError(f"kernel has shape {size}; filter{rank}d takes a {rank}-D kernel.")
    filtered = parse_axes(options["axes"], len(size), x.shape)
    window = Window.parse(options, len(size), None)
    axes = window.over([x.shape[axis] for axis in filtered], size)
    missing = parse_missing(operands, options)
    types = with_marks(_types(reduction, x, kernel, size, missing, options), missing)
    result = result_like(x, {n: axis.outputs for n, axis in zip(filtered, axes, strict=True)}, types.result, out)

    channel_axis = max(set(range(len(x.shape))) - set(filtered), default=None)
    channels = 1 if channel_axis is None else x.shape[channel_axis]
    value = parse_padding_value(options["padding_value"], window.mode, channels, x.dtype)
    flip, precision = parse_flag("flip", options["flip"]), parse_name("precision", options["precision"], PRECISIONS)
    activation = check_activation(options.get("activation"), types.result)
    paired = tuple((axis, number) for axis, number in enumerate(kernel_axes or ()) if number not in filtered)
    sliding = Sliding((*filtered,), channel_axis, axes, value, activation=activation, flip=flip)
    sliding = sliding._replace(
        separable="lengths" in options, reduction=reduction, weight_axes=paired, omits=bool(missing)
    )
    if 0 in result.shape:
        return Call(result, (), sliding)

    along_x = None
    if kernel and "lengths" not in options:
        pitches = dict(zip(kernel_axes or filtered, kernel.strides, strict=True))
        along_x = kernel._replace(strides=tuple(pitches.get(number, 0) for number in range(len(x.shape))))
    dimensions = dimensions_of((x, along_x, mask, residual, result), filtered, axes)
    channel = dimensions.pop(channel_axis) if channel_axis is not None and len(value) > 1 else None
    arranged = Arrangement.of(dimensions, channel)

    def problem(offsets: Sequence[int]) -> Problem:
        return Problem(
            arranged.inputs(FIRST, offsets, x.dtype),
            arranged.outputs(OUT, offsets, result.dtype),
            arranged.axes,
            arranged.channels,
            types.sum,
            types.operand,
            w=along_x and _weights(arranged, offsets, along_x.dtype, flip),
            factors=_factors(kernel, options["lengths"], arranged.places, flip) if sliding.separable else (),
            residual=residual and arranged.outputs(RESIDUAL, offsets, residual.dtype),
            reduction=reduction,
            padding_value=value,
            activation=activation,
            precision=precision,
            skip_zeros=options["skip_zeros"],
            unwraps=types.unwraps,
            gain=options.get("gain"),
            missing=missing and missing._replace(mask=mask and arranged.inputs(MASK, offsets, mask.dtype)),
        )

    return Call(result, tuple(map(problem, arranged.offsets())), sliding)


def derivative(rank: None, operands: Sequence[Any], options: Mapping[str, Any]) -> Call:
    """A filter that is one term of a sum. With `squares`, its result is squared before the residual is added."""
    call = filter_(Reduction.MULTIPLY, rank, operands, options)
    if not options["squares"]:
        return call
    problems = []
    for problem in call.problems:
        y = problem.y
        squares = View.of(-1, Spec.dense(y.shape, problem.sum_dtype, outermost_first(y.strides)), range(5))
        cells = tuple(UNIT_AXIS.over(axis.outputs) for axis in problem.axes)
        total = Problem(
            squares, y, cells, problem.groups, problem.sum_dtype, problem.sum_dtype, reduction=Reduction.MAXIMUM
        )
        problems.append(replace(problem, y=squares, residual=None, activation="square"))
        problems.append(replace(total, residual=problem.residual, activation=problem.activation))
    return call._replace(problems=(*problems,))


def result_like(x: Spec, sizes: Mapping[int, int], dtype: np.dtype, out: Spec | None) -> Spec:
    """A result with other `sizes` along some of x's axes, and in x's order in memory."""
    shape = tuple(sizes.get(number, extent) for number, extent in enumerate(x.shape))
    return result_spec(shape, dtype, None if 0 in x.strides else outermost_first(x.strides), out)


def _types(
    reduction: Reduction,
    x: Spec,
    kernel: Spec,
    size: Sequence[int],
    missing: Missing | None,
    options: Mapping[str, Any],
) -> Types:
    requested, terms = None if options["dtype"] is None else parse_dtype(options["dtype"]), prod(size)
    if reduction is not Reduction.MULTIPLY:
        return pool_types(x.dtype, reduction.selects, terms, requested)
    taps, separable = kernel.dtype, "lengths" in options
    if taps in INTEGERS and missing:  # rescaling makes fractions
        taps = FLOAT64
    elif taps in INTEGERS and separable:  # each tap of the whole is a product of factors
        terms *= magnitude(taps) ** (len(size) - 1)
    types = filter_types(x.dtype, taps, terms, requested, options.get("gain"))
    return for_length(types, sum(size) if separable else prod(size))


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


def _weights(arranged: Arrangement, offsets: Sequence[int], dtype: np.dtype, flip: bool) -> View:
    shape = (*(axis.kernel for axis in arranged.axes), arranged.channels, 1, 1)
    w = View(SECOND, offsets[SECOND], shape, (*(d.strides[SECOND] for d in arranged.five[1:]), 0, 0), dtype)
    for axis, taps in enumerate(shape[:3] if flip else ()):
        w = w.take(axis, taps - 1, taps, -1)
    return w


def _factors(kernel: Spec, lengths: Sequence[int], places: Sequence[int | None], flip: bool) -> tuple[View | None, ...]:
    """The factors at `places` of (D, H, W)."""
    whole = View.of(SECOND, kernel, [0])
    ends = zip(accumulate(lengths), lengths, strict=True)
    factors = [whole.take(0, end - 1 if flip else end - taps, taps, -1 if flip else 1) for end, taps in ends]
    return tuple(None if place is None else factors[place] for place in places)
