"""The separable kernel: filters and pools as one fold for each axis, through rows that stay in the cache."""

from dataclasses import replace
from itertools import accumulate

from convjit.backend import Kernel
from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels.separable.design import design
from convjit.backend.cpu.kernels.separable.grid import factors_of
from convjit.backend.cpu.kernels.separable.job import plan_step
from convjit.backend.cpu.runtime.link import Packing, Pass
from convjit.backend.cpu.runtime.memory import Tables
from convjit.backend.cpu.transfer.pack import plan_vectors
from convjit.problem import Direction, Problem, Reduction
from convjit.problem.dtypes import FLOAT64


def declines(problem: Problem) -> str | None:
    if problem.direction is not Direction.FORWARD:
        return "it computes forward passes"
    if problem.bias or problem.residual or problem.activation:
        return "it has no bias, residual or activation"
    if problem.skip_padding:
        return "it cannot keep an infinite weight from the padding"
    if problem.reduction is Reduction.MULTIPLY:
        return None if factors_of(problem) else "the kernel is neither factors, nor 1-D and shared by all channels"
    if problem.w:
        return "a footprint is not separable"
    return "one cell is no window" if problem.taps == 1 and problem.reduction.selects else None


def takes_whole(problem: Problem) -> bool:
    """Whether a pool or a separable filter is better off without temporaries."""
    longest = max((factor.shape[0] for factor in problem.factors if factor), default=0)
    if declines(problem) or longest > tuning.LONGEST_FUSED_FILTER:
        return False
    is_double_mean = problem.reduction is Reduction.AVERAGE and problem.y.dtype == FLOAT64
    is_accurate = not is_double_mean or design(problem).longest_chain <= tuning.LONGEST_MEAN_CHAIN
    return is_accurate and design(problem).is_efficient


def has_short_rows(problem: Problem) -> bool:
    """Whether it takes the problem, and in rows so short that temporaries might pay."""
    if declines(problem) or problem.w or problem.missing:
        return False
    chosen = design(problem)
    return chosen.grid.x.axis.size * chosen.pixel_bytes <= tuning.SHORT_ROW_BYTES


def cost(problem: Problem) -> float:
    chosen = design(problem)
    weights = sum(dimension.axis.kernel for dimension in chosen.grid if dimension.factor)
    idle = max(chosen.cycles - tuning.CYCLES_PER_THREAD, 0) if chosen.boxes == 1 else 0  # a second thread's
    # A pool's only rival is the depthwise kernel, whose cost leaves out the traffic that both have.
    traffic = 0 if problem.w else chosen.traffic / tuning.FOLDED_BYTES_PER_CYCLE
    return chosen.cycles - traffic + idle + weights * tuning.FOLD_WEIGHT_CYCLES


def plan(problem: Problem) -> Pass:
    chosen, tables = design(problem), Tables()
    factors = [dimension.factor for dimension in (chosen.grid.z, chosen.grid.y, chosen.grid.x)]
    sizes = (factor.shape[0] * chosen.types.total.itemsize if factor else 0 for factor in factors)
    *starts, nbytes = accumulate(sizes, initial=0)
    vectors = [(factor, start) for factor, start in zip(factors, starts, strict=True) if factor]
    step = plan_step(problem, chosen, [factor and start for factor, start in zip(factors, starts, strict=True)], tables)
    packing = (
        plan_vectors(replace(problem, sum_dtype=chosen.types.total), vectors, nbytes, tables) if vectors else Packing()
    )
    return Pass(tables, [step], chosen.cycles, packing)


KERNEL = Kernel("separable", declines, cost, plan)
