"""Correlates a tile with its kernel, and bounds the error, which is in proportion to the operands' norms."""

from convjit.backend.cpu.kernels.fft.floats import DOUBLING, INFINITY, bits_of, product
from convjit.backend.cpu.kernels.fft.parts import WHOLE
from convjit.backend.cpu.kernels.fft.tile import Correlate, Estimate, Head, OpenTile, Tile, Way
from convjit.backend.cpu.kernels.fft.transform import Level
from convjit.backend.cpu.runtime.jit import helper, routine
from convjit.backend.cpu.runtime.machine import LINE
from convjit.backend.cpu.runtime.memory import clear
from convjit.backend.cpu.runtime.records import Record, item, record

_ONE = bits_of(1.0)


@helper
def _spread(tile: Tile, way: Way, data: int, cells: int, count: int) -> int:
    """Returns the norm, which doubled numbers need beforehand."""
    top, norm = record(Level, way.top), tile.derive(cells, count, WHOLE, 0, 0) if way.words > 1 else 0
    return norm + way.spread(top, data, 0, top.part_bytes, cells, count, product(norm, top.reach))


@routine
def correlate_routine() -> Correlate:
    def correlate(tile: Tile, way: Way, data: int, cells: int, kernel: int) -> int:
        top, below, norm = record(Level, way.top), item(Level, way.top, 1), _spread(tile, way, data, cells, tile.cells)
        if norm < INFINITY:
            offset = product(product(norm, record(Head, kernel).norm), tile.reach_back)
            below.transform(below, data, kernel + LINE, 0, top.radix, norm, offset)
            top.join(data, top.part_bytes, top.part_bytes, top.twiddles, offset)
        return norm

    return correlate


@helper
def begin_kernel(tile: Tile, way: Way, taps: int, kernel: int) -> None:
    """Fill in its `Head`, and split it into the top level's parts."""
    head = record(Head, kernel)
    head.norm = _spread(tile, way, kernel + LINE, taps, tile.taps)
    if tile.find_quantum:
        head.quantum = tile.find_quantum(taps, tile.taps, _ONE, 0)


@helper
def transform_kernel(way: Way, kernel: int, first_part: int, parts: int) -> None:
    start, below = kernel + LINE + first_part * record(Level, way.top).part_bytes, item(Level, way.top, 1)
    below.transform(below, start, 0, first_part, parts, record(Head, kernel).norm, 0)


@helper
def _prepare_spare(tile: Tile, work: OpenTile, way: Way, taps: int) -> None:
    begin_kernel(tile, way, taps, work.spare)
    transform_kernel(way, work.spare, 0, record(Level, way.top).radix)


@helper
def _bound_error(tile: Tile, work: Record, way: Way, norm: int, taps: Head) -> None:
    norms, work.words, work.error, work.quantum = product(norm, taps.norm), way.words, INFINITY, 0
    if work.ceiling == INFINITY:
        work.norms = norms
    if norms < INFINITY:  # or else no bound holds, and nothing that is read off counts
        work.error = product(norms, way.error)
        # If all terms are multiples of a quantum, so are the true sum and the careful sum's errors, and smaller ones
        # are none. That decides whole numbers which cancel, or lie on a tie.
        if work.error and tile.find_quantum:
            least = work.error + 2 * DOUBLING
            quantum = tile.find_quantum(work.cells, tile.cells, taps.quantum, least)
            if quantum >= least:
                work.quantum, work.error = quantum, 0


@routine
def estimate_routine() -> Estimate:
    def estimate(tile: Tile, work: OpenTile, part: int) -> None:
        way, kernel = record(Way, work.way), work.kernel
        if way.words > tile.first.words:
            kernel = work.spare
            _prepare_spare(tile, work, way, work.taps)
        cells = work.cells
        if part != WHOLE:
            tile.derive(cells, tile.cells, part, work.ceiling, work.part)
            cells = work.part
        norm = tile.correlate(tile, way, work.data, cells, kernel)
        _bound_error(tile, work, way, norm, record(Head, kernel))

    return estimate


@helper
def count_terms(
    tile: Tile, work: Record, part: int, ceiling: int, taps: int, taps_part: int, taps_ceiling: int
) -> None:
    """Correlates parts that hold only ones, zeros and signs, into `data`."""
    work.words = 1
    if tile.derive(work.cells, tile.cells, part, ceiling, work.part):
        tile.derive(taps, tile.taps, taps_part, taps_ceiling, work.data)
        _prepare_spare(tile, work, tile.plain, work.data)
        tile.correlate(tile, tile.plain, work.data, work.part, work.spare)
    else:
        clear(work.data, tile.word_bytes)
