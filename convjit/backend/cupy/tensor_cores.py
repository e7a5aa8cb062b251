"""When a layer may use the tensor cores, and in what arithmetic."""

from convjit.arrays.driver import Gpu
from convjit.problem import Problem
from convjit.problem.dtypes import FLOAT32

_LONGEST_SUM = 2**16  # terms; the tensor cores' truncation adds up

# Multiply-adds of 16-bit floats into float32 sums, over plain float32 ones, from the data sheets. Cards that are not
# listed count as the slowest, the GeForce ones.
_PEAKS = {80: 16, 90: 16, 100: 8, 103: 8}
_LEAST_PEAK = 2


def declines(problem: Problem) -> str | None:
    if problem.x.dtype.name not in ("float32", "float16", "bfloat16") or problem.operand_dtype != problem.x.dtype:
        return "it takes float32, float16 or bfloat16"
    if problem.precision == "highest" or problem.sum_dtype != FLOAT32:
        return "precision='highest' allows only plain multiply-adds"
    if splits(problem) and problem.group_inputs < 16:
        return "precision='high' allows split products only from 16 inputs a group"
    if problem.taps * problem.group_inputs > _LONGEST_SUM:
        return f"a sum has more than {_LONGEST_SUM:,} terms"
    return None


def splits(problem: Problem) -> bool:
    return problem.x.dtype == FLOAT32 and problem.precision == "high"


def product_cost(problem: Problem, gpu: Gpu) -> float:
    """At the peak. TF32 has half the rate of the 16-bit types, and a split product takes three."""
    return problem.x.dtype.itemsize / 2 * (3 if splits(problem) else 1) / _PEAKS.get(gpu.capability, _LEAST_PEAK)


def is_strided(problem: Problem) -> bool:
    """Whether each pixel brings several cells into the halo."""
    return any(min(axis.stride, axis.kernel) > 1 for axis in problem.axes)
