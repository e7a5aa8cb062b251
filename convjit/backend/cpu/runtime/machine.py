"""The vector unit that Numba compiles for, and the cache sizes that tiles are cut to."""

import platform

import numpy as np
from numba.core.registry import cpu_target

from convjit.counts import ceil_div, round_up

CODEGEN = cpu_target.target_context.codegen()
_, CPU_NAME, FEATURES = CODEGEN.magic_tuple()

# REGISTERS is how many a tile may fill.
if platform.machine().lower() in ("aarch64", "arm64"):
    ISA, VECTOR_BYTES, REGISTERS = "NEON", 16, 30  # of 32: LLVM loads a few operands ahead
elif "+avx512f" in FEATURES.split(","):
    ISA, VECTOR_BYTES, REGISTERS = "AVX-512", 64, 32
elif "+f16c" in FEATURES.split(",") or (not FEATURES and CPU_NAME not in ("generic", "x86-64")):
    ISA, VECTOR_BYTES, REGISTERS = "AVX2", 32, 16
else:
    ISA, VECTOR_BYTES, REGISTERS = "128-bit vectors", 16, 16
CONVERTS_FLOAT16 = ISA != "128-bit vectors"

LINE = 64
L1_BYTES = 32 << 10
L2_BYTES = 512 << 10  # the share of a core's second-level cache that a job's own data may fill

# The rounding error of a float32 sum grows with the root of its length, so longer sums are added up in blocks.
LONGEST_SUM = 1024


def lanes(dtype: np.dtype) -> int:
    return VECTOR_BYTES // dtype.itemsize


def pixel_pitch(nbytes: int) -> int:
    """Whole vectors, and skewed if pixels would otherwise crowd into a few cache sets."""
    pitch = round_up(nbytes, VECTOR_BYTES)
    return skewed(pitch) if pitch % (4 * LINE) == 0 else pitch


def skewed(nbytes: int) -> int:
    """A pitch of at least `nbytes` that is an odd number of cache lines, so that rows spread over all cache sets."""
    return (ceil_div(nbytes, LINE) | 1) * LINE
