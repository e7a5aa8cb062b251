"""The stencil's register tiles: a few rows by a few vectors inside a row, and by one cell at its edges."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from convjit.backend.cpu.kernels.stencil.terms import TERM_BYTES, Pattern
from convjit.backend.cpu.runtime.machine import lanes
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
    shuffle,
    splat,
    store,
    unrolled,
    word,
)

# Gives the cells under each of these columns of a pattern, from a row's address and the term's shift.
_Reader = Callable[[Value, Value, list[int]], dict[int, list[Value]]]


class StencilTile(NamedTuple):
    x_dtype: np.dtype
    sum_dtype: np.dtype
    y_dtype: np.dtype
    rows: int
    patterns: tuple[Pattern, ...]
    fills_columns: bool


class Edge(NamedTuple):
    """A cell whose window leaves its row."""

    cell: int
    offsets: int  # lists the byte of a row that each position of the window reads, or a negative number for the fill


def inner_tile(tile: StencilTile, vectors: int) -> Any:
    """For cells whose windows lie inside the row. The first is `cell`, and its window starts at `start`."""
    width, size = lanes(tile.sum_dtype), tile.x_dtype.itemsize

    @unrolled
    def inner(terms: Value, weights: Value, entries: Value, start: Value, cell: Value, *target: Value) -> None:
        def read(row: Value, shift: Value, columns: list[int]) -> dict[int, list[Value]]:
            first, middle = row + (start + shift) * size, columns[len(columns) // 2]

            @cache
            def loaded(offset: int) -> Value:
                return convert(load(first + offset * size, tile.x_dtype, width), tile.sum_dtype)

            def cells(column: int, vector: int) -> Value:
                """Most loads straddle two cache lines, so neighbours are cut from the middle column's vectors."""
                left, skipped = divmod(vector * width + column - middle, width)
                if not skipped or not 0 <= left < vectors - 1:
                    return loaded(vector * width + column)
                return shuffle([loaded(middle + v * width) for v in (left, left + 1)], range(skipped, skipped + width))

            return {column: [cells(column, vector) for vector in range(vectors)] for column in columns}

        sums = _sum_terms(tile, vectors, width, terms, weights, entries, read)
        _store_rows(tile, sums, [cell + vector * width for vector in range(vectors)], *target)

    return inner


def edge_tile(tile: StencilTile) -> Any:
    """For two `Edge`s at once, which may be the same."""

    @unrolled
    def edge(
        terms: Value, weights: Value, entries: Value, one: Value, other: Value, fill: Value, *target: Value
    ) -> None:
        def read(row: Value, shift: Value, columns: list[int]) -> dict[int, list[Value]]:
            def cell(offset: Value) -> Value:
                address = select(offset < 0, fill, row + offset) if tile.fills_columns else row + offset
                return convert(load(address, tile.x_dtype), tile.sum_dtype)

            return {column: [cell(word(each, shift + column)) for each in offsets] for column in columns}

        cells, offsets = ([word(each, field) for each in (one, other)] for field in range(len(Edge._fields)))
        _store_rows(tile, _sum_terms(tile, 2, None, terms, weights, entries, read), cells, *target)

    return edge


def _sum_terms(
    tile: StencilTile, vectors: int, width: int | None, terms: Value, weights: Value, entries: Value, read: _Reader
) -> list[list[Register]]:
    """Both tiles add in this order, so a cell's bits do not depend on where it lies."""
    dtype = tile.sum_dtype
    sums = [[Register(constant(0, dtype, width)) for _ in range(vectors)] for _ in range(tile.rows)]
    for number, pattern in enumerate(tile.patterns):
        for term in loop(word(terms, number), word(terms, number + 1), TERM_BYTES):
            rows, shift, corner = entries + word(term, 0), word(term, 1), weights + word(term, 2)
            factors = [load(corner + word(term, 3) * y + x * dtype.itemsize, dtype) for y, x in pattern]
            factors = [splat(factor, width) for factor in factors] if width else factors
            for row in range(tile.rows + pattern[-1][0]):
                uses = [(row - y, x, w) for (y, x), w in zip(pattern, factors, strict=True) if 0 <= row - y < tile.rows]
                cells = read(word(rows, row), shift, sorted({column for _, column, _ in uses}))
                for vector in range(vectors):
                    for output, column, factor in uses:
                        total = sums[output][vector]
                        total.value = multiply_add(cells[column][vector], factor, total.value)
    return sums


def _store_rows(
    tile: StencilTile, sums: list[list[Register]], cells: list[Value], target: Value, pitch: Value, last_row: Value
) -> None:
    """Rows beyond the last land on it, and are then overwritten."""
    for row in reversed(range(tile.rows)):
        start = target + minimum(last_row, row) * pitch if row else target
        for cell, total in zip(cells, sums[row], strict=True):
            store(start + cell * tile.y_dtype.itemsize, convert(total.value, tile.y_dtype))
