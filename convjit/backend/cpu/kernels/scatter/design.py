"""How a scatter is laid out, and what that costs.

A *slab* is some output channels of one group, under all the taps. Those are the *columns* of a matrix product with the
pixels of dy. A *run* is columns whose cells lie side by side in a box's sums, so that vectors add them there.
"""

from dataclasses import replace
from functools import lru_cache
from math import inf, isqrt, prod
from typing import NamedTuple

import numpy as np

from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels.scatter.matrix import matrix_cycles
from convjit.backend.cpu.microkernels.product import ProductTile
from convjit.backend.cpu.runtime.machine import lanes
from convjit.backend.cpu.tiling import reach
from convjit.backend.cpu.tiling.boxes import Cut, Cuts
from convjit.backend.cpu.tiling.jobs import fit_box
from convjit.backend.cpu.transfer.costs import finish_cycles, move_cycles
from convjit.backend.cpu.transfer.move import Side
from convjit.counts import ceil_div, round_up
from convjit.geometry import UNIT_AXIS
from convjit.problem import Problem
from convjit.problem.dtypes import FLOAT32, FLOAT64, longest_chain


class Design(NamedTuple):
    planar: bool  # the sums have their pixels adjacent, and columns run (channel, tap). Otherwise, the other way round.
    slab: int  # channels
    bands: int
    run: int  # columns
    run_lanes: int  # of the vectors that add a run
    tile: ProductTile
    cuts: Cuts  # of the result
    job_pixels: float
    cycles: float


def declines(problem: Problem) -> str | None:
    if reason := reach.declines(problem):
        return reason
    return "its taps lie too far apart along x" if problem.axes[2].dilation > tuning.MOST_SCATTER_DILATION else None


def cost(problem: Problem) -> float:
    return design(problem).cycles


@lru_cache(maxsize=16)
def design(problem: Problem) -> Design:
    return min(_design(problem, True), _design(problem, False), key=lambda each: each.cycles)


def finishing(problem: Problem) -> Problem:
    """The problem as finish sees it. Where many products meet in a cell, they are added in float64."""
    long = problem.sum_dtype == FLOAT32 and reach.overlaps(problem) > longest_chain(FLOAT32) // 4
    return replace(reach.as_forward(problem), sum_dtype=FLOAT64 if long else problem.sum_dtype)


def _slab(problem: Problem, planar: bool) -> int:
    width, channels = lanes(problem.sum_dtype), problem.group_inputs
    divisors = [n for low in range(1, isqrt(channels) + 1) if channels % low == 0 for n in (low, channels // low)]
    if planar:
        return min((n for n in divisors if n * problem.taps >= tuning.LEAST_SLAB_COLUMNS), default=channels)
    return max((n for n in divisors if n % width == 0 and n <= tuning.SLAB_VECTORS * width), default=channels)


def _cut_runs(adjacent: int, pixel_pitch: int, most_lanes: int, row_pixels: int) -> tuple[float, int, int]:
    """The cycles to add a pixel's `adjacent` columns, the best length of a run, and the width of its vectors.

    A load stalls if it straddles a store just made. A few columns may be better taken one at a time.
    """

    def cycles(run: int, width: int) -> float:
        stalls = (pixel_pitch % width or run % width) and pixel_pitch < round_up(run, width)
        whole, part = run // width * tuning.SCATTER_VECTOR_CYCLES, tuning.PARTIAL_VECTOR_CYCLES if run % width else 0
        adding = whole + part + (run != width) * tuning.SCATTER_RUN_CYCLES + (tuning.STALL_CYCLES if stalls else 0)
        return adjacent / run * (adding + tuning.SCATTER_ROW_CYCLES / row_pixels)

    choices = [(adjacent, 1 << power) for power in range(most_lanes.bit_length())]
    return min((cycles(*choice), *choice) for choice in [*choices, (1, 1)])


def _design(problem: Problem, planar: bool) -> Design:
    axes, result, finish = problem.axes, problem.x, finishing(problem)
    inputs, channels = problem.group_outputs, result.shape[4]
    slab = _slab(problem, planar)
    width, size, columns = lanes(finish.sum_dtype), finish.sum_dtype.itemsize, slab * problem.taps
    # A band fills whole vectors of a result whose channels are innermost, and repays a job's overheads.
    least_band = width if abs(result.strides[4]) < abs(result.strides[3]) else tuning.LEAST_SLAB_COLUMNS // problem.taps
    bands = max(channels // slab // ceil_div(max(least_band, 1), slab), 1)
    band = ceil_div(channels // slab, bands) * slab
    adjacent = (axes[2].kernel if axes[2].dilation == 1 and (planar or band == slab) else 1) * (1 if planar else slab)

    band_inputs = inputs * ceil_div(band, problem.group_inputs)
    dy_pixels = np.clip(tuning.L2_ROOM // 2 // (band_inputs * size), *tuning.SCATTER_JOB_PIXELS)
    cells_a_pixel = prod(axis.size / axis.outputs for axis in axes)
    cells = max(dy_pixels * cells_a_pixel, tuning.WINDOWS_PER_BOX * axes[2].span)
    job_pixels = max(min(tuning.L2_ROOM / (band * size), cells), 1)
    whole = [Cut.whole(UNIT_AXIS.over(axis.size))._replace(window=axis.span) for axis in axes]
    # Products that miss a box are skipped along z and y, but not along x.
    widest = max(tuning.SCATTER_WINDOWS_ACROSS * axes[2].span, job_pixels / min(axes[1].size, 2 * axes[1].span))
    cuts = fit_box(whole, job_pixels, inf, widest)

    tile = ProductTile.for_outputs(problem.sum_dtype, columns)
    block_rows = ceil_div(tile.width, axes[2].kernel * (1 if planar else slab))
    halos = [
        cut.strips * reach.reaching(axis, cut.extent) / axis.outputs if cut.strips > 1 else 1
        for axis, cut in zip(axes, cuts, strict=True)
    ]
    pixels = problem.pixels * halos[2]
    multiplied = pixels * min(halos[0] * halos[1], 1 + (block_rows - 1) / cuts.y.extent)
    products = multiplied * (tile.cycles(columns) * inputs + columns / width)
    pixel_pitch, row_pixels = axes[2].stride * (1 if planar else band), reach.reaching(axes[2], cuts.x.extent)
    adding, run, run_lanes = _cut_runs(adjacent, pixel_pitch, width, row_pixels)
    sides = Side(problem.sum_dtype, (None, size)), Side(problem.y.dtype, (problem.y.strides[3], problem.y.strides[4]))
    staging = move_cycles(*sides, None, axes[2].outputs, band_inputs) / axes[2].outputs
    cycles = (
        channels / slab * (products + pixels * columns / adjacent * adding)
        + problem.pixels * prod(halos) * bands * staging
        + finish_cycles(finish, planar, 1)
        + finish.pixels * channels / width
        + matrix_cycles(problem, planar, slab)
    )
    return Design(planar, slab, bands, run, run_lanes, tile, cuts, job_pixels, cycles)
