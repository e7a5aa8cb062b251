"""How a weight gradient is divided into jobs. The thread count has no say, so it changes no bit of the result."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from convjit.backend.cpu import tuning
from convjit.backend.cpu.tiling.blocks import Band, Block, bands_of
from convjit.backend.cpu.tiling.boxes import Cuts
from convjit.backend.cpu.tiling.jobs import Tiling
from convjit.counts import ceil_div, starts
from convjit.problem import Direction, Problem


class Division(NamedTuple):
    """A job sums one band over one share of the pixels. Each block has only `inputs` of its group's inputs."""

    inputs: int
    blocks: list[Block]
    bands: list[Band]
    shares: int

    @property
    def band_blocks(self) -> int:
        return max(band.stop_block - band.first_block for band in self.bands)

    @property
    def band_inputs(self) -> int:
        return max(band.channels.inputs for band in self.bands)


def declines(problem: Problem) -> str | None:
    return None if problem.direction is Direction.WEIGHT_GRADIENT else "it computes weight gradients"


def balanced(count: int, most: int) -> int:
    """The length of the fewest equal pieces that cover `count`."""
    return ceil_div(count, ceil_div(count, most))


def square_band(problem: Problem, width: int, cells: float) -> tuple[int, int]:
    """The inputs and outputs of a band with about this many pairs. A square one stages the least for its sums."""
    inputs, outputs = tuning.LEAST_BAND_INPUTS, width
    while 2 * inputs * outputs <= cells and min(inputs, outputs) < tuning.MOST_BAND_CHANNELS:
        if inputs < problem.group_inputs and (inputs <= outputs or outputs >= problem.group_outputs):
            inputs *= 2
        else:
            outputs *= 2
    groups = max(tuning.MOST_BAND_CHANNELS // max(problem.group_inputs, problem.group_outputs), 1)
    return min(inputs, tuning.MOST_BAND_CHANNELS), min(
        outputs, groups * problem.group_outputs, tuning.MOST_BAND_CHANNELS
    )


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
    parts: list[Block] = []
    banded: list[Band] = []
    for first in starts(problem.group_inputs, inputs):
        fewer = problem.group_inputs - inputs
        own = [block._replace(first_input=block.first_input + first, inputs=block.inputs - fewer) for block in blocks]
        banded += [Band(each, low + len(parts), high + len(parts)) for each, low, high in bands_of(own, bands)]
        parts += own
    return Division(inputs, parts, banded, shares)


def share_boxes(problem: Problem, division: Division, cuts: Cuts) -> Tiling:
    """Boxes no larger than `cuts`, which the shares can take equally. The shares are the tiling's stacks."""

    def count_boxes() -> int:
        return problem.batch * prod(cut.subgrids * cut.strips for cut in cuts)

    for name in "zyx":
        while count_boxes() % division.shares and count_boxes() < tuning.BOXES_THAT_BALANCE * division.shares:
            cut = getattr(cuts, name)
            if cut.strips == cut.units:
                break
            cuts = cuts._replace(**{name: cut._replace(strips=cut.strips + 1)})
    return Tiling(cuts, count_boxes(), max(min(division.shares, count_boxes()), 1), division.bands)
