"""The processor's dot products: each 32-bit lane adds up the products of two or four narrow numbers."""

import re
from functools import cache
from typing import Any

from llvmlite import ir

from convjit.backend.cpu.runtime import compiler
from convjit.backend.cpu.runtime.machine import ISA, VECTOR_BYTES
from convjit.backend.cpu.simd.value import Value, builder, intrinsic, llvm_type
from convjit.problem.dtypes import is_bfloat16, named

# LLVM aborts on an instruction that the processor lacks. So we give it plain arithmetic, and see which ones it picks.
_BYTE_PROBE = """
define i32 @{widen}(ptr %cells, ptr %weights) "min-legal-vector-width"="512" {{
  %narrow_x = load <64 x i8>, ptr %cells
  %narrow_w = load <64 x i8>, ptr %weights
  %x = {widen} <64 x i8> %narrow_x to <64 x i32>
  %w = sext <64 x i8> %narrow_w to <64 x i32>
  %products = mul <64 x i32> %x, %w
  %sum = call i32 @llvm.vector.reduce.add.v64i32(<64 x i32> %products)
  ret i32 %sum
}}"""
_PROBE = f"""{_BYTE_PROBE.format(widen="zext")}{_BYTE_PROBE.format(widen="sext")}
declare i32 @llvm.vector.reduce.add.v64i32(<64 x i32>)
define void @round(ptr %cells) "min-legal-vector-width"="512" {{
  %wide = load <16 x float>, ptr %cells
  %narrow = fptrunc <16 x float> %wide to <16 x bfloat>
  store <16 x bfloat> %narrow, ptr %cells
  ret void
}}"""

# The types of the two factors, the intrinsic, and what shows in the probe's code if the processor has it.
_INSTRUCTIONS = {
    "AVX-512": [
        ("uint8", "int8", "x86.avx512.vpdpbusd.512", "vpdpbusd.*zmm"),
        ("int16", "int16", "x86.avx512.vpdpwssd.512", "vpdpbusd.*zmm"),
        ("bfloat16", "bfloat16", "x86.avx512bf16.dpbf16ps.512", r"vcvtneps2bf16\s"),
    ],
    "AVX2": [
        ("uint8", "int8", "x86.avx512.vpdpbusd.256", "vpdpbusd"),
        ("int16", "int16", "x86.avx512.vpdpwssd.256", "vpdpbusd"),
    ],
    "NEON": [
        ("int8", "int8", "aarch64.neon.sdot.v4i32.v16i8", r"\bsdot"),
        ("uint8", "uint8", "aarch64.neon.udot.v4i32.v16i8", r"\bsdot"),
        ("uint8", "int8", "aarch64.neon.usdot.v4i32.v16i8", "usdot"),
        ("bfloat16", "bfloat16", "aarch64.neon.bfdot.v4f32.v8bf16", "bfcvt"),
    ],
}


class _BFloatType(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT = _BFloatType()


@cache
def _available() -> dict[tuple[str, str], str]:
    code = compiler.assembly(_PROBE)
    return {(a, b): name for a, b, name, sign in _INSTRUCTIONS.get(ISA, ()) if re.search(sign, code)}


def has_dot(first: str, second: str) -> bool:
    """Whether `dot_add` takes factors of the types of these names."""
    return (first, second) in _available() or (second, first) in _available()


def dot_add(a: Value, b: Value, addend: Value) -> Value:
    """Of whole vectors. Integers wrap, and subnormal floats count as zero."""
    if (a.dtype.name, b.dtype.name) not in _available():
        a, b = b, a
    name, kind = _available()[a.dtype.name, b.dtype.name], _factor_type(a, addend)
    factors = [builder.get().bitcast(factor.code, kind) for factor in (a, b)]
    return Value(intrinsic(name, addend.code.type, [addend.code, *factors]), addend.dtype)


def _factor_type(factor: Value, addend: Value) -> Any:
    """Older LLVMs take x86's integer factors as 32-bit lanes, and newer ones still read that spelling."""
    if is_bfloat16(factor.dtype):
        return ir.VectorType(_BFLOAT, VECTOR_BYTES // 2)
    return factor.code.type if ISA == "NEON" else addend.code.type


def round_to_bfloat16(value: Value) -> Value:
    """One instruction, where there is a dot product of bfloat16. It too may take a subnormal for zero."""
    emit, bfloat16 = builder.get(), named("bfloat16")
    rounded = emit.fptrunc(value.code, ir.VectorType(_BFLOAT, value.lanes))
    return Value(emit.bitcast(rounded, llvm_type(bfloat16, value.lanes)), bfloat16)
