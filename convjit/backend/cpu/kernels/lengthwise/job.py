"""A job takes strips of outputs through their shares of the segments."""

from typing import NamedTuple

import numpy as np

from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels.lengthwise.products import AddProducts
from convjit.backend.cpu.runtime.jit import helper, routine
from convjit.backend.cpu.runtime.memory import clear, quotient
from convjit.backend.cpu.runtime.records import WORD, Record, record
from convjit.backend.cpu.runtime.schedule import Context, Job, Place, locate
from convjit.backend.cpu.simd import (
    Value,
    load,
    loop,
    store,
    unrolled,
)
from convjit.backend.cpu.tiling.boxes import Strides
from convjit.backend.cpu.transfer.gather import Border, look_up
from convjit.backend.cpu.transfer.move import Mover

STRIP = tuning.LENGTHWISE_STRIP_OUTPUTS


class Design(NamedTuple):
    together: int  # the channels that share vectors: one, or all
    segment: int  # the most taps in one
    row_segments: int
    segments: int
    shares: int
    row_strips: int  # a strip is some neighbouring outputs of a row
    strips: int


class Along(NamedTuple):
    border: Border
    kernel: int
    stride: int
    dilation: int
    before: int
    outputs: int


class RowStrip(NamedTuple):
    image: int
    channel: int
    z: int
    y: int
    first: int
    length: int


class Lengthwise(NamedTuple):
    design: Design
    z: Along
    y: Along
    x: Along
    channels: int  # that are taken in turn
    group_outputs: int
    input: Place
    input_strides: Strides
    weights: Place
    weight_strides: Strides  # with groups as images, and outputs as channels
    result: Place
    result_strides: Strides
    add_products: AddProducts
    reads_in_place: bool  # a segment's cells are side by side
    line_up_cells: Mover
    line_up_weights: Mover | None
    write: Mover
    weight_size: int
    fill: int
    fill_row: int
    jobs: int
    partial_bytes: int  # of one share of a strip, in whole lines
    strip: int  # the rest are scratch
    totals: int
    cells: int
    taps: int


@helper
def _find_strip(plan: Lengthwise, number: int, strip: Record) -> None:
    rows = quotient(number, plan.design.row_strips)
    planes = quotient(rows, plan.y.outputs)
    channels = quotient(planes, plan.z.outputs)
    strip.image = quotient(channels, plan.channels)
    strip.channel, strip.z = channels - strip.image * plan.channels, planes - channels * plan.z.outputs
    strip.y, strip.first = rows - planes * plan.y.outputs, (number - rows * plan.design.row_strips) * STRIP
    strip.length = min(plan.x.outputs - strip.first, STRIP)


@helper
def _partial_sums(plan: Lengthwise, context: Context, unit: int) -> int:
    return context.shared + unit * plan.partial_bytes


@helper
def _write(plan: Lengthwise, context: Context, strip: RowStrip, totals: int) -> None:
    strides = plan.result_strides
    target = locate(context, plan.result) + strip.image * strides.image + strip.channel * strides.channel
    target += strip.z * strides.z + strip.y * strides.y + strip.first * strides.x
    together = plan.design.together
    plan.write(target, 0, strides.x, strides.channel, totals, 0, together * WORD, WORD, 1, strip.length, together)


@helper
def _position(along: Along, output: int, tap: int) -> int:
    return output * along.stride + tap * along.dilation - along.before


@routine
def job_routine(dtype: np.dtype) -> Job:
    size = dtype.itemsize

    @unrolled
    def copy_cell(target: Value, source: Value) -> None:
        store(target, load(source, dtype))

    @helper
    def gather(plan: Lengthwise, cells: int, line: int, marker: int, fill: int, position: int, taps: int) -> None:
        """Copy one window's cells. With a negative `marker`, the whole line is padding."""
        x, together, pitch, tap = plan.x, plan.design.together, plan.input_strides.x, 0
        while tap < taps:
            at, target, run = position + tap * x.dilation, cells + tap * together * size, 1
            if min(marker, at) >= 0 and at < x.border.inside:
                run = min(quotient(x.border.inside - 1 - at, x.dilation) + 1, taps - tap)
                start, apart = line + at * pitch, x.dilation * pitch
                plan.line_up_cells(target, 0, together * size, size, start, 0, apart, size, 1, run, together)
            else:
                column = look_up(x.border, at)
                kind = min(marker, column)
                source = fill + ~kind * plan.fill_row if kind < 0 else line + column * pitch
                for offset in range(0, together * size, size):
                    copy_cell(target + offset, source + offset)
            tap += run

    @helper
    def add_segment(plan: Lengthwise, context: Context, strip: RowStrip, segment: int, totals: int) -> None:
        x, strides, pitches = plan.x, plan.input_strides, plan.weight_strides
        rows, group = quotient(segment, plan.design.row_segments), quotient(strip.channel, plan.group_outputs)
        tap_z, tap_x = quotient(rows, plan.y.kernel), (segment - rows * plan.design.row_segments) * plan.design.segment
        tap_y, taps = rows - tap_z * plan.y.kernel, min(x.kernel - tap_x, plan.design.segment)
        weights = locate(context, plan.weights) + tap_z * pitches.z + tap_y * pitches.y + tap_x * pitches.x
        weights += group * pitches.image + (strip.channel - group * plan.group_outputs) * pitches.channel
        copy, together, item = context.scratch + plan.taps, plan.design.together, plan.weight_size
        if plan.line_up_weights:
            plan.line_up_weights(
                copy, 0, together * item, item, weights, 0, pitches.x, pitches.image, 1, taps, together
            )
            weights = copy
        plane = look_up(plan.z.border, _position(plan.z, strip.z, tap_z))
        row = look_up(plan.y.border, _position(plan.y, strip.y, tap_y))
        line = locate(context, plan.input) + strip.image * strides.image + group * strides.channel
        line, marker, done = line + plane * strides.z + row * strides.y, min(plane, row), 0
        while done < strip.length:
            position, count = _position(x, strip.first + done, tap_x), 1
            room = x.border.inside - 1 - position - (taps - 1) * x.dilation
            is_inside, cells, pitch = min(position, room) >= 0, line + position * strides.x, x.stride * strides.x
            if is_inside and (plan.reads_in_place or marker < 0):  # windows in a line of padding are all alike
                count = min(quotient(room, x.stride) + 1, strip.length - done)
            if not (is_inside and plan.reads_in_place and marker >= 0):
                cells, pitch = context.scratch + plan.cells, 0
                gather(plan, cells, line, marker, plan.fill + group * size, position, taps)
            plan.add_products(totals + done * together * WORD, count, cells, pitch, weights, taps)
            done += count

    def lengthwise_job(plan: Lengthwise, context: Context, job: int) -> None:
        design, strip = plan.design, record(RowStrip, context.scratch + plan.strip)
        units = design.shares * design.strips
        for unit in range(quotient(job * units, plan.jobs), quotient((job + 1) * units, plan.jobs)):
            share = quotient(unit, design.strips)
            _find_strip(plan, unit - share * design.strips, strip)
            totals = context.scratch + plan.totals if design.shares == 1 else _partial_sums(plan, context, unit)
            clear(totals, strip.length * design.together * WORD)
            first, stop = share * design.segments, (share + 1) * design.segments
            for segment in range(quotient(first, design.shares), quotient(stop, design.shares)):
                add_segment(plan, context, strip, segment, totals)
            if design.shares == 1:
                _write(plan, context, strip, totals)

    return lengthwise_job


@routine
def total_routine(dtype: np.dtype) -> Job:
    @unrolled
    def add_sums(totals: Value, sums: Value, count: Value) -> None:
        for offset in loop(0, count * WORD, WORD):
            store(totals + offset, load(totals + offset, dtype) + load(sums + offset, dtype))

    def add_shares(plan: Lengthwise, context: Context, number: int) -> None:
        strip, totals = record(RowStrip, context.scratch + plan.strip), _partial_sums(plan, context, number)
        _find_strip(plan, number, strip)
        for share in range(1, plan.design.shares):
            sums = _partial_sums(plan, context, share * plan.design.strips + number)
            add_sums(totals, sums, strip.length * plan.design.together)
        _write(plan, context, strip, totals)

    return add_shares
