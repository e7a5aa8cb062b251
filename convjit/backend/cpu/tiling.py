"""Cuts the output into boxes and the channels into blocks, and deals both out as jobs.

A box lies in one image and on one of the undilated sub-grids that a dilated window falls into, so that cores never see
dilation. The input cells that a box reads are its halo. A job is some consecutive boxes and a band of channel blocks.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import gcd, prod
from typing import NamedTuple

from convjit.backend.cpu.jit import helper
from convjit.backend.cpu.machine import ceil_div, round_up
from convjit.backend.cpu.memory import quotient
from convjit.geometry import Axis
from convjit.problem import Problem

Triple = tuple[int, int, int]


class Cut(NamedTuple):
    """How one axis is cut: into `phases` sub-grids, each in `strips` nearly equal strips of whole `unit`s."""

    outputs: int
    phases: int
    strips: int
    unit: int
    overhang: int  # a strip's halo covers its outputs rounded up to a multiple of this
    stride: int
    before: int
    cell_step: int  # positions from one halo cell to the next
    cell_stride: int  # halo cells from one output to the next
    window: int  # halo cells under one output

    @classmethod
    def along(cls, axis: Axis, unit: int = 1) -> "Cut":
        """The axis on its sub-grids, still uncut."""
        step = axis.dilation if axis.kernel > 1 else axis.stride
        common = gcd(axis.stride, step)
        phases = min(step // common, axis.outputs)
        cell_stride = axis.stride // common
        return cls(axis.outputs, phases, 1, unit, unit, axis.stride, axis.before, step, cell_stride, axis.kernel)

    @classmethod
    def whole(cls, axis: Axis) -> "Cut":
        """The axis as it is, with taps `dilation` cells apart."""
        return cls(axis.outputs, 1, 1, 1, 1, axis.stride, axis.before, 1, axis.stride, axis.span)

    @property
    def units(self) -> int:
        return ceil_div(ceil_div(self.outputs, self.phases), self.unit)

    @property
    def extent(self) -> int:
        """The outputs of the longest strip, in whole units."""
        return ceil_div(self.units, self.strips) * self.unit

    @property
    def halo(self) -> int:
        return (self.extent - 1) * self.cell_stride + self.window

    def limited(self, extent: float) -> "Cut":
        return self._replace(strips=ceil_div(self.units, max(int(extent // self.unit), 1)))


class Cuts(NamedTuple):
    z: Cut
    y: Cut
    x: Cut


class Strip(NamedTuple):
    """A box along one axis: `length` outputs from `first` on, and `cells` halo cells from `position` on."""

    first: int
    length: int
    position: int
    cells: int


class Steps(NamedTuple):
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
    steps: Steps  # of the target
    in_place: bool
    zero: int  # what the table holds for a cell of zero padding, if the input is read in place
    next_input: Upcoming
    result: Upcoming


class Block(NamedTuple):
    """The output channels that a core computes at once, and the input channels that they read."""

    first_output: int
    outputs: int
    first_input: int
    inputs: int


class Band(NamedTuple):
    """Consecutive blocks, with their channels."""

    channels: Block
    first_block: int
    stop_block: int


@helper
def _find_strip(cut: Cut, number: int, strip: Strip) -> int:
    """Fill in `strip` from the low digit of a box's number, and return the other digits."""
    rest = quotient(number, cut.phases * cut.strips)
    number -= rest * cut.phases * cut.strips
    # Sub-grids vary fastest, since they share cache lines.
    index = quotient(number, cut.phases)
    phase = number - index * cut.phases
    outputs = quotient(cut.outputs - phase + cut.phases - 1, cut.phases)
    units = quotient(outputs + cut.unit - 1, cut.unit)
    start = quotient(index * units, cut.strips) * cut.unit
    strip.first = phase + start * cut.phases  # type: ignore[misc]
    strip.length = min(quotient((index + 1) * units, cut.strips) * cut.unit, outputs) - start  # type: ignore[misc]
    strip.position = strip.first * cut.stride - cut.before  # type: ignore[misc]
    covered = quotient(strip.length + cut.overhang - 1, cut.overhang) * cut.overhang
    strip.cells = (covered - 1) * cut.cell_stride + cut.window  # type: ignore[misc]
    return rest


@helper
def find_box(cuts: Cuts, number: int, box: Box) -> bool:
    """Fill in where box `number` lies, and say whether it has outputs: a short sub-grid may leave it none."""
    box.image = _find_strip(cuts.z, _find_strip(cuts.y, _find_strip(cuts.x, number, box.x), box.y), box.z)  # type: ignore[misc]
    return box.z.length * box.y.length * box.x.length > 0


@helper
def announce(rows: Upcoming, address: int, steps: Steps, columns: int) -> None:
    """Interleaved channels each take a share of the row."""
    rows.address, rows.z, rows.y = address, steps.z, steps.y
    rows.channel = steps.channel if steps.channel > steps.x else steps.channel * columns


def starts(count: int, width: int) -> list[int]:
    """Where pieces of `width` start to cover `count`. The last steps back rather than overhang, if it can."""
    return [min(start, max(count - width, 0)) for start in range(0, count, width)]


def blocks_in_groups(problem: Problem, width: int) -> list[Block]:
    inputs, outputs = problem.group_inputs, problem.group_outputs
    firsts = starts(outputs, width)
    groups = range(problem.groups)
    return [Block(g * outputs + first, min(width, outputs), g * inputs, inputs) for g in groups for first in firsts]


def blocks_across_groups(problem: Problem, width: int) -> list[Block]:
    """Blocks of whole groups."""
    inputs, outputs = problem.group_inputs, problem.group_outputs
    count = min(width // outputs, problem.groups)
    return [Block(g * outputs, count * outputs, g * inputs, count * inputs) for g in starts(problem.groups, count)]


def bands_of(blocks: Sequence[Block], count: int) -> list[Band]:
    """About `count` bands. Blocks that overlap stay together, since two threads must not finish the same output."""
    free = [0, *(n for n, (a, b) in enumerate(pairwise(blocks), 1) if a.first_output + a.outputs == b.first_output)]
    edges = sorted({free[index * len(free) // count] for index in range(count)} | {len(blocks)})
    bands = []
    for first, stop in pairwise(edges):
        low, high = blocks[first], blocks[stop - 1]
        outputs = high.first_output + high.outputs - low.first_output
        inputs = high.first_input + high.inputs - low.first_input
        bands.append(Band(Block(low.first_output, outputs, low.first_input, inputs), first, stop))
    return bands


@dataclass(frozen=True)
class Tiling:
    cuts: Cuts
    boxes: int
    stacks: int  # how many runs of consecutive boxes there are; a job is one of them, and one band
    bands: Sequence[Band]

    @property
    def boxes_per_job(self) -> int:
        return ceil_div(self.boxes, self.stacks)

    @property
    def pixels_per_job(self) -> int:
        return self.boxes_per_job * prod(cut.extent for cut in self.cuts)

    @property
    def inputs_per_job(self) -> int:
        return max(band.channels.inputs for band in self.bands)

    @property
    def outputs_per_job(self) -> int:
        return max(band.channels.outputs for band in self.bands)


def fit_box(cuts: Sequence[Cut], pixels: float, halo_cells: float, widest: float, flat: bool = False) -> Cuts:
    """Boxes of about `pixels` outputs and at most `widest` across, with at most `halo_cells` where that can be."""
    z, y, x = cuts
    x = x.limited(min(widest, pixels / (y.unit * z.unit)))
    across = pixels / x.extent
    z = z.limited(1 if flat or z.window == 1 else across**0.5)
    y = y.limited(across / z.extent)
    fitted = [z.limited(across / y.extent), y, x]
    while prod(cut.halo for cut in fitted) > halo_cells:
        divisible = [axis for axis in range(3) if fitted[axis].extent > fitted[axis].unit]
        if not divisible:
            break
        axis = max(divisible, key=lambda axis: fitted[axis].extent / fitted[axis].unit)
        fitted[axis] = fitted[axis].limited(fitted[axis].extent / 2)
    return Cuts(*fitted)


def within(cuts: Cuts, pixels: float, halo_cells: float) -> float:
    """At most `pixels`, and no more boxes than have `halo_cells` between them: small maps are mostly halo."""
    boxes = max(halo_cells // prod(cut.halo for cut in cuts), 1)
    return min(pixels, boxes * prod(cut.extent for cut in cuts))


def deal(
    batch: int, cuts: Cuts, blocks: Sequence[Block], threads: int, pixels: float, least_pixels: float, bands: int = 1
) -> Tiling:
    """Jobs of at most about `pixels` outputs, made smaller, down to `least_pixels`, until threads get equal shares."""
    total = batch * prod(cut.phases * cut.units * cut.unit for cut in cuts)
    dealt = bands_of(blocks, bands)

    def balanced(stacks: int) -> bool:
        jobs = stacks * len(dealt)
        return jobs % threads == 0 or jobs >= 16 * threads

    def count_boxes() -> int:
        return batch * prod(cut.phases * cut.strips for cut in cuts)

    stacks = max(round(total / max(pixels, prod(cut.extent for cut in cuts))), 1)
    while not balanced(stacks) and total / (stacks + 1) >= least_pixels:
        stacks += 1
    # Reuse of weights rules out smaller jobs, so split the channels, and only failing that, give it up.
    while not balanced(stacks) and bands < len(blocks):
        bands += 1
        dealt = bands_of(blocks, bands)
    while not balanced(stacks):
        stacks += 1
    # Unequal stacks of a few boxes would undo the balance.
    for name in "zyx":
        while (boxes := count_boxes()) < stacks or (boxes < 8 * threads and not balanced(boxes)):
            cut = getattr(cuts, name)
            if cut.strips == cut.units:
                break
            cuts = cuts._replace(**{name: cut._replace(strips=cut.strips + 1)})
    if boxes < 2 * stacks:
        stacks = boxes
    return Tiling(cuts, boxes, stacks, dealt)


def split_taps(taps: int, stride: int, longest: int) -> list[tuple[int, int]]:
    """(first tap, count) of pieces with taps `stride` apart. Each slides over its cells as if the stride were 1."""
    pieces = []
    parts = ceil_div(ceil_div(taps, stride), longest)
    for phase in range(min(stride, taps)):
        count = ceil_div(taps - phase, stride)
        edges = [part * count // parts for part in range(parts + 1)]
        pieces += [(phase + start * stride, stop - start) for start, stop in pairwise(edges) if stop > start]
    return pieces


def covered(count: int, width: int) -> float:
    """How much work pieces of `width` do, for each unit that is needed."""
    return round_up(count, width) / count
