"""Pools and `pad`: windows without weights, over each channel on its own."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

from convjit.problem.dtypes import floating, pool_types
from convjit.problem.layout import Layout, result_spec
from convjit.problem.missing import parse_missing, with_marks
from convjit.problem.model import FIRST, MASK, OUT, SECOND, Call, Direction, Problem, Reduction, Selection, Sliding
from convjit.problem.options import is_sequence, parse_layout, parse_per_axis, plain
from convjit.problem.window import Window, parse_padding, parse_padding_value, three_axes


def pool(reduction: Reduction, rank: int, operands: Sequence[Any], options: Mapping[str, Any]) -> Call:
    channels_last = parse_layout(options["layout"])
    if reduction.selects and operands[FIRST].dtype.kind == "c":
        raise TypeError(f"x has type {operands[FIRST].dtype}, and complex numbers have no {reduction}.")
    kernel = parse_per_axis("window", options["window"], rank, channels_last)
    stride = kernel if options["stride"] is None else options["stride"]
    window = Window.parse({**options, "stride": stride}, rank, channels_last, pooling=True)
    return _reduce(reduction, operands, kernel, window, channels_last, options)


def pad(_rank: None, operands: Sequence[Any], options: Mapping[str, Any]) -> Call:
    channels_last = parse_layout(options["layout"])
    padding = pad_entries(plain(options["padding"]), len(operands[FIRST].shape), channels_last)
    window = Window.parse({**options, "padding": padding}, len(padding), channels_last)
    return _reduce(Reduction.MAXIMUM, operands, (1,) * len(padding), window, channels_last, options)


def unpad(_rank: None, operands: Sequence[Any], options: Mapping[str, Any]) -> Call:
    """The input gradient of `pad`."""
    dy, channels_last = operands[FIRST], parse_layout(options["layout"])
    padding = pad_entries(plain(options["padding"]), len(dy.shape), channels_last)
    layout = Layout(len(padding), len(dy.shape), channels_last)
    size = [extent - sum(sides) for extent, sides in zip(layout.size(dy.shape), padding, strict=True)]
    shape = layout.reshaped(dy.shape, [max(extent, 0) for extent in size], layout.channels(dy.shape))
    result = result_spec(shape, dy.dtype, layout.memory_order(dy), operands[OUT])
    _, (problem,), sliding = pad(None, [result, None, None, None, None], options)
    gradient = replace(
        problem, x=layout.view(OUT, result), y=layout.view(FIRST, dy), direction=Direction.INPUT_GRADIENT
    )
    return Call(result, (gradient,), sliding)


def select(direction: Direction, rank: int, operands: Sequence[Any], options: Mapping[str, Any]) -> Call:
    """Values go from the cells where the second operand has its extremes to their windows, or the other way."""
    values, keys = operands[FIRST], operands[SECOND]
    pooled = pool(Reduction(options["reduction"]), rank, [keys, None, None, None, None], options)
    shapes, is_forward = [keys.shape, pooled.result.shape], direction is Direction.FORWARD
    expected, shape = shapes if is_forward else shapes[::-1]
    if values.shape != expected:
        raise ValueError(f"values has shape {values.shape}; with keys of shape {keys.shape} it must be {expected}.")
    layout = Layout(rank, len(shape), parse_layout(options["layout"]))
    result = result_spec(shape, values.dtype, layout.memory_order(keys), operands[OUT])
    views = layout.view(FIRST, values), layout.view(OUT, result)
    (problem,), wide = pooled.problems, max(floating(values.dtype).sum, floating(keys.dtype).sum)
    x, y = views if is_forward else views[::-1]
    fields: Any = {"residual": layout.view(SECOND, keys), "direction": direction, "reduction": problem.reduction}
    selection = Selection(x, y, problem.axes, problem.groups, wide, wide, **fields)
    return Call(result, (selection,), pooled.sliding)


def _reduce(
    reduction: Reduction,
    operands: Sequence[Any],
    kernel: Sequence[int],
    window: Window,
    channels_last: bool,
    options: Mapping[str, Any],
) -> Call:
    x, rank = operands[FIRST], len(kernel)
    if not rank <= len(x.shape) <= rank + 2:
        raise ValueError(
            f"x has shape {x.shape}; with {rank} spatial axes it needs {rank} axes (bare), {rank + 1} (with channels) "
            f"or {rank + 2} (with a batch too)."
        )
    layout = Layout(rank, len(x.shape), channels_last)
    axes, channels = window.over(layout.size(x.shape), kernel), layout.channels(x.shape)
    missing, mask = parse_missing(operands, options), operands[MASK]
    types = with_marks(pool_types(x.dtype, reduction.selects, prod(kernel)), missing)
    value = options["padding_value"]
    shape = layout.reshaped(x.shape, [axis.outputs for axis in axes], channels)
    result = result_spec(shape, types.result, layout.memory_order(x), operands[OUT])
    padding_value = parse_padding_value(value, window.mode, channels, x.dtype)
    if (on_bools := reduction.selects and x.dtype.kind == "b") and max(padding_value, default=0) > 1:
        raise ValueError(f"padding_value={value!r} does not fit x's type, bool; give True or False, or convert x.")
    problem = Problem(
        layout.view(FIRST, x),
        layout.view(OUT, result),
        three_axes(axes),
        channels,
        types.sum,
        types.operand,
        reduction=reduction,
        padding_value=padding_value,
        missing=missing and missing._replace(mask=mask and layout.view(MASK, mask)),
        on_bools=on_bools,
    )
    sliding = Sliding(
        (*layout.spatial_axes,), layout.channel_axis, axes, padding_value, reduction=reduction, omits=bool(missing)
    )
    return Call(result, (problem,), sliding)


def pad_entries(padding: Any, ndim: int, channels_last: bool) -> tuple[Any, ...]:
    """(before, after) for each spatial axis; the number of entries says how many there are."""
    entries = [plain(entry) for entry in padding] if is_sequence(padding) else [padding] * 2
    if any(isinstance(entry, str) for entry in entries):
        raise TypeError(
            f"pad takes numbers, not padding={padding!r}: a name needs a kernel. "
            "resolve_padding(size, kernel, padding=...) gives the numbers."
        )
    flat = not any(map(is_sequence, entries))
    if flat and len(entries) == 2 and entries[0] != entries[1]:
        first, second = entries
        raise ValueError(
            f"padding={padding!r} is ambiguous, since NumPy and PyTorch read a flat pair differently; write "
            f"[(before, after), ...] with one entry per axis, such as [({first}, {second})] for one axis or "
            f"[({first}, {first}), ({second}, {second})] for two."
        )
    if flat:
        rank = {2: min(max(ndim, 1), 2), 4: 2, 6: 3}.get(len(entries), len(entries))
    else:
        rank = len(entries) if len(entries) <= 3 else len(entries) - 2
    if not 1 <= rank <= 3:
        raise ValueError(f"padding={padding!r} has {len(entries)} entries; pad takes one per spatial axis, 1 to 3.")
    return parse_padding(entries, rank, channels_last)
