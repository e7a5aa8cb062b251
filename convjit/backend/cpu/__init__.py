"""The "cpu" back end. `docs/architecture.md` shows how its parts fit together."""

from math import prod

import numba

from convjit import lowering
from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels import (
    chain,
    depthwise,
    direct,
    fft,
    formula,
    gradient,
    matvec,
    moments,
    omit,
    pad,
    planar,
    resample,
    scatter,
    separable,
    stencil,
    winograd,
)
from convjit.backend.cpu.runtime import compiler, machine, threads
from convjit.backend.cpu.runtime.link import Linked
from convjit.backend.cpu.simplify import simplify
from convjit.errors import BackendUnavailableError
from convjit.problem import Direction, Problem
from convjit.problem.host_passes import Chain, Formula, Moments, Resample

_KERNELS = [
    direct.KERNEL,
    *winograd.KERNELS,
    depthwise.KERNEL,
    matvec.KERNEL,
    planar.KERNEL,
    stencil.KERNEL,
    separable.KERNEL,
    *fft.KERNELS,
    scatter.KERNEL,
    pad.KERNEL,
    *gradient.KERNELS,
]
KERNELS = [*map(omit.counting_every_cell, _KERNELS), omit.KERNEL]

PLANNERS = {Chain: chain.plan, Formula: formula.plan, Moments: moments.plan, Resample: resample.plan}


def lower(problem: Problem, spare: int) -> list[Problem]:
    return [simplify(part) for part in lowering.lower(problem, spare, _takes_whole)]


def _takes_whole(problem: Problem) -> bool:
    is_transpose = problem.direction is Direction.INPUT_GRADIENT
    return prefers_scatter(problem) if is_transpose else separable.takes_whole(simplify(problem))


def prefers_scatter(problem: Problem) -> bool:
    """Whether a transpose is cheaper in one pass than as a forward pass for each phase."""
    if scatter.declines(whole := simplify(problem)):
        return False
    if lowering.transposes.count_phases(problem) > tuning.MOST_PHASES:
        return True
    passes = map(simplify, lowering.lower(problem, -1, lambda _: False))
    small_groups = problem.groups > 1 and 1 < problem.group_outputs <= tuning.MOST_GROUP_INPUTS
    slowdown = tuning.GROUPED_PHASE_SLOWDOWN if small_groups else 1
    return scatter.cost(whole) < slowdown * sum(map(_phase_cycles, passes))


def _phase_cycles(phase: Problem) -> float:
    """A phase writes scattered cells, but fetches their whole lines."""
    y = phase.y
    spacing = min((abs(step) for step, extent in zip(y.strides, y.shape, strict=True) if extent > 1), default=0)
    gaps = prod(y.shape) * max(min(spacing, machine.LINE) - y.dtype.itemsize, 0) / tuning.GAP_BYTES_PER_CYCLE
    return min(kernel.cost(phase) for kernel in KERNELS if not kernel.declines(phase)) + gaps + tuning.PASS_CYCLES


link = Linked


def describe() -> str:
    if numba.config.DISABLE_JIT:
        raise BackendUnavailableError("The 'cpu' back end needs Numba's JIT: unset NUMBA_DISABLE_JIT, or use 'numpy'.")
    return f"{compiler.CPU_NAME}, {machine.ISA}, {threads.MOST_THREADS} threads"
