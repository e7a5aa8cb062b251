"""Correlates a tile with its kernel, and bounds the error.

A transform errs in proportion to its operands' norms. For more digits, both are cut into slices of a few bits each.
Every slice of the result but the last is then a multiple of a known quantum, and errs by under half of it, so rounding
makes it exact. Only the last and smallest one keeps its error.
"""

from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels.fft.floats import DOUBLING, INFINITY, LEAST_NORM, bits_of, norm_of, product, total
from convjit.backend.cpu.kernels.fft.spread import QUIET, WHOLE, Head
from convjit.backend.cpu.kernels.fft.tile import Correlate, Estimate, OpenTile, Slicing, Tile
from convjit.backend.cpu.kernels.fft.transform import LANES, POINT_BYTES, Level
from convjit.backend.cpu.runtime.jit import helper, routine
from convjit.backend.cpu.runtime.machine import LINE
from convjit.backend.cpu.runtime.memory import address, clear, get, quotient, stack_bytes
from convjit.backend.cpu.runtime.records import Record, item, record, size_of

_ENERGIES, _LEAST_NORM, _PAIR_BYTES = size_of(Head), bits_of(LEAST_NORM), POINT_BYTES // LANES
line_on_stack = stack_bytes(LINE)


@helper
def new_head(line: int, part: int, ceiling: int) -> Record:
    clear(line, LINE)
    head: Record = record(Head, line)
    head.part, head.ceiling = part, ceiling
    return head


@helper
def slice_norm(head: Head, number: int) -> int:
    return norm_of(get(address(head) + _ENERGIES, number))


@helper
def measure(tile: Tile, cells: int, count: int, part: int, ceiling: int) -> int:
    """The norm of a part."""
    head = new_head(line_on_stack(), part, ceiling)
    tile.measure(head, 0, tile.length >> 1, cells, tile.length >> 1, count, 0)
    return slice_norm(head, 0)


@helper
def split_stretch(
    tile: Tile, slicing: Slicing, head: Head, data: int, cells: int, count: int, start: int, most: int
) -> None:
    """Spread up to `most` bytes of each top-level part and slice, from `start`, and split them while cached."""
    top, slices = record(Level, slicing.top), slicing.slices
    part_bytes = quotient(top.part_bytes, slices)
    nbytes = min(part_bytes - start, most)
    for offset in range(start, tile.slice_bytes, part_bytes):
        first, pairs = quotient(offset, _PAIR_BYTES), quotient(nbytes, _PAIR_BYTES)
        source = cells + first * tile.cell_size
        slicing.spread(head, data + offset * slices, pairs, source, tile.length >> 1, count - first, tile.slice_step)
    tile.split(top, data + start * slices, nbytes * slices)


@helper
def _choose_quantum(tile: Tile, head: Record, cells: int, count: int, grain: int) -> None:
    head.norm, head.part = measure(tile, cells, count, head.part, head.ceiling), QUIET
    head.quantum = (product(max(head.norm, _LEAST_NORM), grain) & INFINITY) + DOUBLING


@helper
def _find_norm(head: Record) -> int:
    """A single slice was not measured before it was spread."""
    head.norm = head.norm or slice_norm(head, 0)
    return head.norm


@routine
def correlate_routine() -> Correlate:
    def correlate(
        tile: Tile, slicing: Slicing, head: Head, data: int, cells: int, count: int, grain: int, spectrum: int
    ) -> None:
        top, below = record(Level, slicing.top), item(Level, slicing.top, 1)
        if slicing.slices > 1:
            _choose_quantum(tile, head, cells, count, grain)
        for start in range(0, quotient(tile.slice_bytes, top.radix), tuning.FFT_CACHED_STRETCH_BYTES):
            split_stretch(tile, slicing, head, data, cells, count, start, tuning.FFT_CACHED_STRETCH_BYTES)
        if _find_norm(head) < INFINITY:
            below.transform(below, data, spectrum, 0, top.radix)
            if spectrum:
                tile.join(top, data, top.part_bytes)

    return correlate


@helper
def prepare_kernel(tile: Tile, slicing: Slicing, taps: int, kernel: int) -> None:
    tile.correlate(tile, slicing, new_head(kernel, WHOLE, INFINITY), kernel + LINE, taps, tile.taps, tile.taps_grain, 0)


@helper
def _last_norms(cells: Head, taps: Head, slices: int) -> int:
    """The products of the norms, for all the pairs of slices that the result's last slice holds."""
    norms = tail = 0
    for number in range(slices):
        tail = total(tail, slice_norm(taps, slices - 1 - number))
        norms = total(norms, product(slice_norm(cells, number), tail))
    return norms


@helper
def _bound_error(tile: Tile, work: Record, cells: Head, taps: Head, slices: int) -> None:
    norms, work.slices, work.error = product(cells.norm, taps.norm), slices, INFINITY
    work.quantum = product(cells.quantum, taps.quantum)
    if work.ceiling == INFINITY:
        work.norms = norms
    if norms < INFINITY:  # or else no bound holds, and nothing that is read off counts
        last, careful = _last_norms(cells, taps, slices), product(norms, tile.bounds.careful_sum)
        # If all terms are multiples of a quantum, so are the careful sum's errors, and smaller ones are none.
        # That decides whole numbers which cancel, or lie on a tie.
        is_exact = not last and careful < work.quantum - (slices - 2) * tile.slice_step
        work.error = 0 if is_exact else total(product(last, tile.bounds.transform), careful)


@routine
def estimate_routine() -> Estimate:
    def estimate(tile: Tile, work: OpenTile, part: int) -> None:
        slicing, kernel = record(Slicing, work.slicing), work.kernel
        if slicing.slices > tile.first.slices:
            kernel = work.spare
            prepare_kernel(tile, slicing, work.taps, kernel)
        head = new_head(line_on_stack(), part, work.ceiling)
        tile.correlate(tile, slicing, head, work.data, work.cells, tile.cells, tile.cells_grain, kernel + LINE)
        _bound_error(tile, work, head, record(Head, kernel), slicing.slices)

    return estimate


@helper
def count_terms(
    tile: Tile, work: Record, part: int, ceiling: int, taps: int, taps_part: int, taps_ceiling: int
) -> None:
    """Correlates parts that hold only ones, zeros and signs, into `data`."""
    line, work.slices = line_on_stack(), 1
    if measure(tile, work.cells, tile.cells, part, ceiling):
        tile.correlate(tile, tile.plain, new_head(line, taps_part, taps_ceiling), work.spare, taps, tile.taps, 0, 0)
        tile.correlate(
            tile, tile.plain, new_head(line, part, ceiling), work.data, work.cells, tile.cells, 0, work.spare
        )
    else:
        clear(work.data, tile.slice_bytes)
