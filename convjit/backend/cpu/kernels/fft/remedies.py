"""Settles the outputs that a tile's first correlation leaves in doubt.

Direct sums can settle any of them, and usually there are few. Where there are many, further correlations are cheaper.
Every remedy gives the careful sum's bits, so the choice among them changes only the time.
"""

from typing import Any, Protocol

import numpy as np

from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels.fft.estimates import count_terms
from convjit.backend.cpu.kernels.fft.floats import INFINITY, LANES, MOST_NORM, bits_of, product
from convjit.backend.cpu.kernels.fft.parts import LOUD, QUIET, SIGNS
from convjit.backend.cpu.kernels.fft.quick_sums import sum_directly
from convjit.backend.cpu.kernels.fft.rounding import ADD_SIGNS, BLOCK, ROUND, SPOIL, tidy
from convjit.backend.cpu.kernels.fft.tile import Doubt, Head, OpenTile, Tile, Types, Way
from convjit.backend.cpu.runtime.jit import helper, routine
from convjit.backend.cpu.runtime.machine import VECTOR_BYTES, lanes
from convjit.backend.cpu.runtime.memory import address, clear, get, quotient
from convjit.backend.cpu.runtime.records import Record, item, record
from convjit.backend.cpu.simd import Value, constant, convert, load, loop, select, store, unrolled
from convjit.problem.dtypes import FLOAT64, INT64

# The steps, in order. Each is about one estimate, since a job can pause only between them.
NON_FINITE, _FINITE, _FLAT, _LOWER, _QUIET, _FINER, _DIRECT = range(7)

_MOST_NORM = bits_of(MOST_NORM)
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
        step, is_checked = work.step, tile.first.error
        estimate_cycles = record(Way, work.way).cycles
        if step == NON_FINITE:
            if work.error < INFINITY:
                return _FLAT if is_checked else _DIRECT
            settle_non_finite(tile, work)
        elif step == _FINITE:
            if work.open * tile.sum_cycles > estimate_cycles or not is_checked:
                _estimate_quiet(tile, work)
            return _FLAT if is_checked else _DIRECT
        elif step == _FLAT:
            if work.crowded * tile.sum_cycles > tile.plain.cycles:
                settle_flat(tile, work)
        elif step == _LOWER:
            cycles = estimate_cycles + tuning.LOUD_CORRELATIONS * tile.plain.cycles
            if not _may_lower(tile, work, cycles):
                _lift_ceiling(work)
                return _FINER
            _lower_ceiling(tile, work, cycles)
        elif step == _QUIET:
            if _direct_cycles(tile, work.open) > estimate_cycles:
                _estimate_quiet(tile, work)
            return _LOWER
        elif step == _FINER:
            return _QUIET if _go_finer(tile, work) else _DIRECT
        else:
            sum_directly(tile, work)
            return _DIRECT
        return step + 1

    return remedy


@helper
def _direct_cycles(tile: Tile, outputs: int) -> int:
    return quotient(outputs, tuning.QUICK_SUMS_PER_CAREFUL) * tile.sum_cycles


@helper
def _may_lower(tile: Tile, work: OpenTile, cycles: int) -> bool:
    """A lower ceiling may settle nothing, so all of them get only a share of the time for direct sums."""
    # A loud cell drowns whole vectors, where chance leaves single outputs.
    if 3 * work.crowded <= work.open or not work.ceiling:
        return False
    # Where one was not enough, finer numbers take much longer strides down.
    if work.ceiling < INFINITY and _finer_repays(tile, work):
        return False
    return _direct_cycles(tile, work.crowded) > tuning.SPENT_WEIGHT * (work.spent + cycles)


@helper
def _lift_ceiling(work: Record) -> None:
    work.ceiling = INFINITY
    for number in range(work.listed):
        doubt = item(Doubt, work.doubts, number)
        doubt.open = doubt.unsettled
    tidy(work, work.listed)


@helper
def _lower_ceiling(tile: Tile, work: Record, cycles: int) -> None:
    """A loud cell's rounding errors drown the outputs that do not weigh it, so those get a correlation without it."""
    norm = tile.derive(work.cells, tile.cells, QUIET, work.ceiling, 0)
    work.ceiling = max(min(work.ceiling, norm, _MOST_NORM) - record(Way, work.way).descent, 0)
    count_terms(tile, work, LOUD, work.ceiling, work.taps, LOUD, 0)
    tile.settle(tile, work, BLOCK, 0)
    work.spent += cycles


@helper
def _finer_repays(tile: Tile, work: OpenTile) -> bool:
    return record(Way, work.way).words < tile.finer.words and _direct_cycles(tile, work.open) > tile.finer.cycles


@helper
def _go_finer(tile: Tile, work: Record) -> bool:
    repays, work.way = _finer_repays(tile, work), address(tile.finer)
    return repays


@helper
def _estimate_quiet(tile: Tile, work: Record) -> None:
    before = work.open
    tile.estimate(tile, work, QUIET)
    tile.settle(tile, work, ROUND, 0)
    work.spent = max(work.spent - _direct_cycles(tile, before - work.open), 0)


def _non_finite_helper(dtype: np.dtype) -> Any:
    size, width = dtype.itemsize, lanes(dtype)

    @unrolled
    def put_ones(row: Value, count: Value) -> None:
        for first in loop(0, count, width):
            store(row + first * size, constant(1.0, dtype, width), count - first)

    @unrolled
    def drop_non_finite(cells: Value, count: Value) -> None:
        for vector in loop(cells, cells + count * size, VECTOR_BYTES):
            cell = load(vector, dtype, width)
            store(vector, select(cell.apply("fabs") < np.inf, cell, cell.like(0.0)))

    @helper
    def settle_non_finite(tile: Tile, work: OpenTile) -> None:
        """Count each output's non-finite terms, and add up their signs. The others go on without those cells."""
        taps = counted = work.taps
        clear(work.signs, work.listed * VECTOR_BYTES)
        count_terms(tile, work, SIGNS, INFINITY, taps, SIGNS, 0)
        tile.settle(tile, work, ADD_SIGNS, 0)
        non_finite_taps = 0
        if record(Head, work.kernel).norm == INFINITY:
            count_terms(tile, work, SIGNS, 0, taps, SIGNS, INFINITY)
            tile.settle(tile, work, ADD_SIGNS, 0)
            root = tile.derive(taps, tile.taps, LOUD, INFINITY, 0)
            non_finite_taps = product(root, root)
        if not tile.skips_zeros:
            counted = work.ones
            clear(counted, tile.taps_bytes)
            for row in range(tile.rows.length):
                put_ones(counted + get(tile.rows.address, row) * size, tile.row_taps)
        count_terms(tile, work, LOUD, INFINITY, counted, LOUD, 0)
        tile.settle(tile, work, SPOIL, non_finite_taps)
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
    def level_at(place: Value) -> Value:
        cell = convert(load(place, dtype), FLOAT64) + 0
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
