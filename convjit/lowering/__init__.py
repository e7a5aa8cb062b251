"""Turns a problem into forward and weight-gradient passes, which are all that a back end must have."""

from collections.abc import Callable

from convjit.lowering import complex_numbers, overflow, transposes, windows
from convjit.problem import Direction, Problem


def lower(
    problem: Problem, spare: int, takes_whole: Callable[[Problem], bool], shares: windows.Shares | None = None
) -> list[Problem]:
    """Passes that solve `problem` when run in order. Slots from `spare` down are for temporaries.

    `takes_whole` tells the pools, separable filters and transposes that the back end does best in a single pass.
    """
    if complex_numbers.is_complex(problem):
        parts = complex_numbers.split(problem, spare)
        return [step for part in parts for step in lower(part, spare - complex_numbers.SLOTS, takes_whole)]
    if problem.unwraps:
        parts = overflow.unwrap(problem, spare)
        return [step for part in parts for step in lower(part, spare - overflow.SLOTS, takes_whole)]
    if problem.direction is Direction.INPUT_GRADIENT:
        return transposes.lower(problem, spare, takes_whole)
    if problem.direction is Direction.FORWARD and problem.w is None and not problem.missing:
        return windows.separate(problem, spare, takes_whole, shares)
    return [problem]
