"""Copies a strided 3-D block and converts its type. Apart from tiles used in place, only this touches callers' arrays.

A mover's `Pattern` says what it may assume about the last two axes: one of them goes in the vector lanes, and the other
is called "rows".
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple, Protocol

import numpy as np

from convjit.backend.cpu import tuning
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.machine import VECTOR_BYTES
from convjit.backend.cpu.simd import (
    Value,
    constant,
    convert,
    load,
    loop,
    minimum,
    select,
    shuffle,
    splat,
    store,
    unrolled,
    when,
)
from convjit.backend.cpu.tuning import MOST_WAYS
from convjit.problem.dtypes import INT32

_SHUFFLE_BYTES = 16


class Mover(Protocol):
    """Pitches are in bytes, and the numbers name the axes, from the outermost."""

    def __call__(
        self, target: int, target_pitch_0: int, target_pitch_1: int, target_pitch_2: int,
        source: int, source_pitch_0: int, source_pitch_1: int, source_pitch_2: int,
        count_0: int, count_1: int, count_2: int, /,
    ) -> None: ...  # fmt: skip


class Pattern(NamedTuple):
    """How vectors are formed.

    along         the target's lanes are adjacent, and the source's are `ways` elements apart
    interleave    the source's lanes are adjacent, and the target holds exactly `ways` rows, element by element
    deinterleave  the other way round
    across        the target's lanes are adjacent, and the source's rows are `ways` elements apart
    scalar        nothing is known

    With a `spread`, the target's lanes in `along` and `across` are that many elements apart, as a transpose's are.
    """

    name: str
    lane_axis: int = 1
    ways: int = 1
    spread: int = 1

    def masks_short_rows(self, source: np.dtype) -> bool:
        """Otherwise a row that is shorter than a vector is moved cell by cell."""
        return self.ways <= 1 or (
            self.name == "along" and self.ways <= tuning.MOST_MASKED_WAYS and source.itemsize >= 4
        )

    def width(self, *types: np.dtype) -> int:
        """In lanes. A whole vector of a narrow type would make a square that outgrows the registers."""
        return VECTOR_BYTES // max(*(dtype.itemsize for dtype in types), INT32.itemsize * (self.name == "across"))


class Side(NamedTuple):
    """One end of a move: its type, and the byte strides of its last two axes, or None for one that varies."""

    dtype: np.dtype
    strides: tuple[int | None, int | None]

    def ways(self, axis: int) -> float | None:
        step = self.strides[axis]
        return None if step is None else step / self.dtype.itemsize


def find_pattern(target: Side, source: Side, last_count: int | None = None) -> Pattern:
    """`last_count` is the length of the last axis, if every move will have the same."""
    few = last_count if last_count is not None and last_count <= MOST_WAYS else None
    if few == 1 and target.ways(0) == 1 and source.ways(0) in range(MOST_WAYS + 1):
        return Pattern("along", 0, int(source.ways(0) or 0))
    if few and target.ways(0) == few and target.ways(1) == 1 and source.ways(0) == 1:
        return Pattern("interleave", 0, few)
    if few and source.ways(0) == few and source.ways(1) == 1 and target.ways(0) == 1 and target.ways(1) != 1:
        return Pattern("deinterleave", 0, few)
    for lanes, rows in (1, 0), (0, 1):
        if target.ways(lanes) == 1:
            ways = source.ways(lanes)
            # A short step between channels is a matter of image size, which must not pick another routine.
            if ways is not None and ways in range(MOST_WAYS + 1 if lanes == 0 else 2):
                return Pattern("along", lanes, int(ways))
            if source.ways(rows) == 1 and (few or MOST_WAYS) > 2:
                return Pattern("across", lanes)
    # Planar channels on one sub-grid of a dilated window.
    if target.ways(1) == 1 and source.ways(0) in range(2, MOST_WAYS + 1) and not few:
        return Pattern("across", 1, int(source.ways(0) or 0))
    spread = target.ways(0) or 0
    if spread in range(2, tuning.MOST_SPREAD + 1) and target.dtype.itemsize >= 4 and 1 in map(source.ways, (0, 1)):
        return Pattern("along" if source.ways(0) == 1 else "across", 0, 1, int(spread))
    gaps = [abs(target.ways(axis) or np.inf) for axis in (0, 1)]
    return Pattern("scalar", int(gaps[1] <= gaps[0]))  # neighbouring stores should share a line


def mover(target: Side, source: Side, last_count: int | None = None, via: np.dtype | None = None) -> Mover:
    """The routine for moves between these sides. Values are rounded to `via` on the way."""
    types = dict.fromkeys((source.dtype, via or target.dtype))
    return _move_routine((*types, target.dtype), find_pattern(target, source, last_count))


@routine
def _move_routine(types: tuple[np.dtype, ...], pattern: Pattern) -> Mover:
    source_size, target_size = types[0].itemsize, types[-1].itemsize
    width, ways = pattern.width(*types), pattern.ways
    spread, lanes_first = pattern.spread, pattern.lane_axis == 0
    contiguous = pattern.name == "along" and ways == 1
    merges_rows = contiguous and not lanes_first
    together = width if pattern.name == "across" else 1 if contiguous and lanes_first else 0

    def read(source: Value, lanes: int | None = width, count: Value | None = None) -> Value:
        return reduce(convert, types, load(source, types[0], lanes, count))

    def write(target: Value, vector: Value, count: Value | None = None) -> None:
        if spread == 1:
            return store(target, vector, count)
        for first in range(0, width * spread, width):
            cells = range(first, first + width)
            lanes = constant([cell // spread if cell % spread == 0 else width for cell in cells], INT32, width)
            mask = lanes < (width if count is None else splat(minimum(count, width).cast("trunc", INT32), width))
            store(target + first * target_size, shuffle([vector], [cell // spread for cell in cells]), mask=mask)
        return None

    def scalar(target: Value, source: Value, plane: _Plane) -> None:
        for row in loop(0, plane.rows):
            for lane in loop(0, plane.lanes):
                value = read(source + row * plane.source_row + lane * plane.source_lane, None)
                store(target + row * plane.target_row + lane * plane.target_lane, value)

    def read_spaced(source: Value, count: Value | None) -> Value:
        if ways == 0:
            return splat(read(source, None), width)
        if ways == 1:
            return read(source, width, count)
        # The last load steps back, so that nothing beyond the last element is touched.
        starts = [min(part * width, (width - 1) * ways + 1 - width) for part in range(ways)]
        parts = [
            load(source + at * source_size, types[0], width, count and (count - 1) * ways + 1 - at) for at in starts
        ]
        picks = [cell // width * width + cell - starts[cell // width] for cell in range(0, width * ways, ways)]
        return reduce(convert, types, shuffle(parts, picks))

    def along(target: Value, source: Value, plane: _Plane) -> None:
        with when(plane.lanes >= width):
            for row in loop(0, plane.rows):
                for start in loop(0, plane.lanes, width):
                    lane = minimum(start, plane.lanes - width)
                    value = read_spaced(source + row * plane.source_row + lane * (ways * source_size), None)
                    write(target + row * plane.target_row + lane * (spread * target_size), value)
        with when(plane.lanes < width):
            if not pattern.masks_short_rows(types[0]):
                return scalar(target, source, plane)
            for row in loop(0, plane.rows):
                value = read_spaced(source + row * plane.source_row, plane.lanes)
                write(target + row * plane.target_row, value, plane.lanes)
        return None

    def interleave(target: Value, source: Value, plane: _Plane) -> None:
        with when(plane.lanes >= width):
            for start in loop(0, plane.lanes, width):
                lane = minimum(start, plane.lanes - width)
                rows = [read(source + plane.source_row * row + lane * source_size) for row in range(ways)]
                for first in range(0, ways * width, width):
                    picks = [cell % ways * width + cell // ways for cell in range(first, first + width)]
                    store(target + (lane * ways + first) * target_size, shuffle(rows, picks))
        with when(plane.lanes < width):
            scalar(target, source, plane)

    def deinterleave(target: Value, source: Value, plane: _Plane) -> None:
        with when(plane.lanes >= width):
            for start in loop(0, plane.lanes, width):
                lane = minimum(start, plane.lanes - width)
                parts = [read(source + (lane * ways + part * width) * source_size) for part in range(ways)]
                for row in range(ways):
                    vector = shuffle(parts, range(row, ways * width, ways))
                    store(target + plane.target_row * row + lane * target_size, vector)
        with when(plane.lanes < width):
            scalar(target, source, plane)

    def transpose(target: Value, source: Value, plane: _Plane, rows: Value | None, lanes: Value | None) -> None:
        """One square; with `rows` and `lanes`, a part of one."""
        columns = [column if lanes is None else minimum(lanes - 1, column) for column in range(width)]
        square = [read_spaced(source + plane.source_lane * column, rows) for column in columns]
        for row, vector in enumerate(transposed(square)):
            if rows is None:
                write(target + plane.target_row * row, vector)
            else:
                with when(rows > row):
                    write(target + plane.target_row * row, vector, lanes)

    def across(target: Value, source: Value, plane: _Plane) -> None:
        """At most one square's worth of the last axis."""
        if ways > 1:  # spaced rows are read in whole vectors, so the last square steps back
            with when(plane.rows < width):
                scalar(target, source, plane)
            plane = plane._replace(rows=select(plane.rows < width, 0, plane.rows))
        for start in loop(0, plane.lanes if lanes_first else plane.rows, width):
            if lanes_first:
                rows, lanes = plane.rows, plane.lanes - start
                corner, origin = target + start * (spread * target_size), source + start * plane.source_lane
            else:
                row = start if ways == 1 else minimum(start, plane.rows - width)
                rows, lanes = plane.rows - row, plane.lanes
                corner, origin = target + row * plane.target_row, source + row * (ways * source_size)
            whole = minimum(rows, lanes) >= width
            with when(whole):
                transpose(corner, origin, plane, None, None)
            with when(~whole):
                transpose(corner, origin, plane, rows, lanes)

    emit = {each.__name__: each for each in (along, interleave, deinterleave, across, scalar)}[pattern.name]

    @unrolled
    def move_planes(*words: Value) -> None:
        """It takes a mover's arguments."""
        (target, *target_pitches), (source, *source_pitches), counts = words[:4], words[4:8], words[8:]
        axes = (2, 1) if lanes_first else (1, 2)
        plane = _Plane(*(each[axis] for each in (counts, target_pitches, source_pitches) for axis in axes))
        for number in loop(0, counts[0]):
            emit(target + number * target_pitches[0], source + number * source_pitches[0], plane)

    def move(
        target: int, target_0: int, target_1: int, target_2: int,
        source: int, source_0: int, source_1: int, source_2: int,
        count_0: int, count_1: int, count_2: int,
    ) -> None:  # fmt: skip
        if merges_rows and target_1 == count_2 * target_size and source_1 == count_2 * source_size:
            target_1, source_1, count_0, count_1, count_2 = target_0, source_0, 1, count_0, count_1 * count_2
        if target_0 == count_1 * target_1 and source_0 == count_1 * source_1:
            count_0, count_1 = 1, count_0 * count_1
        # Planar channels are taken a few at a time, so that memory sees a few long streams.
        first, most = 0, together or count_2
        while first < count_2:
            move_planes(
                target + first * target_2, target_0, target_1, target_2,
                source + first * source_2, source_0, source_1, source_2,
                count_0, count_1, min(count_2 - first, most),
            )  # fmt: skip
            first += most

    return move


class _Plane(NamedTuple):
    rows: Value
    lanes: Value
    target_row: Value
    target_lane: Value
    source_row: Value
    source_lane: Value


def transposed(vectors: list[Value]) -> list[Value]:
    """First the small squares that lie within 16 bytes, where shuffles are cheapest. Then those change places."""
    width = len(vectors)
    side = min(_SHUFFLE_BYTES // vectors[0].dtype.itemsize, width)
    squares = width // side
    zipped = [lane - lane % side + lane % side // 2 + lane % 2 * width for lane in range(width)]
    evens = [lane + lane // side * side for lane in range(width)]

    def within(rows: list[Value]) -> list[Value]:
        for _ in range(side.bit_length() - 1):
            pairs = zip(rows[: side // 2], rows[side // 2 :], strict=True)
            rows = [shuffle(pair, [pick + half for pick in zipped]) for pair in pairs for half in (0, side // 2)]
        return rows

    def between(rows: Sequence[Value]) -> Sequence[Value]:
        for _ in range(squares.bit_length() - 1):
            pairs = [*zip(rows[::2], rows[1::2], strict=True)]
            rows = [shuffle(pair, [pick + odd for pick in evens]) for odd in (0, side) for pair in pairs]
        return rows

    groups = [within(vectors[first : first + side]) for first in range(0, width, side)]
    return [row for rows in zip(*map(between, zip(*groups, strict=True)), strict=True) for row in rows]
