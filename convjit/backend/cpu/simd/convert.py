"""Conversions between all supported types. Floats round to nearest even; integers saturate, with NaN as 0."""

import numpy as np
from llvmlite import ir

from convjit.backend.cpu.runtime.machine import CONVERTS_FLOAT16
from convjit.backend.cpu.simd.dot import has_dot, round_to_bfloat16
from convjit.backend.cpu.simd.value import Value, builder, maximum, minimum, select
from convjit.problem.dtypes import FLOAT16, FLOAT32, FLOAT64, integer_range, is_bfloat16, is_float, named

_BITS = np.dtype("uint32")


def convert(value: Value, dtype: np.dtype) -> Value:
    source = value.dtype
    if source == dtype:
        return value
    if is_bfloat16(source):
        return convert((value.cast("zext", _BITS) << 16).cast("bitcast", FLOAT32), dtype)
    if source == FLOAT16:
        return convert(_from_float16(value), dtype)
    if is_bfloat16(dtype):
        return _to_bfloat16(convert(value, FLOAT32))
    if dtype == FLOAT16:
        return _to_float16(_round_to_odd(value) if source == FLOAT64 else convert(value, FLOAT32))
    if is_float(source):
        return (
            value.cast("fpext" if dtype == FLOAT64 else "fptrunc", dtype) if is_float(dtype) else _round(value, dtype)
        )
    if is_float(dtype):
        return value.cast("uitofp" if source.kind == "u" else "sitofp", dtype)
    return _saturate(value, dtype)


def _to_bfloat16(value: Value) -> Value:
    bits = value.cast("bitcast", _BITS)
    if (value.lanes or 1) > 1 and has_dot("bfloat16", "bfloat16"):
        # A subnormal is rounded under the next exponent, whose numbers are as far apart.
        is_tiny = (bits & 0x7F800000).equals(0)
        narrow = round_to_bfloat16(select(is_tiny, bits | 0x800000, bits).cast("bitcast", FLOAT32))
        return select(is_tiny, narrow - 0x80, narrow)
    rounded = bits + ((bits >> 16) & 1) + 0x7FFF
    return (select(value.is_nan(), bits | 0x400000, rounded) >> 16).cast("trunc", named("bfloat16"))


def _half_type(value: Value) -> ir.Type:
    return ir.HalfType() if value.lanes is None else ir.VectorType(ir.HalfType(), value.lanes)


def _from_float16(value: Value) -> Value:
    if CONVERTS_FLOAT16:
        return Value(builder.get().bitcast(value.code, _half_type(value)), FLOAT16).cast("fpext", FLOAT32)
    bits = value.cast("zext", _BITS)
    shifted = (bits & 0x7FFF) << 13
    rebiased = (shifted.cast("bitcast", FLOAT32) * 2.0**112).cast("bitcast", _BITS)
    magnitude = select(shifted >= 0x7C00 << 13, shifted | 0x7F800000, rebiased)
    return (magnitude | (bits & 0x8000) << 16).cast("bitcast", FLOAT32)


def _to_float16(value: Value) -> Value:
    if CONVERTS_FLOAT16:
        return Value(builder.get().fptrunc(value.code, _half_type(value)), FLOAT16).cast("bitcast", FLOAT16)
    size = minimum(value.apply("fabs"), 65536)
    bits = size.cast("bitcast", _BITS)
    normal = (bits + ((bits >> 13) & 1) + 0xFFF - (112 << 23)) >> 13
    subnormal = (size + 0.5).cast("bitcast", _BITS) & 0xFFFF  # adding a half leaves it in the low bits, rounded
    magnitude = select(value.is_nan(), 0x7E00, select(size < 2.0**-14, subnormal, normal))
    return (magnitude | (value.cast("bitcast", _BITS) >> 16) & 0x8000).cast("trunc", FLOAT16)


def _round_to_odd(value: Value) -> Value:
    """To float32 in such a way that a second rounding gives what a single one would."""
    narrow = value.cast("fptrunc", FLOAT32)
    back, bits = narrow.cast("fpext", FLOAT64), narrow.cast("bitcast", _BITS)
    truncated = select(back.apply("fabs") > value.apply("fabs"), bits - 1, bits)
    return select(back.equals(value), bits, truncated | 1).cast("bitcast", FLOAT32)


def _round(value: Value, dtype: np.dtype) -> Value:
    low, high = integer_range(dtype)
    raised = select(value > 0, value, value.like(0)) if low == 0 else maximum(select(value.is_nan(), 0, value), low)
    if dtype.itemsize < 4:
        # Beside a number this large no fraction is left, and the low bits are the rounded integer's.
        shifted = minimum(raised, high) + 1.5 * 2.0 ** np.finfo(value.dtype).nmant
        return shifted.cast("bitcast", np.dtype(f"i{value.dtype.itemsize}")).cast("trunc", dtype)
    whole = raised.apply("rint")
    return select(whole >= high, high, whole.cast("fptoui" if dtype.kind == "u" else "fptosi", dtype))


def _saturate(value: Value, dtype: np.dtype) -> Value:
    (low, high), (source_low, source_high) = integer_range(dtype), integer_range(value.dtype)
    value = maximum(value, low) if source_low < low else value
    value = minimum(value, high) if source_high > high else value
    widen = "zext" if value.dtype.kind == "u" else "sext"
    return value.cast("trunc" if dtype.itemsize < value.dtype.itemsize else widen, dtype)
