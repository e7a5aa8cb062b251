"""Integer sums that may pass int64, for results that must not wrap.

Summed in int64, they are exact but for a multiple of 2^64. Summed in float64, they are near enough to tell which, while
the terms' magnitudes add up to less than about 2^110. Past that, the result has float64's accuracy.
"""

from dataclasses import replace
from math import prod
from typing import Any

from convjit.lowering.cellwise import copy, fill, temporary
from convjit.problem import Direction, Problem, Reduction, View
from convjit.problem.dtypes import FLOAT64, INT64

SLOTS = 3

_WORD = 8
_ROUNDER = 1.5 * 2.0**116  # its last bit is worth 2^64, so adding it rounds to a multiple of that
_CONSTANTS = (-1.0, _ROUNDER, -_ROUNDER, -(2.0**63), 2.0**63)


def unwrap(problem: Problem, spare: int) -> list[Problem]:
    """Problems that solve this one, in SLOTS temporaries from slot `spare` down."""
    written = "x" if problem.direction is Direction.INPUT_GRADIENT else "y"
    result = getattr(problem, written)
    cells = prod(result.shape)
    wrapped, excess = temporary(spare, result.shape, INT64, result), temporary(spare - 1, result.shape, FLOAT64, result)
    constants = View(spare - 2, 0, (1, 1, 1, 1, len(_CONSTANTS)), (0, 0, 0, 0, _WORD), FLOAT64)

    def constant(value: float, *shape: int) -> View:
        return View(constants.slot, _CONSTANTS.index(value) * _WORD, shape, (0,) * len(shape), FLOAT64)

    def row(view: View, number: int = 0, count: int = 1) -> View:
        """A temporary as one row of cells. Further rows lie behind it."""
        return View(
            view.slot, number * cells * _WORD, (1, 1, count, cells, 1), (0, 0, cells * _WORD, _WORD, 0), view.dtype
        )

    def summed(view: View) -> Problem:
        fields: dict[str, Any] = {written: view, "sum_dtype": view.dtype, "operand_dtype": view.dtype}
        return replace(problem, **fields, activation=None, unwraps=False)

    subtraction = {"reduction": Reduction.MULTIPLY, "w": constant(-1, *(1,) * 6), "residual": row(excess)}
    rounding = {"bias": constant(_ROUNDER, 1), "residual": constant(-_ROUNDER, *row(excess).shape)}
    passes = [
        fill(constants, FLOAT64, _CONSTANTS),
        summed(wrapped),
        summed(excess),
        copy(row(wrapped), row(excess), FLOAT64, **subtraction),
        copy(row(excess), row(excess), FLOAT64, **rounding),
    ]
    if result.dtype != INT64:
        return [*passes, copy(wrapped, result, FLOAT64, residual=excess, activation=problem.activation)]
    # float64 cannot carry all of an int64. Instead, clamp to bounds that saturate to one end if there is an excess.
    for reduction, bound in (Reduction.MAXIMUM, -(2.0**63)), (Reduction.MINIMUM, 2.0**63):
        clamp = copy(row(wrapped, 0, 2), row(wrapped), INT64, reduction=reduction)
        depth, pair, along = clamp.axes
        passes += [
            copy(row(excess), row(wrapped, 1), FLOAT64, bias=constant(bound, 1)),
            replace(clamp, axes=(depth, pair._replace(kernel=2, outputs=1), along)),
        ]
    return [*passes, copy(wrapped, result, INT64, activation=problem.activation)]
