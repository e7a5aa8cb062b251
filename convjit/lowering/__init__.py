"""Turns a problem into forward and weight-gradient passes, which are all that a back end must implement."""

from collections.abc import Callable

from convjit.lowering import overflow, transposes, windows
from convjit.problem import Direction, Problem


def lower(problem: Problem, spare: int, takes_whole: Callable[[Problem], bool]) -> list[Problem]:
    """Passes that solve `problem` when run in order. Slots from `spare` down are for temporaries.

    `takes_whole` tells the pools and separable filters that the back end does best in a single pass.
    """
    if problem.unwraps:
        parts = overflow.unwrap(problem, spare)
        return [step for part in parts for step in lower(part, spare - overflow.SLOTS, takes_whole)]
    if problem.direction is Direction.INPUT_GRADIENT:
        return transposes.lower(problem, spare)
    if problem.direction is Direction.FORWARD and problem.w is None:
        return windows.separate(problem, spare, takes_whole)
    return [problem]
