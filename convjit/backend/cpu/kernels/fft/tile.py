"""What the steps of a tile share.

A tile of any rank is one sequence, row after row and then channel after channel. The kernel is laid out with the same
pitches, so that a correlation of the two sequences has each output at the position of its window's first cell.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np

from convjit.backend.cpu.kernels.fft.floats import INFINITY, product
from convjit.backend.cpu.kernels.fft.spread import WHOLE, Spread
from convjit.backend.cpu.kernels.fft.transform import Level, transform
from convjit.backend.cpu.runtime.jit import helper, routine
from convjit.backend.cpu.runtime.memory import List, clear
from convjit.backend.cpu.runtime.records import record
from convjit.backend.cpu.simd import Value, convert
from convjit.problem import Problem
from convjit.problem.dtypes import FLOAT32, FLOAT64


class Types(NamedTuple):
    sums: np.dtype  # also of the staged cells, and of the taps
    rounding: np.dtype

    @classmethod
    def of(cls, problem: Problem) -> "Types":
        sums = problem.sum_dtype
        is_long = sums == FLOAT64 and problem.operand_dtype != FLOAT64  # millions of float32 terms
        return cls(sums, FLOAT32 if is_long else sums)

    @property
    def are_floats(self) -> bool:
        return self.sums.kind == "f"

    def narrowed(self, value: Value) -> Value:
        """Adding zero takes the sign off a zero, which would depend on the rounding errors."""
        return convert(convert(value, self.rounding) + 0, self.sums)


class OpenTile(NamedTuple):
    """One tile in progress. The first eight are addresses."""

    cells: int
    taps: int
    spectrum: int  # of the taps
    data: int  # the last correlation
    spare: int  # room for another spectrum, right after `data`
    ones: int  # room for other taps
    doubts: int
    carries: int  # a vector for each doubt, in which correlations add up
    listed: int  # doubts
    open: int  # outputs that are unsettled, and weigh no loud cell
    crowded: int  # how many of those are not the first of their doubt
    taps_norm: int  # these five are floats
    norms: int  # the product of the taps' norm and the cells'
    ceiling: int
    quantum: int  # of the cells' coarse part
    rest: int  # the norms of the correlations that the carries hold
    step: int
    channel: int  # of the result


class Doubt(NamedTuple):
    """A vector of outputs, of which some are not settled yet. The last two have a bit for each lane."""

    position: int
    target: int
    unsettled: int
    open: int


class Correlate(Protocol):
    """Correlates a part of the cells with a part of some taps, into `data`. Returns the product of their norms."""

    def __call__(
        self, tile: Any, work: OpenTile, part: int, ceiling: int, quantum: int,
        taps: int, taps_part: int, taps_ceiling: int, taps_quantum: int,
    ) -> int: ...  # fmt: skip


class Settle(Protocol):
    """Applies the last correlation to the doubts. `rounding.py` lists the actions."""

    def __call__(self, tile: Any, work: OpenTile, action: int, amount: int, quantum: int) -> None: ...


class QuickSums(Protocol):
    """Writes a few listed outputs, and returns a bit for each that is still in doubt."""

    def __call__(self, tile: Any, work: OpenTile, outputs: int) -> int: ...


class CarefulSum(Protocol):
    def __call__(self, tile: Any, work: OpenTile, position: int, target: int) -> None: ...


class Bounds(NamedTuple):
    """On errors, as floats. All are zero under "fast"."""

    transform: int  # these two are for operands of norm one
    careful_sum: int
    quick_sum: int  # for partial sums of norm one


class Tile(NamedTuple):
    """What is the same for all tiles of a pass. Lengths and positions count cells."""

    length: int  # of the transform
    top: int  # its first level
    scale: int  # a float: what a correlation is still to be multiplied by
    cells: int  # that outputs can read; those beyond `length` are zeros
    taps: int  # from the kernel's first to its last, in whole vectors
    cell_size: int
    cells_bytes: int  # these two include a vector of zeros
    taps_bytes: int
    spectrum_bytes: int
    plane: int  # these two are from one output to the next
    pitch: int
    rows: List  # where each row of the kernel starts
    row_taps: int
    shifts: List  # that take a window's first cell to all its others, when each is taken once or not at all
    skips_zeros: bool
    bounds: Bounds
    correlation_cycles: int
    sum_cycles: int  # for a careful one
    spread: Spread
    correlate: Correlate
    settle: Settle
    quick_sums: QuickSums | None  # for floats
    careful_sum: CarefulSum


@helper
def spread_cells(tile: Tile, work: OpenTile, part: int, ceiling: int, quantum: int) -> int:
    return tile.spread(work.data, tile.length >> 1, work.cells, tile.length >> 1, tile.cells, part, ceiling, quantum)


@helper
def spread_taps(tile: Tile, spectrum: int, taps: int, part: int, ceiling: int, quantum: int) -> int:
    return tile.spread(spectrum, tile.length >> 1, taps, tile.length >> 1, tile.taps, part, ceiling, quantum)


@routine
def correlate_routine() -> Correlate:
    def correlate(
        tile: Tile, work: OpenTile, part: int, ceiling: int, quantum: int,
        taps: int, taps_part: int, taps_ceiling: int, taps_quantum: int,
    ) -> int:  # fmt: skip
        norm, top = spread_cells(tile, work, part, ceiling, quantum), record(Level, tile.top)
        spectrum, taps_norm = work.spectrum, work.taps_norm
        if taps_part != WHOLE:
            spectrum, taps_norm = work.spare, 0
            if norm:
                taps_norm = spread_taps(tile, spectrum, taps, taps_part, taps_ceiling, taps_quantum)
            if not taps_norm:
                clear(work.data, tile.spectrum_bytes)
                return 0
            transform(top, spectrum, 0)
        norms = product(norm, taps_norm)
        if norms < INFINITY:  # or else no bound holds, and nothing that is read off it counts
            transform(top, work.data, spectrum)
        return norms

    return correlate
