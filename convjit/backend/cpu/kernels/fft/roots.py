"""Roots of unity whose parts are all but correctly rounded, since their error counts in every level's bound."""

from fractions import Fraction
from itertools import accumulate, repeat
from math import isqrt

import numpy as np

# A few roots are found in fixed point, as pairs of integers.
_BITS, _SERIES_TERMS = 100, 60
_TAU = Fraction("6.283185307179586476925286766559005768")
_HIGH_BITS = 26  # so few that complex products are exact in float64

_Fixed = tuple[int, int]


def roots(numerators: np.ndarray, denominator: int) -> np.ndarray:
    """`exp(2 pi i * numerators / denominator)`, for fractions under one. Each is a product from two short tables."""
    base = isqrt(denominator) + 1
    far, near = np.divmod(numerators, base)
    far_high, far_low = _powers(Fraction(base, denominator), base)[:, far]
    near_high, near_low = _powers(Fraction(1, denominator), base)[:, near]
    return far_high * near_high + (far_high * near_low + far_low * (near_high + near_low))


def _times(first: _Fixed, second: _Fixed) -> _Fixed:
    (a, b), (c, d) = first, second
    return (a * c - b * d) >> _BITS, (a * d + b * c) >> _BITS


def _powers(turn: Fraction, count: int) -> np.ndarray:
    """Of `exp(2 pi i * turn)`: a row of high parts, and a row of what remains."""
    one, angle, low_bits = (1 << _BITS, 0), int(_TAU * turn * 2**_BITS), _BITS - _HIGH_BITS
    terms = [*accumulate(((0, angle // n) for n in range(1, _SERIES_TERMS)), _times, initial=one)]
    root = sum(real for real, _ in terms), sum(imag for _, imag in terms)
    powers = np.array([*accumulate(repeat(root, count - 1), _times, initial=one)], object)
    high = powers >> low_bits << low_bits
    return (np.array([high, powers - high], float) / 2.0**_BITS).view(complex)[..., 0]
