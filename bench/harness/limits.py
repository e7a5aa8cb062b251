"""The CPU's measured limits: multiply-adds from registers, and a plain copy."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial, reduce
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from bench.harness.race import wall_clock
from bench.harness.workloads import Workload
from bench.peers import THREADS
from convjit.backend.cpu.runtime import machine

_LANES = machine.VECTOR_BYTES // 4
_CHAINS = machine.REGISTERS * 3 // 4  # enough independent sums to fill the pipelines, and all in registers
_STEPS = 4_000_000


def cpu(row: Workload) -> dict[str, object]:
    """The copy is as large as the row, so it sits in the same cache."""
    source, target = (torch.from_numpy(np.ones(row.nbytes // 8, np.float32)) for _ in range(2))
    copy = row.nbytes / min(min(wall_clock(partial(target.copy_, source))) for _ in range(2))
    return row.limits(_float32_peak() * 4 / np.dtype(row.dtype).itemsize, copy)


@cache
def _float32_peak() -> float:
    with ThreadPoolExecutor(THREADS) as pool:
        turns = [wall_clock(lambda: list(pool.map(_spin, [np.float32(0.5)] * THREADS))) for _ in range(8)]
    return 2 * _LANES * _CHAINS * _STEPS * THREADS / min(map(min, turns))


@intrinsic
def _multiply_adds(typing: Any, value: Any) -> tuple[Any, Any]:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        vector = ir.VectorType(ir.FloatType(), _LANES)
        kind = ir.FunctionType(vector, [vector] * 3)
        multiply_add = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{_LANES}f32")
        factor = vector([0.5 + lane / 100 for lane in range(_LANES)])
        term = builder.insert_element(factor, arguments[0], cgutils.int32_t(0))
        sums = [cgutils.alloca_once_value(builder, vector([float(chain)] * _LANES)) for chain in range(_CHAINS)]
        with cgutils.for_range(builder, cgutils.intp_t(_STEPS)):
            for total in sums:
                builder.store(builder.call(multiply_add, [factor, builder.load(total), term]), total)
        # Every lane of every sum must reach the result, or LLVM leaves it out.
        cells = [builder.extract_element(builder.load(s), cgutils.int32_t(i)) for s in sums for i in range(_LANES)]
        return reduce(builder.fadd, cells)

    return numba.float32(numba.float32), generate


@numba.njit(nogil=True)
def _spin(value: np.float32) -> np.float32:
    return _multiply_adds(value)
