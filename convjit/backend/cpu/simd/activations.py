"""Activations on vectors, accurate to a few units in the last place. NaN passes through all of them."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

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


def _exp_parts(x: Value) -> tuple[Value, Value]:
    """`scale` and `rest`, with exp(x) = scale * (1 + rest), for x <= 0. Underflow gives a scale of zero."""
    info, bits = np.finfo(x.dtype), np.dtype(f"i{x.dtype.itemsize}")
    bias = info.maxexp - 1
    x = maximum(x, -bias * math.log(2))
    # Adding 1.5 * 2^mantissa leaves the rounded, biased exponent in the low bits.
    shifter = 1.5 * 2.0**info.nmant + bias
    shifted = multiply_add(x, 1 / math.log(2), shifter)
    exponent = shifted - shifter
    small = multiply_add(exponent, -_LN2_LOW, multiply_add(exponent, -_LN2_HIGH, x))
    taylor = [1 / math.factorial(power) for power in range(1, 14 if x.dtype == FLOAT64 else 8)]
    return (shifted.cast("bitcast", bits) << info.nmant).cast("bitcast", x.dtype), small * _polynomial(small, taylor)


def _exp(x: Value) -> Value:
    scale, rest = _exp_parts(x)
    return multiply_add(scale, rest, scale)


def _sigmoid(x: Value) -> Value:
    decay = _exp(-x.apply("fabs"))
    return select(x >= 0, 1, decay) / (decay + 1)


def _tanh(x: Value) -> Value:
    scale, rest = _exp_parts(x.apply("fabs") * -2)
    expm1 = multiply_add(scale, rest, scale - 1)
    return (expm1 / (expm1 + 2)).apply("copysign", x)


def _gelu(x: Value) -> Value:
    """erfc(a) is exp(-a^2) times a function that is smooth in t = (a - pivot) / (a + pivot)."""

    def smooth_part(t: float) -> float:
        a = _ERFC_PIVOT * (1 + t) / (1 - t)
        return math.erfc(a) * math.exp(a * a) / 2

    domain = [-1, (_ERFC_LIMIT - _ERFC_PIVOT) / (_ERFC_LIMIT + _ERFC_PIVOT)]
    fit = Chebyshev.interpolate(np.vectorize(smooth_part), 22 if x.dtype == FLOAT64 else 10, domain)
    a = minimum(x.apply("fabs") * math.sqrt(0.5), _ERFC_LIMIT)
    t = (a - _ERFC_PIVOT) / (a + _ERFC_PIVOT)
    tail = _exp(x * x * -0.5) * _polynomial(t, list(map(float, fit.convert(kind=Polynomial).coef)))
    return x * select(x > 0, -tail + 1, tail)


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
    "silu": lambda x: x * _sigmoid(x),
    "sigmoid": _sigmoid,
    "tanh": _tanh,
    "hardswish": lambda x: x * _hardsigmoid(x),
    "hardsigmoid": _hardsigmoid,
    "negative": lambda x: -x,
    "square": lambda x: x * x,
    "sqrt": lambda x: x.apply("sqrt"),
}
