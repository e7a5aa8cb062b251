"""Routines pass only words, so a float64 travels as its bits. Those of positive numbers compare as the numbers do."""

import numpy as np

from convjit.backend.cpu.runtime.machine import lanes
from convjit.backend.cpu.simd import Register, Value, constant, shuffle, splat, unrolled
from convjit.backend.cpu.simd.value import builder, llvm_type
from convjit.problem.dtypes import FLOAT64, INT64

LANES = lanes(FLOAT64)


def bits_of(number: float) -> int:
    return int(np.float64(number).view(np.int64))


INFINITY = bits_of(np.inf)
DOUBLING = bits_of(2.0) - bits_of(1.0)  # what doubling a number adds to its bits
# Nothing that is worked out from norms between these two leaves float64's range.
LEAST_NORM, MOST_NORM = 2.0**-400, 2.0**400


def as_float(bits: Value) -> Value:
    return bits.cast("bitcast", FLOAT64)


def as_vector(bits: Value) -> Value:
    return splat(as_float(bits), LANES)


def as_bits(number: Value) -> Value:
    """Of a number, or of a vector of one."""
    return Value(builder.get().bitcast(number.code, llvm_type(INT64, None)), INT64)


def rounded(vector: Value, quantum: Value) -> Value:
    """To multiples of `quantum`, which is the bits of a power of two."""
    return (vector * as_vector(quantum.like(2 * bits_of(1.0)) - quantum)).apply("rint") * as_vector(quantum)


@unrolled
def product(first: Value, second: Value) -> Value:
    """Without a sign, so that a NaN's bits are above those of infinity."""
    return as_bits((as_float(first) * as_float(second)).apply("fabs"))


class Sum:
    """A vector of sums, with what their rounding has lost."""

    def __init__(self, first: Value | None = None) -> None:
        zero = constant(0.0, FLOAT64, LANES)
        self.high, self.low = Register(first or zero), Register(zero)

    def add(self, term: Value, correction: Value | None = None) -> None:
        """A `correction` is far smaller than the terms."""
        before = self.high.value
        self.high.value = after = before + term
        share = after - before
        lost = (before - (after - share)) + (term - share)
        self.low.value += lost + correction if correction else lost

    def join_lanes(self) -> None:
        """Leave the sum of all lanes in each."""
        distance = LANES
        while distance := distance // 2:
            partners = [lane ^ distance for lane in range(LANES)]
            self.add(shuffle([self.high.value], partners), shuffle([self.low.value], partners))
