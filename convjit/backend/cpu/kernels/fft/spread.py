"""Lays a sequence out for the transform: the sequence itself, or one that is derived from it cell by cell."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from convjit.backend.cpu.kernels.fft.floats import as_bits, as_vector, rounded
from convjit.backend.cpu.kernels.fft.transform import LANES, POINT_BYTES
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.machine import VECTOR_BYTES
from convjit.backend.cpu.simd import (
    Register,
    Value,
    constant,
    convert,
    load,
    loop,
    minimum,
    multiply_add,
    select,
    store,
    unrolled,
    when,
)
from convjit.backend.cpu.simd.reductions import across_lanes
from convjit.problem.dtypes import FLOAT64

# The parts of a sequence. A cell is loud if its size is at least the ceiling, or it is NaN, and otherwise quiet.
WHOLE = 0
COARSE = 1  # the quiet cells, rounded to the quantum
FINE = 2  # what that rounding takes off them
LOUD = 3  # a one for each loud cell
SIGNS = 4  # the sign of each loud cell that has one


class Spread(Protocol):
    """Fills `pairs` complex numbers, whose imaginary parts lie `half` cells on, and returns their L2 norm.

    From cell `count` on, it reads the vector of zeros that lies there.
    """

    def __call__(
        self, data: int, pairs: int, cells: int, half: int, count: int, part: int, ceiling: int, quantum: int
    ) -> int: ...


@routine
def spread_routine(dtype: np.dtype) -> Spread:
    @unrolled
    def spread_part(
        data: Value, pairs: Value, cells: Value, half: Value, count: Value, part: Value, ceiling: Value, quantum: Value
    ) -> Value:
        limit, zero, one = as_vector(ceiling), constant(0.0, FLOAT64, LANES), constant(1.0, FLOAT64, LANES)

        def quiet(cell: Value) -> Value:
            return select(cell.apply("fabs") < limit, cell, zero)

        derivations: dict[int, Callable[[Value], Value]] = {
            WHOLE: lambda cell: cell,
            COARSE: lambda cell: rounded(quiet(cell), quantum),
            FINE: lambda cell: quiet(cell) - rounded(quiet(cell), quantum),
            LOUD: lambda cell: select(cell.apply("fabs") < limit, zero, one),
            SIGNS: lambda cell: select(cell.apply("fabs") >= limit, one.apply("copysign", cell), zero),
        }
        energies = [Register(zero), Register(zero)]
        for number, derive in derivations.items():
            with when(part.equals(number)):
                for first in loop(0, pairs, LANES):
                    for side, energy in enumerate(energies):
                        cell = load(cells + minimum(first + half * side, count) * dtype.itemsize, dtype, LANES)
                        derived = derive(convert(cell, FLOAT64))
                        energy.value = multiply_add(derived, derived, energy.value)
                        store(data + first * (POINT_BYTES // LANES) + side * VECTOR_BYTES, derived)
        return as_bits(across_lanes(energies[0].value + energies[1].value).apply("sqrt"))

    def spread(data: int, pairs: int, cells: int, half: int, count: int, part: int, ceiling: int, quantum: int) -> int:
        return spread_part(data, pairs, cells, half, count, part, ceiling, quantum)

    return spread
