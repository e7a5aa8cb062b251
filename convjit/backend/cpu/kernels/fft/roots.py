"""Roots of unity with twice float64's digits, since their error counts in every level's bound."""

from fractions import Fraction
from functools import cache
from itertools import accumulate, repeat
from math import isqrt

import numpy as np

# A few roots are found in fixed point, as pairs of integers.
_BITS, _SERIES_TERMS = 128, 70
_TAU = Fraction("6.283185307179586476925286766559005768394339")
_PIECE_BITS = 25  # so few that complex products of pieces are exact in float64, and so are sums of two

_Fixed = tuple[int, int]


def roots(numerators: np.ndarray, denominator: int) -> np.ndarray:
    """`exp(2 pi i * numerators / denominator)`, for fractions under one. Each is a product from two short tables.

    A new last axis holds the rounded root, and what rounding has left.
    """
    base = isqrt(denominator) + 1
    far, near = np.divmod(numerators, base)
    a, b, c = _powers(Fraction(base, denominator), base)[:, far]
    d, e, f = _powers(Fraction(1, denominator), base)[:, near]
    first, second = a * d, a * e + b * d
    rough = first + second
    rest = (first - rough + second) + (a * f + b * (e + f) + c * (d + e + f))
    high = rough + rest
    return np.stack([high, rough - high + rest], -1)


@cache
def cosine_and_sine(turn: Fraction) -> tuple[Fraction, Fraction]:
    real, imag = _root(turn)
    return Fraction(real, 2**_BITS), Fraction(imag, 2**_BITS)


def _times(first: _Fixed, second: _Fixed) -> _Fixed:
    (a, b), (c, d) = first, second
    return (a * c - b * d) >> _BITS, (a * d + b * c) >> _BITS


def _root(turn: Fraction) -> _Fixed:
    angle = int(_TAU * turn * 2**_BITS)
    terms = [*accumulate(((0, angle // n) for n in range(1, _SERIES_TERMS)), _times, initial=(1 << _BITS, 0))]
    return sum(real for real, _ in terms), sum(imag for _, imag in terms)


def _powers(turn: Fraction, count: int) -> np.ndarray:
    """Of `exp(2 pi i * turn)`: two rows of exact pieces, and a row of what remains."""
    rest, pieces = np.array([*accumulate(repeat(_root(turn), count - 1), _times, initial=(1 << _BITS, 0))], object), []
    for dropped in _BITS - _PIECE_BITS, _BITS - 2 * _PIECE_BITS:
        pieces.append(rest + (1 << dropped - 1) >> dropped << dropped)
        rest = rest - pieces[-1]
    return (np.array([*pieces, rest], float) / 2.0**_BITS).view(complex)[..., 0]
