"""The options that place a window: padding, its mode and value, stride and dilation."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import starmap
from numbers import Complex, Real
from typing import Any, NamedTuple

import numpy as np

from convjit.geometry import PADDING_NAMES, UNIT_AXIS, Axis, Padding, make_axis
from convjit.problem.bare import check_bare
from convjit.problem.dtypes import integer_range, is_float
from convjit.problem.options import (
    LARGEST_OPTION,
    is_sequence,
    parse_flag,
    parse_int,
    parse_name,
    parse_per_axis,
    plain,
    spatial_entries,
)

MODES = ("zeros", "constant", "reflect", "symmetric", "replicate", "circular")
_MODE_ALIASES = {"edge": "replicate", "wrap": "circular"}
_FOREIGN_MODES = {
    "mirror": "SciPy's 'mirror' (cb|abcd|cb) is 'reflect' here, and SciPy's 'reflect' (ba|abcd|dc) is 'symmetric'.",
    "nearest": "SciPy's 'nearest' (aa|abcd|dd) is 'replicate' here.",
    "reflect_101": "OpenCV's REFLECT_101 (cb|abcd|cb) is 'reflect' here, and its REFLECT (ba|abcd|dc) is 'symmetric'.",
    "symm": "SciPy's 'symm' (ba|abcd|dc) is 'symmetric' here.",
    "fill": "SciPy's 'fill' is 'constant' here, with padding_value.",
    "periodic": "Dask's 'periodic' (cd|abcd|ab) is 'circular' here.",
    **{
        f"border_{theirs}": f"OpenCV's BORDER_{theirs.upper()} is {ours!r} here."
        for theirs, ours in (("reflect", "symmetric"), ("reflect_101", "reflect"), ("default", "reflect"))
    },
    **{name.lower(): f"{name!r} says how much to pad: pass it as `padding`." for name in PADDING_NAMES},
}
_MISPLACED_MODES = {
    mode: f"{mode!r} says what fills the padding: pass padding='SAME', padding_mode={mode!r}."
    for mode in (*MODES, *_MODE_ALIASES)
}


class Window(NamedTuple):
    """The window options, one entry per axis."""

    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[Padding, ...]
    mode: tuple[str, ...]
    ceil_mode: bool

    @classmethod
    def parse(
        cls, options: Mapping[str, Any], rank: int, channels_last: bool | None, pooling: bool = False
    ) -> "Window":
        window = cls(
            parse_per_axis("stride", options.get("stride", 1), rank, channels_last),
            parse_per_axis("dilation", options.get("dilation", 1), rank, channels_last),
            parse_padding(options.get("padding", "VALID"), rank, channels_last),
            _parse_modes(options.get("padding_mode", "zeros"), rank, pooling),
            parse_flag("ceil_mode", options.get("ceil_mode", False)),
        )
        for padding, mode in zip(window.padding, window.mode, strict=True):
            if padding == "CAUSAL" and mode in ("reflect", "symmetric", "circular"):
                raise ValueError(
                    f"padding='CAUSAL' with padding_mode={mode!r} would read the future; "
                    "use 'zeros', 'constant' or 'replicate'."
                )
        return window

    def over(self, size: Sequence[int], kernel: Sequence[int]) -> tuple[Axis, ...]:
        """The axes of this window over an input of `size`."""
        if 0 in size or 0 in kernel:
            raise ValueError(f"The input's spatial size {(*size,)} and the kernel's {(*kernel,)} must be at least 1.")
        entries = zip(size, kernel, self.stride, self.dilation, self.padding, self.mode, strict=True)
        axes = tuple(starmap(partial(make_axis, ceil_mode=self.ceil_mode), entries))
        for number, axis in enumerate(axes):
            if axis.before > LARGEST_OPTION or axis.after > LARGEST_OPTION:
                raise ValueError(
                    f"padding comes to ({axis.before:,}, {axis.after:,}) cells on spatial axis {number}; "
                    f"the limit is {LARGEST_OPTION:,} a side."
                )
            if axis.outputs < 1:
                raise ValueError(
                    f"The output would be empty on spatial axis {number}: the kernel spans {axis.span} cells, but the "
                    f"input's {axis.size} with padding ({axis.before}, {axis.after}) make "
                    f"{axis.size + axis.before + axis.after}. "
                    + ("Crop less." if axis.span == 1 else "Use more padding, such as 'SAME', or a smaller kernel.")
                )
        return axes


def three_axes(axes: Sequence[Axis]) -> tuple[Axis, ...]:
    return (UNIT_AXIS,) * (3 - len(axes)) + (*axes,)


def parse_padding(value: Any, rank: int, channels_last: bool | None) -> tuple[Padding, ...]:
    value = plain(value)
    if not is_sequence(value):
        return (_parse_side_pair(value),) * rank
    flat = all(not is_sequence(entry) and not isinstance(entry, str) for entry in map(plain, value))
    if flat and rank == 1 and len(value) == 2:
        return (_parse_side_pair(value),)
    if flat and rank > 1 and len(value) == 2 * rank:
        nested = ", ".join(("(front, back)", "(top, bottom)", "(left, right)")[-rank:])
        raise ValueError(
            f"padding={value!r} is ambiguous, since PyTorch and ONNX order flat numbers differently; write [{nested}]."
        )
    entries = [_parse_side_pair(entry) for entry in value]
    if len(entries) == rank + 2 and not flat and channels_last is not None:
        return (*spatial_entries("padding", entries, (0, 0), channels_last),)
    if len(entries) != rank:
        raise ValueError(
            f"padding={value!r} has {len(entries)} entries; give a name, a number, or one entry per axis ({rank}), "
            "each a name, a number or (before, after)."
        )
    return (*entries,)


def parse_padding_value(value: Any, modes: Sequence[str], channels: int, dtype: np.dtype) -> tuple[Any, ...]:
    check_bare(value, "padding_value")
    value = plain(value)
    values = tuple(map(plain, value)) if is_sequence(value) else (value,)
    is_complex = dtype.kind == "c"
    if not all(isinstance(number, Complex if is_complex else Real) for number in values):
        raise TypeError(
            f"padding_value must be a {'' if is_complex else 'real '}number, or one per channel, not {value!r}."
        )
    if len(values) not in (1, channels):
        raise ValueError(f"padding_value has {len(values)} entries; give one number, or one per channel ({channels}).")
    if any(values) and "constant" not in modes:
        raise ValueError(f"padding_value={value!r} would have no effect: it needs padding_mode='constant'.")
    if is_complex or is_float(dtype):
        try:
            return tuple(map(complex if is_complex else float, values))
        except OverflowError:
            raise ValueError(f"padding_value={value!r} does not fit x's type, {dtype}.") from None
    low, high = integer_range(dtype)
    if not all(low <= number <= high and number == int(number) for number in values):
        raise ValueError(
            f"padding_value={value!r} does not fit x's type, {dtype}, which holds whole numbers from {low} to {high}."
        )
    return tuple(map(int, values))


def _parse_side_pair(entry: Any) -> Padding:
    entry = plain(entry)
    if isinstance(entry, str):
        return parse_name("padding", entry, PADDING_NAMES, _MISPLACED_MODES)
    if entry is None:
        raise TypeError(f"padding must be a number, (before, after) or one of {', '.join(PADDING_NAMES)}, not None.")
    sides = entry if is_sequence(entry) else (entry, entry)
    if len(sides) != 2:
        raise ValueError(f"A padding entry is a name, a number or (before, after), not {entry!r}.")
    before, after = (parse_int("padding", side, least=-(2**62)) for side in sides)
    return before, after


def _parse_modes(value: Any, rank: int, pooling: bool) -> tuple[str, ...]:
    value = plain(value)
    entries = value if is_sequence(value) else [value] * rank
    if len(entries) != rank:
        raise ValueError(f"padding_mode={value!r} has {len(entries)} entries; give one mode, or one per axis ({rank}).")
    choices = (*MODES, *_MODE_ALIASES)
    names = (
        "ignore" if pooling and entry is None else parse_name("padding_mode", entry, choices, _FOREIGN_MODES)
        for entry in entries
    )
    return tuple(_MODE_ALIASES.get(name, name) for name in names)
