"""The three ways to fill the lanes of a weight gradient, which mirror the direct, depthwise and planar cores."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels import depthwise, direct
from convjit.backend.cpu.kernels.gradient.tile import GradientTile
from convjit.backend.cpu.microkernels import product
from convjit.backend.cpu.runtime.machine import REGISTERS, lanes
from convjit.backend.cpu.tiling.blocks import Block, blocks_across_groups, blocks_in_groups
from convjit.backend.cpu.tiling.boxes import Cut
from convjit.backend.cpu.tiling.rows import Row
from convjit.backend.cpu.transfer.costs import stage_cycles
from convjit.backend.cpu.transfer.stage import Staging
from convjit.counts import ceil_div, covered
from convjit.problem import Direction, Problem

_LATENCY = tuning.SUMS_TO_HIDE_LATENCY / tuning.MULTIPLY_ADDS_PER_CYCLE


class Form(NamedTuple):
    tile: GradientTile
    width: int
    blocks: Callable[[Problem, int], list[Block]]
    staging: Staging
    x: Cut
    row: Row | None
    run: int  # how many consecutive (tap, input) rows of the gradient a tile may take its reads from
    cycles: float  # for each pixel


def _balanced(count: int, most: int) -> int:
    return ceil_div(count, ceil_div(count, most))


def _direct(problem: Problem) -> Form:
    dtype, staging = problem.sum_dtype, direct.staging_for(problem)._replace(always_copy=True)
    shape = product.ProductTile.for_outputs(dtype, problem.group_outputs)
    run = problem.group_inputs * (problem.axes[2].kernel if staging.dense else 1)
    reads = _balanced(run, min((REGISTERS - 1) // shape.vectors - 1, tuning.MOST_ADJACENT_READS))
    idle = covered(run, reads) * max(tuning.SUMS_TO_HIDE_LATENCY / (reads * shape.vectors), 1)
    cycles = problem.x.shape[4] * problem.taps * shape.cycles(problem.group_outputs) * idle
    tile = GradientTile("direct", dtype, reads, shape.vectors)
    return Form(tile, shape.width, blocks_in_groups, staging, Cut.along(problem.axes[2]), None, run, cycles)


def _depthwise(problem: Problem) -> Form:
    dtype, width, group = problem.sum_dtype, lanes(problem.sum_dtype), (problem.group_inputs, problem.group_outputs)
    reads = _balanced(problem.taps, min(tuning.MOST_GRADIENT_READS, (REGISTERS - 4) // group[0]))
    cycles = (
        ceil_div(problem.y.shape[4], width)
        * ceil_div(problem.taps, reads)
        * max(tuning.GRADIENT_TAP_CYCLES * reads * group[0], _LATENCY)
    )
    tile, staging = GradientTile("depthwise", dtype, reads, 1, group), Staging(False, dtype, always_copy=True)
    x = Cut.along(problem.axes[2])
    return Form(tile, width, blocks_across_groups, staging, x, None, problem.taps * group[0], cycles)


def _planar(problem: Problem) -> Form:
    dtype, run = problem.sum_dtype, problem.taps * problem.group_inputs
    columns = _balanced(problem.group_outputs, tuning.MOST_GRADIENT_COLUMNS)
    reads = _balanced(run, min(tuning.MOST_GRADIENT_READS, (REGISTERS - 2) // columns - 1))
    tiles = problem.groups * ceil_div(problem.group_outputs, columns) * ceil_div(run, reads)
    cycles = (
        tuning.PLANAR_GRADIENT_SLOWDOWN * tiles * max(reads * columns / 2, reads + columns / 2, _LATENCY) / lanes(dtype)
    )
    row = Row.along(problem.axes[2], lanes(dtype))
    staging = Staging(True, dtype, always_copy=True, segments=row.segments)
    return Form(
        GradientTile("planar", dtype, reads, columns), columns, blocks_in_groups, staging, row.cut, row, run, cycles
    )


FORMS = {"direct": _direct, "depthwise": _depthwise, "planar": _planar}


def declines(name: str, problem: Problem) -> str | None:
    if problem.direction is not Direction.WEIGHT_GRADIENT:
        return "it computes weight gradients"
    return depthwise.groups_fit_vectors(problem) if name == "depthwise" else None


def cost(make_form: Callable[[Problem], Form], problem: Problem) -> float:
    form = make_form(problem)
    cuts = *map(Cut.along, problem.axes[:2]), form.x
    return (problem.pixels + 1) * form.cycles + stage_cycles(problem, form.staging, cuts)


def terms(form: Form, reads: np.ndarray, row_bytes: int) -> np.ndarray:
    """The terms that cover a block, from the offset in x of each (KD, KH, KW, input) row of its gradient."""
    tile, rows = form.tile, reads.size
    firsts = np.arange(0, form.run, tile.sums)
    # The last term of a run steps back, or repeats its last row, and sends what is not its own to a spare row.
    within = np.minimum(firsts, max(form.run - tile.sums, 0))[:, None] + np.arange(tile.sums)
    own = (within >= firsts[:, None]) & (within < form.run)
    numbers = np.minimum(within, form.run - 1)[:, None] + np.arange(0, rows, form.run)[:, None]
    offsets = reads.ravel()[numbers[..., :: tile.group[0]]]
    return np.concatenate([offsets, np.where(own[:, None], numbers, rows) * row_bytes], -1).reshape(
        -1, tile.reads + tile.sums
    )
