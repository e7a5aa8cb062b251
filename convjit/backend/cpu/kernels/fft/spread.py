"""The top level's split, which reads a sequence of cells and writes points."""

from functools import partial
from typing import Any, Protocol

import numpy as np

from convjit.backend.cpu.kernels.fft.floats import LANES, as_vector
from convjit.backend.cpu.kernels.fft.parts import Energy, load_cells
from convjit.backend.cpu.kernels.fft.points import POINT_BYTES, Points, load_twiddle, number_of, split
from convjit.backend.cpu.kernels.fft.transform import Level
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.simd import Value, loop, unrolled


class Spread(Protocol):
    """The butterflies that start in `nbytes` of the first part, from `start` on.

    Doubled numbers need the `offset`. For plain ones, it returns the norm of the cells that it has read.
    """

    def __call__(self, top: Level, data: int, start: int, nbytes: int, cells: int, count: int, offset: int) -> int: ...


@routine
def spread_routine(dtype: np.dtype, radix: int, words: int) -> Spread:
    number_bytes = words * POINT_BYTES // LANES

    @unrolled
    def split_cells(
        data: Value, start: Value, nbytes: Value, part_bytes: Value, row: Value,
        cells: Value, count: Value, offset: Value,
    ) -> Value:  # fmt: skip
        twiddles = {power: load_twiddle(row, words, power) for power in range(1, radix)}
        energy, offset, part_cells = Energy(dtype), as_vector(offset), part_bytes // number_bytes

        def point(first: Value, number: int) -> Any:
            halves = [load_cells(cells, dtype, first + part_cells * part, count) for part in (number, number + radix)]
            for half in halves:
                energy.take(half)
            lows = [offset.like(0.0)] * (2 * words - 2)
            return number_of(halves + lows, offset)

        for first in loop(start // number_bytes, (start + nbytes) // number_bytes, LANES):
            points = Points(data + first * number_bytes, part_bytes, words, offset)
            points.store(split(partial(point, first), twiddles.__getitem__, radix))
        return energy.norm() if words == 1 else count.like(0)

    def spread(top: Level, data: int, start: int, nbytes: int, cells: int, count: int, offset: int) -> int:
        return split_cells(data, start, nbytes, top.part_bytes, top.twiddles, cells, count, offset)

    return spread
