"""Turns a problem into forward and weight-gradient passes, which are all that a back end must implement."""

from convjit.lowering import overflow, transposes
from convjit.problem import Direction, Problem


def lower(problem: Problem, spare: int) -> list[Problem]:
    """Passes that solve `problem` when run in order. Slots from `spare` down are for temporaries."""
    if problem.unwraps:
        return [step for part in overflow.unwrap(problem, spare) for step in lower(part, spare - overflow.SLOTS)]
    if problem.direction is Direction.INPUT_GRADIENT:
        return transposes.lower(problem, spare)
    return [problem]
