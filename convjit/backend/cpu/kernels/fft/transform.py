"""The correlation of two real sequences by FFT, in float64 and in place.

A sequence of 2m numbers is a polynomial modulo t^2m + 1. With its first half as real parts and its second as imaginary
ones, it is a complex polynomial modulo t^m - i, so real data needs no step of its own. Each level splits a block, which
is a remainder modulo t^n - r, into `radix` shorter ones. A block's twiddles are the same for all its butterflies, and
nothing is ever reordered. The levels recurse, so each block goes there and back while it is in the cache.

In memory, a vector of real parts and one of imaginary parts take turns. Together they are a point. A sequence may
come in slices that add up to it, and then their points take turns too, so that the upper levels take them all at once.
"""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache, reduce
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import numpy as np

from convjit.backend.cpu.kernels.fft.butterflies import Complex, dft, inverse_dft
from convjit.backend.cpu.kernels.fft.roots import roots
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.machine import LINE, VECTOR_BYTES, lanes
from convjit.backend.cpu.runtime.memory import Tables, address
from convjit.backend.cpu.runtime.records import NO_ROUTINE, item
from convjit.backend.cpu.simd import Value, constant, load, loop, prefetch, splat, store, unrolled, when
from convjit.backend.cpu.transfer.move import transposed
from convjit.problem.dtypes import FLOAT64

LANES = lanes(FLOAT64)
POINT_BYTES = 2 * VECTOR_BYTES
_SHORTEST = 2 * LANES**2  # the real numbers in a leaf, which is a square of lanes
_ODD_RADICES = (3, 5)
# A leaf alone is left out, so that there is always a top level.
LENGTHS = np.sort([_SHORTEST * radix << power for radix in (1, *_ODD_RADICES) for power in range(40)])[1:]
_RADIX = 8 if LANES == 8 else 4  # only AVX-512 has both the registers and twiddles as memory operands
_TWIDDLE_BYTES = 16

# Relative errors, in units of ROUNDOFF. A sum has 1, and a complex product the root of 5.
ROUNDOFF = 2.0**-53
_TWIDDLE_ERROR = 2.24 + 0.71  # a product, and the table
_DFT_ERRORS = {2: 1, 4: 2, 8: 5.7, 3: 10, 5: 20}  # a sum for each doubling, and 2.7 for an eighth of a turn
_OTHER_ERRORS = (
    20  # the spectra's products and their sum, the scale, the interval's ends, int64 operands, and higher orders
)


class Transform(Protocol):
    """Transforms consecutive blocks, from this level down.

    Unless `spectrum` is 0, it then multiplies them by its conjugate and transforms them back.
    """

    def __call__(self, level: Any, data: int, spectrum: int, first_block: int, blocks: int) -> None: ...


class Level(NamedTuple):
    """The next level's record follows this one."""

    transform: Transform  # the top level has none, and is swept instead
    radix: int
    part_bytes: int  # of each part that a block is split into
    twiddles: int


class Sweep(Protocol):
    """Only the top level's butterflies that start in `nbytes` of its first part, one way."""

    def __call__(self, top: Level, data: int, nbytes: int) -> None: ...


def radices(length: int) -> list[int]:
    """Of the levels above the leaves."""
    found, rest = [], length // _SHORTEST
    for radix in (_RADIX, 4, *_ODD_RADICES, 2):
        while rest % radix == 0:
            found.append(radix)
            rest //= radix
    return found


def plan_transform(length: int, slices: int, tables: Tables) -> int:
    """The address of the top level."""
    levels: list[Level] = []
    nbytes = length * slices * FLOAT64.itemsize
    *upper, leaves = map(tables.keep, _twiddles(length))
    for radix, twiddles in zip(radices(length), upper, strict=True):
        nbytes //= radix
        levels.append(Level(_level_routine(radix) if levels else NO_ROUTINE, radix, nbytes, twiddles))
    return tables.list([*levels, Level(_leaf_routine(slices), LANES, POINT_BYTES, leaves)]).address


@lru_cache(maxsize=16)
def _twiddles(length: int) -> list[np.ndarray]:
    """For each level, a row for each block: the powers of the root of r that splits it. A leaf is split twice."""
    tables, turns, whole = [], np.array([1]), 4  # a block's r is turns / whole of the way round the circle
    for radix in radices(length):
        tables.append(roots(np.outer(turns, range(1, radix)), whole * radix))
        turns, whole = np.add.outer(turns, whole * np.arange(radix)).ravel(), whole * radix
    powers = np.arange(1, LANES)
    return [*tables, roots(np.outer(turns, np.r_[powers * LANES, powers]), whole * LANES**2)]


def _load_points(first: Value, pitch: Value | int, count: int) -> list[Complex]:
    starts = [first + pitch * number for number in range(count)]
    return [Complex(load(start, FLOAT64, LANES), load(start + VECTOR_BYTES, FLOAT64, LANES)) for start in starts]


def _store_points(first: Value, pitch: Value | int, points: Sequence[Complex]) -> None:
    for number, point in enumerate(points):
        store(first + pitch * number, point.real)
        store(first + pitch * number + VECTOR_BYTES, point.imag)


def _load_twiddles(first: Value, count: int) -> list[Complex]:
    parts = [splat(load(first + number * FLOAT64.itemsize, FLOAT64), LANES) for number in range(2 * count)]
    return list(map(Complex, parts[::2], parts[1::2]))


def _split(points: Sequence[Complex], twiddles: Sequence[Complex]) -> list[Complex]:
    return dft([points[0], *map(Complex.times, points[1:], twiddles)])


def _join(points: Sequence[Complex], twiddles: Sequence[Complex]) -> list[Complex]:
    first, *others = inverse_dft(points)
    return [first, *map(Complex.times, others, map(Complex.conjugate, twiddles))]


def _transpose(points: Sequence[Complex]) -> list[Complex]:
    return list(map(Complex, transposed([p.real for p in points]), transposed([p.imag for p in points])))


def _sweeper(radix: int, joins: bool) -> Callable[..., None]:
    @unrolled
    def sweep_stretch(data: Value, nbytes: Value, part_bytes: Value, row: Value) -> None:
        twiddles, butterfly = _load_twiddles(row, radix - 1), _join if joins else _split
        for first in loop(data, data + nbytes, POINT_BYTES):
            _store_points(first, part_bytes, butterfly(_load_points(first, part_bytes, radix), twiddles))

    return sweep_stretch


@routine
def sweep_routine(radix: int, joins: bool) -> Sweep:
    sweep_stretch = _sweeper(radix, joins)

    def sweep(top: Level, data: int, nbytes: int) -> None:
        sweep_stretch(data, nbytes, top.part_bytes, top.twiddles)

    return sweep


@routine
def _level_routine(radix: int) -> Transform:
    split_block, join_block = _sweeper(radix, False), _sweeper(radix, True)

    def transform_blocks(level: Level, data: int, spectrum: int, first_block: int, blocks: int) -> None:
        below = item(Level, address(level), 1)
        for block in range(first_block, first_block + blocks):
            row = level.twiddles + block * (radix - 1) * _TWIDDLE_BYTES
            split_block(data, level.part_bytes, level.part_bytes, row)
            below.transform(below, data, spectrum, block * radix, radix)
            if spectrum:
                join_block(data, level.part_bytes, level.part_bytes, row)
                spectrum += radix * level.part_bytes
            data += radix * level.part_bytes

    return transform_blocks


def _multiply(cells: Sequence[Complex], taps: Sequence[Complex]) -> list[Complex]:
    """As in long multiplication, slice n gets the products of slices a and n - a. The last gets all the rest."""
    factors = [tap.conjugate() for tap in taps]
    columns = [factors[number::-1] for number in range(len(taps) - 1)] + [[*accumulate(factors[::-1], Complex.plus)]]
    return [reduce(Complex.plus, map(Complex.times, cells, column)) for column in columns]


@routine
def _leaf_routine(slices: int) -> Transform:
    half_row, pitch = (LANES - 1) * _TWIDDLE_BYTES, slices * POINT_BYTES
    lane_roots = roots(np.outer(range(1, LANES), range(LANES)), LANES**2)

    def transform_square(square: Value, factors: Value, multiplies: Value, row: Value) -> None:
        # After the transposition each lane is a block, with twiddles of its own.
        twiddles = [
            shared.times(Complex(*(constant(part.tolist(), FLOAT64, LANES) for part in (own.real, own.imag))))
            for shared, own in zip(_load_twiddles(row + half_row, LANES - 1), lane_roots, strict=True)
        ]

        def split(start: Value) -> list[Complex]:
            points = _split(_load_points(start, pitch, LANES), _load_twiddles(row, LANES - 1))
            return _split(_transpose(points), twiddles)

        def join(start: Value, points: Sequence[Complex]) -> None:
            _store_points(start, pitch, _join(_transpose(_join(points, twiddles)), _load_twiddles(row, LANES - 1)))

        def prefetch_next(start: Value) -> None:
            """One slice's share of the next square's factors."""
            with when(multiplies):
                for line in range(0, LANES * POINT_BYTES, LINE):
                    prefetch(start + (LANES * pitch + line))

        if slices == 1:  # it stays in registers
            prefetch_next(factors)
            points = split(square)
            with when(~multiplies):
                _store_points(square, pitch, points)
            with when(multiplies):
                taps = _load_points(factors, pitch, LANES)
                join(square, [point.times(tap.conjugate()) for point, tap in zip(points, taps, strict=True)])
            return
        for start in loop(square, square + pitch, POINT_BYTES):
            prefetch_next(factors + (start - square) * LANES)
            _store_points(start, pitch, split(start))
        with when(multiplies):
            for offset in loop(0, square.like(LANES * pitch), pitch):
                operands = (_load_points(each + offset, POINT_BYTES, slices) for each in (square, factors))
                _store_points(square + offset, POINT_BYTES, _multiply(*operands))
            for start in loop(square, square + pitch, POINT_BYTES):
                join(start, _load_points(start, pitch, LANES))

    @unrolled
    def transform_squares(data: Value, spectrum: Value, rows: Value, blocks: Value) -> None:
        for block in loop(0, blocks):
            offset = block * (LANES * pitch)
            transform_square(data + offset, spectrum + offset, ~spectrum.equals(0), rows + block * (2 * half_row))

    def transform_leaves(level: Level, data: int, spectrum: int, first_block: int, blocks: int) -> None:
        transform_squares(data, spectrum, level.twiddles + first_block * 2 * half_row, blocks)

    return transform_leaves


@cache
def error_bound(length: int) -> float:
    """On the error of every number of a correlation, for operands of L2 norm one.

    Each level adds its relative error to both spectra in the L2 norm. Their product then errs by as much in the L1
    norm, which bounds what the way back makes of it, and also that way's own errors, since every number of the spectrum
    reaches every output by one path of unit gain.
    """
    # A leaf's second twiddles are products themselves.
    one_way = sum(_TWIDDLE_ERROR + _DFT_ERRORS[radix] for radix in (*radices(length), LANES, LANES)) + _TWIDDLE_ERROR
    return (3 * one_way + _OTHER_ERRORS) * ROUNDOFF
