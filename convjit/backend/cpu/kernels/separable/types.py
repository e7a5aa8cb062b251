"""The types that a pass works in."""

from math import prod
from typing import NamedTuple

import numpy as np

from convjit.backend.cpu import tuning
from convjit.backend.cpu.microkernels.folds.common import Arithmetic
from convjit.problem import Problem, Reduction
from convjit.problem.dtypes import FLOAT32, FLOAT64, INT32, integer_range, is_float, magnitude

_SHORT = np.dtype("int16")
_WHOLE_SUMS = np.dtype("uint16"), _SHORT, INT32


class Types(NamedTuple):
    total: np.dtype  # of all that lies in scratch memory
    quotient: np.dtype | None = None  # in which a mean is divided

    @classmethod
    def of(cls, problem: Problem) -> "Types":
        """Means are summed where a constant's sums are exact, so that it averages to itself."""
        x = problem.x.dtype
        if problem.reduction.selects:
            return cls(FLOAT32 if is_float(x) and x.itemsize < 4 else x)
        if problem.reduction is Reduction.MULTIPLY:
            is_small = problem.gain and not is_float(x) and problem.gain * magnitude(x) <= magnitude(_SHORT)
            return cls(_SHORT if is_small else problem.sum_dtype)
        if max(axis.kernel for axis in problem.axes) <= 2 and is_float(x):
            return cls(problem.sum_dtype, problem.sum_dtype)
        if not is_float(x):
            low, high = (bound * prod(axis.kernel for axis in problem.axes) for bound in integer_range(x))
            for total in _WHOLE_SUMS:
                if integer_range(total)[0] <= low and high <= integer_range(total)[1]:
                    return cls(total, problem.sum_dtype)
        return cls(FLOAT64, FLOAT64)


def arithmetic(problem: Problem, source: np.dtype, total: np.dtype, weights: int = 0) -> Arithmetic:
    """For a fold with so many weights. A filter's folds that have none only pass cells on."""
    if weights:
        return Arithmetic(
            problem.reduction, source, total, problem.skip_zeros, is_float(total) and weights > tuning.FOLD_CHAIN
        )
    return Arithmetic(problem.reduction if problem.reduction.selects else Reduction.AVERAGE, source, total)
