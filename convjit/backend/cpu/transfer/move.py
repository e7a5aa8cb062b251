"""Copies a strided 3-D block and converts its type. Apart from tiles used in place, only this touches callers' arrays.

A move routine takes (target, 3 target steps, source, 3 source steps, 3 counts), with steps in bytes. Its `Pattern` says
what it may assume about the last two axes: one of them goes in the vector lanes, and the other is called "rows".
"""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import numpy as np

from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.machine import VECTOR_BYTES
from convjit.backend.cpu.simd import Value, convert, load, loop, minimum, shuffle, splat, store, unrolled, when

MOST_WAYS = 8  # the longest step, in elements, that shuffles follow faster than a transposition does


class Pattern(NamedTuple):
    """How vectors are formed.

    along         the target's lanes are adjacent, and the source's are `ways` elements apart
    interleave    the source's lanes are adjacent, and the target holds exactly `ways` rows, element by element
    deinterleave  the other way round
    across        the target's lanes are adjacent, and the source's rows are
    scalar        nothing is known
    """

    name: str
    lane_axis: int = 1
    ways: int = 1

    @property
    def cycles(self) -> float:
        """Roughly, for a vector's worth of elements."""
        return {"across": 4, "scalar": 20}.get(self.name, 1 + self.ways / 2)


class Side(NamedTuple):
    """One end of a move: its type, and the byte steps of its last two axes, or None for one that varies."""

    dtype: np.dtype
    steps: tuple[int | None, int | None]

    def ways(self, axis: int) -> float | None:
        step = self.steps[axis]
        return None if step is None else step / self.dtype.itemsize


def find_pattern(target: Side, source: Side, last_count: int | None = None) -> Pattern:
    """`last_count` is the length of the last axis, if every move will have the same."""
    few = last_count if last_count is not None and last_count <= MOST_WAYS else None
    if few and target.ways(0) == few and (few == 1 or target.ways(1) == 1) and source.ways(0) == 1:
        return Pattern("interleave", 0, few) if few > 1 else Pattern("along", 0)
    if few and source.ways(0) == few and source.ways(1) == 1 and target.ways(0) == 1 and target.ways(1) != 1:
        return Pattern("deinterleave", 0, few) if few > 1 else Pattern("along", 0)
    for lanes, rows in (1, 0), (0, 1):
        if target.ways(lanes) == 1:
            ways = source.ways(lanes)
            # A short step between channels is a matter of image size, which must not pick another routine.
            if ways is not None and ways in range(MOST_WAYS + 1 if lanes == 0 else 2):
                return Pattern("along", lanes, int(ways))
            if source.ways(rows) == 1 and (few or MOST_WAYS) > 2:
                return Pattern("across", lanes)
    return Pattern("scalar", int(target.ways(0) != 1))


def mover(target: Side, source: Side, last_count: int | None = None, via: np.dtype | None = None) -> int:
    """The routine for moves between these sides. Values are rounded to `via` on the way."""
    types = dict.fromkeys((source.dtype, via or target.dtype))
    return _move_routine((*types, target.dtype), find_pattern(target, source, last_count))


@routine
def _move_routine(types: tuple[np.dtype, ...], pattern: Pattern) -> Callable[..., int]:
    source_size, target_size = types[0].itemsize, types[-1].itemsize
    width, ways = VECTOR_BYTES // max(dtype.itemsize for dtype in types), pattern.ways
    lanes_first = pattern.lane_axis == 0
    contiguous = pattern.name == "along" and ways == 1
    together = width if pattern.name == "across" else 1 if contiguous and lanes_first else 0

    def read(source: Value, lanes: int | None = width, count: Value | None = None) -> Value:
        return reduce(convert, types, load(source, types[0], lanes, count))

    def scalar(target: Value, source: Value, block: _Block) -> None:
        for row in loop(0, block.rows):
            for lane in loop(0, block.lanes):
                value = read(source + row * block.source_row + lane * block.source_lane, None)
                store(target + row * block.target_row + lane * block.target_lane, value)

    def read_spaced(source: Value, count: Value | None) -> Value:
        if ways == 0:
            return splat(read(source, None), width)
        if ways == 1:
            return read(source, width, count)
        # The last load steps back, so that nothing beyond the last element is touched.
        starts = [min(part * width, (width - 1) * ways + 1 - width) for part in range(ways)]
        parts = [load(source + start * source_size, types[0], width) for start in starts]
        picks = [at // width * width + at - starts[at // width] for at in range(0, width * ways, ways)]
        return reduce(convert, types, shuffle(parts, picks))

    def along(target: Value, source: Value, block: _Block) -> None:
        with when(block.lanes >= width):
            for row in loop(0, block.rows):
                for start in loop(0, block.lanes, width):
                    lane = minimum(start, block.lanes - width)
                    value = read_spaced(source + row * block.source_row + lane * (ways * source_size), None)
                    store(target + row * block.target_row + lane * target_size, value)
        with when(block.lanes < width):
            if ways > 1:
                return scalar(target, source, block)
            for row in loop(0, block.rows):
                value = read_spaced(source + row * block.source_row, block.lanes)
                store(target + row * block.target_row, value, block.lanes)
        return None

    def interleave(target: Value, source: Value, block: _Block) -> None:
        with when(block.lanes >= width):
            for start in loop(0, block.lanes, width):
                lane = minimum(start, block.lanes - width)
                rows = [read(source + block.source_row * row + lane * source_size) for row in range(ways)]
                for first in range(0, ways * width, width):
                    picks = [at % ways * width + at // ways for at in range(first, first + width)]
                    store(target + (lane * ways + first) * target_size, shuffle(rows, picks))
        with when(block.lanes < width):
            scalar(target, source, block)

    def deinterleave(target: Value, source: Value, block: _Block) -> None:
        with when(block.lanes >= width):
            for start in loop(0, block.lanes, width):
                lane = minimum(start, block.lanes - width)
                parts = [read(source + (lane * ways + part * width) * source_size) for part in range(ways)]
                for row in range(ways):
                    vector = shuffle(parts, range(row, ways * width, ways))
                    store(target + block.target_row * row + lane * target_size, vector)
        with when(block.lanes < width):
            scalar(target, source, block)

    def transpose(target: Value, source: Value, block: _Block, rows: Value | None, lanes: Value | None) -> None:
        """One square; with `rows` and `lanes`, a part of one."""
        columns = [column if lanes is None else minimum(lanes - 1, column) for column in range(width)]
        square = [read(source + block.source_lane * column, width, rows) for column in columns]
        for row, vector in enumerate(_transposed(square)):
            if rows is None:
                store(target + block.target_row * row, vector)
            else:
                with when(rows > row):
                    store(target + block.target_row * row, vector, lanes)

    def across(target: Value, source: Value, block: _Block) -> None:
        """At most one square's worth of the last axis."""
        for start in loop(0, block.lanes if lanes_first else block.rows, width):
            if lanes_first:
                rows, lanes = block.rows, block.lanes - start
                to, at = target + start * target_size, source + start * block.source_lane
            else:
                rows, lanes = block.rows - start, block.lanes
                to, at = target + start * block.target_row, source + start * source_size
            whole = minimum(rows, lanes) >= width
            with when(whole):
                transpose(to, at, block, None, None)
            with when(~whole):
                transpose(to, at, block, rows, lanes)

    emit = {each.__name__: each for each in (along, interleave, deinterleave, across, scalar)}[pattern.name]

    @unrolled
    def move_planes(target: Value, target_plane: Value, source: Value, source_plane: Value, *block: Value) -> None:
        for plane in loop(0, block[0]):
            emit(target + plane * target_plane, source + plane * source_plane, _Block(*block[1:]))

    def move(
        to: int, to_0: int, to_1: int, to_2: int, at: int, at_0: int, at_1: int, at_2: int, n_0: int, n_1: int, n_2: int
    ) -> int:
        if contiguous and not lanes_first and to_1 == n_2 * target_size and at_1 == n_2 * source_size:
            to_1, at_1, n_1, n_2, to_0, at_0, n_0 = to_0, at_0, n_0, n_1 * n_2, 0, 0, 1
        if to_0 == n_1 * to_1 and at_0 == n_1 * at_1:
            n_0, n_1 = 1, n_0 * n_1
        # Planar channels are taken a few at a time, so that memory sees a few long streams.
        step = together if together else n_2
        for first in range(0, n_2, step):
            target, source, count = to + first * to_2, at + first * at_2, min(n_2 - first, step)
            if lanes_first:
                move_planes(target, to_0, source, at_0, n_0, count, n_1, to_2, to_1, at_2, at_1)
            else:
                move_planes(target, to_0, source, at_0, n_0, n_1, count, to_1, to_2, at_1, at_2)
        return 0

    return move


class _Block(NamedTuple):
    rows: Value
    lanes: Value
    target_row: Value
    target_lane: Value
    source_row: Value
    source_lane: Value


def _transposed(vectors: list[Value]) -> list[Value]:
    """Swap the off-diagonal quarters of the square, then of each quarter, and so on."""
    width = half = len(vectors)
    while half := half // 2:
        for upper in (row for row in range(width) if not row & half):
            pair = vectors[upper], vectors[upper + half]
            picks = [lane - half + width if lane & half else lane for lane in range(width)]
            vectors[upper], vectors[upper + half] = shuffle(pair, picks), shuffle(pair, [at + half for at in picks])
    return vectors
