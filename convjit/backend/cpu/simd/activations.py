"""Activations on vectors, accurate to a few units in the last place. NaN passes through all of them."""

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from convjit.backend.cpu.runtime.machine import FUSES_MULTIPLY_ADD
from convjit.backend.cpu.simd.value import Value, maximum, minimum, multiply_add, select
from convjit.problem.dtypes import FLOAT64

_LN2_HIGH = 0.693359375  # short enough that its product with any exponent is exact
_LN2_LOW = -2.1219444005469057e-4
_ERFC_LIMIT, _ERFC_PIVOT = 26.0, 3.0


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = multiply_add(total, x, coefficient)
    return total


@cache
def _fit(function: Callable[[float], float], degree: int, low: float, high: float) -> list[float]:
    series = Chebyshev.interpolate(np.vectorize(function), degree, [low, high])
    return [*map(float, series.convert(kind=Polynomial).coef)]


def _reduce(x: Value, sign: int = 1) -> tuple[Value, Value]:
    """`scale` and `small`, with exp(sign x) = scale * exp(sign small). Past the type's range, the scale is 0 or inf.

    The caller keeps x within `_exp_limit`.
    """
    info, bits = np.finfo(x.dtype), np.dtype(f"i{x.dtype.itemsize}")
    # Adding 1.5 * 2^mantissa leaves the rounded, biased exponent in the low bits.
    shifter = 1.5 * 2.0**info.nmant + info.maxexp - 1
    shifted = multiply_add(x, sign / math.log(2), shifter)
    exponent = shifted - shifter
    small = x
    # The float32 nearest to log 2 is unusually near, so a fused product needs no second part.
    for part in [math.log(2)] if FUSES_MULTIPLY_ADD and x.dtype != FLOAT64 else [_LN2_HIGH, _LN2_LOW]:
        small = multiply_add(exponent, -sign * part, small)
    return (shifted.cast("bitcast", bits) << info.nmant).cast("bitcast", x.dtype), small


def _exp_limit(x: Value, overflows: bool) -> float:
    return (np.finfo(x.dtype).maxexp - 1 + overflows) * math.log(2)


def _chord_slope(x: float) -> float:
    return math.expm1(x) / x if x else 1.0


def _exp_series(x: Value, sign: int = 1, spare_terms: int = 0) -> list[float]:
    """For exp(sign x) after `_reduce`. What remains without the leading 1 needs a spare term to be as accurate."""
    if x.dtype == FLOAT64:
        series = [1 / math.factorial(power) for power in range(14)]
    else:
        series = [1, *_fit(_chord_slope, 4 + spare_terms, -math.log(2) / 2, math.log(2) / 2)]
    return [sign**power * coefficient for power, coefficient in enumerate(series)]


def _exp_parts(x: Value) -> tuple[Value, Value]:
    """`scale` and `rest`, with exp(x) = scale * (1 + rest), for x <= 0."""
    scale, small = _reduce(maximum(x, -_exp_limit(x, False)))
    return scale, small * _polynomial(small, _exp_series(x, spare_terms=1)[1:])


def _exp(x: Value) -> Value:
    scale, small = _reduce(maximum(x, -_exp_limit(x, False)))
    return scale * _polynomial(small, _exp_series(x))


def _inverse_sigmoid(x: Value) -> Value:
    """1 + exp(-x)."""
    scale, small = _reduce(minimum(maximum(x, -_exp_limit(x, True)), _exp_limit(x, False)), -1)
    return multiply_add(scale, _polynomial(small, _exp_series(x, -1)), 1)


def _tanh(x: Value) -> Value:
    scale, rest = _exp_parts(x.apply("fabs") * -2)
    expm1 = multiply_add(scale, rest, scale - 1)
    return (expm1 / (expm1 + 2)).apply("copysign", x)


def _smooth_erfc(t: float) -> float:
    a = _ERFC_PIVOT * (1 + t) / (1 - t)
    return math.erfc(a) * math.exp(a * a) / 2


def _gelu(x: Value) -> Value:
    """erfc(a) is exp(-a^2) times a function that is smooth in t = (a - pivot) / (a + pivot)."""
    degree, last = 22 if x.dtype == FLOAT64 else 10, (_ERFC_LIMIT - _ERFC_PIVOT) / (_ERFC_LIMIT + _ERFC_PIVOT)
    size, pivot = minimum(x.apply("fabs"), _ERFC_LIMIT * math.sqrt(2)), _ERFC_PIVOT * math.sqrt(2)
    tail = _exp(x * x * -0.5) * _polynomial((size - pivot) / (size + pivot), _fit(_smooth_erfc, degree, -1, last))
    return x * select(x > 0, x.like(1) - tail, tail)


def _elu(x: Value) -> Value:
    scale, rest = _exp_parts(minimum(x, 0))
    return select(x < 0, multiply_add(scale, rest, scale - 1), x)


def _hardsigmoid(x: Value) -> Value:
    return minimum(maximum(x + 3, 0), 6) * (1 / 6)


def leaky(x: Value, slope: Value) -> Value:
    return select(x < 0, x * slope, x)


def activate(name: str | None, x: Value, slope: Callable[[], Value]) -> Value:
    return leaky(x, slope()) if name == "leaky_relu" else ACTIVATIONS[name](x)


ACTIVATIONS: dict[str | None, Callable[[Value], Value]] = {
    None: lambda x: x,
    "relu": lambda x: maximum(x, 0),
    "relu6": lambda x: minimum(maximum(x, 0), 6),
    "elu": _elu,
    "gelu": _gelu,
    "silu": lambda x: x / _inverse_sigmoid(x),
    "sigmoid": lambda x: x.like(1) / _inverse_sigmoid(x),
    "tanh": _tanh,
    "hardswish": lambda x: x * _hardsigmoid(x),
    "hardsigmoid": _hardsigmoid,
    "negative": lambda x: -x,
    "square": lambda x: x * x,
    "sqrt": lambda x: x.apply("sqrt"),
}
