"""How a scatter is laid out, and what that costs.

A *slab* is some output channels of one group, under all the taps. Those are the *columns* of a matrix product with the
pixels of dy. A *run* is columns whose cells lie side by side in a box's sums, so that vectors add them there.
A job multiplies a *batch* of pixels by a block of columns at a time.
"""

from dataclasses import replace
from functools import lru_cache
from math import inf, isqrt, prod
from typing import Literal, NamedTuple

from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels.scatter.matrix import matrix_cycles
from convjit.backend.cpu.microkernels.product import ProductTile
from convjit.backend.cpu.runtime.machine import lanes
from convjit.backend.cpu.tiling import reach
from convjit.backend.cpu.tiling.boxes import Cut, Cuts
from convjit.backend.cpu.tiling.jobs import fit_box
from convjit.backend.cpu.transfer.costs import finish_cycles, move_cycles
from convjit.backend.cpu.transfer.finish import scratch_side, writes_in_place
from convjit.backend.cpu.transfer.move import Side
from convjit.counts import ceil_div, round_up
from convjit.geometry import UNIT_AXIS
from convjit.problem import Problem
from convjit.problem.dtypes import FLOAT32, FLOAT64, longest_chain

RunKind = Literal["columns", "vector", "pixels"]  # vectors take some of a run, all of it, or one column of some pixels


class Runs(NamedTuple):
    cycles: float  # for a column of one pixel
    length: int
    taps: int
    lanes: int
    kind: RunKind


class Design(NamedTuple):
    planar: bool  # the sums have their pixels adjacent, and columns run (channel, tap). Otherwise, the other way round.
    pixel_lanes: bool  # the product's lanes hold pixels, rather than columns
    slab: int  # channels
    bands: int
    runs: Runs
    tile: ProductTile
    batch: int  # these pixels and columns are multiplied at once
    block: int
    packs_late: bool  # each job packs a slab just before its only use, so that it never leaves the cache
    cuts: Cuts  # of the result
    job_pixels: float
    cycles: float


def cost(problem: Problem) -> float:
    return design(problem).cycles


@lru_cache(maxsize=16)
def design(problem: Problem) -> Design:
    designs = [_design(problem, planar, False) for planar in (True, False)]
    if problem.taps * problem.x.shape[4] * problem.group_outputs <= tuning.MOST_PIXEL_LANE_WEIGHTS:
        designs.append(_design(problem, True, True))
    return min(designs, key=lambda each: each.cycles)


def finishing(problem: Problem) -> Problem:
    """The problem as finish sees it. Where many products meet in a cell, they are added in float64."""
    long = problem.sum_dtype == FLOAT32 and reach.overlaps(problem) > longest_chain(FLOAT32) // 4
    return replace(reach.as_forward(problem), sum_dtype=FLOAT64 if long else problem.sum_dtype)


def overhang_of(problem: Problem, runs: Runs, strips: int) -> int:
    """The cells by which a run may stick out of a box, if rows are cut into that many strips."""
    x = problem.axes[2]
    return runs.taps - 1 if strips > 1 else min(max(x.before, x.end - x.size, 0), runs.taps - 1)


def sums_in_place(problem: Problem, planar: bool, overhang: int, bands: int) -> bool:
    """Whether the result itself can take the sums, each row of a box in one piece."""
    result = problem.x
    is_dense = planar or (bands == 1 and result.strides[3] == result.shape[4] * result.dtype.itemsize)
    return not overhang and is_dense and writes_in_place(finishing(problem), planar, 0)


def is_narrow(problem: Problem) -> bool:
    """Whether the halves of one image would both need much of its dy."""
    return all(axis.size <= tuning.WINDOWS_PER_BOX * axis.span for axis in problem.axes)


def _slab(problem: Problem, planar: bool, pixel_lanes: bool) -> int:
    width, channels = lanes(problem.sum_dtype), problem.group_inputs
    divisors = [n for low in range(1, isqrt(channels) + 1) if channels % low == 0 for n in (low, channels // low)]
    if planar:
        shares_out_channels = pixel_lanes and is_narrow(problem)
        least = tuning.LEAST_PIXEL_LANE_COLUMNS if shares_out_channels else tuning.LEAST_SLAB_COLUMNS
        return min((n for n in divisors if n * problem.taps >= least), default=channels)
    return max((n for n in divisors if n % width == 0 and n <= tuning.SLAB_VECTORS * width), default=channels)


def _cut_runs(taps: int, channels: int, pixel_pitch: int, most_lanes: int, row_pixels: int) -> Runs:
    """For that many taps and channels that lie side by side. A few may be better taken one at a time."""

    def runs(length: int, width: int) -> Runs:
        # A load stalls if it straddles a store just made.
        stalls = (pixel_pitch % width or length % width) and pixel_pitch < round_up(length, width)
        cycles = length // width * tuning.SCATTER_VECTOR_CYCLES + bool(length % width) * tuning.PARTIAL_VECTOR_CYCLES
        cycles += (length != width) * tuning.SCATTER_RUN_CYCLES + bool(stalls) * tuning.STALL_CYCLES
        cycles += tuning.SCATTER_ROW_CYCLES / row_pixels
        return Runs(
            cycles / length, length, ceil_div(length, channels), width, "vector" if length == width else "columns"
        )

    return min(runs(1, 1), *(runs(taps * channels, 1 << power) for power in range(most_lanes.bit_length())))


def _runs(problem: Problem, planar: bool, pixel_lanes: bool, slab: int, band: int, row_pixels: int) -> Runs:
    x, width = problem.axes[2], lanes(finishing(problem).sum_dtype)
    if pixel_lanes and x.stride == 1:
        per_row = tuning.SCATTER_ROW_CYCLES + tuning.PARTIAL_VECTOR_CYCLES + (x.dilation < width) * tuning.STALL_CYCLES
        return Runs(
            (tuning.SCATTER_VECTOR_CYCLES + tuning.SCATTER_RUN_CYCLES) / width + per_row / row_pixels,
            1,
            1,
            width,
            "pixels",
        )
    taps = x.kernel if x.dilation == 1 and not pixel_lanes and (planar or band == slab) else 1
    return _cut_runs(taps, 1 if planar else slab, x.stride * (1 if planar else band), width, row_pixels)


def _count_bands(problem: Problem, slab: int) -> int:
    """A band fills whole vectors of a result whose channels are innermost, and repays a job's overheads."""
    result, width = problem.x, lanes(finishing(problem).sum_dtype)
    least = width if abs(result.strides[4]) < abs(result.strides[3]) else tuning.LEAST_SLAB_COLUMNS // problem.taps
    return max(result.shape[4] // slab // ceil_div(max(least, 1), slab), 1)


def _cut_result(problem: Problem, cell_bytes: int) -> tuple[Cuts, float]:
    """Its boxes, and the cells of a job."""
    axes = problem.axes
    cells_a_pixel = prod(axis.size / axis.outputs for axis in axes)
    cells = max(tuning.SCATTER_JOB_PIXELS * cells_a_pixel, tuning.WINDOWS_PER_BOX * axes[2].span)
    cells = max(min(tuning.L2_ROOM / cell_bytes, cells), 1)
    whole = [Cut.whole(UNIT_AXIS.over(axis.size))._replace(window=axis.span) for axis in axes]
    # Products that miss a box are skipped along z and y, but seldom along x.
    widest = max(tuning.SCATTER_WINDOWS_ACROSS * axes[2].span, cells / min(axes[1].size, 2 * axes[1].span))
    return fit_box(whole, cells, inf, widest), cells


def _choose_tile(problem: Problem, pixel_lanes: bool, columns: int) -> tuple[ProductTile, int, int, float]:
    """With its batch and block, and the cycles for one input of one pixel."""
    dtype, most = problem.sum_dtype, tuning.SCATTER_TILES_PER_BATCH
    if not pixel_lanes:
        tile = ProductTile.for_outputs(dtype, columns)
        return tile, most * tile.rows, tile.width, tile.cycles(columns)
    tile = ProductTile.for_outputs(dtype, min(problem.pixels, tuning.PRODUCT_VECTORS[0] * lanes(dtype)))
    block = tile.rows * min(ceil_div(tuning.PIXEL_BLOCK_TERMS, problem.group_outputs), most)
    return tile, tile.width, block, round_up(columns, tile.tail.rows) * tile.cycles(problem.pixels) / problem.pixels


def _staging_cycles(problem: Problem, pixel_lanes: bool, inputs: int, adjacent: int) -> float:
    """For one pixel, of which that many are copied together."""
    dy = problem.y
    sides = scratch_side(problem.sum_dtype, pixel_lanes), Side(dy.dtype, (dy.strides[3], dy.strides[4]))
    is_far = (
        abs(dy.strides[4]) > abs(dy.strides[3]) and prod(dy.shape) * dy.dtype.itemsize > tuning.SCATTERED_PLANE_BYTES
    )
    waiting = is_far * inputs * dy.dtype.itemsize * tuning.SCATTERED_PLANE_CYCLES
    return move_cycles(*sides, None, adjacent, inputs) / adjacent + waiting


def _design(problem: Problem, planar: bool, pixel_lanes: bool) -> Design:
    axes, finish, inputs, channels = problem.axes, finishing(problem), problem.group_outputs, problem.x.shape[4]
    slab = _slab(problem, planar, pixel_lanes)
    bands, columns, width = _count_bands(problem, slab), slab * problem.taps, lanes(finish.sum_dtype)
    band = ceil_div(channels // slab, bands) * slab
    cuts, job_pixels = _cut_result(problem, band * finish.sum_dtype.itemsize)
    tile, batch, block, per_input = _choose_tile(problem, pixel_lanes, columns)
    reached = [reach.reaching(axis, cut.extent) for axis, cut in zip(axes, cuts, strict=True)]
    halos = [c.strips * n / a.outputs if c.strips > 1 else 1 for a, c, n in zip(axes, cuts, reached, strict=True)]
    runs = _runs(problem, planar, pixel_lanes, slab, band, min(reached[2], batch))
    slab_bytes = columns * inputs * problem.sum_dtype.itemsize
    is_used_once = not problem.reuses_weights and problem.pixels <= batch and finish.pixels <= job_pixels
    is_heavy = slab_bytes * channels // slab > tuning.CACHED_WEIGHT_BYTES
    packs_late = is_used_once and is_heavy and slab_bytes <= tuning.L2_ROOM and not pixel_lanes

    # A block is multiplied by all the rows of a batch from the first that it reaches the box with to the last.
    pixels, block_rows = problem.pixels * halos[2], ceil_div(block, axes[2].kernel * (1 if planar else slab))
    wasted_rows = block_rows - 1 + pixel_lanes * batch / reached[2] * axes[1].stride
    multiplied = pixels * min(halos[0] * halos[1], 1 + wasted_rows * axes[1].dilation / cuts.y.extent)
    products = multiplied * (per_input * inputs + columns / width * tuning.SCATTER_SUM_CYCLES)
    adjacent = min(prod(reached) if cuts.x.strips == 1 else reached[2], batch)
    staging = _staging_cycles(problem, pixel_lanes, inputs * ceil_div(band, problem.group_inputs), adjacent)
    rows = problem.pixels * prod(halos) / reached[2]
    searching = rows * ceil_div(columns, block) * tuning.SCATTER_SEARCH_CYCLES
    in_place = sums_in_place(problem, planar, overhang_of(problem, runs, cuts.x.strips), bands)
    banding = finish.pixels * bands * tuning.BANDED_CELL_CYCLES if bands > 1 and not planar else 0
    cycles = (
        channels / slab * (products + searching + pixels * columns * runs.cycles)
        + rows * bands * (reached[2] * staging + tuning.LISTED_PIXEL_ROW_CYCLES)
        + (0 if in_place else finish_cycles(finish, planar, 1, bands=bands) + banding)
        + finish.pixels * channels / width * tuning.CLEARED_VECTOR_CYCLES
        + matrix_cycles(problem, planar, slab, packs_late)
    )
    return Design(planar, pixel_lanes, slab, bands, runs, tile, batch, block, packs_late, cuts, job_pixels, cycles)
