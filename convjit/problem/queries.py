"""The arguments of the functions that take sizes rather than arrays."""

from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import Any

from convjit.geometry import Axis
from convjit.problem.options import LARGEST_OPTION, check_option_names, is_sequence, parse_per_axis, plain
from convjit.problem.window import Window

_WINDOW_OPTIONS = ("stride", "padding", "dilation", "padding_mode")


def window_axes(size: Any, kernel: Any, options: Mapping[str, Any]) -> tuple[Axis, ...]:
    check_option_names("This function", options, _WINDOW_OPTIONS)
    rank = _rank([size, kernel]) or _rank([options.get("stride"), options.get("dilation")]) or 1
    window = Window.parse(options, rank, channels_last=True)
    return window.over(parse_per_axis("size", size, rank, most=2**62), parse_per_axis("kernel", kernel, rank))


def stack_axes(layers: Any, input_size: Any) -> tuple[list[tuple[Axis, ...]], bool]:
    """The axes of each layer of a stack, and whether any argument was given per axis."""
    if not is_sequence(layers) or not all(isinstance(layer, Mapping) and "kernel" in layer for layer in layers):
        raise TypeError(f"layers must be a list of dicts such as {{'kernel': 3, 'stride': 2}}, not {layers!r}.")
    given_rank = _rank([input_size, *(layer.get(key) for layer in layers for key in ("kernel", "stride", "dilation"))])
    rank = given_rank or 1
    for layer in layers:
        check_option_names("A layer", layer, ("kernel", *_WINDOW_OPTIONS))
    windows = [Window.parse(layer, rank, channels_last=True) for layer in layers]
    if input_size is None:  # large enough for any window, and divisible by every stride
        size: Sequence[int] = [prod(w.stride[axis] for w in windows) * LARGEST_OPTION**3 for axis in range(rank)]
    else:
        size = parse_per_axis("input_size", input_size, rank, most=2**62)
    stack = []
    for number, (layer, window) in enumerate(zip(layers, windows, strict=True)):
        try:
            stack.append(window.over(size, parse_per_axis("kernel", layer["kernel"], rank)))
        except ValueError as error:
            raise ValueError(f"In layers[{number}]: {error}") from None
        if input_size is not None:
            size = [axis.outputs for axis in stack[-1]]
    return stack, given_rank is not None


def _rank(values: Iterable[Any]) -> int | None:
    """The length of the first value that is given per axis."""
    rank = next((len(value) for value in map(plain, values) if is_sequence(value)), None)
    if rank is not None and not 1 <= rank <= 3:
        raise ValueError(f"Sizes, kernels and strides take one entry per spatial axis, 1 to 3, not {rank}.")
    return rank
