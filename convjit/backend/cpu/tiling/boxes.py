"""Boxes of outputs, and how an axis is cut into them.

A box lies in one image and on one of the undilated sub-grids that a dilated window falls into, so that cores need not
see dilation. The input cells that a box reads are its halo.
"""

from math import gcd
from typing import Any, NamedTuple

from convjit.backend.cpu import tuning
from convjit.backend.cpu.runtime.jit import helper
from convjit.backend.cpu.runtime.memory import quotient
from convjit.backend.cpu.runtime.records import WORD, Record
from convjit.counts import ceil_div, round_up
from convjit.geometry import Axis


class Cut(NamedTuple):
    """How one axis is cut: into `subgrids`, each in `strips` nearly equal strips of whole `unit`s."""

    outputs: int
    subgrids: int
    strips: int
    unit: int
    overhang: int  # a strip's halo covers its outputs rounded up to a multiple of this
    stride: int
    before: int
    spacing: int  # positions from one halo cell to the next
    cell_stride: int  # halo cells from one output to the next
    window: int  # halo cells under one output

    @classmethod
    def along(cls, axis: Axis, unit: int = 1) -> "Cut":
        """The axis on its sub-grids, still uncut."""
        spacing = axis.dilation if axis.kernel > 1 else axis.stride
        common = gcd(axis.stride, spacing)
        subgrids = min(spacing // common, axis.outputs)
        cell_stride = axis.stride // common
        return cls(axis.outputs, subgrids, 1, unit, unit, axis.stride, axis.before, spacing, cell_stride, axis.kernel)

    @classmethod
    def whole(cls, axis: Axis, unit: int = 1) -> "Cut":
        """The axis as it is, with taps `dilation` cells apart."""
        return cls(axis.outputs, 1, 1, unit, unit, axis.stride, axis.before, 1, axis.stride, axis.span)

    @property
    def is_sparse(self) -> bool:
        """Whether a tile of neighbouring outputs would mostly cover cells that no output reads."""
        return max(self.cell_stride, self.window if self.outputs == 1 else 0) > tuning.SPARSE_STRIDE

    @property
    def units(self) -> int:
        return ceil_div(ceil_div(self.outputs, self.subgrids), self.unit)

    @property
    def extent(self) -> int:
        """The outputs of the longest strip, in whole units."""
        return ceil_div(self.units, self.strips) * self.unit

    @property
    def halo(self) -> int:
        return (self.extent - 1) * self.cell_stride + self.window

    @property
    def mean_halo(self) -> float:
        outputs = round_up(ceil_div(self.outputs, self.subgrids), self.overhang) / self.strips
        return (outputs - 1) * self.cell_stride + self.window

    def limited(self, extent: float) -> "Cut":
        return self._replace(strips=ceil_div(self.units, max(int(extent // self.unit), 1)))


class Cuts(NamedTuple):
    z: Cut
    y: Cut
    x: Cut

    def entry(self, z: Any, y: Any, x: Any) -> Any:
        """The bytes into a table of halo pixels at which that one is listed. They may be arrays."""
        return ((z * self.y.halo + y) * self.x.halo + x) * WORD


class Entries(NamedTuple):
    """Bytes in a table of halo pixels, from one output's first cell to the next's."""

    z: int
    y: int
    x: int

    @classmethod
    def of(cls, cuts: Cuts) -> "Entries":
        z, y, x = (cut.cell_stride for cut in cuts)
        return cls(cuts.entry(z, 0, 0), cuts.entry(0, y, 0), cuts.entry(0, 0, x))


class Strip(NamedTuple):
    """A box along one axis: `length` outputs from `first` on, and `cells` halo cells from `position` on."""

    first: int
    length: int
    position: int
    cells: int


class Strides(NamedTuple):
    """Bytes from one element to the next along each axis."""

    image: int
    z: int
    y: int
    x: int
    channel: int


class Upcoming(NamedTuple):
    """Rows of a caller's array that are about to be used, for a core to prefetch while it computes."""

    address: int
    z: int
    y: int
    channel: int


class Box(NamedTuple):
    image: int
    z: Strip
    y: Strip
    x: Strip
    sources: int  # the table of halo addresses that stage fills
    target: int  # where the core writes the first output, in the result itself or in scratch memory
    strides: Strides  # of the target
    in_place: bool
    zero: int  # what the table holds for a cell of zero padding, if the input is read in place
    next_input: Upcoming
    result: Upcoming


@helper
def find_strip(cut: Cut, number: int, strip: Record) -> int:
    """Fill in `strip` from the low digit of a box's number, and return the other digits."""
    subgrid = start = 0
    if cut.subgrids * cut.strips == 1:  # divisions would be much of the cost of a small call
        rest, strip.length = number, cut.outputs
    else:
        rest = quotient(number, cut.subgrids * cut.strips)
        number -= rest * cut.subgrids * cut.strips
        # Sub-grids vary fastest, since they share cache lines.
        index = quotient(number, cut.subgrids)
        subgrid = number - index * cut.subgrids
        outputs = quotient(cut.outputs - subgrid + cut.subgrids - 1, cut.subgrids)
        units = quotient(outputs + cut.unit - 1, cut.unit)
        start = quotient(index * units, cut.strips) * cut.unit
        strip.length = min(quotient((index + 1) * units, cut.strips) * cut.unit, outputs) - start
    strip.first = subgrid + start * cut.subgrids
    strip.position = strip.first * cut.stride - cut.before
    outputs = quotient(strip.length + cut.overhang - 1, cut.overhang) * cut.overhang
    strip.cells = (outputs - 1) * cut.cell_stride + cut.window
    return rest


@helper
def find_box(cuts: Cuts, number: int, box: Record) -> bool:
    """Fill in where box `number` lies, and say whether it has outputs: a short sub-grid may leave it none."""
    box.image = find_strip(cuts.z, find_strip(cuts.y, find_strip(cuts.x, number, box.x), box.y), box.z)
    return box.z.length * box.y.length * box.x.length > 0


@helper
def expect_rows(rows: Record, address: int, strides: Strides, columns: int) -> None:
    """Interleaved channels each take a share of the row."""
    rows.address, rows.z, rows.y = address, strides.z, strides.y
    rows.channel = strides.channel if strides.channel > strides.x else strides.channel * columns
