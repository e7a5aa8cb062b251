"""The correlation of two real sequences by FFT, in place.

A sequence of 2m numbers is a polynomial modulo t^2m + 1. With its first half as real parts and its second as imaginary
ones, it is a complex polynomial modulo t^m - i, so real data needs no step of its own. Each level splits a block, which
is a remainder modulo t^n - r, into `radix` shorter ones. A block's twiddles are the same for all its butterflies, and
nothing is ever reordered. The levels recurse, so each block goes there and back while it is in the cache.
"""

from functools import lru_cache
from math import sqrt
from typing import Any, NamedTuple, Protocol

import numpy as np

from convjit.backend.cpu.kernels.fft.arithmetic import OFFSET
from convjit.backend.cpu.kernels.fft.floats import LANES, as_vector, bits_of, product
from convjit.backend.cpu.kernels.fft.leaves import Leaves, transform_doubled, transform_plain
from convjit.backend.cpu.kernels.fft.points import (
    POINT_BYTES,
    Points,
    join,
    load_twiddle,
    split,
)
from convjit.backend.cpu.kernels.fft.roots import roots
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.memory import Tables, address
from convjit.backend.cpu.runtime.records import NO_ROUTINE, item
from convjit.backend.cpu.simd import Value, loop, unrolled
from convjit.problem.dtypes import FLOAT64

_SHORTEST = 2 * LANES**2  # the real numbers in a leaf, which is a square of lanes
_ODD_RADICES, _ODD_FACTORS = (3, 5), (1, 3, 5, 9, 15)
# A leaf alone is left out, so that there is always a top level.
LENGTHS = np.sort([_SHORTEST * radix << power for radix in _ODD_FACTORS for power in range(40)])[1:]
_RADIX = 8 if LANES == 8 else 4  # only AVX-512 has both the registers and twiddles as memory operands


class Transform(Protocol):
    """Transforms consecutive blocks, from this level down.

    Unless `spectrum` is 0, it then multiplies them by its conjugate and transforms them back. Doubled numbers need two
    floats: the `norm` of the whole sequence, and the `offset` for the way back.
    """

    def __call__(
        self, level: Any, data: int, spectrum: int, first_block: int, blocks: int, norm: int, offset: int
    ) -> None: ...


class Sweep(Protocol):
    """A block's butterflies that start in `nbytes` of its first part, one way."""

    def __call__(self, data: int, nbytes: int, part_bytes: int, twiddles: int, offset: int) -> None: ...


class Level(NamedTuple):
    """The next level's record follows this one."""

    transform: Transform
    split: Sweep  # the leaves have neither
    join: Sweep
    radix: int
    part_bytes: int  # of each part that a block is split into
    twiddles: int
    row_bytes: int  # of a block's twiddles
    reach: int  # a float, which takes the sequence's norm to the offset for a split


def radices(length: int) -> list[int]:
    """Of the levels above the leaves."""
    found, rest = [], length // _SHORTEST
    for radix in (_RADIX, 4, *_ODD_RADICES, 2):
        while rest % radix == 0 and not (radix == 8 and rest & -rest == 16):  # two fours beat an eight and a two
            found.append(radix)
            rest //= radix
    return found


def plan_transform(length: int, words: int, tables: Tables) -> int:
    """The address of the top level."""
    levels, blocks = [], 1
    for radix, table in zip([*radices(length), 0], _twiddles(length, words), strict=True):
        transform = _level_routine() if radix else _leaf_routine(words)
        splits, joins = (_sweep_routine(radix, words, back) if radix else NO_ROUTINE for back in (False, True))
        blocks *= radix or LANES
        # Each number of a block is a sum over as many cells as there are blocks.
        part_bytes, reach = length * words * FLOAT64.itemsize // blocks, bits_of(OFFSET * sqrt(blocks))
        levels.append(Level(transform, splits, joins, radix, part_bytes, tables.keep(table), table[0].nbytes, reach))
    return tables.list(levels).address


@lru_cache(maxsize=32)
def _twiddles(length: int, words: int) -> list[np.ndarray]:
    """For each level, a row for each block: the powers of the root of r that splits it. A leaf is split twice."""
    if words == 1:
        return [table[..., 0].copy() for table in _twiddles(length, 2)]
    tables, turns, whole = [], np.array([1]), 4  # a block's r is turns / whole of the way round the circle
    for radix in radices(length):
        tables.append(roots(np.outer(turns, range(1, radix)), whole * radix))
        turns, whole = np.add.outer(turns, whole * np.arange(radix)).ravel(), whole * radix
    powers = np.arange(1, LANES)
    return [*tables, roots(np.outer(turns, np.r_[powers * LANES, powers]), whole * LANES**2)]


@routine
def _sweep_routine(radix: int, words: int, joins: bool) -> Sweep:
    @unrolled
    def sweep_stretch(data: Value, nbytes: Value, part_bytes: Value, row: Value, offset_bits: Value) -> None:
        twiddles = {power: load_twiddle(row, words, power) for power in range(1, radix)}
        for first in loop(data, data + nbytes, words * POINT_BYTES):
            points = Points(first, part_bytes, words, as_vector(offset_bits))
            points.store((join if joins else split)(points.load, twiddles.__getitem__, radix))

    def sweep(data: int, nbytes: int, part_bytes: int, twiddles: int, offset: int) -> None:
        sweep_stretch(data, nbytes, part_bytes, twiddles, offset)

    return sweep


@routine
def _level_routine() -> Transform:
    def transform_blocks(
        level: Level, data: int, spectrum: int, first_block: int, blocks: int, norm: int, offset: int
    ) -> None:
        below, part_bytes = item(Level, address(level), 1), level.part_bytes
        for block in range(first_block, first_block + blocks):
            row = level.twiddles + block * level.row_bytes
            level.split(data, part_bytes, part_bytes, row, product(norm, level.reach))
            below.transform(below, data, spectrum, block * level.radix, level.radix, norm, offset)
            if spectrum:
                level.join(data, part_bytes, part_bytes, row, offset)
                spectrum += level.radix * part_bytes
            data += level.radix * part_bytes

    return transform_blocks


@routine
def _leaf_routine(words: int) -> Transform:
    @unrolled
    def transform_squares(data: Value, spectrum: Value, rows: Value, count: Value, there: Value, back: Value) -> None:
        leaves = Leaves(Points(data, words * POINT_BYTES, words, as_vector(there)), spectrum, rows, count)
        if words == 1:
            transform_plain(leaves)
        else:
            transform_doubled(leaves, as_vector(back))

    def transform_leaves(
        level: Level, data: int, spectrum: int, first_block: int, blocks: int, norm: int, offset: int
    ) -> None:
        rows = level.twiddles + first_block * level.row_bytes
        transform_squares(data, spectrum, rows, blocks, product(norm, level.reach), offset)

    return transform_leaves
