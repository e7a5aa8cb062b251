"""The register tile of a weight gradient: taps or inputs of x, by vectors of dy, summed over rows of pixels."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from convjit.backend.cpu.microkernels.slide import load_grouped
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.machine import VECTOR_BYTES, lanes
from convjit.backend.cpu.runtime.records import WORD, size_of
from convjit.backend.cpu.simd import (
    Register,
    Value,
    constant,
    convert,
    load,
    loop,
    multiply_add,
    splat,
    store,
    unrolled,
    when,
    word,
)
from convjit.backend.cpu.simd.reductions import across_lanes
from convjit.backend.cpu.simd.summation import Totals


class PixelRow(NamedTuple):
    x: int
    dy: int
    dy_bytes: int
    starts_block: bool  # of the sum, other than the first


class AddTerms(Protocol):
    """Adds each of `count` terms, summed over the rows of pixels, to the partial sum."""

    def __call__(
        self, terms: int, count: int, rows: int, stop_row: int, x_start: int, dy_start: int,
        x_pitch: int, dy_pitch: int, column_pitch: int, partial: int,
    ) -> None: ...  # fmt: skip


class GradientTile(NamedTuple):
    """Each use of the tile is a term. That lists where it reads x, and then which rows of the gradient it adds to."""

    form: str
    dtype: np.dtype
    reads: int
    columns: int  # vectors of dy
    group: tuple[int, int] = (1, 1)

    @property
    def sums(self) -> int:
        return self.reads * self.group[0]


@routine
def tile_routine(tile: GradientTile, total_dtype: np.dtype, compensated: bool) -> AddTerms:
    form, dtype, reads, columns, group = tile
    width, size, term_bytes = lanes(dtype), dtype.itemsize, (reads + tile.sums) * WORD

    def operands(x: Value, offsets: list[Value], count: Value | None) -> Iterator[Value]:
        """One at a time, so that each is used before the next is loaded."""
        for read, offset in enumerate(offsets):
            if form == "direct":
                yield splat(load(x + read * size, dtype), width)
            elif form == "planar":
                yield load(x + offset, dtype, width, count)
            else:
                yield from (load_grouped(x + offset, dtype, group, number, width) for number in range(group[0]))

    @unrolled
    def add_term(
        term: Value, rows: Value, stop_row: Value, x_start: Value, dy_start: Value,
        x_pitch: Value, dy_pitch: Value, column_pitch: Value, partial: Value,
    ) -> None:  # fmt: skip
        sums = [[Register(constant(0, dtype, width)) for _ in range(columns)] for _ in range(tile.sums)]
        offsets = [word(term, read) for read in range(reads)]

        def add_pixels(x: Value, dy: Value, count: Value | None) -> None:
            pitch = column_pitch if form == "planar" else dy.like(VECTOR_BYTES)
            gradients = [load(dy + pitch * column, dtype, width, count) for column in range(columns)]
            for value, row in zip(operands(x, offsets, count), sums, strict=True):
                for gradient, total in zip(gradients, row, strict=True):
                    total.value = multiply_add(value, gradient, total.value)

        totals = Totals([total for row in sums for total in row], compensated)
        totals.clear()
        for row in loop(rows, stop_row, size_of(PixelRow)):
            with when(word(row, 3) > 0):
                totals.carry()
            x = Register(word(row, 0) + x_start + (offsets[0] if form == "direct" else 0))
            first, nbytes = word(row, 1) + dy_start, word(row, 2)
            whole = nbytes & -VECTOR_BYTES if form == "planar" else nbytes
            for dy in loop(first, first + whole, dy_pitch):
                add_pixels(x.value, dy, None)
                x.value += x_pitch
            if form == "planar":
                with when(whole < nbytes):
                    add_pixels(x.value, first + whole, (nbytes - whole) // size)
        totals.settle()
        for number, row_sums in enumerate(sums):
            start = partial + word(term, reads + number)
            for column, total in enumerate(row_sums):
                value = convert(across_lanes(total.value) if form == "planar" else total.value, total_dtype)
                address = start + column * (value.lanes or 1) * total_dtype.itemsize
                store(address, load(address, total_dtype, value.lanes) + value)

    def add_terms(
        terms: int, count: int, rows: int, stop_row: int, x_start: int, dy_start: int,
        x_pitch: int, dy_pitch: int, column_pitch: int, partial: int,
    ) -> None:  # fmt: skip
        for term in range(terms, terms + count * term_bytes, term_bytes):
            add_term(term, rows, stop_row, x_start, dy_start, x_pitch, dy_pitch, column_pitch, partial)

    return add_terms
