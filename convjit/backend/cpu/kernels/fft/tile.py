"""What the steps of a tile share.

A tile of any rank is one sequence, row after row and then channel after channel. The kernel is laid out with the same
pitches, so that a correlation of the two sequences has each output at the position of its window's first cell.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np

from convjit.backend.cpu.kernels.fft.floats import Sum
from convjit.backend.cpu.kernels.fft.spread import Head, Spread
from convjit.backend.cpu.kernels.fft.transform import Sweep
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
    """One tile in progress. The first nine are addresses."""

    cells: int
    taps: int
    kernel: int  # the spectrum of the taps in the tile's first slicing, after a line with its `Head`
    data: int  # the last correlation
    spare: int  # room for another such
    ones: int  # room for other taps
    doubts: int
    signs: int  # a vector for each doubt, in which the signs of its non-finite terms add up
    slicing: int  # of the next estimate
    listed: int  # doubts
    open: int  # outputs that are unsettled, and weigh no loud cell
    crowded: int  # how many of those are not the first of their doubt
    slices: int  # of the last correlation
    quantum: int  # of its first slice; these four are floats
    error: int  # that its outputs may have
    norms: int  # the product of the taps' norm and all the cells'
    ceiling: int
    spent: int  # the cycles that lowering it has taken
    step: int
    channel: int  # of the result


class Doubt(NamedTuple):
    """A vector of outputs, of which some are not settled yet. The last two have a bit for each lane."""

    position: int
    target: int
    unsettled: int
    open: int


class Slicing(NamedTuple):
    """A way to correlate: with both operands in so many slices."""

    slices: int
    top: int  # the transform's first level
    spread: Spread
    cycles: int


class Correlate(Protocol):
    """Leaves the spectrum of `count` cells in `data`, or, given another's, their correlation times half the length.

    `head` says which part. If it comes back with an infinite norm, `data` holds nothing of use.
    """

    def __call__(
        self, tile: Any, slicing: Slicing, head: Head, data: int, cells: int, count: int, grain: int, spectrum: int
    ) -> None: ...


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
    """Settles what it can of a few consecutive doubts."""

    def __call__(self, tile: Any, work: OpenTile, doubts: int) -> None: ...


class CarefulSum(Protocol):
    def __call__(self, tile: Any, work: OpenTile, position: int, target: int) -> None: ...


class Bounds(NamedTuple):
    """On errors, as floats, for operands of norm one. All are zero under "fast"."""

    transform: int
    careful_sum: int
    quick_sum: int
    vector_sum: int  # for terms whose sizes add up to one


class Tile(NamedTuple):
    """What is the same for all tiles of a pass. Lengths and positions count cells."""

    length: int  # of the transform
    plain: Slicing  # one slice
    first: Slicing
    finer: Slicing  # one slice more than `first`, if that would help
    slice_step: int  # what a quantum's bits fall by, from one slice to the next
    cells_grain: int  # these two floats take an operand's norm to the least quantum for its first slice
    taps_grain: int
    scale: int  # a float: what a correlation is still to be multiplied by
    cells: int  # that outputs can read; those beyond `length` are zeros
    taps: int  # from the kernel's first to its last, in whole vectors
    cell_size: int
    cells_bytes: int  # these two include a vector of zeros
    taps_bytes: int
    slice_bytes: int
    plane: int  # these two are from one output to the next
    pitch: int
    rows: List  # where each row of the kernel starts
    row_taps: int
    shifts: List  # that take a window's first cell to all its others, when each is taken once or not at all
    skips_zeros: bool
    bounds: Bounds
    sum_cycles: int  # for a careful one
    measure: Spread
    split: Sweep
    join: Sweep
    correlate: Correlate
    estimate: Estimate
    settle: Settle
    quick_sums: QuickSums | None  # these two are for floats
    vector_sums: VectorSums | None
    careful_sum: CarefulSum
