"""The register tile of a dense weight gradient: taps or inputs of x, by vectors of dy, summed over rows of pixels."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels.gradient.division import balanced
from convjit.backend.cpu.kernels.gradient.upcoming import Cursor, prefetch_burst
from convjit.backend.cpu.microkernels.product import ProductTile
from convjit.backend.cpu.runtime.jit import helper, routine
from convjit.backend.cpu.runtime.machine import REGISTERS, VECTOR_BYTES, lanes
from convjit.backend.cpu.runtime.memory import List, address, quotient
from convjit.backend.cpu.runtime.records import WORD, Record, item, offset_of, record, size_of
from convjit.backend.cpu.simd import (
    Register,
    Value,
    constant,
    either,
    load,
    loop,
    multiply_add,
    prefetch,
    splat,
    store,
    unrolled,
    when,
    word,
)
from convjit.backend.cpu.simd.dot import dot_add
from convjit.backend.cpu.simd.reductions import across_lanes
from convjit.backend.cpu.simd.summation import Totals
from convjit.counts import covered
from convjit.problem.dtypes import INT32


class PixelRow(NamedTuple):
    x: int
    dy: int
    dy_bytes: int
    starts_block: bool  # of the sum, other than the first


class Steps(NamedTuple):
    """How a tile goes along a row."""

    x_pitch: int
    dy_pitch: int
    column_pitch: int  # of dy, if it is planar
    block: int  # the steps in a block of the sum


class Rows(NamedTuple):
    """A list of `PixelRow`s, which `start_rows` and `add_row` make."""

    steps: Steps
    first: int
    stop: int
    room: int  # the steps that the last block lacks
    in_blocks: bool
    upcoming: Cursor  # each use of a row prefetches a burst


class AddTerms(Protocol):
    """Sums each term over the rows, from these bytes of their pixels on, and adds it to `sums` or sets them."""

    def __call__(self, terms: List, rows: Rows, x_start: int, dy_start: int, sums: int, accumulates: bool) -> None: ...


class GradientTile(NamedTuple):
    """Each use of the tile is a term. That lists where it reads x, and then which rows of the gradient it adds to."""

    planar: bool
    dtype: np.dtype
    reads: int  # which are adjacent, unless it is planar
    columns: int  # vectors of dy
    bundled: np.dtype | None = None  # for a dot product, the type of which a lane holds two pixels

    @classmethod
    def for_channels(cls, dtype: np.dtype, run: int, outputs: int) -> "GradientTile":
        vectors = ProductTile.for_outputs(dtype, outputs).vectors
        return cls(
            False, dtype, balanced(run, min((REGISTERS - 1) // vectors - 1, tuning.MOST_ADJACENT_READS)), vectors
        )

    @classmethod
    def for_planes(cls, dtype: np.dtype, run: int, outputs: int) -> "GradientTile":
        columns = balanced(outputs, tuning.MOST_GRADIENT_COLUMNS)
        return cls(True, dtype, balanced(run, min(tuning.MOST_GRADIENT_READS, (REGISTERS - 2) // columns - 1)), columns)

    @property
    def width(self) -> int:
        """In output channels."""
        return self.columns * (1 if self.planar else lanes(self.dtype))

    def cycles(self, run: int) -> float:
        """For one row of one block's gradient, and one pixel."""
        slots: float = max(self.reads * self.columns, tuning.SUMS_TO_HIDE_LATENCY)
        if self.planar:
            slots = max(slots, 2 * self.reads + self.columns) * tuning.PLANAR_GRADIENT_SLOWDOWN / lanes(self.dtype)
        slots /= 1 if self.bundled is None else 2
        return slots / tuning.MULTIPLY_ADDS_PER_CYCLE / self.reads * covered(run, self.reads)

    def terms(self, run: int, reads: np.ndarray, targets: np.ndarray, spare: int) -> np.ndarray:
        """The terms that cover a block, from each row's offsets in x and in the sums. None crosses the end of a run."""
        firsts = np.arange(0, run, self.reads)
        # The last term of a run steps back, or repeats its last row, and sends what is not its own to the spare row.
        within = np.minimum(firsts, max(run - self.reads, 0))[:, None] + np.arange(self.reads)
        own = (within >= firsts[:, None]) & (within < run)
        numbers = np.minimum(within, run - 1) + np.arange(0, reads.size, run)[:, None, None]
        offsets = reads.ravel()[numbers], np.where(own, targets.ravel()[numbers], spare)
        return np.concatenate(offsets, -1).reshape(-1, 2 * self.reads)


@helper
def start_rows(rows: Record, steps: Steps, memory: int) -> None:
    rows.steps, rows.first, rows.stop, rows.room, rows.in_blocks = steps, memory, memory, steps.block, False


@helper
def add_row(rows: Record, x: int, dy: int, dy_bytes: int) -> None:
    """A row is cut where a block ends."""
    steps = rows.steps
    while dy_bytes > 0:
        row = record(PixelRow, rows.stop)
        row.x, row.dy, row.starts_block = x, dy, rows.room == 0
        if rows.room == 0:
            rows.room, rows.in_blocks = steps.block, True
        count = min(quotient(dy_bytes + steps.dy_pitch - 1, steps.dy_pitch), rows.room)
        row.dy_bytes = min(count * steps.dy_pitch, dy_bytes)
        x, dy, dy_bytes = x + count * steps.x_pitch, dy + row.dy_bytes, dy_bytes - row.dy_bytes
        rows.stop, rows.room = address(item(PixelRow, rows.stop, 1)), rows.room - count


@routine
def tile_routine(tile: GradientTile, compensated: bool) -> AddTerms:
    planar, dtype, reads, columns, bundled = tile
    width, size, term_bytes = lanes(dtype), dtype.itemsize, 2 * reads * WORD

    def read_vector(address: Value, count: Value | None) -> Value:
        """A last step that is not whole has `count` pixels."""
        return as_factor(load(address, dtype, width, count if planar else None), count)

    def as_factor(vector: Value, count: Value | None) -> Value:
        if bundled is None:
            return vector
        return (vector if count is None else vector.viewed(INT32) & 0xFFFF).viewed(bundled)

    def operands(x: Value, offsets: list[Value], count: Value | None) -> Iterator[Value]:
        """One at a time, so that each is used before the next is loaded."""
        for read, offset in enumerate(offsets):
            yield (
                read_vector(x + offset, count)
                if planar
                else as_factor(splat(load(x + read * size, dtype), width), count)
            )

    def places(term: Value, target: Value) -> list[Value]:
        starts = [target + word(term, reads + read) for read in range(reads)]
        return [start + column * (size if planar else VECTOR_BYTES) for start in starts for column in range(columns)]

    @unrolled
    def add_term(term: Value, rows: Value, x_start: Value, dy_start: Value, target: Value, accumulates: Value) -> None:
        x_pitch, dy_pitch, column_pitch = (word(rows, field) for field in range(3))
        first_row, stop_row, in_blocks = (word(rows + offset_of(Rows, name)) for name in ("first", "stop", "in_blocks"))
        sums = [[Register(constant(0, dtype, width)) for _ in range(columns)] for _ in range(reads)]
        offsets, registers = [word(term, read) for read in range(reads)], [total for row in sums for total in row]

        def add_pixels(x: Value, dy: Value, count: Value | None) -> None:
            pitch = column_pitch if planar else dy.like(VECTOR_BYTES)
            gradients = [read_vector(dy + pitch * column, count) for column in range(columns)]
            for value, row in zip(operands(x, offsets, count), sums, strict=True):
                for gradient, total in zip(gradients, row, strict=True):
                    total.value = (multiply_add if bundled is None else dot_add)(value, gradient, total.value)

        for place in () if planar else places(term, target):
            prefetch(place, to_write=True)
        totals = Totals(registers, compensated)
        with when(in_blocks > 0):
            totals.clear()
        for row in loop(first_row, stop_row, size_of(PixelRow)):
            prefetch_burst(rows + offset_of(Rows, "upcoming"))
            with when(word(row, 3) > 0):
                totals.carry()
            x = Register(word(row, 0) + x_start + (0 if planar else offsets[0]))
            first, nbytes = word(row, 1) + dy_start, word(row, 2)
            stop, dy = first + nbytes, Register(first)
            for _ in loop(first, stop - dy_pitch + 1, dy_pitch):
                add_pixels(x.value, dy.value, None)
                x.value, dy.value = x.value + x_pitch, dy.value + dy_pitch
            if planar or bundled is not None:
                with when(dy.value < stop):
                    add_pixels(x.value, dy.value, (stop - dy.value) // size)
        with when(in_blocks > 0):
            totals.settle()
        values = [across_lanes(total.value) if planar else total.value for total in registers]
        with either(accumulates > 0) as (adding, setting):
            with adding:
                for place, value in zip(places(term, target), values, strict=True):
                    store(place, load(place, dtype, value.lanes) + value)
            with setting:
                for place, value in zip(places(term, target), values, strict=True):
                    store(place, value)

    def add_terms(terms: List, rows: Rows, x_start: int, dy_start: int, sums: int, accumulates: bool) -> None:
        for term in range(terms.address, terms.address + terms.length * term_bytes, term_bytes):
            add_term(term, address(rows), x_start, dy_start, sums, accumulates)

    return add_terms
