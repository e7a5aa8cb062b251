"""Correlates a tile with its kernel, and bounds the error.

A transform errs in proportion to its operands' norms. For more digits, both are cut into slices of a few bits each.
Every slice of the result but the last is then a multiple of a known quantum, and errs by under half of it, so rounding
makes it exact. Only the last and smallest one keeps its error.
"""

from typing import NamedTuple

from convjit.backend.cpu.kernels.fft.floats import DOUBLING, INFINITY, LEAST_NORM, bits_of, product, total
from convjit.backend.cpu.kernels.fft.spread import WHOLE
from convjit.backend.cpu.kernels.fft.tile import Estimate, OpenTile, Prepare, Slicing, Tile
from convjit.backend.cpu.kernels.fft.transform import Level, transform
from convjit.backend.cpu.runtime.jit import helper, routine
from convjit.backend.cpu.runtime.machine import LINE
from convjit.backend.cpu.runtime.memory import address, clear, get, put, stack_bytes
from convjit.backend.cpu.runtime.records import Record, record, size_of


class Spectrum(NamedTuple):
    """The head of one. The norms of its slices follow, and its points start a line on."""

    norm: int
    quantum: int  # of the first slice


_NORMS, _LEAST_NORM = size_of(Spectrum), bits_of(LEAST_NORM)
_line_on_stack = stack_bytes(LINE)


@helper
def spread(tile: Tile, data: int, cells: int, count: int, part: int, ceiling: int) -> int:
    return tile.spread(data, tile.length >> 1, cells, tile.length >> 1, count, part, ceiling)


@helper
def _spread_slices(
    tile: Tile, slicing: Slicing, head: Record, data: int, cells: int, count: int, part: int, ceiling: int, grain: int
) -> None:
    norms = address(head) + _NORMS
    head.norm = spread(tile, data, cells, count, part, ceiling)
    put(norms, 0, head.norm)
    if slicing.spread and head.norm < INFINITY:
        head.quantum = (product(max(head.norm, _LEAST_NORM), grain) & INFINITY) + DOUBLING
        slicing.spread(data, cells, tile.length >> 1, count, ceiling, head.quantum, tile.slice_step, norms)


@routine
def prepare_routine() -> Prepare:
    def prepare(tile: Tile, slicing: Slicing, taps: int, spectrum: int) -> None:
        head, points = record(Spectrum, spectrum), spectrum + LINE
        _spread_slices(tile, slicing, head, points, taps, tile.taps, WHOLE, INFINITY, tile.taps_grain)
        transform(record(Level, slicing.top), points, 0)

    return prepare


@helper
def _last_norms(cells: Spectrum, taps: Spectrum, slices: int) -> int:
    """The products of the norms, for all the pairs of slices that the result's last slice holds."""
    norms = tail = 0
    for number in range(slices):
        tail = total(tail, get(address(taps) + _NORMS, slices - 1 - number))
        norms = total(norms, product(get(address(cells) + _NORMS, number), tail))
    return norms


@routine
def estimate_routine() -> Estimate:
    def estimate(tile: Tile, work: OpenTile, part: int) -> None:
        slicing, cells, taps = record(Slicing, work.slicing), record(Spectrum, _line_on_stack()), work.kernel
        if slicing.slices > tile.first.slices:
            taps = work.spare
            tile.prepare(tile, slicing, work.taps, taps)
        kernel = record(Spectrum, taps)
        _spread_slices(tile, slicing, cells, work.data, work.cells, tile.cells, part, work.ceiling, tile.cells_grain)
        norms, work.slices, work.error = product(cells.norm, kernel.norm), slicing.slices, INFINITY
        if work.ceiling == INFINITY:
            work.norms = norms
        if norms < INFINITY:  # or else no bound holds, and nothing that is read off counts
            transform(record(Level, slicing.top), work.data, taps + LINE)
            work.quantum = product(cells.quantum, kernel.quantum)
            last, careful = _last_norms(cells, kernel, slicing.slices), product(norms, tile.bounds.careful_sum)
            # If all terms are multiples of a quantum, so are the careful sum's errors, and smaller ones are none.
            # That decides whole numbers which cancel, or lie on a tie.
            is_exact = not last and careful < work.quantum - (slicing.slices - 2) * tile.slice_step
            work.error = 0 if is_exact else total(product(last, tile.bounds.transform), careful)

    return estimate


@helper
def count_terms(
    tile: Tile, work: Record, part: int, ceiling: int, taps: int, taps_part: int, taps_ceiling: int
) -> None:
    """Correlates parts that hold only ones, zeros and signs, into `data`."""
    top, work.slices = record(Level, tile.plain.top), 1
    if spread(tile, work.data, work.cells, tile.cells, part, ceiling):
        if spread(tile, work.spare, taps, tile.taps, taps_part, taps_ceiling):
            transform(top, work.spare, 0)
            transform(top, work.data, work.spare)
        else:
            clear(work.data, tile.slice_bytes)
