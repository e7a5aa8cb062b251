"""Conversions between the cell types. 16-bit floats are handled as bits, which needs no CUDA headers."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba import cuda

from convjit.problem.dtypes import FLOAT16, FLOAT32, integer_range, is_bfloat16, is_float

inline = cuda.jit(device=True, forceinline=True)

_HALF_SCALE = np.float32(2.0**112)  # between the exponent biases
_ONE_HALF = np.float32(0.5)


@cache
def converter(source: np.dtype, target: np.dtype) -> Callable[[Any], Any]:
    """Rounds half to even. An integer result saturates, with NaN as 0."""
    if source == target:
        return _same
    if source == FLOAT16 or is_bfloat16(source):
        return chain(_from_half if source == FLOAT16 else _from_bfloat, converter(FLOAT32, target))
    if target == FLOAT16 or is_bfloat16(target):
        return chain(converter(source, FLOAT32), _to_half if target == FLOAT16 else _to_bfloat)
    cast = target.type
    if is_float(target):
        return inline(lambda value: cast(value))
    low, high = integer_range(target)
    if not is_float(source):
        return inline(lambda value: cast(min(max(np.int64(value), low), high)))
    least, most = source.type(low), source.type(high)

    def saturate(value):
        if value >= most:
            return cast(high)
        if value <= least:
            return cast(low)
        return cast(0) if math.isnan(value) else cast(round(value))

    return inline(saturate)


def chain(first: Callable[[Any], Any], second: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return inline(lambda value: second(first(value)))


@inline
def _same(value):
    return value


@inline
def _float(bits):
    return np.uint32(bits).view(np.float32)


@inline
def _bits(value):
    return np.int64(np.float32(value).view(np.uint32))


@inline
def _from_bfloat(bits):
    return _float(np.int64(bits) << 16)


@inline
def _to_bfloat(value):
    bits = _bits(value)
    return np.uint16(0x7FC0 if math.isnan(value) else (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)


@inline
def _from_half(cell):
    bits = np.int64(cell)
    shifted = (bits & 0x8000) << 16 | (bits & 0x7FFF) << 13
    return _float(shifted | 0x7F800000) if bits & 0x7C00 == 0x7C00 else _float(shifted) * _HALF_SCALE


@inline
def _to_half(value):
    bits = _bits(value)
    size = bits & 0x7FFFFFFF
    if size >= 0x47800000:  # 2**16
        half = 0x7E00 if size > 0x7F800000 else 0x7C00
    elif size < 0x38800000:  # 2**-14: adding 0.5 rounds to a subnormal's last place
        half = _bits(_float(size) + _ONE_HALF) - 0x3F000000
    else:
        half = (size - 0x38000000 + 0xFFF + (size >> 13 & 1)) >> 13
    return np.uint16(half | bits >> 16 & 0x8000)
