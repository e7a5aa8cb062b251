"""The vector unit that routines are compiled for, and the sizes of the caches."""

import platform
from pathlib import Path

import numpy as np

from convjit.backend.cpu.runtime import compiler
from convjit.counts import ceil_div, round_up

# A processor may be given by name alone, so we ask LLVM what it would use on it.
_PROBE = """
define void @probe(ptr %cells) "min-legal-vector-width"="512" {
  %narrow = load <16 x half>, ptr %cells
  %wide = fpext <16 x half> %narrow to <16 x float>
  %sums = call <16 x float> @llvm.fmuladd.v16f32(<16 x float> %wide, <16 x float> %wide, <16 x float> %wide)
  store <16 x float> %sums, ptr %cells
  ret void
}
declare <16 x float> @llvm.fmuladd.v16f32(<16 x float>, <16 x float>, <16 x float>)"""
_CODE = compiler.assembly(_PROBE)

# REGISTERS is how many a tile may fill.
if platform.machine().lower() in ("aarch64", "arm64"):
    ISA, VECTOR_BYTES, REGISTERS = "NEON", 16, 30  # of 32: LLVM loads a few operands ahead
elif "vcvtph2ps" not in _CODE:
    ISA, VECTOR_BYTES, REGISTERS = "128-bit vectors", 16, 16
elif "zmm" in _CODE:
    ISA, VECTOR_BYTES, REGISTERS = "AVX-512", 64, 32
else:
    ISA, VECTOR_BYTES, REGISTERS = "AVX2", 32, 16
CONVERTS_FLOAT16 = "extendhfsf" not in _CODE  # which is a library function that Python need not have
FUSES_MULTIPLY_ADD = "fmadd" in _CODE or "fmla" in _CODE

LINE = 64

# Bytes by level, for the first core. Only Linux lists them.
_DATA_CACHES = {
    int((size.parent / "level").read_text()): int(size.read_text().strip().removesuffix("K")) << 10
    for size in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    if (size.parent / "type").read_text().strip() != "Instruction"
}
L1_BYTES = _DATA_CACHES.get(1) or 48 << 10
L2_BYTES = _DATA_CACHES.get(2) or 1 << 20
L3_BYTES = _DATA_CACHES.get(3) or 16 << 20


def lanes(dtype: np.dtype) -> int:
    return VECTOR_BYTES // dtype.itemsize


def pixel_pitch(nbytes: int) -> int:
    """Whole vectors, and skewed if pixels would otherwise crowd into a few cache sets."""
    pitch = round_up(nbytes, VECTOR_BYTES)
    return skewed(pitch) if pitch % (4 * LINE) == 0 else pitch


def skewed(nbytes: int) -> int:
    """A pitch of at least `nbytes` that is an odd number of cache lines, so that rows spread over all cache sets."""
    return (ceil_div(nbytes, LINE) | 1) * LINE
