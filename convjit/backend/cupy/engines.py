"""The dense kernel's engines: when each may be used, and its tile."""

from convjit.arrays.driver import Gpu
from convjit.backend.cupy.dense import Tile
from convjit.counts import round_up
from convjit.problem import Problem
from convjit.problem.dtypes import FLOAT32

_LONGEST_SUM = 2**16  # terms; the tensor cores' truncation adds up


def fma(problem: Problem, _gpu: Gpu) -> Tile:
    narrow = problem.sum_dtype.itemsize == 4
    outputs = _tile_outputs(problem, (64, 32, 16) if narrow else (32, 16))
    return _fma_tile(problem, outputs, thread_pixels=8, thread_outputs=8 if narrow and outputs > 16 else 4, resident=3)


def small_fma(problem: Problem, _gpu: Gpu) -> Tile:
    """For calls that would leave most multiprocessors without a large tile."""
    return _fma_tile(problem, 32, thread_pixels=2, thread_outputs=4, resident=4)


def mma(problem: Problem, gpu: Gpu) -> Tile | str:
    if reason := _declines(problem) or ("it needs sm_80 or later" if gpu.capability < 80 else None):
        return reason
    split, outputs = _splits(problem), _tile_outputs(problem, (64, 32, 16))
    pixels = 128 if _is_strided(problem) or (split and outputs == 64) else 256
    cost = _product_cost(problem) * (1.7 + 16 / outputs)
    return Tile(pixels, outputs, 128, 2, problem.x.dtype, cost, True, split, {"BATCH": 1})


def wgmma(problem: Problem, gpu: Gpu) -> Tile | str:
    if reason := _declines(problem) or ("it needs sm_90" if gpu.capability != 90 else None):
        return reason
    split = _splits(problem)
    outputs = _tile_outputs(problem, (64,) if split or _is_strided(problem) else (128, 64))
    threads, pixels = 2 * outputs, 128 if _is_strided(problem) else 256
    cost = _product_cost(problem) * (1.2 if split or outputs == 128 else 1.6)
    constants = {"WARPGROUPS": True, "BATCH": 3 if split else 9}
    return Tile(pixels, outputs, threads, 256 // threads, problem.x.dtype, cost, True, split, constants)


def _fma_tile(problem: Problem, outputs: int, thread_pixels: int, thread_outputs: int, resident: int) -> Tile:
    threads, loads = 128, 1 / thread_pixels + 1 / thread_outputs
    pixels, cost = (
        threads * thread_pixels * thread_outputs // outputs,
        (1 + 2 * loads**2) * problem.sum_dtype.itemsize / 4,
    )
    constants = {"PIXELS": thread_pixels, "OUTPUTS": thread_outputs}
    return Tile(pixels, outputs, threads, resident, problem.sum_dtype, cost, constants=constants)


def _declines(problem: Problem) -> str | None:
    if problem.x.dtype.name not in ("float32", "float16", "bfloat16") or problem.operand_dtype != problem.x.dtype:
        return "it takes float32, float16 or bfloat16"
    if problem.precision == "highest":
        return "precision='highest' allows only plain multiply-adds"
    if _splits(problem) and problem.group_inputs < 16:
        return "precision='high' allows split products only from 16 inputs a group"
    if problem.taps * problem.group_inputs > _LONGEST_SUM:
        return f"a sum has more than {_LONGEST_SUM:,} terms"
    return None


def _splits(problem: Problem) -> bool:
    return problem.x.dtype == FLOAT32 and problem.precision == "high"


def _is_strided(problem: Problem) -> bool:
    """Whether a pixel brings several cells into the halo, or few taps make each chunk wide."""
    return problem.taps <= 4 or any(min(axis.stride, axis.kernel) > 1 for axis in problem.axes)


def _product_cost(problem: Problem) -> float:
    """At the tensor cores' peak: 16 times the plain rate on 16-bit types, and half of that for each TF32 product."""
    return problem.x.dtype.itemsize / 32 * (1 + _splits(problem))


def _tile_outputs(problem: Problem, widths: tuple[int, ...]) -> int:
    """The width that wastes least, counting 16 outputs' work for each time that the halo is staged."""
    return min(widths, key=lambda width: round_up(problem.group_outputs, width) * (1 + 16 / width))
