"""A job takes some boxes through their folds: along z, along y, and then a few rows at a time along x."""

from typing import NamedTuple

import numpy as np

from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels.separable import across
from convjit.backend.cpu.kernels.separable.across import Row, RowFold
from convjit.backend.cpu.kernels.separable.counts import Counts, counts_from, plan_counts
from convjit.backend.cpu.kernels.separable.design import Design
from convjit.backend.cpu.kernels.separable.read import Reader, list_runs, plan_reader
from convjit.backend.cpu.microkernels.folds.common import NO_FOLD, Factors, Fold
from convjit.backend.cpu.runtime.jit import helper, routine
from convjit.backend.cpu.runtime.machine import VECTOR_BYTES
from convjit.backend.cpu.runtime.memory import List, Tables, quotient
from convjit.backend.cpu.runtime.records import Record, item, record, size_of
from convjit.backend.cpu.runtime.schedule import Context, Job, Place, Step, locate, place
from convjit.backend.cpu.runtime.threads import useful_threads
from convjit.backend.cpu.tiling.boxes import Cut, Strides, Strip, find_strip
from convjit.backend.cpu.transfer.gather import Border, look_up, plan_border
from convjit.backend.cpu.transfer.move import Mover, Side, mover
from convjit.counts import ceil_div, round_up
from convjit.problem import Problem


class _Scatter(NamedTuple):
    """The way into a result whose rows have gaps."""

    move: Mover | None
    item_size: int
    channel_pitch: int
    rows: int  # scratch


class _Separable(NamedTuple):
    boxes: int
    jobs: int
    z: Cut
    y: Cut
    strips: int  # along x
    row: Row
    last_row: Row
    stride: int
    before: int
    channel_images: int
    input: Place
    input_strides: Strides
    result: Place
    result_strides: Strides
    reader: Reader
    crossed: Border  # whichever of z and y the first fold does not run along
    keeps_fill: bool  # whether one plane's fill values serve the next too
    second: Fold  # along y, if the first fold is along z
    second_table: int
    group: int
    pitch: int
    z_counts: Counts
    y_counts: Counts
    x_counts: Counts
    scatter: _Scatter
    rows: int  # the rest are scratch
    planes: int
    strips_found: int


def plan_step(problem: Problem, design: Design, weights: list[int | None], tables: Tables) -> Step:
    """`weights` says where those of z, y and x are packed."""
    grid, (total, division), z, y, pitch = design.grid, design.types, design.z.cut, design.y.cut, design.pitch
    axis, channels, result = grid.x.axis, grid.channels.axis.size, problem.y.dtype
    scatter, result_pitch = _plan_scatter(design, result, tables)

    def plan_row(pixels: int) -> Row:
        if design.is_one_fold:  # a square fold pads the input's own cells
            return Row(pixels, axis.size if design.is_square else pixels, List(0, 0), RowFold(NO_FOLD, 0, 0, 0, 0))
        rows = across.Rows(channels, pitch, design.group, design.indent, result_pitch)
        row = across.plan_row(problem, design.recipe, design.row_axis, weights[2], rows, pixels, tables)
        return row._replace(cells=axis.cells_under(pixels)) if design.totals_first else row

    row, last_pixels = plan_row(design.pixels), axis.outputs - (design.strips - 1) * design.pixels
    reader = plan_reader(problem, design, weights[0 if design.is_deep else 1], tables)
    crossed, crossed_cut = (grid.y, y) if design.is_deep else (grid.z, z)
    spans = (
        (grid.z.axis, z.extent * z.subgrids, 1),
        (grid.y.axis, y.extent * y.subgrids, 1),
        (axis, design.pixels, channels),
    )
    counts = [
        plan_counts(axis, reach, repeats, division, tables) if division else Counts() for axis, reach, repeats in spans
    ]
    levels_bytes = design.recipe.lines * design.group * pitch + VECTOR_BYTES
    rows_bytes = y.extent * pitch + across.overhang(design.recipe, channels, total)
    dimensions = grid.images, grid.z, grid.y, grid.x, grid.channel_images
    jobs = round_up(ceil_div(int(design.cycles) + 1, tuning.FOLD_JOB_CYCLES), useful_threads(design.cycles))
    data = _Separable(
        boxes=design.boxes,
        jobs=min(jobs, design.boxes),
        z=z,
        y=y,
        strips=design.strips,
        row=row,
        last_row=row if last_pixels == design.pixels else plan_row(last_pixels),
        stride=axis.stride,
        before=0 if design.is_square else axis.before,
        channel_images=grid.channel_images.axis.size,
        input=place(problem.x),
        input_strides=Strides(*(dimension.x_pitch for dimension in dimensions)),
        result=place(problem.y),
        result_strides=Strides(*(dimension.y_pitch for dimension in dimensions)),
        reader=reader,
        crossed=plan_border(crossed.axis, crossed_cut.spacing, crossed_cut.halo, tables),
        keeps_fill=grid.z.is_plain and (y.extent <= design.group or not design.recipe.levels),
        second=design.y.plan(problem, weights[1], total, pitch) if design.is_deep else NO_FOLD,
        second_table=tables.list(np.arange(y.halo * design.is_deep) * pitch).address,
        group=design.group,
        pitch=pitch,
        z_counts=counts[0],
        y_counts=counts[1],
        x_counts=counts[2],
        scatter=scatter,
        rows=tables.scratch(levels_bytes + rows_bytes) + levels_bytes + design.indent,
        planes=tables.scratch(z.extent * reader.fold.target_pitch * design.is_deep) + design.indent,
        strips_found=tables.scratch(2 * size_of(Strip)),
    )
    return Step(_job_routine(), tables.add(data), data.jobs)


def _plan_scatter(design: Design, dtype: np.dtype, tables: Tables) -> tuple[_Scatter, int]:
    """Also the pitch of the rows that the last fold writes."""
    grid, size, channels = design.grid, dtype.itemsize, design.grid.channels.axis.size
    if grid.holds_rows(grid.x.y_pitch, grid.channels.y_pitch, size):
        return _Scatter(None, 0, 0, 0), grid.y.y_pitch * design.y.cut.subgrids
    pitches, pitch = (grid.x.y_pitch, grid.channels.y_pitch if channels > 1 else size), design.pixels * channels * size
    move = mover(Side(dtype, pitches), Side(dtype, (channels * size, size)), channels)
    return _Scatter(move, size, pitches[1], tables.scratch(design.group * pitch)), pitch


@helper
def _fold_across(plan: _Separable, row: Row, factors: Record, scratch: int, count: int, result: int) -> None:
    """Take `count` rows of one plane from scratch memory to the result."""
    scatter, last, channels = plan.scatter, row.last, plan.reader.channels
    result_pitch, done = plan.y.subgrids * plan.result_strides.y, 0
    while done < count:
        rows, start = min(count - done, plan.group), scratch + plan.rows + done * plan.pitch
        for number in range(row.levels.length):
            level = item(RowFold, row.levels.address, number)
            target = start + level.target
            level.fold.run(level.fold, factors, level.table, start, target, rows, level.outputs, level.length)
        target = scratch + scatter.rows if scatter.move else result
        last.fold.run(last.fold, factors, last.table, start, target, rows, last.outputs, last.length)
        if scatter.move:
            scatter.move(
                result, result_pitch, plan.result_strides.x, scatter.channel_pitch,
                target, last.fold.target_row, channels * scatter.item_size, scatter.item_size,
                rows, row.pixels, channels,
            )  # fmt: skip
        factors.row_counts += rows * factors.row_count_pitch
        done, result = done + rows, result + rows * result_pitch


@routine
def _job_routine() -> Job:
    def separable_job(plan: _Separable, context: Context, job: int) -> None:
        reader, second, scratch, deep = plan.reader, plan.second, context.scratch, plan.second.taps > 0
        z, y = item(Strip, scratch + plan.strips_found, 0), item(Strip, scratch + plan.strips_found, 1)
        factors: Record = record(Factors, scratch + reader.factors)
        factors.weights, factors.row_count_pitch = context.shared, plan.y.subgrids * plan.y_counts.pitch
        strides, written = plan.input_strides, plan.result_strides
        rows, planes = scratch + plan.rows, scratch + plan.planes
        listed, runs = -1, 0
        for box in range(quotient(job * plan.boxes, plan.jobs), quotient((job + 1) * plan.boxes, plan.jobs)):
            rest = find_strip(plan.z, find_strip(plan.y, box, y), z)
            if z.length * y.length == 0:
                continue
            images = quotient(rest, plan.strips)
            strip, image = rest - images * plan.strips, quotient(images, plan.channel_images)
            channel, first = images - image * plan.channel_images, strip * plan.row.pixels
            row = plan.last_row if strip + 1 == plan.strips else plan.row
            if strip != listed:
                position = first * plan.stride - plan.before
                listed, runs = strip, list_runs(reader, position, row.cells, scratch + reader.runs)
            source = locate(context, plan.input) + image * strides.image + channel * strides.channel
            result = locate(context, plan.result) + image * written.image + channel * written.channel
            result += z.first * written.z + y.first * written.y + first * written.x
            for cell in range(y.cells if deep else 0):
                index = look_up(plan.crossed, y.position + cell * plan.crossed.spacing)
                target = planes + cell * plan.pitch
                reader.read(reader, scratch, z, runs, source + index * strides.y, index, channel, target, 0)
            factors.column_counts, plane_counts = counts_from(plan.x_counts, first), counts_from(plan.z_counts, z.first)
            row_counts = counts_from(plan.y_counts, y.first)
            for plane in range(z.length):
                factors.plane_count = plane_counts + plane * plan.z.subgrids * plan.z_counts.pitch
                factors.row_counts, target = row_counts, result + plane * plan.z.subgrids * written.z
                if deep:
                    start, length = planes + plane * reader.fold.target_pitch, row.cells * reader.channels
                    second.run(second, factors, plan.second_table, start, rows, 1, y.length, length)
                else:
                    index = look_up(plan.crossed, z.position + plane * plan.crossed.spacing)
                    start, lines = source + index * strides.z, rows if row.last.length else target
                    reader.read(reader, scratch, y, runs, start, index, channel, lines, plane * plan.keeps_fill)
                if row.last.length:  # unless the first fold has written the result
                    _fold_across(plan, row, factors, scratch, y.length, target)

    return separable_job
