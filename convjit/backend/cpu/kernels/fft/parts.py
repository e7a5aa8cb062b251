"""Looks at a sequence cell by cell: its norm, its quantum, and the parts that remedies derive from it."""

from collections import deque
from typing import Protocol

import numpy as np

from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels.fft.floats import INFINITY, LANES, LEAST_NORM, MOST_NORM, as_bits, as_vector, product
from convjit.backend.cpu.runtime.jit import routine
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
from convjit.problem import Reduction
from convjit.problem.dtypes import FLOAT64, INT64

_CHAINS = 4  # of additions side by side

# The parts of a sequence. A cell is quiet if it is zero or its size is under the ceiling, and otherwise loud.
WHOLE = 0
QUIET = 1  # the quiet cells
LOUD = 2  # a one for each loud cell
SIGNS = 3  # the sign of each loud cell that has one


class Derive(Protocol):
    """Returns the norm of a part, and writes it to `target`, unless that is 0. A vector of zeros follows both."""

    def __call__(self, cells: int, count: int, part: int, ceiling: int, target: int) -> int: ...


class FindQuantum(Protocol):
    """A power of two that divides each cell times `factor`, which is one too. It gives up under `least`."""

    def __call__(self, cells: int, count: int, factor: int, least: int) -> int: ...


class Energy:
    """A sum of squares. It is zero for zeros alone, and otherwise at least the square of `LEAST_NORM`."""

    def __init__(self, dtype: np.dtype) -> None:
        self._sums = deque(Register(constant(0.0, FLOAT64, LANES)) for _ in range(_CHAINS))
        self._bits = Register(constant(0, INT64, LANES)) if dtype == FLOAT64 else None  # whose squares may vanish

    def take(self, cells: Value) -> None:
        self._sums[0].value = multiply_add(cells, cells, self._sums[0].value)
        self._sums.rotate()
        if self._bits:
            self._bits.value |= cells.cast("bitcast", INT64)

    def norm(self) -> Value:
        """Infinite for a NaN too, and beyond `MOST_NORM`."""
        first, *others = (each.value for each in self._sums)
        energies = sum(others, first)
        if self._bits:
            energies = select((self._bits.value << 1).equals(0), energies, energies + LEAST_NORM**2)
        norm = across_lanes(energies).apply("sqrt")
        return as_bits(select(norm < MOST_NORM, norm, norm.like(np.inf)))


def load_cells(cells: Value, dtype: np.dtype, position: Value, count: Value) -> Value:
    """From cell `count` on, it reads the vector of zeros that lies there."""
    return convert(load(cells + minimum(position, count) * dtype.itemsize, dtype, LANES), FLOAT64)


def _derive(part: int, cells: Value, ceiling: Value) -> Value:
    size, zero, one = cells.apply("fabs"), cells.like(0.0), cells.like(1.0)
    return {
        WHOLE: lambda: cells,
        QUIET: lambda: select(size < ceiling, cells, zero),
        LOUD: lambda: select((size < ceiling) | size.equals(0), zero, one),
        SIGNS: lambda: select((size >= ceiling) & (size > 0), one.apply("copysign", cells), zero),
    }[part]()


@routine
def derive_routine(dtype: np.dtype) -> Derive:
    @unrolled
    def derive_part(cells: Value, count: Value, chosen: Value, ceiling: Value, target: Value) -> Value:
        energy = Energy(dtype)
        for part in WHOLE, QUIET, LOUD, SIGNS:
            with when(chosen.equals(part)):
                for first in loop(0, count + 1, _CHAINS * LANES):
                    for position in (minimum(first + number * LANES, count) for number in range(_CHAINS)):
                        energy.take(
                            taken := _derive(part, load_cells(cells, dtype, position, count), as_vector(ceiling))
                        )
                        if part != WHOLE:
                            with when(target > 0):
                                store(target + position * dtype.itemsize, convert(taken, dtype))
        return energy.norm()

    def derive(cells: int, count: int, part: int, ceiling: int, target: int) -> int:
        return derive_part(cells, count, part, ceiling, target)

    return derive


@routine
def find_quantum_routine(dtype: np.dtype) -> FindQuantum:
    size = dtype.itemsize

    @unrolled
    def lowest_bit(cells: Value, count: Value) -> Value:
        """Of all cells but zeros and NaNs. For a power of two it may be half of that."""
        least = Register(constant(MOST_NORM, FLOAT64, LANES))
        for first in loop(0, count, LANES):
            cell = load_cells(cells, dtype, first, count).apply("fabs")
            bits = cell.cast("bitcast", INT64)
            lowest = cell - (bits & (bits - 1)).cast("bitcast", FLOAT64)
            least.value = select((lowest > 0) & (lowest < least.value), lowest, least.value)
        return as_bits(across_lanes(least.value, Reduction.MINIMUM)) & INFINITY

    def find_quantum(cells: int, count: int, factor: int, least: int) -> int:
        quantum, first = INFINITY, 0
        while first < count and quantum >= least:
            lowest = lowest_bit(cells + first * size, min(count - first, tuning.FFT_SCANNED_CELLS))
            quantum, first = min(quantum, product(lowest, factor)), first + tuning.FFT_SCANNED_CELLS
        return quantum

    return find_quantum
