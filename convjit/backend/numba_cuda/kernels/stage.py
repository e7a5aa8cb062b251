"""Index arithmetic, and reading the padded input and the weights."""

from collections.abc import Callable
from typing import Any

import numpy as np

from convjit.backend.numba_cuda.kernels.numbers import chain, converter, inline


def taker(constants: dict[str, Any]) -> Callable[..., Any]:
    """`take(number, divisor)` gives the lowest digit in that base, and the rest.

    Numba widens all integer arithmetic to 64 bits. Casts to the index type, here and elsewhere, narrow it again.
    """
    wide, index = constants["Index"].itemsize == 8, constants["Index"].type

    @inline
    def take(number, divisor):
        rest = (
            number // divisor.value
            if wide
            else (np.int64(number) & 0xFFFFFFFF) * (divisor.magic & 0xFFFFFFFF) >> divisor.shift
        )
        return index(number + rest * divisor.negative), index(rest)

    return take


def rounder(constants: dict[str, Any], name: str) -> Callable[..., Any]:
    """Weights, bias and residual pass through the operand type on their way into a sum."""
    return chain(converter(constants[name], constants["Operand"]), converter(constants["Operand"], constants["Sum"]))


def cell_reader(constants: dict[str, Any]) -> Callable[..., Any]:
    widen, index = converter(constants["X"], constants["Sum"]), constants["Index"].type

    @inline
    def read_cell(p, x, fill, n, depth, row, column, channel):
        """The cell at these source indices or markers."""
        marker = min(depth, row, column)
        if marker < 0:
            return widen(fill[index(~marker * p.groups * p.inputs + channel)])
        return widen(x[index(offset(p.x_strides, n, depth, row, column, channel))])

    return read_cell


def factor_reader(constants: dict[str, Any]) -> Callable[..., Any]:
    rounded, one = rounder(constants, "W"), constants["Sum"].type(1)
    return inline(lambda axis, w, tap: rounded(w[axis.factor + tap * axis.factor_pitch]) if axis.separable else one)


def weight_reader(constants: dict[str, Any]) -> Callable[..., Any]:
    cast, separable, weighted = constants["Sum"].type, constants["SEPARABLE"], constants["WEIGHTED"]
    factor, rounded = factor_reader(constants), rounder(constants, "W")

    @inline
    def weight_of(p, weights, d, h, w, group, own_input, output):
        if separable:
            return cast(factor(p.d, weights, d) * factor(p.h, weights, h) * factor(p.w, weights, w))
        if weighted:
            return rounded(weights[weight_offset(p.weight_strides, d, h, w, group, own_input, output)])
        return cast(1)

    return weight_of


@inline
def position(axis, output, tap):
    return output * axis.stride + tap * axis.dilation - axis.before


@inline
def source(axis, borders, at):
    """The input index at a position, or a marker. A tile may hang over the table's end, and uses nothing from there."""
    if 0 <= at < axis.inside:
        return at
    return borders[min(at + (axis.before_entry if at < 0 else axis.after_entry), axis.last)]


@inline
def offset(strides, n, d, h, w, channel):
    return n * strides.n + d * strides.d + h * strides.h + w * strides.w + channel * strides.channel


@inline
def weight_offset(strides, d, h, w, group, own_input, output):
    return (
        d * strides.d
        + h * strides.h
        + w * strides.w
        + group * strides.group
        + own_input * strides.input
        + output * strides.output
    )
