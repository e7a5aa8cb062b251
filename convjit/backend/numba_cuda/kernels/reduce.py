"""Adding up a window."""

from collections.abc import Callable
from typing import Any

import numpy as np

from convjit.backend.numba_cuda.kernels.numbers import inline
from convjit.problem import Reduction

BLOCK = 1024  # a long sum is moved into a float64 after this many terms


def empty_sum(constants: dict[str, Any]) -> Any:
    return constants["Sum"].type(Reduction(constants["REDUCTION"].name).identity(constants["Sum"]))


def term_adder(constants: dict[str, Any]) -> Callable[..., Any]:
    """`add_term(total, cell, weight)` gives the new total."""
    cast = constants["Sum"].type
    adders = {
        "multiply": lambda total, cell, weight: cast(total + cell * weight),
        "average": lambda total, cell, _: total + cell,
        "maximum": lambda total, cell, _: cell if cell > total or cell != cell else total,
        "minimum": lambda total, cell, _: cell if cell < total or cell != cell else total,
    }
    add_term = inline(adders[constants["REDUCTION"].name])
    if constants["SKIP_ZEROS"]:
        return inline(lambda total, cell, weight: add_term(total, cell, weight) if weight != 0 else total)
    return add_term


def long_sums(constants: dict[str, Any], count: int) -> tuple[Callable[..., Any], ...]:
    """`start`, `carry` and `settle`, for that many sums and their float64 totals."""
    long, empty = constants["LONG_SUM"], empty_sum(constants)

    @inline
    def start(sums, totals):
        for i in range(count):
            sums[i] = empty
            if long:
                totals[i] = 0

    @inline
    def carry(sums, totals, terms):
        """Takes and returns the number of terms in each sum."""
        if not long or terms < BLOCK:
            return terms
        for i in range(count):
            totals[i] += np.float64(sums[i])
            sums[i] = empty
        return 0

    @inline
    def settle(sums, totals):
        if long:
            for i in range(count):
                sums[i] = totals[i] + np.float64(sums[i])

    return start, carry, settle
