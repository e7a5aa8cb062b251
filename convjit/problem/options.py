"""Reading names, counts and per-axis numbers in all their spellings."""

import reprlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

import numpy as np

from convjit.problem.bare import check_bare

Options = Mapping[str, Any]

# Border tables grow with the padding, so this bounds the memory that a plan can ask for.
LARGEST_OPTION = 2**26

PRECISIONS = ("highest", "high", "fast")
_CHANNELS_LAST = ("channels_last", "NWC", "NHWC", "NDHWC")
_CHANNELS_FIRST = ("channels_first", "NCW", "NCHW", "NCDHW")
_FOREIGN_OPTIONS = {
    "boundary": "padding_mode",
    "borderType": "padding_mode",
    "cval": "padding_value",
    "data_format": "layout",
    "ddepth": "dtype",
    "dilation_rate": "dilation",
    "mode": "padding_mode",
    "output_padding": "output_size",
    "output_shape": "output_size",
    "value": "padding_value",
}


def plain(value: Any, argument: str = "An option") -> Any:
    """Arrays, tensors and NumPy scalars as Python lists and numbers."""
    if not hasattr(value, "tolist") or isinstance(value, type):
        return value
    check_bare(value, argument)
    return value.tolist()


def is_sequence(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def suggestion(word: str, choices: Iterable[str]) -> str:
    by_folded = {choice.lower(): choice for choice in choices}
    close = get_close_matches(word.lower(), by_folded, n=1, cutoff=0.75)
    return f" Did you mean {by_folded[close[0]]!r}?" if close else ""


def check_option_names(taker: str, given: Iterable[str], known: Collection[str]) -> None:
    for option in given:
        if option not in known:
            ours = _FOREIGN_OPTIONS.get(option)
            advice = f" Here that is {ours!r}." if ours in known else suggestion(str(option), known)
            raise TypeError(f"{taker} has no option {option!r}; it takes {', '.join(known)}.{advice}")


def parse_name(argument: str, value: Any, choices: Sequence[str], hints: dict[str, str] | None = None) -> str:
    """The member of `choices` that `value` spells, in any letter case."""
    listed = ", ".join(map(repr, choices))
    if not isinstance(value, str):
        raise TypeError(f"{argument} must be one of {listed}, not {value!r}.")
    for choice in choices:
        if choice.lower() == value.lower():
            return choice
    hint = (hints or {}).get(value.lower())
    advice = f" {hint}" if hint else suggestion(value, choices)
    raise ValueError(f"{argument}={value!r} is not one of {listed}.{advice}")


def parse_int(argument: str, value: Any, least: int = 1, most: int = LARGEST_OPTION) -> int:
    value = plain(value, argument)
    if isinstance(value, bool) or not hasattr(type(value), "__index__"):  # which a compiler's symbolic sizes have too
        raise TypeError(f"{argument} takes whole numbers, not {reprlib.repr(value)}.")
    if value < least:
        raise ValueError(f"{argument} must be at least {least:,}, not {value:,}.")
    if value > most:
        raise ValueError(f"{argument} must be at most {most:,}, not {value:,}.")
    return value


def parse_flag(argument: str, value: Any) -> bool:
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise TypeError(f"{argument} must be True or False, not {value!r}.")
    return bool(value)


def parse_shape(argument: str, value: Any) -> tuple[int, ...]:
    if not isinstance(value, type) and getattr(value, "ndim", 0) > 1:
        raise TypeError(f"{argument} takes sizes, not an array of shape {(*value.shape,)}; pass its shape.")
    value = plain(value)
    if not is_sequence(value):
        raise TypeError(f"{argument} must be a sequence of sizes, not {value!r}.")
    return tuple(parse_int(argument, size, least=0, most=2**62) for size in value)


def parse_layout(value: Any) -> bool:
    """Whether channels come last."""
    return parse_name("layout", value, _CHANNELS_LAST + _CHANNELS_FIRST) in _CHANNELS_LAST


def spatial_entries(argument: str, entries: Sequence[Any], neutral: Any, channels_last: bool) -> Sequence[Any]:
    """The spatial part of TensorFlow's spelling, which has entries for the batch and the channels too."""
    others, spatial = ((0, -1), entries[1:-1]) if channels_last else ((0, 1), entries[2:])
    if any(entries[axis] != neutral for axis in others):
        order = "(batch, *spatial, channels)" if channels_last else "(batch, channels, *spatial)"
        raise ValueError(
            f"{argument}={list(entries)} is read as {order}, the order of `layout`; "
            f"its batch and channel entries must be {neutral}."
        )
    return spatial


def parse_per_axis(
    argument: str, value: Any, rank: int, channels_last: bool | None = None, most: int = LARGEST_OPTION
) -> tuple[int, ...]:
    """A positive number for each spatial axis. TensorFlow's longer form needs a layout."""
    value = plain(value, argument)
    entries = [parse_int(argument, entry, most=most) for entry in (value if is_sequence(value) else [value])]
    if len(entries) == 1:
        return (*entries,) * rank
    if len(entries) == rank + 2 and channels_last is not None:
        return (*spatial_entries(argument, entries, 1, channels_last),)
    if len(entries) != rank:
        raise ValueError(f"{argument}={value!r} has {len(entries)} entries; give one number, or one per axis ({rank}).")
    return (*entries,)
