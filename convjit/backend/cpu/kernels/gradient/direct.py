"""Every product of a weight gradient as it is, with output channels in the lanes, or with the pixels of a row."""

from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np

from convjit.backend import Kernel
from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels import direct
from convjit.backend.cpu.kernels.gradient.division import (
    Division,
    declines_other_passes,
    direct_cycles,
    divide,
    share_boxes,
    square_band,
)
from convjit.backend.cpu.kernels.gradient.operands import (
    Operands,
    Reading,
    box_of,
    boxes_in_batch,
    fit_copies,
    plan_operands,
    stage_batch,
    staging_cycles,
)
from convjit.backend.cpu.kernels.gradient.shares import Core, SumBoxes, format_of, plan_shares, sharing_cycles
from convjit.backend.cpu.kernels.gradient.tile import (
    AddTerms,
    GradientTile,
    PixelRow,
    Rows,
    Steps,
    add_row,
    start_rows,
    tile_routine,
)
from convjit.backend.cpu.kernels.gradient.upcoming import Lookahead, look_ahead, plan_lookahead
from convjit.backend.cpu.microkernels.dots import Dot
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.link import Pass
from convjit.backend.cpu.runtime.machine import lanes
from convjit.backend.cpu.runtime.memory import List, Tables, stack_bytes
from convjit.backend.cpu.runtime.records import item, record, size_of
from convjit.backend.cpu.runtime.schedule import Context
from convjit.backend.cpu.tiling.blocks import Band, Block, blocks_in_groups
from convjit.backend.cpu.tiling.boxes import Cut
from convjit.backend.cpu.tiling.jobs import Tiling
from convjit.backend.cpu.tiling.rows import Row
from convjit.backend.cpu.transfer.stage import Staging
from convjit.counts import ceil_div
from convjit.problem import Problem
from convjit.problem.dtypes import is_bfloat16, is_float, longest_chain


class _Design(NamedTuple):
    tile: GradientTile
    run: int  # how many consecutive (tap, input) rows of the gradient a tile may take its reads from
    reading: Reading
    division: Division
    tiling: Tiling
    batch: int


class _Direct(NamedTuple):
    operands: Operands
    lookahead: Lookahead
    steps: Steps
    pixel_bytes: int  # of a row of dy
    add_terms: AddTerms
    terms: List
    blocks: int
    block_bytes: int
    rows: int  # scratch


def _design(planar: bool, problem: Problem) -> _Design:
    dtype, cuts = problem.sum_dtype, [*map(Cut.along, problem.axes)]
    make_tile = partial(GradientTile.for_planes if planar else GradientTile.for_channels, dtype)
    width = make_tile(1, problem.group_outputs).width
    if planar:
        row = Row.along(problem.axes[2], lanes(dtype))
        staging, cuts[2], merged = Staging(True, dtype, True, segments=row.segments), row.cut, problem.taps
        band, pixels = (tuning.PLANAR_GRADIENT_CHANNELS,) * 2, tuning.PLANAR_GRADIENT_PIXELS
    else:
        staging = direct.staging_for(problem)._replace(always_copy=True)
        merged, pixels = problem.axes[2].kernel if staging.dense else 1, tuning.DENSE_GRADIENT_PIXELS
        band = square_band(problem, width, tuning.BAND_SUM_BYTES / problem.taps / dtype.itemsize)
    cycles = direct_cycles(problem)
    division = divide(problem, blocks_in_groups(problem, width), band, tuning.LEAST_SHARE_PIXELS, cycles)
    cell_bytes = division.band_inputs * dtype.itemsize * len(staging.segments)
    if not planar:
        pixel_bytes = cell_bytes * prod(cut.cell_stride for cut in cuts) + band[1] * dtype.itemsize
        pixels = int(np.clip(tuning.GRADIENT_BATCH_BYTES / pixel_bytes, tuning.LEAST_GRADIENT_PIXELS, pixels))
    tiling, run = share_boxes(problem, division, fit_copies(cuts, pixels, cell_bytes)), merged * division.inputs
    batch = boxes_in_batch(tiling, pixels, cell_bytes)
    tile, staged = make_tile(run, problem.group_outputs), Dot.of(problem).staged
    if is_bfloat16(staged) and not planar:
        tile, reading = tile._replace(bundled=staged), Reading(staging._replace(dtype=staged), (True, True), True)
    else:  # a block with fewer outputs than lanes would read beyond dy
        reading = Reading(staging, (True, problem.group_outputs >= width))
    return _Design(tile, run, reading, division, tiling, batch)


def cost(planar: bool, problem: Problem) -> float:
    tile, run, reading, division, tiling, _ = _design(planar, problem)
    rows, idle = division.block_count * problem.taps * division.inputs, 1.0
    if planar:  # rows are whole vectors, and each batch ends with a sum across the lanes
        idle = tiling.cuts.x.units * tiling.cuts.x.unit * tiling.cuts.x.subgrids / problem.axes[2].outputs
    return (
        rows * (problem.pixels * idle + 1) * tile.cycles(run) * tuning.GRADIENT_PRODUCT_CYCLES
        + staging_cycles(problem, reading, division, tiling)
        + sharing_cycles(problem, division, tile.width)
    )


def plan(planar: bool, problem: Problem) -> Pass:
    (tile, run, reading, division, tiling, batch), tables = _design(planar, problem), Tables()
    step = lanes(tile.dtype) if planar else 2 if reading.bundles else 1
    # A stretch's sum has three levels: a block of steps along the rows, the blocks of a batch, and the batches.
    chain, cuts = longest_chain(tile.dtype) - (5 if planar else 1), tiling.cuts  # 4 are for the sum across the lanes
    rows, row_steps = batch * cuts.z.extent * cuts.y.extent, ceil_div(cuts.x.extent, step)
    block = rows * row_steps
    if is_float(tile.dtype):  # whole rows, where that leaves blocks nearly as long
        block = max(chain * 3 // 4 // row_steps * row_steps, chain * 5 // 8)
    blocks, spare = ceil_div(rows * row_steps, block), chain - block
    compensated = is_float(tile.dtype) and blocks > spare // 2
    batches = spare - (2 if compensated else blocks) if is_float(tile.dtype) else max(tiling.boxes, 1)

    operands = plan_operands(problem, reading, division, tiling, batch, tile.width, tables)
    layout = format_of(problem, division, tile.width)
    copy, dy = operands.x.cells, operands.dy
    kz, ky, kx, inputs = np.ix_(*map(range, (*(axis.kernel for axis in problem.axes), division.inputs)))
    along_x = np.array(Row.along(problem.axes[2], 1).starts(cuts.x.halo, copy.x))[kx] if planar else kx * copy.x
    reads = kz * copy.z + ky * copy.y + along_x + inputs * copy.channel
    targets = np.moveaxis(np.indices(reads.shape), 0, -1) @ layout.strides
    terms = tile.terms(run, reads, targets, reads.size * tile.width * tile.dtype.itemsize)
    data = _Direct(
        operands=operands,
        lookahead=plan_lookahead(problem, operands, division.band_blocks * len(terms) * max(rows, blocks), tables),
        steps=Steps(operands.x.x_pitch, dy.x_pitch, dy.cells.channel, block),
        pixel_bytes=dy.cells.x // (2 if reading.bundles else 1),
        add_terms=tile_routine(tile, compensated),
        terms=tables.list(terms),
        blocks=tables.list(division.all_blocks()).address,
        block_bytes=layout.nbytes,
        rows=tables.scratch((rows + blocks) * size_of(PixelRow)),
    )
    core = Core(_core_routine(), tables.add(data), batches * batch)
    return plan_shares(problem, division, tiling, tile.width, core, tables, cost(planar, problem))


@routine
def _core_routine() -> SumBoxes:
    new_rows = stack_bytes(size_of(Rows))

    def sum_boxes(plan: _Direct, context: Context, first: int, stop: int, band: Band, sums: int) -> None:
        x, dy, channels, rows = plan.operands.x, plan.operands.dy, band.channels, record(Rows, new_rows())
        for start in range(first, stop, plan.operands.batch):
            start_rows(rows, plan.steps, context.scratch + plan.rows)
            for index in range(stage_batch(plan.operands, context, start, stop, band)):
                box, dy_box = box_of(x, context, index), box_of(dy, context, index)
                for z in range(box.z.length):
                    for y in range(box.y.length):
                        x_row = box.target + z * x.z_pitch + y * x.y_pitch
                        dy_row = dy_box.target + z * dy.z_pitch + y * dy.y_pitch
                        add_row(rows, x_row, dy_row, box.x.length * plan.pixel_bytes)
            look_ahead(plan.lookahead, plan.operands, context, start + plan.operands.batch, stop, band, rows.upcoming)
            for number in range(band.first_block, band.stop_block):
                block = item(Block, plan.blocks, number)
                plan.add_terms(
                    plan.terms, rows,
                    (block.first_input - channels.first_input) * x.cells.channel,
                    (block.first_output - channels.first_output) * dy.cells.channel,
                    sums + (number - band.first_block) * plan.block_bytes, start > first,
                )  # fmt: skip

    return sum_boxes


KERNELS = [
    Kernel(f"{name}-gradient", declines_other_passes, partial(cost, planar), partial(plan, planar))
    for name, planar in (("direct", False), ("planar", True))
]
