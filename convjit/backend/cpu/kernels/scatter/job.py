"""A job clears some boxes of sums, and lists the pixels of dy that reach them. It copies, multiplies and adds those a
batch at a time, and then finishes the boxes.
"""

from typing import NamedTuple

from convjit.backend.cpu.kernels.scatter.runs import ROW_BYTES, AddRuns, PixelRow, RunsOfBlock
from convjit.backend.cpu.kernels.scatter.weights import LatePacking, Packed, find_slab
from convjit.backend.cpu.microkernels.epilogue import Ending
from convjit.backend.cpu.microkernels.product import Multiply
from convjit.backend.cpu.runtime.jit import helper, routine
from convjit.backend.cpu.runtime.memory import List, clear, quotient
from convjit.backend.cpu.runtime.records import WORD, item, record
from convjit.backend.cpu.runtime.schedule import Context, Job, Place, locate
from convjit.backend.cpu.simd.sequence import put_sequence
from convjit.backend.cpu.tiling.blocks import Band, Block
from convjit.backend.cpu.tiling.boxes import Box, Cuts, Strides, find_box
from convjit.backend.cpu.tiling.reach import Reach, find_pixels
from convjit.backend.cpu.transfer.finish import Finish, FinishBox, first_output_of
from convjit.backend.cpu.transfer.move import Mover


class Product(NamedTuple):
    """A batch of pixels times a block of columns. The one of them that is not in the lanes makes the tiles' rows."""

    multiply: Multiply
    ending: Ending
    panels: List
    pixel_lanes: bool
    batch: int
    tile_rows: int
    rows: int  # that are listed, with those that only fill a tile
    row_pitch: int  # of the factor,
    product_row_pitch: int  # and of the products
    copy_pixel: int  # these three are pitches too
    copy_input: int
    product_pixel: int
    copies: int  # the rest are scratch
    row_list: int
    entry_list: int
    products: int
    product_list: int


class Scatter(NamedTuple):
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
    product: Product
    packed: Packed
    late: LatePacking
    runs: int
    add_runs: AddRuns
    finish_box: FinishBox
    finish: Finish
    planar: bool
    in_place: bool  # whether the sums lie in the result itself
    sum_strides: Strides  # `image` is from one box to the next
    margin: int  # bytes in front of a box's first sum
    box_list: int  # the rest are scratch
    sums: int
    rows: int


@helper
def _clear_result(box: Box, planes: int) -> None:
    """Each row of a plane lies together, and often all the rows do."""
    strides, rows, nbytes = box.strides, box.y.length, box.x.length * box.strides.x
    if nbytes == strides.y:
        rows, nbytes = 1, rows * nbytes
    for plane in range(planes):
        for z in range(box.z.length):
            for y in range(rows):
                clear(box.target + plane * strides.channel + z * strides.z + y * strides.y, nbytes)


@helper
def _list_box(plan: Scatter, context: Context, box: Box, channels: Block, pixels: int, rows: int) -> tuple[int, int]:
    """Add to the job's rows, which are cut where a batch ends. Return the last batch's pixels, and the rows' end."""
    dy, sums, batch = plan.dy_strides, plan.sum_strides, plan.product.batch
    (first_z, depth), (first_y, height) = find_pixels(plan.z, box.z), find_pixels(plan.y, box.y)
    first_x, width = find_pixels(plan.x, box.x)
    source = locate(context, plan.dy) + box.image * dy.image + channels.first_input * dy.channel
    for z in range(first_z, first_z + depth):
        for y in range(first_y, first_y + height):
            x = first_x
            while x < first_x + width:
                row = record(PixelRow, rows)
                row.first = pixels if pixels < batch else 0
                row.pixels = min(first_x + width - x, batch - row.first)
                row.depth, row.height, row.width = box.z.length, box.y.length, box.x.length
                row.z = z * plan.z.stride - plan.z.before - box.z.first
                row.y = y * plan.y.stride - plan.y.before - box.y.first
                row.x = x * plan.x.stride - plan.x.before - box.x.first
                row.source = source + z * dy.z + y * dy.y + x * dy.x
                row.target = box.target + row.z * sums.z + row.y * sums.y + row.x * sums.x
                x, pixels, rows = x + row.pixels, row.first + row.pixels, rows + ROW_BYTES
    return pixels, rows


@helper
def _stage_batch(plan: Scatter, copies: int, inputs: int, first_row: int, stop_row: int) -> None:
    """Rows that follow each other in dy are copied together."""
    dy, product, start = plan.dy_strides, plan.product, record(PixelRow, first_row)
    for row_at in range(first_row, stop_row, ROW_BYTES):
        row, after = record(PixelRow, row_at), record(PixelRow, row_at + ROW_BYTES)
        if row_at + ROW_BYTES == stop_row or after.source != row.source + row.pixels * dy.x:
            plan.stage(
                copies + start.first * product.copy_pixel, 0, product.copy_pixel, product.copy_input,
                start.source, 0, dy.x, dy.channel, 1, row.first + row.pixels - start.first, inputs,
            )  # fmt: skip
            start = after


@helper
def _misses(row: PixelRow, runs: RunsOfBlock, stride: int) -> bool:
    before = row.y + runs.high_y < 0 or row.z + runs.high_z < 0 or row.x + (row.pixels - 1) * stride + runs.high_x < 0
    return (
        before or row.y + runs.low_y >= row.height or row.z + runs.low_z >= row.depth or row.x + runs.low_x >= row.width
    )


@helper
def _multiply(product: Product, scratch: int, rows: int, first: int, stop: int, in_lanes: int) -> None:
    """Rows `first` to `stop` of the factor at `rows`. The first one also fills up the last tile."""
    start, listed = rows + first * product.row_pitch, scratch + product.row_list
    put_sequence(listed, stop - first, start, product.row_pitch)
    put_sequence(listed + (stop - first) * WORD, product.tile_rows, start, 0)
    entries, targets = scratch + product.entry_list, scratch + product.product_list + first * WORD
    product.multiply(product.panels, entries, targets, stop - first, in_lanes, 0, 0, 0, product.ending, scratch)


@helper
def _scatter_batch(plan: Scatter, context: Context, band: Band, first_row: int, stop_row: int) -> None:
    scratch, packed, product, stride = context.scratch, plan.packed, plan.product, plan.x.stride
    last = record(PixelRow, stop_row - ROW_BYTES)
    if product.pixel_lanes and first_row == scratch + plan.rows and last.first + last.pixels < product.batch:
        # What earlier jobs left in the spare lanes might be slow to multiply.
        clear(scratch + product.copies, band.channels.inputs * product.copy_input)
    _stage_batch(plan, scratch + product.copies, band.channels.inputs, first_row, stop_row)
    for number in range(band.first_block, band.stop_block):
        slab = item(Block, plan.slabs, number)
        copies = scratch + product.copies + (slab.first_input - band.channels.first_input) * product.copy_input
        offset = (slab.first_output - band.channels.first_output) * plan.sum_strides.channel
        for job in range(number * plan.late.jobs, (number + 1) * plan.late.jobs):
            plan.late.pack(plan.late.data, context, job)
        for block in range(packed.blocks - 1, -1, -1):
            runs, low, high = item(RunsOfBlock, plan.runs, block), first_row, stop_row - ROW_BYTES
            while low <= high and _misses(record(PixelRow, low), runs, stride):
                low += ROW_BYTES
            if low > high:
                continue
            while _misses(record(PixelRow, high), runs, stride):
                high -= ROW_BYTES
            weights = find_slab(packed, context, number) + block * packed.block_bytes
            if product.pixel_lanes:
                _multiply(product, scratch, weights, 0, runs.columns, copies)
            else:
                last = record(PixelRow, high)
                _multiply(product, scratch, copies, record(PixelRow, low).first, last.first + last.pixels, weights)
            plan.add_runs(
                runs, low, high + ROW_BYTES, scratch + product.products, product.product_pixel,
                offset, stride, stride * plan.sum_strides.x,
            )  # fmt: skip


@routine
def job_routine() -> Job:
    def scatter_job(plan: Scatter, context: Context, job: int) -> None:
        scratch, product, band_number = context.scratch, plan.product, quotient(job, plan.stacks)
        stack, band = job - band_number * plan.stacks, item(Band, plan.bands, band_number)
        first_box = quotient(stack * plan.boxes, plan.stacks)
        boxes, pixels, stop_row = quotient((stack + 1) * plan.boxes, plan.stacks) - first_box, 0, scratch + plan.rows
        for number in range(boxes):
            box = item(Box, scratch + plan.box_list, number)
            find_box(plan.cuts, first_box + number, box)
            box.strides, box.in_place = plan.sum_strides, plan.in_place
            if box.in_place:
                box.target = first_output_of(plan.finish.result, context, box, band.channels.first_output)
                _clear_result(box, band.channels.outputs if plan.planar else 1)
            else:
                box.target = scratch + plan.sums + number * plan.sum_strides.image + plan.margin
                clear(box.target - plan.margin, plan.sum_strides.image)
            pixels, stop_row = _list_box(plan, context, box, band.channels, pixels, stop_row)
        put_sequence(scratch + product.entry_list, product.rows, scratch + product.row_list, WORD)
        put_sequence(
            scratch + product.product_list, product.rows, scratch + product.products, product.product_row_pitch
        )
        first_row = scratch + plan.rows
        for row_at in range(first_row, stop_row, ROW_BYTES):
            row = record(PixelRow, row_at)
            if row_at + ROW_BYTES == stop_row or row.first + row.pixels == product.batch:
                _scatter_batch(plan, context, band, first_row, row_at + ROW_BYTES)
                first_row = row_at + ROW_BYTES
        for number in range(boxes):
            box = item(Box, scratch + plan.box_list, number)
            plan.finish_box(plan.finish, context, box, band.channels.first_output, band.channels.outputs)

    return scatter_job
