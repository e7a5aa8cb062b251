"""Each reduction's operation, on vectors."""

from collections.abc import Callable

from convjit.backend.cpu.simd.value import Value, select, shuffle
from convjit.problem import Reduction


def _keep(wins: Value, total: Value, cell: Value) -> Value:
    """No comparison with a NaN holds, so a NaN cell wins by itself, and a NaN total has to be kept."""
    chosen = select(wins, total, cell)
    # Any NaN will do. Given `total` twice, LLVM would merge the two choices, and lose the instruction for a maximum.
    return select(total.is_nan(), float("nan"), chosen) if total.dtype.kind == "f" else chosen


_OPERATIONS: dict[str, Callable[[Value, Value], Value]] = {
    "add": lambda total, cell: total + cell,
    "maximum": lambda total, cell: _keep(total > cell, total, cell),
    "minimum": lambda total, cell: _keep(total < cell, total, cell),
}


def join(reduction: Reduction, total: Value, cell: Value) -> Value:
    return _OPERATIONS[reduction.operation](total, cell)


def across_lanes(vector: Value, reduction: Reduction = Reduction.MULTIPLY) -> Value:
    """The lanes joined in pairs, down to a vector of one."""
    half = vector.lanes or 1
    while half := half // 2:
        vector = join(reduction, shuffle([vector], range(half)), shuffle([vector], range(half, 2 * half)))
    return vector
