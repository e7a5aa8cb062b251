"""What all folds share: their arguments, their arithmetic, and how they cover a row with vectors."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, Protocol

import numpy as np

from convjit.backend.cpu import tuning
from convjit.backend.cpu.runtime.machine import lanes
from convjit.backend.cpu.runtime.records import NO_ROUTINE
from convjit.backend.cpu.simd import (
    Register,
    Value,
    constant,
    convert,
    load,
    loop,
    minimum,
    multiply_add,
    shuffle,
    splat,
    store,
    unrolled,
    when,
    word,
)
from convjit.backend.cpu.simd.reductions import join
from convjit.backend.cpu.simd.summation import Totals
from convjit.problem import Reduction
from convjit.problem.dtypes import FLOAT32, is_float


class Factors(NamedTuple):
    """Where a fold finds what it multiplies or divides by."""

    weights: int
    plane_count: int  # a mean is over the product of this count, its row's and its column's
    row_counts: int
    row_count_pitch: int
    column_counts: int


class Folder(Protocol):
    def __call__(
        self, fold: Any, factors: Factors, table: int, start: int, target: int, rows: int, outputs: int, length: int
    ) -> None: ...


class Fold(NamedTuple):
    """A fold's routine and constants.

    Each output is a line of `length` elements. Tap k of output o is the line at `table[o * stride + k] + start`, moved
    on by `o * start_pitch`. All of it is repeated for some rows, each `start_row` and `target_row` bytes further on.
    """

    run: Folder
    taps: int = 0
    stride: int = 1
    target_pitch: int = 0
    start_pitch: int = 0
    start_row: int = 0
    target_row: int = 0
    weights: int = 0  # bytes from `Factors.weights`


NO_FOLD = Fold(NO_ROUTINE)


class Lines(NamedTuple):
    """One row's work, as a fold's code sees it."""

    table: Value
    start: Value
    target: Value
    outputs: Value
    length: Value  # elements
    row: Value


class Arithmetic(NamedTuple):
    """What a fold's code depends on."""

    reduction: Reduction
    source: np.dtype
    total: np.dtype
    skip_zeros: bool = False
    in_blocks: bool = False

    @property
    def width(self) -> int:
        return lanes(self.total)

    def identity(self) -> Value:
        return constant(self.reduction.identity(self.total), self.total, self.width)

    def read(self, line: Value, vectors: int, count: Value | None) -> list[Value]:
        step = self.width * self.source.itemsize
        return [convert(load(line + n * step, self.source, self.width, count), self.total) for n in range(vectors)]

    @property
    def paired(self) -> "Arithmetic":
        """For joining cells in pairs, and those in pairs. Float32 is then exact on constants, and fills vectors."""
        return self._replace(total=FLOAT32) if self.source.itemsize <= 4 and is_float(self.source) else self

    def join_pairs(self, cells: Sequence[Value]) -> list[Value]:
        """A power of two of `paired` vectors as one, in vectors of the total's type."""
        while len(cells) > 1:
            cells = [join(self.reduction, *pair) for pair in zip(cells[::2], cells[1::2], strict=True)]
        starts = range(0, self.paired.width, self.width)
        return [convert(shuffle(cells, range(start, start + self.width)), self.total) for start in starts]

    def take(self, totals: Sequence[Register], cells: Sequence[Value]) -> None:
        # With the cell first, the test for NaN does not wait for the total.
        for total, cell in zip(totals, cells, strict=True):
            total.value = join(self.reduction, cell, total.value)


def add_products(arithmetic: Arithmetic, sums: Sequence[Register], weight_at: Value, cells: Sequence[Value]) -> None:
    weight = load(weight_at, arithmetic.total)
    with when(~weight.equals(0)) if arithmetic.skip_zeros else nullcontext():
        for total, cell in zip(sums, cells, strict=True):
            total.value = multiply_add(cell, splat(weight, arithmetic.width), total.value)


def blocks(arithmetic: Arithmetic, sums: Sequence[Register], terms: Value) -> Iterator[tuple[Value, Value]]:
    """Where the blocks of some sums start and stop."""
    if not arithmetic.in_blocks:
        yield terms.like(0), terms
        return
    totals = Totals(sums, compensated=True)
    totals.clear()
    for first in loop(0, terms, tuning.FOLD_CHAIN):
        with when(first > 0):
            totals.carry()
        yield first, minimum(first + tuning.FOLD_CHAIN, terms)
    totals.settle()


def _fields(kind: Any, address: Value) -> Any:
    """A record of words, as a `kind` of values."""
    return kind(*(word(address, number) for number in range(len(kind._fields))))


def write(line: Value, vectors: Sequence[Value], count: Value | None) -> None:
    for number, vector in enumerate(vectors):
        skipped = number * (vector.lanes or 1)
        store(line + skipped * vector.dtype.itemsize, vector, count and count - skipped)


def cover(length: Value, width: int, vectors: int, tile: Callable[[Value, int, Value | None], None]) -> None:
    """Emit `tile(first element, vectors, elements if fewer than a vector)` over a line. The last tile steps back."""
    wide = length // (vectors * width) * (vectors * width) if vectors > 1 else length.like(0)
    if vectors > 1:
        for first in loop(0, wide, vectors * width):
            tile(first, vectors, None)
    with when(length >= width):
        for first in loop(wide, length, width):
            tile(minimum(first, length - width), 1, None)
    with when(length < width):
        tile(length.like(0), 1, length)


def fold_function(emit: Callable[[Any, Any, Lines], None]) -> Folder:
    """The routine that runs `emit(fold, factors, lines)` for each row."""

    @unrolled
    def fold_rows(
        at: Value, factors: Value, table: Value, start: Value, target: Value, rows: Value, outputs: Value, length: Value
    ) -> None:
        fold, known = _fields(Fold, at), _fields(Factors, factors)
        for row in loop(0, rows):
            lines = Lines(table, start + row * fold.start_row, target + row * fold.target_row, outputs, length, row)
            emit(fold, known, lines)

    def run(
        fold: Fold, factors: Factors, table: int, start: int, target: int, rows: int, outputs: int, length: int
    ) -> None:
        fold_rows(fold, factors, table, start, target, rows, outputs, length)

    return run
