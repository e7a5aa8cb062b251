"""From a sum to a result: the average's count, bias, residual, activation and y's type."""

import math
from collections.abc import Callable
from typing import Any

from convjit.backend.numba_cuda.kernels.numbers import converter, inline
from convjit.backend.numba_cuda.kernels.stage import offset, position, rounder


def finisher(constants: dict[str, Any]) -> Callable[..., None]:
    cast, index, narrow = constants["Sum"].type, constants["Index"].type, converter(constants["Sum"], constants["Y"])
    averages = constants["REDUCTION"].name == "average"
    has_bias, has_residual = constants["HAS_BIAS"], constants["HAS_RESIDUAL"]
    round_bias, round_residual = rounder(constants, "Bias"), rounder(constants, "Residual")
    is_leaky = constants["ACTIVATION"].name == "leaky_relu"
    activate = inline(_activation("none" if is_leaky else constants["ACTIVATION"].name, cast))

    @inline
    def finish(p, bias, residual, slopes, y, n, d, h, w, channel, total):
        if averages:
            total = cast(total / (cast(_counted(p.d, d)) * cast(_counted(p.h, h)) * cast(_counted(p.w, w))))
        if has_bias:
            total = cast(total + round_bias(bias[channel * p.bias_pitch]))
        if has_residual:
            total = cast(total + round_residual(residual[index(offset(p.residual_strides, n, d, h, w, channel))]))
        if is_leaky and total < 0:
            total = cast(total * slopes[channel])
        y[index(offset(p.y_strides, n, d, h, w, channel))] = narrow(cast(activate(cast(total))))

    return finish


def _activation(name: str, cast: Any) -> Callable[[Any], Any]:
    zero, one, two, three, six, scale = map(cast, (0, 1, 2, 3, 6, -math.sqrt(0.5)))

    @inline
    def sigmoid(v):
        small = cast(math.exp(-abs(v)))
        return (small if v < zero else one) / (one + small)

    @inline
    def hardsigmoid(v):
        return zero if v < -three else one if v > three else (v + three) / six

    return {
        "none": lambda v: v,
        "relu": lambda v: zero if v < zero else v,
        "relu6": lambda v: zero if v < zero else six if v > six else v,
        "elu": lambda v: math.expm1(v) if v < zero else v,
        "gelu": lambda v: v / two * math.erfc(v * scale),
        "silu": lambda v: v * sigmoid(v),
        "sigmoid": lambda v: sigmoid(v),
        "tanh": lambda v: math.tanh(v),
        "hardswish": lambda v: v * hardsigmoid(v),
        "hardsigmoid": lambda v: hardsigmoid(v),
        "negative": lambda v: -v,
        "square": lambda v: v * v,
        "sqrt": lambda v: math.sqrt(v),
    }[name]


@inline
def _counted(axis, output):
    """The taps of one output that an average counts."""
    if position(axis, output, 0) >= axis.counted_from and position(axis, output, axis.kernel - 1) < axis.counted_to:
        return axis.kernel
    count = 0
    for tap in range(axis.kernel):
        count += axis.counted_from <= position(axis, output, tap) < axis.counted_to
    return count
