"""The "cpu" back end. `docs/architecture.md` shows how its parts fit together."""

import numba

from convjit import lowering
from convjit.backend.cpu.kernels import (
    depthwise,
    direct,
    fft,
    formula,
    gradient,
    moments,
    omit,
    pad,
    planar,
    separable,
    stencil,
    winograd,
)
from convjit.backend.cpu.runtime import compiler, machine, threads
from convjit.backend.cpu.runtime.link import Linked
from convjit.backend.cpu.simplify import simplify
from convjit.errors import BackendUnavailableError
from convjit.problem import Problem
from convjit.problem.host_passes import Formula, Moments

_KERNELS = [
    direct.KERNEL,
    *winograd.KERNELS,
    depthwise.KERNEL,
    planar.KERNEL,
    stencil.KERNEL,
    separable.KERNEL,
    *fft.KERNELS,
    pad.KERNEL,
    *gradient.KERNELS,
]
KERNELS = [*map(omit.counting_every_cell, _KERNELS), omit.KERNEL]

PLANNERS = {Formula: formula.plan, Moments: moments.plan}


def lower(problem: Problem, spare: int) -> list[Problem]:
    passes = lowering.lower(problem, spare, lambda part: separable.takes_whole(simplify(part)))
    return [simplify(part) for part in passes]


link = Linked


def describe() -> str:
    if numba.config.DISABLE_JIT:
        raise BackendUnavailableError("The 'cpu' back end needs Numba's JIT: unset NUMBA_DISABLE_JIT, or use 'numpy'.")
    return f"{compiler.CPU_NAME}, {machine.ISA}, {threads.MOST_THREADS} threads"
