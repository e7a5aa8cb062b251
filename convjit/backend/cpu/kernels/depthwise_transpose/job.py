"""A job takes its boxes in turn: for each row it lists the rows of the kernel that reach it, and sums it."""

from typing import NamedTuple

from convjit.backend.cpu.kernels.depthwise_transpose.periods import Periods, Stretch, find_stretch
from convjit.backend.cpu.kernels.depthwise_transpose.phases import Phases, meet_taps, next_position, split_position
from convjit.backend.cpu.kernels.depthwise_transpose.tile import KernelRow, SumRow
from convjit.backend.cpu.runtime.jit import helper, routine
from convjit.backend.cpu.runtime.memory import List, quotient, stack_bytes
from convjit.backend.cpu.runtime.records import Record, item, record, size_of
from convjit.backend.cpu.runtime.schedule import Context, Job, Place, locate
from convjit.backend.cpu.tiling.blocks import Band, Block
from convjit.backend.cpu.tiling.boxes import Box, Cuts, Strides, find_box
from convjit.backend.cpu.tiling.reach import find_pixels
from convjit.backend.cpu.transfer.finish import Finish, FinishBox, first_output_of
from convjit.backend.cpu.transfer.move import Mover


class Transpose(NamedTuple):
    cuts: Cuts
    boxes: int
    stacks: int
    bands: int
    z: Phases
    y: Phases
    x: Periods
    dy: Place
    dy_strides: Strides
    stage: Mover | None  # unless dy is read in place
    source_strides: Strides  # of dy, or of its copy
    weights: int  # in shared memory
    sum_row: SumRow
    in_place: bool
    finish_box: FinishBox
    finish: Finish
    sum_strides: Strides  # unless the result is written in place
    kernel_rows: int  # the rest are scratch
    copy: int
    sums: int


@helper
def _stage_box(plan: Transpose, context: Context, box: Box, channels: Block) -> int:
    """Where the first pixel of dy lies, or would lie in the copy of those that reach the box."""
    dy, copied = plan.dy_strides, plan.source_strides
    image = locate(context, plan.dy) + box.image * dy.image + channels.first_input * dy.channel
    if plan.stage:
        (first_z, depth), (first_y, height) = find_pixels(plan.z.reach, box.z), find_pixels(plan.y.reach, box.y)
        first_x, width = find_pixels(plan.x.reach, box.x)
        for z in range(depth if height * width else 0):
            plan.stage(
                context.scratch + plan.copy + z * copied.z, copied.y, copied.x, copied.channel,
                image + (first_z + z) * dy.z + first_y * dy.y + first_x * dy.x, dy.y, dy.x, dy.channel,
                height, width, channels.inputs,
            )  # fmt: skip
        return context.scratch + plan.copy - first_z * copied.z - first_y * copied.y - first_x * copied.x
    return image


@helper
def _sum_box(plan: Transpose, box: Box, source: int, weights: int, x: Stretch, rows: Record) -> None:
    target = box.target - x.first_position * box.strides.x
    for z in range(box.z.length):
        strides, remainder = split_position(plan.z, box.z.first + z)
        depth, z_source, z_weights = meet_taps(plan.z, strides, remainder)
        strides, remainder = split_position(plan.y, box.y.first)
        for y in range(box.y.length):
            height, y_source, y_weights = meet_taps(plan.y, strides, remainder)
            strides, remainder = next_position(plan.y, strides, remainder)
            rows.length = depth * height
            for kz in range(depth):
                for ky in range(height):
                    row = item(KernelRow, rows.address, kz * height + ky)
                    row.source = z_source + kz * plan.z.source_step + y_source + ky * plan.y.source_step
                    row.weights = z_weights + kz * plan.z.weight_step + y_weights + ky * plan.y.weight_step
            plan.sum_row(plan.x, x, rows, target + z * box.strides.z + y * box.strides.y, source, weights)


@routine
def job_routine() -> Job:
    new_box, new_stretch, new_list = (stack_bytes(size_of(kind)) for kind in (Box, Stretch, List))

    def transpose_job(plan: Transpose, context: Context, job: int) -> None:
        box, stretch, rows = record(Box, new_box()), record(Stretch, new_stretch()), record(List, new_list())
        band, rows.address = quotient(job, plan.stacks), context.scratch + plan.kernel_rows
        stack, channels = job - band * plan.stacks, item(Band, plan.bands, band).channels
        weights = context.shared + plan.weights + channels.first_output * plan.x.pitches.weight_channel
        for number in range(quotient(stack * plan.boxes, plan.stacks), quotient((stack + 1) * plan.boxes, plan.stacks)):
            find_box(plan.cuts, number, box)
            box.in_place = plan.in_place
            if box.in_place:
                box.target = first_output_of(plan.finish.result, context, box, channels.first_output)
                box.strides = plan.finish.result.box_strides
            else:
                box.target, box.strides = context.scratch + plan.sums, plan.sum_strides
            find_stretch(plan.x, box.x, channels.outputs, stretch)
            _sum_box(plan, box, _stage_box(plan, context, box, channels), weights, stretch, rows)
            plan.finish_box(plan.finish, context, box, channels.first_output, channels.outputs)

    return transpose_job
