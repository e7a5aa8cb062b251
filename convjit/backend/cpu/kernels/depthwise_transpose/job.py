"""A job takes its boxes in turn: it lists the combs of a row, and then for each row the taps that reach it."""

from typing import NamedTuple

from convjit.backend.cpu.kernels.depthwise_transpose.phases import (
    Phase,
    Phases,
    meet_taps,
    split_position,
    taps_of_cell,
)
from convjit.backend.cpu.kernels.depthwise_transpose.tile import Comb, KernelRow, Pitches, SumRow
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
    x: Phases
    dy: Place
    dy_strides: Strides
    stage: Mover | None  # unless dy is read in place
    source_strides: Strides  # of dy, or of its copy
    weights: int  # in shared memory
    channel_weights: int  # bytes from one channel's to the next's
    item_size: int
    planar: bool
    sum_row: SumRow
    pitches: Pitches
    in_place: bool
    finish_box: FinishBox
    finish: Finish
    combs: int  # the rest are scratch
    kernel_rows: int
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
def _list_combs(plan: Transpose, box: Box, channels: int, combs: Record) -> None:
    x, first, stop, count = plan.x, box.x.first, box.x.first + box.x.length, 0
    first_strides, remainder = split_position(x.reach, first)
    for number in range(x.phases.length):
        phase = item(Phase, x.phases.address, number)
        strides, cell = first_strides, first - remainder + phase.remainder
        while cell < stop:
            low, high, cells = max(cell, first), min(cell + phase.cells, stop), 1
            if low < high:
                comb, count = item(Comb, combs.address, count), count + 1
                comb.taps, comb.source, weights, lasting = meet_taps(x, phase, strides)
                if high - low == phase.cells:
                    cells = min(lasting, quotient(stop - high, x.reach.stride) + 1)
                comb.target, comb.weights = (low - first) * box.strides.x, weights + (low - cell) * x.weight_pitch
                comb.cells, comb.lanes = cells, high - low if plan.planar else channels
            strides, cell = strides + cells, cell + cells * x.reach.stride
    combs.length = count


@helper
def _sum_box(plan: Transpose, box: Box, source: int, weights: int, planes: int, combs: List, rows: Record) -> None:
    for z in range(box.z.length):
        depth, z_source, z_weights, _ = taps_of_cell(plan.z, box.z.first + z)
        for y in range(box.y.length):
            height, y_source, y_weights, _ = taps_of_cell(plan.y, box.y.first + y)
            rows.length = depth * height
            for kz in range(depth):
                for ky in range(height):
                    row = item(KernelRow, rows.address, kz * height + ky)
                    row.source = z_source + kz * plan.z.source_step + y_source + ky * plan.y.source_step
                    row.weights = z_weights + kz * plan.z.weight_step + y_weights + ky * plan.y.weight_step
            for plane in range(planes):
                plan.sum_row(
                    combs, rows, box.target + z * box.strides.z + y * box.strides.y + plane * box.strides.channel,
                    source + plane * plan.source_strides.channel, weights + plane * plan.channel_weights, plan.pitches,
                )  # fmt: skip


@routine
def job_routine() -> Job:
    new_box, new_list = stack_bytes(size_of(Box)), stack_bytes(size_of(List))

    def transpose_job(plan: Transpose, context: Context, job: int) -> None:
        box, combs, rows = record(Box, new_box()), record(List, new_list()), record(List, new_list())
        combs.address, rows.address = context.scratch + plan.combs, context.scratch + plan.kernel_rows
        band, listed = quotient(job, plan.stacks), -1
        stack, channels = job - band * plan.stacks, item(Band, plan.bands, band).channels
        weights = context.shared + plan.weights + channels.first_output * plan.channel_weights
        for number in range(quotient(stack * plan.boxes, plan.stacks), quotient((stack + 1) * plan.boxes, plan.stacks)):
            find_box(plan.cuts, number, box)
            box.in_place = plan.in_place
            if box.in_place:
                box.target = first_output_of(plan.finish.result, context, box, channels.first_output)
                box.strides = plan.finish.result.box_strides
            else:
                box.target, box.strides = context.scratch + plan.sums, plan.finish.sums
            if box.x.first != listed:
                listed = box.x.first
                _list_combs(plan, box, channels.outputs, combs)
            source, planes = _stage_box(plan, context, box, channels), channels.outputs if plan.planar else 1
            _sum_box(plan, box, source, weights, planes, combs, rows)
            plan.finish_box(plan.finish, context, box, channels.first_output, channels.outputs)

    return transpose_job
