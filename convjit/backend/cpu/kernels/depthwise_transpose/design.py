"""Which transposes the kernel takes, what its vectors hold, and what that costs."""

from functools import lru_cache
from math import prod
from typing import NamedTuple

from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels.depthwise_transpose.periods import Lanes, count_terms, spare_pixels
from convjit.backend.cpu.runtime import machine
from convjit.backend.cpu.tiling import reach
from convjit.backend.cpu.transfer.costs import finish_cycles, move_cycles
from convjit.backend.cpu.transfer.finish import scratch_side
from convjit.backend.cpu.transfer.move import Side
from convjit.backend.cpu.transfer.pack import packing_cycles
from convjit.counts import ceil_div
from convjit.problem import Problem, View
from convjit.problem.dtypes import longest_chain


class Design(NamedTuple):
    cycles: float
    planar: bool
    lanes: Lanes
    stage: tuple[Side, Side] | None  # those of the move that copies dy, unless it is read in place
    in_place: bool  # whether tiles write the result itself


def declines(problem: Problem) -> str | None:
    if reason := reach.declines(problem):
        return reason
    if problem.group_inputs > 1 or problem.group_outputs > 1:
        return "it takes each channel on its own"
    if max(axis.stride for axis in problem.axes) > tuning.LONGEST_LISTED_STRIDE:
        return "it would list too many phases"
    return "its sums are too long" if reach.overlaps(problem) > longest_chain(problem.sum_dtype) else None


def cost(problem: Problem) -> float:
    return design(problem).cycles


@lru_cache(maxsize=16)
def design(problem: Problem) -> Design:
    return min(_design(problem, True), _design(problem, False), key=lambda each: each.cycles)


def _design(problem: Problem, planar: bool) -> Design:
    x, dy, dtype, result = problem.axes[2], problem.y, problem.sum_dtype, reach.as_forward(problem)
    channels = 1 if planar else problem.groups
    lanes = Lanes.of(x, channels, machine.lanes(dtype))

    def serves(view: View, shares_vectors: bool) -> bool:
        """Whether its lanes lie side by side."""
        cells_adjacent = view.strides[3] == channels * dtype.itemsize or not shares_vectors
        return view.dtype == dtype and cells_adjacent and (planar or view.strides[4] == dtype.itemsize)

    bands = count_bands(problem, lanes)
    in_place = serves(result.y, not lanes.is_wide)
    vectors = ceil_div(problem.groups, bands * lanes.channels)
    cycles = result.pixels / x.size * bands * _row_cycles(problem, lanes, vectors)
    cycles += packing_cycles(problem, problem.taps) + (0 if in_place else finish_cycles(result, planar, 1))
    if serves(dy, lanes.joins_pixels):
        return Design(cycles, planar, lanes, None, in_place)
    copy, source = scratch_side(dtype, planar), Side(dy.dtype, (dy.strides[3], dy.strides[4]))
    cycles += move_cycles(copy, source, None, x.outputs, problem.groups) * problem.pixels / x.outputs
    return Design(cycles, planar, lanes, (copy, source), in_place)


def count_bands(problem: Problem, lanes: Lanes) -> int:
    result, size = problem.x, problem.sum_dtype.itemsize
    if abs(result.strides[4]) <= abs(result.strides[3]):
        return ceil_div(problem.groups * size, tuning.BAND_BYTES)
    # Small planes share the work of finding a row's taps.
    planes = tuning.SMALL_PLANE_BYTES // (prod(result.shape[1:4]) * size)
    return max(problem.groups // max(planes, lanes.channels), 1)


def has_inner_periods(problem: Problem, lanes: Lanes) -> bool:
    """Otherwise the cells are so wide that a long tile's would crowd into a few cache sets."""
    return lanes.channels == 1 or problem.groups * problem.sum_dtype.itemsize < tuning.LONE_CELL_BYTES


def _row_cycles(problem: Problem, lanes: Lanes, channel_vectors: int) -> float:
    x = problem.axes[2]
    kernel_rows = prod(axis.kernel * axis.outputs / axis.size for axis in problem.axes[:2])
    parts, terms = ceil_div(x.stride, lanes.cells), count_terms(x, lanes)
    periods = (x.before + x.size - 1) // x.stride - x.before // x.stride + 1
    inner = min((x.before + x.size) // x.stride, x.outputs - spare_pixels(lanes))
    inner -= max(ceil_div(x.before, x.stride), (x.span - 1) // x.stride)
    if inner < tuning.PERIOD_TILE_VECTORS // 2 * lanes.periods or not has_inner_periods(problem, lanes):
        inner = 0
    vectors, edges = inner / lanes.periods, ceil_div(periods - inner, lanes.periods)
    edge_tiles = edges * sum(divmod(channel_vectors, tuning.EDGE_TILE_VECTORS))
    tiles = channel_vectors * vectors / tuning.PERIOD_TILE_VECTORS + edge_tiles
    steps = terms * kernel_rows * min(x.outputs / periods, 1)  # a term that misses dy is skipped
    per_vector = steps * tuning.PERIOD_TERM_CYCLES + parts * tuning.PERIOD_SUM_CYCLES[lanes.is_wide]
    per_tile = steps * tuning.PERIOD_STEP_CYCLES + parts * tuning.PERIOD_TILE_CYCLES
    masks = edge_tiles * (terms + 2) * tuning.MASKED_TERM_CYCLES if lanes.periods > 1 else 0
    return channel_vectors * (vectors + edges) * per_vector + tiles * per_tile + masks + tuning.PERIOD_ROW_CYCLES
