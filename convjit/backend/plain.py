"""The "numpy" back end: the reference, given each problem whole."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from convjit import reference
from convjit.backend import Kernel, Runner
from convjit.backend.sequence import link as link
from convjit.problem import Problem, Selection


def _plan(solve: Callable[..., None], problem: Problem) -> Runner:
    return lambda operands, _packs: solve(problem, operands)


KERNELS = [Kernel("reference", lambda _: None, lambda _: 0, partial(_plan, reference.solve))]
PLANNERS: dict[type, Any] = {Selection: partial(_plan, reference.select)}


def lower(problem: Problem, _spare: int) -> list[Problem]:
    return [problem]


def describe() -> str:
    return f"NumPy {np.__version__}, the plain reference"
