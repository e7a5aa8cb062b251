"""Arguments in, validated `Problem`s out. Every message about bad shapes, types or options is written here."""

from convjit.problem.model import (
    BIAS,
    FIRST,
    MASK,
    OUT,
    RESIDUAL,
    SECOND,
    Call,
    Direction,
    Missing,
    Problem,
    Reduction,
    Selection,
    Sliding,
    Spec,
    View,
    temporaries,
)
from convjit.problem.operations import OPERATIONS, Operation

__all__ = [
    "BIAS",
    "FIRST",
    "MASK",
    "OPERATIONS",
    "OUT",
    "RESIDUAL",
    "SECOND",
    "Call",
    "Direction",
    "Missing",
    "Operation",
    "Problem",
    "Reduction",
    "Selection",
    "Sliding",
    "Spec",
    "View",
    "temporaries",
]
