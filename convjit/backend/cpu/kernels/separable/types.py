"""The types that a pass works in."""

from typing import NamedTuple

import numpy as np

from convjit.backend.cpu import tuning
from convjit.backend.cpu.microkernels.folds.common import Arithmetic
from convjit.backend.cpu.microkernels.folds.means import Division
from convjit.geometry import Axis
from convjit.problem import Problem, Reduction
from convjit.problem.dtypes import FLOAT32, FLOAT64, INT32, integer_range, is_float, magnitude

_SHORT = np.dtype("int16")
_WHOLE_SUMS = np.dtype("uint16"), _SHORT, INT32


class Types(NamedTuple):
    total: np.dtype  # of all that lies in scratch memory
    division: Division | None = None

    @classmethod
    def of(cls, problem: Problem) -> "Types":
        """Means are summed where a constant's sums are exact, so that it averages to itself."""
        x = problem.x.dtype
        if problem.reduction.selects:
            return cls(FLOAT32 if is_float(x) and x.itemsize < 4 else x)
        if problem.reduction is Reduction.MULTIPLY:
            is_small = problem.gain and not is_float(x) and problem.gain * magnitude(x) <= magnitude(_SHORT)
            return cls(_SHORT if is_small else problem.sum_dtype)
        # Sums of two or four equal numbers are exact in any type, and so are the reciprocals of their counts.
        by_halves, y = all(map(_counts_by_halves, problem.axes)), problem.y.dtype
        total = problem.sum_dtype if by_halves else FLOAT64
        if not is_float(x):
            low, high = (bound * problem.taps for bound in integer_range(x))
            ranges = ((dtype, *integer_range(dtype)) for dtype in _WHOLE_SUMS)
            total = next((dtype for dtype, lowest, highest in ranges if lowest <= low and high <= highest), FLOAT64)
        quotient = total if is_float(total) else problem.sum_dtype
        # A mean that is rounded much further does not need a true division either.
        return cls(total, Division(quotient, by_halves or (is_float(y) and y.itemsize < quotient.itemsize)))


def _counts_by_halves(axis: Axis) -> bool:
    return axis.kernel <= 2 or (axis.kernel == 4 and len(axis.full_windows) == axis.outputs)


def arithmetic(problem: Problem, source: np.dtype, total: np.dtype, weights: int = 0) -> Arithmetic:
    """For a fold with so many weights. A filter's folds that have none only pass cells on."""
    if not weights:
        return Arithmetic(problem.reduction if problem.reduction.selects else Reduction.AVERAGE, source, total)
    in_blocks = is_float(total) and weights > tuning.FOLD_CHAIN
    return Arithmetic(problem.reduction, source, total, problem.skip_zeros, in_blocks)
