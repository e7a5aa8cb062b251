"""What the steps of a tile share.

A tile of any rank is one sequence, row after row and then channel after channel. The kernel is laid out with the same
pitches, so that a correlation of the two sequences has each output at the position of its window's first cell.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np

from convjit.backend.cpu.kernels.fft.floats import Sum
from convjit.backend.cpu.kernels.fft.parts import Derive, FindQuantum
from convjit.backend.cpu.kernels.fft.spread import Spread
from convjit.backend.cpu.runtime.memory import List
from convjit.backend.cpu.simd import Value, convert
from convjit.problem import Problem
from convjit.problem.dtypes import FLOAT32, FLOAT64

_PAST_A_TIE = 1 + 2.0**-32  # by more than a transform's usual error, and far less than float32's


class Types(NamedTuple):
    sums: np.dtype  # also of the staged cells, and of the taps
    rounding: np.dtype
    meets_ties: bool  # sums of 16-bit floats have so few bits that they often lie on one

    @classmethod
    def of(cls, problem: Problem) -> "Types":
        sums = problem.sum_dtype
        is_long = sums == FLOAT64 and problem.operand_dtype != FLOAT64  # millions of float32 terms
        return cls(sums, FLOAT32 if is_long else sums, sums == FLOAT32 and problem.operand_dtype.itemsize == 2)

    @property
    def are_floats(self) -> bool:
        return self.sums.kind == "f"

    @property
    def products_round(self) -> bool:
        """Those of float32 are exact in float64."""
        return self.rounding == FLOAT64

    def narrowed(self, value: Value) -> Value:
        """Adding zero takes the sign off a zero, which would depend on the rounding errors."""
        value = value * _PAST_A_TIE if self.meets_ties else value
        return convert(convert(value, self.rounding) + 0, self.sums)

    def ends(self, estimate: Sum, error: Value) -> tuple[Value, Value]:
        """What the ends of an interval round to."""
        high, low = estimate.high.value, estimate.low.value
        return self.narrowed(high + (low - error)), self.narrowed(high + (low + error))


class OpenTile(NamedTuple):
    """One tile in progress. The first ten are addresses."""

    cells: int
    taps: int
    kernel: int  # the spectrum of the taps in the tile's first way, after a line with its `Head`
    data: int  # the last correlation
    spare: int  # room for another such
    part: int  # room for a part of the cells
    ones: int  # room for other taps
    doubts: int
    signs: int  # a vector for each doubt, in which the signs of its non-finite terms add up
    way: int  # of the next estimate
    listed: int  # doubts
    open: int  # outputs that are unsettled, and weigh no loud cell
    crowded: int  # how many of those are not the first of their doubt
    words: int  # of the last correlation's numbers
    quantum: int  # that its outputs are multiples of, or 0; these four are floats
    error: int  # that its outputs may have
    norms: int  # the product of the taps' norm and all the cells'
    ceiling: int
    spent: int  # the cycles that lowering it has taken, less those that it has saved
    step: int
    channel: int  # of the result


class Head(NamedTuple):
    """Two floats about a kernel."""

    norm: int
    quantum: int  # a power of two that divides all its taps


class Doubt(NamedTuple):
    """A vector of outputs, of which some are not settled yet. The last two have a bit for each lane."""

    position: int
    target: int
    unsettled: int
    open: int


class Way(NamedTuple):
    """A way to correlate: in plain numbers of one word, or in doubled ones of two."""

    words: int
    top: int  # the transform's first level
    spread: Spread
    error: int  # a float, for operands of norm one, which includes the careful sum's; zero under "fast"
    descent: int  # how far a ceiling's bits lie under those of the norm of the cells that were quiet before
    cycles: int


class Correlate(Protocol):
    """Leaves the correlation of the cells with a prepared `kernel` in `data`, times half the length.

    It returns their norm. If that is infinite, `data` holds nothing of use.
    """

    def __call__(self, tile: Any, way: Way, data: int, cells: int, kernel: int) -> int: ...


class Estimate(Protocol):
    """Correlates the whole or the quiet `part` of the cells with the taps, into `data`, and bounds the error."""

    def __call__(self, tile: Any, work: OpenTile, part: int) -> None: ...


class Settle(Protocol):
    """Applies the last correlation to the doubts. `rounding.py` lists the actions."""

    def __call__(self, tile: Any, work: OpenTile, action: int, amount: int) -> None: ...


class QuickSums(Protocol):
    """Writes a few listed outputs, and returns a bit for each that is still in doubt."""

    def __call__(self, tile: Any, work: OpenTile, outputs: int) -> int: ...


class VectorSums(Protocol):
    """Settles what it can of a few consecutive doubts. `quick_sums.py` lists the tasks."""

    def __call__(self, tile: Any, work: OpenTile, doubts: int, task: int) -> None: ...


class CarefulSum(Protocol):
    def __call__(self, tile: Any, work: OpenTile, position: int, target: int) -> None: ...


class Bounds(NamedTuple):
    """On the errors of direct sums, as floats. They include the careful sum's."""

    quick_sum: int  # for operands of norm one
    vector_sum: int  # for terms whose sizes add up to one
    underflow: int  # that all the terms of a sum can lose to it


class Tile(NamedTuple):
    """What is the same for all tiles of a pass. Lengths and positions count cells."""

    length: int  # of the transform
    plain: Way
    first: Way
    finer: Way  # doubled, if that would help
    reach_back: int  # a float, which takes the product of the norms to the offset for the way back
    scale: int  # these two floats add up to what a correlation is still to be multiplied by
    scale_low: int
    cells: int  # that outputs can read; those beyond `length` are zeros
    taps: int  # from the kernel's first to its last, in whole vectors
    cell_size: int
    cells_bytes: int  # these two include a vector of zeros
    taps_bytes: int
    word_bytes: int  # for one word of every number
    plane: int  # these two are from one output to the next
    pitch: int
    rows: List  # where each row of the kernel starts
    row_taps: int
    shifts: List  # that take a window's first cell to all its others, when each is taken once or not at all
    skips_zeros: bool
    bounds: Bounds
    sum_cycles: int  # for a careful one
    derive: Derive
    find_quantum: FindQuantum | None
    correlate: Correlate
    estimate: Estimate
    settle: Settle
    quick_sums: QuickSums | None  # for exact products
    vector_sums: VectorSums | None  # for floats
    careful_sum: CarefulSum
