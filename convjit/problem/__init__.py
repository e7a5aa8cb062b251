"""Arguments in, validated `Problem`s out. Every message about bad shapes, types or options is written here."""

from convjit.problem.model import (
    BIAS,
    FIRST,
    OUT,
    RESIDUAL,
    SECOND,
    Call,
    Direction,
    Problem,
    Reduction,
    Sliding,
    Spec,
    View,
    temporaries,
)
from convjit.problem.operations import OPERATIONS, Operation

__all__ = [
    "BIAS",
    "FIRST",
    "OPERATIONS",
    "OUT",
    "RESIDUAL",
    "SECOND",
    "Call",
    "Direction",
    "Operation",
    "Problem",
    "Reduction",
    "Sliding",
    "Spec",
    "View",
    "temporaries",
]
