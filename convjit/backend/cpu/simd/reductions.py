"""Each reduction's operation, on vectors."""

from collections.abc import Callable

from convjit.backend.cpu.simd.value import Value, select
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
