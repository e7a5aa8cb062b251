"""When Winograd takes a weight gradient, how it is cut, and what that costs."""

from math import prod
from typing import NamedTuple

import numpy as np

from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels.gradient.division import (
    Division,
    declines_other_passes,
    direct_cycles,
    divide,
    share_boxes,
    square_band,
)
from convjit.backend.cpu.kernels.gradient.operands import (
    Reading,
    boxes_in_batch,
    fit_copies,
    staging_cycles,
)
from convjit.backend.cpu.kernels.gradient.shares import sharing_cycles
from convjit.backend.cpu.kernels.gradient.tile import (
    GradientTile,
)
from convjit.backend.cpu.kernels.gradient.winograd.slots import PATCH, slots_along_axes
from convjit.backend.cpu.kernels.winograd.algebra import split_axes
from convjit.backend.cpu.runtime.machine import lanes
from convjit.backend.cpu.tiling.blocks import blocks_in_groups
from convjit.backend.cpu.tiling.boxes import Cut
from convjit.backend.cpu.tiling.jobs import Tiling
from convjit.backend.cpu.transfer.stage import Staging
from convjit.counts import ceil_div
from convjit.problem import Problem
from convjit.problem.dtypes import is_float


class Design(NamedTuple):
    tile: GradientTile
    division: Division
    tiling: Tiling
    batch: int


def declines(problem: Problem) -> str | None:
    if reason := declines_other_passes(problem):
        return reason
    if problem.precision == "highest":
        return "precision='highest' rules it out"
    if not is_float(problem.sum_dtype):
        return "integers are summed exactly"
    if problem.group_inputs < tuning.LEAST_WINOGRAD_INPUTS:
        return f"a group has fewer than {tuning.LEAST_WINOGRAD_INPUTS} input channels"
    if problem.taps > tuning.MOST_WINOGRAD_GRADIENT_TAPS:
        return "the sums of its transformed taps would be far larger than the cache"
    return None if any(_longest_pieces(problem) > 1) else "no two windows share a pixel"


def _longest_pieces(problem: Problem) -> np.ndarray:
    """Their taps, along y and x."""
    return np.array([max(taps for _, taps in pieces) for pieces in split_axes(problem, PATCH)[1:]])


def margins_of(problem: Problem) -> list[int]:
    """The single outputs at each end of y and x. Under two taps, each weighs all that a pair mixes into it."""
    return [int(taps > 2) for taps in _longest_pieces(problem)]


def reading_for(problem: Problem) -> Reading:
    return Reading(Staging(False, problem.sum_dtype, always_copy=True))


def count_slots(problem: Problem) -> int:
    return prod(sum(map(len, pieces)) for pieces in slots_along_axes(problem))


def design_for(problem: Problem) -> Design:
    dtype, size = problem.sum_dtype, problem.sum_dtype.itemsize
    width = GradientTile.for_channels(dtype, 1, problem.group_outputs).width
    band = square_band(problem, width, tuning.BAND_SLOT_BYTES / count_slots(problem) / size)
    cycles = direct_cycles(problem) / 2
    division = divide(problem, blocks_in_groups(problem, width), band, tuning.LEAST_SHARE_PIXELS, cycles)
    cuts = [Cut.along(a)._replace(unit=min(unit, a.outputs)) for a, unit in zip(problem.axes, PATCH, strict=True)]
    pixels, cell_bytes = tuning.WINOGRAD_GRADIENT_PATCHES * prod(cut.unit for cut in cuts), division.band_inputs * size
    tiling = share_boxes(problem, division, fit_copies(cuts, pixels, cell_bytes))
    tile = GradientTile.for_channels(dtype, division.inputs, problem.group_outputs)
    return Design(tile, division, tiling, boxes_in_batch(tiling, pixels, cell_bytes))


def _count_products(cut: Cut, pieces: list[tuple[int, int]], margin: int) -> float:
    """Along one axis. The margin leaves the first and last strips with an odd output each."""
    outputs = cut.outputs / cut.subgrids
    singles = outputs if cut.unit == 1 else min(2 * margin * min(cut.strips, 2) + outputs % 2, outputs)
    return cut.subgrids * sum(singles * taps + (outputs - singles) / 2 * (taps + 1) for _, taps in pieces)


def cost(problem: Problem) -> float:
    tile, division, tiling, batch = design_for(problem)
    along, width = split_axes(problem, PATCH), lanes(tile.dtype)
    products = problem.batch * prod(map(_count_products, tiling.cuts, along, (0, *margins_of(problem))))
    visits = count_slots(problem) * (tiling.boxes / batch * tuning.SLOT_STEPS + tiling.stacks * tuning.GATHER_STEPS)
    pieces, channels = prod(map(len, along)), [band.channels for band in division.bands]
    # Pieces have much the same factors of dy.
    vectors = sum(ceil_div(each.inputs, width) + ceil_div(each.outputs, width) / pieces for each in channels)
    step_cycles = division.block_count * division.inputs * tile.cycles(division.inputs)
    return (
        (products + visits) * step_cycles * tuning.GRADIENT_PRODUCT_CYCLES
        + products * len(division.first_inputs) * vectors * tuning.FACTOR_CYCLES
        + staging_cycles(problem, reading_for(problem), division, tiling)
        + sharing_cycles(problem, division, tile.width)
    )
