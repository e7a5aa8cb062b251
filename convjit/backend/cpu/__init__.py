"""The "cpu" back end. `docs/architecture.md` shows how its parts fit together."""

from convjit import lowering
from convjit.backend.cpu import machine, threads
from convjit.backend.cpu.cores import depthwise, direct, planar
from convjit.problem import Problem

KERNELS = [direct.KERNEL, depthwise.KERNEL, planar.KERNEL]


def lower(problem: Problem) -> list[Problem]:
    return lowering.lower(problem)


def describe() -> str:
    return f"{machine.CPU_NAME}, {machine.ISA}, {threads.MOST_THREADS} threads"
