"""Lays a sequence out for the transform: the sequence itself, or one that is derived from it cell by cell."""

from typing import NamedTuple, Protocol

import numpy as np

from convjit.backend.cpu.kernels.fft.floats import LEAST_NORM, as_vector, rounded
from convjit.backend.cpu.kernels.fft.transform import LANES, POINT_BYTES
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.machine import VECTOR_BYTES
from convjit.backend.cpu.runtime.records import WORD, size_of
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
    word,
)
from convjit.backend.cpu.simd.reductions import across_lanes
from convjit.problem.dtypes import FLOAT64, INT64

# The parts of a sequence. A cell is quiet if it is zero or its size is under the ceiling, and otherwise loud.
WHOLE = 0
QUIET = 1  # the quiet cells
LOUD = 2  # a one for each loud cell
SIGNS = 3  # the sign of each loud cell that has one


class Head(NamedTuple):
    """Says what to spread. It starts a line, whose rest holds each slice's energy, or sum of squares."""

    part: int
    ceiling: int  # these three are floats
    quantum: int  # of the first slice
    norm: int  # of the part, once it is known


class Spread(Protocol):
    """Fills `pairs` complex numbers in each slice, whose imaginary parts lie `half` cells on, and adds their energies.

    From cell `count` on, it reads the vector of zeros that lies there. Each slice but the last is what the earlier ones
    left, rounded to a quantum whose bits fall by `step` each time.
    """

    def __call__(self, head: Head, data: int, pairs: int, cells: int, half: int, count: int, step: int) -> None: ...


class _Energy:
    """It is zero for zeros alone, and otherwise at least the square of `LEAST_NORM`."""

    def __init__(self, dtype: np.dtype) -> None:
        self._sides = [Register(constant(0.0, FLOAT64, LANES)) for _ in range(2)]
        self._bits = Register(constant(0, INT64, LANES)) if dtype == FLOAT64 else None  # whose squares may vanish

    def take(self, side: int, cells: Value) -> None:
        self._sides[side].value = multiply_add(cells, cells, self._sides[side].value)
        if self._bits:
            self._bits.value |= cells.cast("bitcast", INT64)

    def add_to(self, total: Value) -> None:
        energies = self._sides[0].value + self._sides[1].value
        if self._bits:
            energies = select((self._bits.value << 1).equals(0), energies, energies + LEAST_NORM**2)
        store(total, load(total, FLOAT64, 1) + across_lanes(energies))


def _derive(part: int, cells: Value, ceiling: Value) -> Value:
    size, zero, one = cells.apply("fabs"), cells.like(0.0), cells.like(1.0)
    return {
        WHOLE: lambda: cells,
        QUIET: lambda: select(size < ceiling, cells, zero),
        LOUD: lambda: select((size < ceiling) | size.equals(0), zero, one),
        SIGNS: lambda: select((size >= ceiling) & (size > 0), one.apply("copysign", cells), zero),
    }[part]()


@routine
def spread_routine(dtype: np.dtype, slices: int) -> Spread:
    """With no slices, it finds the energy and writes nothing else. With several, the part must be the quiet one."""

    @unrolled
    def spread_part(
        head: Value, data: Value, pairs: Value, cells: Value, half: Value, count: Value, step: Value
    ) -> None:
        chosen, ceiling, quantum, _ = (word(head, number) for number in range(len(Head._fields)))
        energies, limit = [_Energy(dtype) for _ in range(max(slices, 1))], as_vector(ceiling)
        for part in (QUIET,) if slices > 1 else (WHOLE, QUIET, LOUD, SIGNS):
            with when(chosen.equals(part)):
                for first in loop(0, pairs, LANES):
                    point = data + first * (slices * POINT_BYTES // LANES)
                    for side in 0, 1:
                        cell = load(cells + minimum(first + half * side, count) * dtype.itemsize, dtype, LANES)
                        rest = _derive(part, convert(cell, FLOAT64), limit)
                        for number, energy in enumerate(energies):
                            taken = rounded(rest, quantum - step * number) if number < slices - 1 else rest
                            energy.take(side, taken)
                            rest -= taken
                            if slices:
                                store(point + (number * POINT_BYTES + side * VECTOR_BYTES), taken)
        for number, energy in enumerate(energies):
            energy.add_to(head + (size_of(Head) + number * WORD))

    def spread(head: Head, data: int, pairs: int, cells: int, half: int, count: int, step: int) -> None:
        spread_part(head, data, pairs, cells, half, count, step)

    return spread
