"""A job clears some boxes of sums, copies the pixels of dy that reach them, multiplies, adds, and finishes them."""

from math import prod
from typing import NamedTuple

from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels.scatter.design import design, finishing
from convjit.backend.cpu.kernels.scatter.runs import ROW_BYTES, AddRuns, PixelRow, RunsOfBlock, add_routine, plan_runs
from convjit.backend.cpu.kernels.scatter.weights import Packed, plan_weights
from convjit.backend.cpu.microkernels.epilogue import Ending
from convjit.backend.cpu.microkernels.product import InputRun, Multiply, plan_panels, product_routine
from convjit.backend.cpu.runtime.jit import helper, routine
from convjit.backend.cpu.runtime.link import Pass
from convjit.backend.cpu.runtime.machine import LINE, pixel_pitch
from convjit.backend.cpu.runtime.memory import List, Tables, clear, quotient
from convjit.backend.cpu.runtime.records import WORD, item, record, size_of
from convjit.backend.cpu.runtime.schedule import Context, Job, Place, Step, locate, place
from convjit.backend.cpu.simd.sequence import put_sequence
from convjit.backend.cpu.tiling.blocks import Band, Block
from convjit.backend.cpu.tiling.boxes import Box, Cuts, Strides, find_box
from convjit.backend.cpu.tiling.jobs import Tiling, plan_jobs
from convjit.backend.cpu.tiling.reach import Reach, find_pixels, overlaps, reaching
from convjit.backend.cpu.transfer.finish import Finish, FinishBox, finish_routine, plan_finish
from convjit.backend.cpu.transfer.move import Mover, Side, mover
from convjit.counts import ceil_div, round_up
from convjit.problem import Problem
from convjit.problem.dtypes import FLOAT32


class _Scatter(NamedTuple):
    cuts: Cuts
    boxes: int
    stacks: int
    bands: int
    slabs: int
    z: Reach
    y: Reach
    x: Reach
    dy: Place
    dy_strides: Strides
    stage: Mover
    multiply: Multiply
    ending: Ending
    panels: List
    tile_rows: int
    batch: int  # pixels that are multiplied at once
    packed: Packed
    runs: int
    add_runs: AddRuns
    finish_box: FinishBox
    finish: Finish
    item_size: int
    copy_pitch: int
    sum_strides: Strides  # `image` is from one box to the next
    margin: int  # bytes in front of a box's first sum
    box_list: int  # the rest are scratch
    sums: int
    copies: int
    copy_list: int
    entry_list: int
    rows: int
    products: int
    product_list: int


def plan(problem: Problem) -> Pass:
    chosen, finish, tables = design(problem), finishing(problem), Tables()
    dy, dtype, tile, inputs = problem.y, problem.sum_dtype, chosen.tile, problem.group_outputs
    firsts = range(0, problem.x.shape[4], chosen.slab)
    slabs = [Block(first, chosen.slab, first // problem.group_inputs * inputs, inputs) for first in firsts]
    pixels = chosen.job_pixels
    tiling = plan_jobs(problem.batch, chosen.cuts, slabs, chosen.cycles, pixels, pixels / 2, chosen.bands)
    packing, packed = plan_weights(problem, chosen, tables)
    sums, margin = _lay_out_sums(problem, tiling, chosen.planar, finish.sum_dtype.itemsize)
    boxes, batch = tiling.boxes_per_job, tuning.SCATTER_TILES_PER_BATCH * tile.rows
    reached = [reaching(axis, cut.extent) for axis, cut in zip(problem.axes, tiling.cuts, strict=True)]
    dy_pixels, copy_pitch = boxes * prod(reached), pixel_pitch(tiling.inputs_per_job * dtype.itemsize)
    z, y, x = map(Reach.along, problem.axes)
    chain = overlaps(problem) if finish.sum_dtype == FLOAT32 else 0
    data = _Scatter(
        cuts=tiling.cuts,
        boxes=tiling.boxes,
        stacks=tiling.stacks,
        bands=tables.list(tiling.bands).address,
        slabs=tables.list(slabs).address,
        z=z,
        y=y,
        x=x,
        dy=place(dy),
        dy_strides=Strides(*dy.strides),
        stage=mover(Side(dtype, (None, dtype.itemsize)), Side(dy.dtype, (dy.strides[3], dy.strides[4]))),
        multiply=product_routine(tile, False, None),
        ending=Ending(tables.scratch(tile.partial_bytes(batch))),
        panels=plan_panels(tile, [(0, [InputRun(0, 0, inputs)])], tables, chain),
        tile_rows=tile.rows,
        batch=batch,
        packed=packed,
        runs=plan_runs(problem, chosen, sums, tables),
        add_runs=add_routine(dtype, finish.sum_dtype, chosen.run_lanes, chosen.run == chosen.run_lanes),
        finish_box=finish_routine(False),
        finish=plan_finish(finish, chosen.planar, 1, tiling, tables),  # runs overhang a box, so none is in place
        item_size=dtype.itemsize,
        copy_pitch=copy_pitch,
        sum_strides=sums,
        margin=margin,
        box_list=tables.scratch(boxes * size_of(Box)),
        sums=tables.scratch(boxes * sums.image),
        copies=tables.scratch(dy_pixels * copy_pitch),
        copy_list=tables.scratch((dy_pixels + tile.rows) * WORD),
        entry_list=tables.scratch((dy_pixels + tile.rows) * WORD),
        rows=tables.scratch((boxes * reached[0] * reached[1] + ceil_div(dy_pixels, batch)) * ROW_BYTES),
        products=tables.scratch(batch * packed.row_bytes),
        product_list=tables.scratch(batch * WORD),
    )
    jobs = Step(_job_routine(), tables.add(data), tiling.stacks * len(tiling.bands))
    return Pass(tables, [jobs], chosen.cycles, packing)


def _lay_out_sums(problem: Problem, tiling: Tiling, planar: bool, size: int) -> tuple[Strides, int]:
    """Between rows lies a margin that takes the taps which fall beside a box."""
    axis, (depth, height, width), channels = problem.axes[2], (c.extent for c in tiling.cuts), tiling.outputs_per_job
    overhang = axis.span - 1 if tiling.cuts.x.strips > 1 else max(axis.before, axis.end - axis.size, 0)
    cell = size if planar else channels * size
    margin = min(overhang, axis.span - 1) * cell
    row = width * cell + margin
    volume = depth * height * row
    channel = round_up(volume, LINE) | LINE if planar and volume > 4 * LINE else volume if planar else size
    nbytes = round_up(margin, LINE) + round_up(channel * channels if planar else volume, LINE)
    return Strides(nbytes, height * row, row, cell, channel), round_up(margin, LINE)


@helper
def _stage_box(plan: _Scatter, context: Context, box: Box, channels: Block, pixels: int, rows: int) -> tuple[int, int]:
    """Add to the job's pixels, and to its rows, which are cut where a batch ends. Return the new count and end."""
    dy, sums, pitch = plan.dy_strides, plan.sum_strides, plan.copy_pitch
    (first_z, depth), (first_y, height) = find_pixels(plan.z, box.z), find_pixels(plan.y, box.y)
    first_x, width = find_pixels(plan.x, box.x)
    source = locate(context, plan.dy) + box.image * dy.image + channels.first_input * dy.channel
    for z in range(first_z, first_z + (depth if height * width else 0)):
        plan.stage(
            context.scratch + plan.copies + pixels * pitch, width * pitch, pitch, plan.item_size,
            source + z * dy.z + first_y * dy.y + first_x * dy.x, dy.y, dy.x, dy.channel, height, width, channels.inputs,
        )  # fmt: skip
        for y in range(first_y, first_y + height):
            x = first_x
            while x < first_x + width:
                row = record(PixelRow, rows)
                row.first, row.depth, row.height = pixels, box.z.length, box.y.length
                row.pixels = min(first_x + width - x, (quotient(pixels, plan.batch) + 1) * plan.batch - pixels)
                row.z = z * plan.z.stride - plan.z.before - box.z.first
                row.y = y * plan.y.stride - plan.y.before - box.y.first
                column = x * plan.x.stride - plan.x.before - box.x.first
                row.target = box.target + row.z * sums.z + row.y * sums.y + column * sums.x
                x, pixels, rows = x + row.pixels, pixels + row.pixels, rows + ROW_BYTES
    return pixels, rows


@helper
def _misses(row: PixelRow, runs: RunsOfBlock) -> bool:
    above = row.y + runs.high_y < 0 or row.z + runs.high_z < 0
    return above or row.y + runs.low_y >= row.height or row.z + runs.low_z >= row.depth


@helper
def _scatter_batch(plan: _Scatter, context: Context, band: Band, first_row: int, stop_row: int) -> None:
    scratch, packed = context.scratch, plan.packed
    for number in range(band.first_block, band.stop_block):
        slab = item(Block, plan.slabs, number)
        inputs = (slab.first_input - band.channels.first_input) * plan.item_size
        offset = (slab.first_output - band.channels.first_output) * plan.sum_strides.channel
        for block in range(packed.blocks - 1, -1, -1):
            runs, low, high = item(RunsOfBlock, plan.runs, block), first_row, stop_row - ROW_BYTES
            while low <= high and _misses(record(PixelRow, low), runs):
                low += ROW_BYTES
            if low > high:
                continue
            while _misses(record(PixelRow, high), runs):
                high -= ROW_BYTES
            weights = context.shared + packed.start + (number * packed.blocks + block) * packed.block_bytes
            first, last = record(PixelRow, low).first, record(PixelRow, high)
            entries, pixels = scratch + plan.entry_list + first * WORD, last.first + last.pixels - first
            targets = scratch + plan.product_list
            plan.multiply(plan.panels, entries, targets, pixels, weights, inputs, 0, 0, plan.ending, scratch)
            source, target_pitch = (
                scratch + plan.products - first * packed.row_bytes,
                plan.x.stride * plan.sum_strides.x,
            )
            plan.add_runs(runs, low, high + ROW_BYTES, source, packed.row_bytes, offset, target_pitch)


@routine
def _job_routine() -> Job:
    def scatter_job(plan: _Scatter, context: Context, job: int) -> None:
        scratch, band_number = context.scratch, quotient(job, plan.stacks)
        stack, band = job - band_number * plan.stacks, item(Band, plan.bands, band_number)
        first_box = quotient(stack * plan.boxes, plan.stacks)
        boxes, pixels, stop_row = quotient((stack + 1) * plan.boxes, plan.stacks) - first_box, 0, scratch + plan.rows
        clear(scratch + plan.sums, boxes * plan.sum_strides.image)
        for number in range(boxes):
            box = item(Box, scratch + plan.box_list, number)
            find_box(plan.cuts, first_box + number, box)
            box.target = scratch + plan.sums + number * plan.sum_strides.image + plan.margin
            box.strides, box.in_place = plan.sum_strides, False
            pixels, stop_row = _stage_box(plan, context, box, band.channels, pixels, stop_row)
        put_sequence(scratch + plan.copy_list, pixels, scratch + plan.copies, plan.copy_pitch)
        put_sequence(scratch + plan.copy_list + pixels * WORD, plan.tile_rows, scratch + plan.copies, 0)
        put_sequence(scratch + plan.entry_list, pixels + plan.tile_rows, scratch + plan.copy_list, WORD)
        put_sequence(scratch + plan.product_list, plan.batch, scratch + plan.products, plan.packed.row_bytes)
        first_row = scratch + plan.rows
        for row_at in range(first_row, stop_row, ROW_BYTES):
            row = record(PixelRow, row_at)
            stop = row.first + row.pixels
            if stop == pixels or stop - record(PixelRow, first_row).first == plan.batch:
                _scatter_batch(plan, context, band, first_row, row_at + ROW_BYTES)
                first_row = row_at + ROW_BYTES
        for number in range(boxes):
            box = item(Box, scratch + plan.box_list, number)
            plan.finish_box(plan.finish, context, box, band.channels.first_output, band.channels.outputs)

    return scatter_job
