"""Fits the last section of convjit/backend/cpu/tuning.py to timings: `NUMBA_NUM_THREADS=1 python -m bench.fit`.

Once a kernel has chosen its design, its cost is linear in those constants. So this is least squares on relative errors.
"""

import time
from collections.abc import Sequence
from typing import Any
from unittest.mock import patch

import numpy as np
from scipy.optimize import lsq_linear

from bench.harness import choice
from convjit.backend import cpu
from convjit.backend.cpu import tuning

_FITTED = "direct", "winograd", "inner", "shallow", "depthwise", "planar", "stencil"
_CYCLES_PER_SECOND = 4e9
_COMMON_GUESS = 4000, 0.05  # cycles that any kernel pays for a call, and for a byte from beyond the cache
_PULL = 0.3  # of each constant towards its present value, which settles those that few layers depend on
_FACTORS = 0.25, 4  # by which one fit may change a constant
_OUTLIER = 0.2  # errors beyond this count less


def constants() -> dict[str, float]:
    names = [name for name in vars(tuning) if name.isupper()]
    return {name: getattr(tuning, name) for name in names[names.index("BOX_CYCLES") :]}


class _Counts(np.ndarray):
    """How often each constant counts in a cost. Costs compare as they do with the present constants."""

    present = np.array([*constants().values()])

    def __lt__(self, other: Any) -> Any:
        return float(self @ self.present) < float(other @ self.present)


def counts(timings: Sequence[tuple[choice.Layer, dict[str, float]]]) -> tuple[np.ndarray, np.ndarray]:
    """For each timing: how often each constant counts, then what all kernels pay alike; and the cycles."""
    kernels, names, rows, cycles = {kernel.name: kernel for kernel in cpu.KERNELS}, [*constants()], [], []
    # With a unit vector for each constant, one call of a cost gives all its counts.
    with patch.multiple(tuning, **dict(zip(names, np.eye(len(names)).view(_Counts), strict=True))):
        for layer, seconds in timings:
            problem, nbytes = layer.problem(), layer.row.nbytes
            for name in (name for name in seconds if name in _FITTED):
                rows.append([*kernels[name].cost(problem), 1, nbytes * (nbytes > tuning.L2_BYTES)])
                cycles.append(seconds[name] * _CYCLES_PER_SECOND)
    return np.array(rows), np.array(cycles)


def fit(rows: np.ndarray, cycles: np.ndarray) -> dict[str, float]:
    present = constants()
    guess = np.array([*present.values(), *_COMMON_GUESS])
    relative, weights = rows * guess / cycles[:, None], np.ones(len(cycles))
    for _ in range(10):
        equations = np.vstack([relative * weights[:, None], _PULL * np.eye(len(guess))])
        factors = lsq_linear(equations, np.r_[weights, np.full(len(guess), _PULL)], _FACTORS).x
        weights = np.minimum(_OUTLIER / abs(relative @ factors - 1), 1) ** 0.5
    return dict(zip(present, guess * factors, strict=False))


if __name__ == "__main__":
    timings = [(layer, choice.time_kernels(layer, time.thread_time)[1]) for layer in choice.layers(1, 1000)]
    for name, value in fit(*counts(timings)).items():
        print(f"{name} = {value:.2g}")
