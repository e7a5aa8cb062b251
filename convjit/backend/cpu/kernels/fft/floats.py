"""Routines pass only words, so a float64 travels as its bits. Those of positive numbers compare as the numbers do."""

import numpy as np

from convjit.backend.cpu.kernels.fft.transform import LANES
from convjit.backend.cpu.simd import Value, splat, unrolled
from convjit.backend.cpu.simd.value import builder, llvm_type
from convjit.problem.dtypes import FLOAT64, INT64


def bits_of(number: float) -> int:
    return int(np.float64(number).view(np.int64))


INFINITY, ONE, TINY = bits_of(np.inf), bits_of(1.0), bits_of(2.0**-1022)
DOUBLING = bits_of(2.0) - ONE  # what doubling a number adds to its bits


def as_float(bits: Value) -> Value:
    return bits.cast("bitcast", FLOAT64)


def as_vector(bits: Value) -> Value:
    return splat(as_float(bits), LANES)


def as_bits(number: Value) -> Value:
    """Of a number, or of a vector of one."""
    return Value(builder.get().bitcast(number.code, llvm_type(INT64, None)), INT64)


def rounded(vector: Value, quantum: Value) -> Value:
    """To multiples of `quantum`, which is the bits of a power of two. One of zero leaves `vector` as it is."""
    shifter = as_vector(quantum) * (1.5 * 2.0**52)
    return vector + shifter - shifter


@unrolled
def product(first: Value, second: Value) -> Value:
    """Without a sign, so that a NaN's bits are above those of infinity."""
    return as_bits((as_float(first) * as_float(second)).apply("fabs"))


@unrolled
def total(first: Value, second: Value) -> Value:
    return as_bits(as_float(first) + as_float(second))
