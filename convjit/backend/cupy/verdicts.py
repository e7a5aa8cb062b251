"""Tensor-core code gives no result until it has passed its trial on this card. The verdict is kept on disk."""

import os
import warnings
from collections.abc import Callable
from typing import Any

from convjit import cache as disk
from convjit.arrays import driver
from convjit.backend import Kernel
from convjit.backend.cupy import compiler, runtime, trial
from convjit.backend.cupy.tiles import Engine
from convjit.backend.gpu import program, queueing
from convjit.problem import Problem

_KNOWN: dict[str, str] = {}  # the fault of each compiled kernel, which is empty if it passed


def guarded(name: str, engine: Engine, plan_another: Callable[[Problem, bool], Any]) -> Kernel:
    """The engine's kernel. It declines where its code has failed, and is put on trial where that code is new.

    `plan_another` plans on the best kernel that does not decline, and is told whether that may use tensor cores.
    """
    kernel = queueing.kernel(name, engine.design, runtime.bind)

    def entry(problem: Problem) -> str:
        made = program.design(engine.design, problem)
        code = [(launch.kernel, launch.constants) for launch in made.launches], made.index_type(problem)
        return disk.entry_name("verdict", code, compiler.version(), driver.identity())

    def declines(problem: Problem) -> str | None:
        if os.environ.get("CONVJIT_TENSOR_CORES") == "0":
            return "CONVJIT_TENSOR_CORES=0 turns it off"
        if reason := kernel.declines(problem):
            return reason
        fault = _recall(name, entry(problem))
        return f"it failed its check on this GPU: {fault}" if fault else None

    def plan(problem: Problem) -> Any:
        if _recall(name, key := entry(problem)) is None:
            try:
                with driver.outside_graphs():
                    fault = trial.fault(engine, problem, program.design(engine.design, problem)) or ""
            except (MemoryError, RuntimeError) as error:  # no verdict, so the next plan tries again
                _warn(name, "could not be checked", f"{type(error).__name__}: {error}")
                return plan_another(problem, False)
            disk.write(key, fault.encode())
            _learn(name, key, fault)
        return plan_another(problem, True) if _KNOWN[key] else kernel.plan(problem)

    return Kernel(name, declines, kernel.cost, plan)


def _recall(name: str, key: str) -> str | None:
    if key not in _KNOWN and (fault := disk.read(key)) is not None:
        _learn(name, key, fault.decode())
    return _KNOWN.get(key)


def _learn(name: str, key: str, fault: str) -> None:
    _KNOWN[key] = fault
    if fault:
        _warn(name, "failed its check", fault)


def _warn(name: str, outcome: str, cause: str) -> None:
    message = f"The {name} kernel {outcome} on the {driver.current_gpu().name}: {cause}. Others run instead."
    warnings.warn(message, RuntimeWarning, stacklevel=1)
