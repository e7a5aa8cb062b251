"""The "numpy" back end: the reference, given each problem whole."""

from typing import Any

import numpy as np

from convjit import reference
from convjit.backend import Kernel, Runner
from convjit.backend.sequence import link as link
from convjit.problem import Problem


def _plan(problem: Problem) -> Runner:
    return lambda operands, _packs: reference.solve(problem, operands)


KERNELS = [Kernel("reference", lambda _: None, lambda _: 0, _plan)]
PLANNERS: dict[type, Any] = {}


def lower(problem: Problem, _spare: int) -> list[Problem]:
    return [problem]


def describe() -> str:
    return f"NumPy {np.__version__}, the plain reference"
