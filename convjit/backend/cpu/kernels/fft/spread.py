"""Lays a sequence out for the transform: the sequence itself, or one that is derived from it cell by cell."""

from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np

from convjit.backend.cpu.kernels.fft.floats import LEAST_NORM, MOST_NORM, as_bits, as_vector, rounded
from convjit.backend.cpu.kernels.fft.transform import LANES, POINT_BYTES
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.machine import VECTOR_BYTES
from convjit.backend.cpu.runtime.records import WORD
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
from convjit.problem.dtypes import FLOAT64, INT64

# The parts of a sequence. A cell is quiet if it is zero or its size is under the ceiling, and otherwise loud.
WHOLE = 0
QUIET = 1  # the quiet cells
LOUD = 2  # a one for each loud cell
SIGNS = 3  # the sign of each loud cell that has one


class Spread(Protocol):
    """Fills `pairs` complex numbers, whose imaginary parts lie `half` cells on, and returns their L2 norm.

    From cell `count` on, it reads the vector of zeros that lies there.
    """

    def __call__(self, data: int, pairs: int, cells: int, half: int, count: int, part: int, ceiling: int) -> int: ...


class SpreadSlices(Protocol):
    """Spreads all the quiet cells in slices, and lists the slices' norms.

    Each slice but the last is what the earlier ones left, rounded to a quantum whose bits fall by `step` each time.
    """

    def __call__(
        self, data: int, cells: int, half: int, count: int, ceiling: int, quantum: int, step: int, norms: int
    ) -> None: ...


class _Norm:
    """Zero for zeros alone, and otherwise at least `LEAST_NORM`. Beyond `MOST_NORM` it is not finite."""

    def __init__(self, dtype: np.dtype) -> None:
        self._energies = [Register(constant(0.0, FLOAT64, LANES)) for _ in range(2)]
        self._bits = Register(constant(0, INT64, LANES)) if dtype == FLOAT64 else None  # whose squares may vanish

    def take(self, side: int, cells: Value) -> None:
        self._energies[side].value = multiply_add(cells, cells, self._energies[side].value)
        if self._bits:
            self._bits.value |= cells.cast("bitcast", INT64)

    def bits(self) -> Value:
        energies = self._energies[0].value + self._energies[1].value
        if self._bits:
            energies = select((self._bits.value << 1).equals(0), energies, energies + LEAST_NORM**2)
        norm = across_lanes(energies).apply("sqrt")
        return as_bits(select(norm < MOST_NORM, norm, norm.like(np.inf)))


def _vectors(
    dtype: np.dtype, pairs: Value, cells: Value, half: Value, count: Value
) -> Iterator[tuple[Value, int, Value]]:
    """The offset of a point, if there is one slice; 0 or 1 for its real or imaginary parts; and those."""
    for first in loop(0, pairs, LANES):
        for side in 0, 1:
            cell = load(cells + minimum(first + half * side, count) * dtype.itemsize, dtype, LANES)
            yield first * (POINT_BYTES // LANES), side, convert(cell, FLOAT64)


def _quiet(cell: Value, limit: Value) -> Value:
    return select(cell.apply("fabs") < limit, cell, cell.like(0.0))


@routine
def spread_routine(dtype: np.dtype) -> Spread:
    @unrolled
    def spread_part(
        data: Value, pairs: Value, cells: Value, half: Value, count: Value, part: Value, ceiling: Value
    ) -> Value:
        limit, zero, one = as_vector(ceiling), constant(0.0, FLOAT64, LANES), constant(1.0, FLOAT64, LANES)
        derivations: dict[int, Callable[[Value], Value]] = {
            WHOLE: lambda cell: cell,
            QUIET: lambda cell: _quiet(cell, limit),
            LOUD: lambda cell: select((cell.apply("fabs") < limit) | cell.equals(0), zero, one),
            SIGNS: lambda cell: select(
                (cell.apply("fabs") >= limit) & ~cell.equals(0), one.apply("copysign", cell), zero
            ),
        }
        norm = _Norm(dtype)
        for number, derive in derivations.items():
            with when(part.equals(number)):
                for offset, side, cell in _vectors(dtype, pairs, cells, half, count):
                    norm.take(side, derived := derive(cell))
                    store(data + offset + side * VECTOR_BYTES, derived)
        return norm.bits()

    def spread(data: int, pairs: int, cells: int, half: int, count: int, part: int, ceiling: int) -> int:
        return spread_part(data, pairs, cells, half, count, part, ceiling)

    return spread


@routine
def spread_slices_routine(dtype: np.dtype, slices: int) -> SpreadSlices:
    @unrolled
    def slice_cells(
        data: Value, cells: Value, half: Value, count: Value, ceiling: Value, quantum: Value, step: Value, listed: Value
    ) -> None:
        norms, limit = [_Norm(dtype) for _ in range(slices)], as_vector(ceiling)
        for offset, side, cell in _vectors(dtype, half, cells, half, count):
            rest = _quiet(cell, limit)
            for number, norm in enumerate(norms):
                taken = rounded(rest, quantum - step * number) if number < slices - 1 else rest
                norm.take(side, taken)
                store(data + offset * slices + (number * POINT_BYTES + side * VECTOR_BYTES), taken)
                rest -= taken
        for number, norm in enumerate(norms):
            store(listed + number * WORD, norm.bits())

    def spread_slices(
        data: int, cells: int, half: int, count: int, ceiling: int, quantum: int, step: int, norms: int
    ) -> None:
        slice_cells(data, cells, half, count, ceiling, quantum, step, norms)

    return spread_slices
