"""How a weight gradient is divided into jobs. The thread count has no say, so it changes no bit of the result."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from convjit.backend.cpu import tuning
from convjit.backend.cpu.runtime.machine import lanes
from convjit.backend.cpu.tiling.blocks import Band, Block, bands_of
from convjit.backend.cpu.tiling.boxes import Cuts
from convjit.backend.cpu.tiling.jobs import Tiling
from convjit.backend.cpu.transfer.pack import block_offset
from convjit.counts import ceil_div, starts
from convjit.problem import Direction, Problem


class Division(NamedTuple):
    """A job sums one band over one share of the pixels.

    A group's inputs are cut into parts of `inputs`. All have blocks and bands alike, and these are the first's.
    """

    inputs: int
    first_inputs: list[int]  # of each part
    blocks: list[Block]
    bands: list[Band]
    shares: int

    @property
    def block_count(self) -> int:
        return len(self.first_inputs) * len(self.blocks)

    @property
    def band_blocks(self) -> int:
        return max(band.stop_block - band.first_block for band in self.bands)

    @property
    def band_inputs(self) -> int:
        return max(band.channels.inputs for band in self.bands)

    def all_blocks(self) -> list[Block]:
        return [_moved(block, first) for first in self.first_inputs for block in self.blocks]

    def all_bands(self) -> list[Band]:
        return [
            Band(_moved(channels, first), part * len(self.blocks) + low, part * len(self.blocks) + high)
            for part, first in enumerate(self.first_inputs)
            for channels, low, high in self.bands
        ]


def _moved(block: Block, inputs: int) -> Block:
    return Block(block.first_output, block.outputs, block.first_input + inputs, block.inputs)


def declines_other_passes(problem: Problem) -> str | None:
    return None if problem.direction is Direction.WEIGHT_GRADIENT else "it computes weight gradients"


def direct_cycles(problem: Problem) -> float:
    """For every product, in full vectors."""
    products = problem.pixels * problem.taps * problem.group_inputs * problem.y.shape[4]
    return products / lanes(problem.sum_dtype) / tuning.MULTIPLY_ADDS_PER_CYCLE


def balanced(count: int, most: int) -> int:
    """The length of the fewest equal pieces that cover `count`."""
    return ceil_div(count, ceil_div(count, most))


def square_band(problem: Problem, width: int, cells: float) -> tuple[int, int]:
    """The inputs and outputs of a band with about this many pairs. A square one stages the least for its sums."""
    inputs, outputs, most = tuning.LEAST_BAND_INPUTS, width, tuning.MOST_BAND_CHANNELS
    while 2 * inputs * outputs <= cells and min(inputs, outputs) < most:
        if inputs < problem.group_inputs and (inputs <= outputs or outputs >= problem.group_outputs):
            inputs *= 2
        else:
            outputs *= 2
    groups = max(most // max(problem.group_inputs, problem.group_outputs), 1)
    return min(inputs, most), min(outputs, groups * problem.group_outputs, most)


def divide(
    problem: Problem, blocks: Sequence[Block], band: tuple[int, int], share_pixels: int, cycles: float
) -> Division:
    """Bands of at most these inputs and outputs, and shares of at least `share_pixels`."""
    assert problem.w is not None
    inputs, bands = balanced(problem.group_inputs, band[0]), ceil_div(len(blocks), max(band[1] // blocks[0].outputs, 1))
    least = min(cycles / tuning.CYCLES_PER_THREAD / 2, tuning.LEAST_GRADIENT_JOBS)
    wanted = min(max(cycles / tuning.GRADIENT_JOB_CYCLES, least), tuning.MOST_GRADIENT_JOBS)
    room = tuning.MOST_PARTIAL_BYTES / (prod(problem.w.shape) * problem.sum_dtype.itemsize)
    shares, most_shares = 1, min(problem.pixels / share_pixels, room)
    # Shares cost a partial sum each, and more bands stage more. So those are cut only to give two threads equal work.
    while True:
        jobs = shares * bands * ceil_div(problem.group_inputs, inputs)
        is_few = 2 * jobs <= least or (jobs % 2 and jobs < 2 * least and least >= 2)
        if (is_few or 2 * jobs <= wanted) and 2 * shares <= most_shares:
            shares *= 2
        elif is_few and inputs >= max(problem.y.shape[4] / bands, 2 * tuning.LEAST_BAND_INPUTS):
            inputs = ceil_div(problem.group_inputs, 2 * ceil_div(problem.group_inputs, inputs))
        elif is_few and bands < len(blocks):
            bands = min(2 * bands, len(blocks))
        else:
            break
    narrowed = [Block(*block[:3], block.inputs - problem.group_inputs + inputs) for block in blocks]
    return Division(inputs, starts(problem.group_inputs, inputs), narrowed, bands_of(narrowed, bands), shares)


def result_offsets(problem: Problem, division: Division) -> list[int]:
    """Where each block starts in the result."""
    w = problem.w
    assert w is not None
    offsets = [block_offset(w, block) for block in division.blocks]
    return [offset + first * w.strides[4] for first in division.first_inputs for offset in offsets]


def share_boxes(problem: Problem, division: Division, cuts: Cuts) -> Tiling:
    """Boxes no larger than `cuts`, which the shares can take equally. The tiling's stacks are the shares."""

    def count_boxes() -> int:
        return problem.batch * prod(cut.subgrids * cut.strips for cut in cuts)

    for name in "zyx":
        while count_boxes() % division.shares and count_boxes() < tuning.BOXES_THAT_BALANCE * division.shares:
            cut = getattr(cuts, name)
            if cut.strips == cut.units:
                break
            cuts = cuts._replace(**{name: cut._replace(strips=cut.strips + 1)})
    return Tiling(cuts, count_boxes(), max(min(division.shares, count_boxes()), 1), division.bands)
