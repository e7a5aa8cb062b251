"""The activations, and their spellings."""

from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from convjit.problem.bare import check_bare
from convjit.problem.options import is_sequence, parse_name, plain

ACTIVATIONS = ("relu", "relu6", "leaky_relu", "elu", "gelu", "silu", "sigmoid", "tanh", "hardswish", "hardsigmoid")

_SLOPED = ("leaky_relu", "prelu")
_HINTS = {
    "swish": "Swish is 'silu'.",
    "hard_swish": "Write 'hardswish'.",
    "linear": "Use None for no activation.",
    "none": "Use None, without quotes.",
    "prelu": "Give its slopes too, as ('prelu', slopes).",
}


class Leaky(NamedTuple):
    """Negative sums are multiplied by a slope: one for all, or one per output channel."""

    slopes: tuple[float, ...] = (0.01,)


Activation = str | Leaky


def activation_name(activation: Activation | None) -> str | None:
    return "leaky_relu" if isinstance(activation, Leaky) else activation


def slopes_of(activation: Activation | None, channels: int, dtype: np.dtype) -> np.ndarray:
    """One for each channel, or none. They repeat, for a pass that takes neighbouring cells as further channels."""
    if not isinstance(activation, Leaky):
        return np.zeros(0, dtype)
    with np.errstate(over="ignore"):
        return np.resize(activation.slopes, channels).astype(dtype)


def parse_activation(value: Any, channels: int) -> Activation | None:
    if value is None:
        return None
    if not is_sequence(value):
        name = parse_name("activation", value, ACTIVATIONS, _HINTS)
        return Leaky() if name == "leaky_relu" else name
    check_bare(split_slopes(value), "activation's slope")
    given = plain(value[1])
    slopes = [*map(plain, given)] if is_sequence(given) else [given]
    if not all(isinstance(slope, Real) and abs(float(slope)) < 2.0**127 for slope in slopes):
        raise TypeError(f"activation's slope must be a finite real number, or one per output channel, not {given!r}.")
    check_slopes(len(slopes), channels)
    return Leaky((*map(float, slopes),))


def split_slopes(pair: Sequence[Any]) -> Any:
    if len(pair) != 2 or not isinstance(pair[0], str) or pair[0].lower() not in _SLOPED:
        raise ValueError(f"activation={pair!r} is neither a name nor ('leaky_relu', slope) or ('prelu', slopes).")
    return pair[1]


def check_slopes(count: int, channels: int) -> None:
    if count not in (1, channels):
        raise ValueError(f"activation has {count} slopes; give one, or one per output channel ({channels}).")
