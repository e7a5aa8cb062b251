"""Settles the outputs that a tile's first correlation leaves in doubt.

Direct sums can settle any of them, and usually there are few. Where there are many, further correlations are cheaper.
Every remedy gives the careful sum's bits, so the choice among them changes only the time.
"""

from typing import Any, Protocol

import numpy as np

from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels.fft.floats import DOUBLING, INFINITY, ONE, TINY, product, total
from convjit.backend.cpu.kernels.fft.rounding import BLOCK, CARRY, ROUND, SPOIL, tidy
from convjit.backend.cpu.kernels.fft.spread import COARSE, FINE, LOUD, SIGNS, WHOLE
from convjit.backend.cpu.kernels.fft.sums import sum_directly
from convjit.backend.cpu.kernels.fft.tile import Doubt, OpenTile, Tile, Types, spread_cells, spread_taps
from convjit.backend.cpu.kernels.fft.transform import LANES
from convjit.backend.cpu.runtime.jit import helper, routine
from convjit.backend.cpu.runtime.machine import VECTOR_BYTES, lanes
from convjit.backend.cpu.runtime.memory import clear, get
from convjit.backend.cpu.runtime.records import Record, item
from convjit.backend.cpu.simd import Value, constant, convert, load, loop, select, store, unrolled
from convjit.problem.dtypes import FLOAT64, INT64

# The steps, in order. Each is about one correlation, since a job can pause only between them.
NON_FINITE, _FINITE, _FLAT, _LOWER, _QUIET, _SPLIT, _SPLIT_TAPS, _EXACT, _LOWER_SPLIT, _DIRECT = range(10)

_COARSE_BITS = 21  # in the norm of a coarse part. Two of them correlate with an error under half a quantum.
_NOT_FLAT = -1


class Remedy(Protocol):
    """Takes `work.step` if it would pay, and returns the next step."""

    def __call__(self, tile: Tile, work: OpenTile) -> int: ...


@routine
def remedy_routine(types: Types) -> Remedy:
    def sum_integers(tile: Tile, work: OpenTile) -> int:
        sum_directly(tile, work)
        return _DIRECT

    if not types.are_floats:
        return sum_integers
    settle_non_finite, settle_flat = _non_finite_helper(types.sums), _flat_helper(types.sums)

    def remedy(tile: Tile, work: OpenTile) -> int:
        step = work.step
        if step == NON_FINITE:
            _lift_ceiling(work)
            if work.norms < INFINITY:
                return _FLAT if tile.bounds.transform else _DIRECT
            settle_non_finite(tile, work)
        elif step == _FINITE:
            _correlate_quiet(tile, work)
            return _FLAT if tile.bounds.transform else _DIRECT
        elif step == _FLAT:
            if _repays(tile, work.crowded, 1):
                settle_flat(tile, work)
        elif step == _LOWER:
            if not _repays(tile, work.crowded, tuning.QUIET_CORRELATIONS):
                _lift_ceiling(work)
                return _SPLIT
            _lower_ceiling(tile, work)
        elif step == _QUIET:
            _correlate_quiet(tile, work)
            return _LOWER
        elif step < _DIRECT:
            return _split(tile, work)
        else:
            sum_directly(tile, work)
            return _DIRECT
        return step + 1

    return remedy


@helper
def _repays(tile: Tile, sums: int, correlations: int) -> bool:
    return sums * tile.sum_cycles > correlations * tile.correlation_cycles


@helper
def _lift_ceiling(work: Record) -> None:
    work.ceiling = INFINITY
    for number in range(work.listed):
        doubt = item(Doubt, work.doubts, number)
        doubt.open = doubt.unsettled
    tidy(work, work.listed)


@helper
def _lower_ceiling(tile: Tile, work: Record) -> None:
    """A loud cell's rounding errors drown the outputs that do not weigh it, so those get a correlation without it."""
    norm = spread_cells(tile, work, COARSE, work.ceiling, 0)
    work.ceiling = max(min(work.ceiling, norm) - tuning.CEILING_BITS * DOUBLING, TINY)
    tile.correlate(tile, work, LOUD, work.ceiling, 0, work.taps, LOUD, TINY, 0)
    tile.settle(tile, work, BLOCK, 0, 0)


@helper
def _correlate_quiet(tile: Tile, work: OpenTile) -> None:
    if _repays(tile, work.open, 1) or not tile.bounds.transform:
        norms = tile.correlate(tile, work, COARSE, work.ceiling, 0, work.taps, WHOLE, 0, 0)
        tile.settle(tile, work, ROUND, product(norms, tile.bounds.transform), 0)


@helper
def _quantum(norm: int) -> int:
    power_of_two = norm & INFINITY
    return max(power_of_two - (_COARSE_BITS - 1) * DOUBLING, TINY)


@helper
def _split(tile: Tile, work: Record) -> int:
    """The coarse parts' correlation is a multiple of their quanta, and so exact. Only the far smaller rest errs."""
    step, ceiling, taps, taps_quantum = work.step, work.ceiling, work.taps, _quantum(work.taps_norm)
    if step == _SPLIT:
        # Doubts on their own are near a tie by chance, and quick sums settle them.
        sums = work.crowded + (work.open - work.crowded) // tuning.QUICK_SUMS_PER_CAREFUL
        if not _repays(tile, sums, tuning.SPLIT_CORRELATIONS):
            return _DIRECT
        work.quantum = _quantum(spread_cells(tile, work, COARSE, ceiling, 0))
        work.rest = tile.correlate(tile, work, FINE, ceiling, work.quantum, taps, WHOLE, 0, 0)
        tile.settle(tile, work, CARRY, 0, 0)
    elif step == _SPLIT_TAPS:
        norms = tile.correlate(tile, work, COARSE, ceiling, work.quantum, taps, FINE, INFINITY, taps_quantum)
        work.rest = total(work.rest, norms)
        tile.settle(tile, work, CARRY, 0, 0)
    elif step == _EXACT:
        norms = tile.correlate(tile, work, COARSE, ceiling, work.quantum, taps, COARSE, INFINITY, taps_quantum)
        bound = total(product(work.rest, tile.bounds.transform), product(norms, tile.bounds.careful_sum))
        # With no rest, the careful sum is exact too. That decides whole numbers which cancel, or lie on a tie.
        tile.settle(tile, work, ROUND, bound if work.rest else 0, product(work.quantum, taps_quantum))
    elif _repays(tile, work.crowded, tuning.QUIET_CORRELATIONS + tuning.SPLIT_CORRELATIONS):
        _lower_ceiling(tile, work)
        return _SPLIT
    return step + 1


def _non_finite_helper(dtype: np.dtype) -> Any:
    size, width = dtype.itemsize, lanes(dtype)

    @unrolled
    def put_ones(row: Value, count: Value) -> None:
        for first in loop(0, count, width):
            store(row + first * size, constant(1.0, dtype, width), count - first)

    @unrolled
    def drop_non_finite(cells: Value, count: Value) -> None:
        for address in loop(cells, cells + count * size, VECTOR_BYTES):
            cell = load(address, dtype, width)
            store(address, select(cell.apply("fabs") < np.inf, cell, cell.like(0.0)))

    @helper
    def settle_non_finite(tile: Tile, work: OpenTile) -> None:
        """Count each output's non-finite terms, and add up their signs. The others go on without those cells."""
        taps = counted = work.taps
        tile.correlate(tile, work, SIGNS, INFINITY, 0, taps, SIGNS, TINY, 0)
        tile.settle(tile, work, CARRY, 0, 0)
        non_finite_taps = 0
        if product(work.taps_norm, ONE) >= INFINITY:
            tile.correlate(tile, work, SIGNS, TINY, 0, taps, SIGNS, INFINITY, 0)
            tile.settle(tile, work, CARRY, 0, 0)
            root = spread_taps(tile, work.spare, taps, LOUD, INFINITY, 0)
            non_finite_taps = product(root, root)
        if not tile.skips_zeros:
            counted = work.ones
            clear(counted, tile.taps_bytes)
            for row in range(tile.rows.length):
                put_ones(counted + get(tile.rows.address, row) * size, tile.row_taps)
        tile.correlate(tile, work, LOUD, INFINITY, 0, counted, LOUD, TINY, 0)
        tile.settle(tile, work, SPOIL, non_finite_taps, 0)
        drop_non_finite(work.cells, tile.cells)

    return settle_non_finite


def _flat_helper(dtype: np.dtype) -> Any:
    size, width = dtype.itemsize, lanes(dtype)

    @unrolled
    def keep_equal(target: Value, source: Value, count: Value, shift: Value) -> None:
        for offset in loop(0, (count - shift) * size, VECTOR_BYTES):
            cell, other = load(source + offset, dtype, width), load(source + offset + shift * size, dtype, width)
            store(target + offset, select(cell.equals(other), cell, cell.like(np.nan)))

    @unrolled
    def level_at(address: Value) -> Value:
        cell = convert(load(address, dtype), FLOAT64) + 0
        return select(cell.is_nan(), _NOT_FLAT, cell.cast("bitcast", INT64))

    @unrolled
    def copy_output(target: Value, source: Value) -> None:
        store(target, load(source, dtype))

    @helper
    def settle_flat(tile: Tile, work: OpenTile) -> None:
        """Windows whose cells are all at one level, zero above all, share a direct sum."""
        levels = work.cells
        for number in range(tile.shifts.length):
            keep_equal(work.data, levels, tile.cells, get(tile.shifts.address, number))
            levels = work.data
        known_level, known_output = _NOT_FLAT, 0
        for number in range(work.listed):
            doubt = item(Doubt, work.doubts, number)
            for lane in range(LANES):
                position, target = doubt.position + lane, doubt.target + lane * size
                level = level_at(levels + position * size) if doubt.open >> lane & 1 else _NOT_FLAT
                if level != _NOT_FLAT:
                    if level != known_level:
                        tile.careful_sum(tile, work, position, target)
                        known_level, known_output = level, target
                    copy_output(target, known_output)
                    doubt.unsettled = doubt.open = doubt.open & ~(1 << lane)
        tidy(work, work.listed)

    return settle_flat
