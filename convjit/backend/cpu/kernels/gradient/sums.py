"""A weight gradient in three steps: sum each share of the boxes, add up the shares, and unpack the total."""

from collections.abc import Callable
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import numpy as np

from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels.gradient.forms import Form, cost, terms
from convjit.backend.cpu.kernels.gradient.tile import AddTerms, PixelRow, tile_routine
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.link import Pass
from convjit.backend.cpu.runtime.machine import LINE, VECTOR_BYTES, lanes
from convjit.backend.cpu.runtime.memory import List, Tables, clear, quotient
from convjit.backend.cpu.runtime.records import item, record, size_of
from convjit.backend.cpu.runtime.schedule import Context, Job, Step
from convjit.backend.cpu.simd import Register, Value, convert, load, loop, store, unrolled
from convjit.backend.cpu.tiling.blocks import Band, Block, bands_of
from convjit.backend.cpu.tiling.boxes import Box, Cut, Cuts, find_box
from convjit.backend.cpu.tiling.jobs import Tiling, fit_box
from convjit.backend.cpu.transfer.gather import Source
from convjit.backend.cpu.transfer.pack import Format, plan_unpacking
from convjit.backend.cpu.transfer.stage import plan_source
from convjit.backend.cpu.tuning import L2_ROOM
from convjit.counts import ceil_div, round_up
from convjit.geometry import UNIT_AXIS
from convjit.problem import Problem
from convjit.problem.dtypes import FLOAT32, FLOAT64, is_float, longest_chain

_ROW_BYTES = size_of(PixelRow)


class _Operand(NamedTuple):
    """x or dy: how it is cut and gathered, and the bytes in the copy from one output's pixel to the next."""

    cuts: Cuts
    source: Source
    z_pitch: int
    y_pitch: int
    x_pitch: int
    box: int  # these two are scratch
    copies: int


class _Sums(NamedTuple):
    x: _Operand
    dy: _Operand
    boxes: int
    shares: int
    rounds: int  # a long share is summed in several steps, so that no job outlasts Ctrl-C
    round: int
    boxes_at_once: int
    block_steps: int
    bands: int
    blocks: int
    add_terms: AddTerms
    terms: List
    block_bytes: int
    share_bytes: int
    rows: int  # scratch


def plan(make_form: Callable[[Problem], Form], problem: Problem) -> Pass:
    form, tables = make_form(problem), Tables()
    blocks, planar = form.blocks(problem, form.width), form.staging.planar
    tiling, at_once = _share_out(problem, form, blocks)
    # A sum has three levels: a block of steps along the rows, the blocks of a batch of boxes, and a share's batches.
    chain, cuts = longest_chain(problem.sum_dtype), tiling.cuts
    rows = at_once * cuts.z.extent * cuts.y.extent
    row_steps = ceil_div(cuts.x.extent, lanes(problem.sum_dtype) if planar else 1)
    block_steps = rows * row_steps
    if is_float(problem.sum_dtype):  # whole rows, where that leaves blocks nearly as long
        block_steps = max(chain * 7 // 8 // row_steps * row_steps, chain * 3 // 4)
    sum_blocks, batches = ceil_div(rows * row_steps, block_steps), ceil_div(tiling.boxes_per_job, at_once)
    spare = chain - block_steps - (4 if planar else 0)  # for the sum across the lanes
    compensated = sum_blocks > spare // 2 + 1
    long = problem.sum_dtype == FLOAT32 and batches > spare // 2
    total_dtype = FLOAT64 if long else problem.sum_dtype
    layout = Format.of(replace(problem, sum_dtype=total_dtype), form.width)
    block_bytes = round_up(layout.nbytes + layout.strides[3], LINE)  # with a spare row

    def operand(problem: Problem, tiling: Tiling, **staging: Any) -> tuple[_Operand, Source]:
        source = plan_source(problem, form.staging._replace(**staging), tiling, tables)
        z, y, x = (pitch * cut.cell_stride for pitch, cut in zip(source.copy[1:4], tiling.cuts, strict=True))
        scratch = tables.scratch(size_of(Box)), tables.scratch(at_once * source.copy.image + form.width * 8)
        return _Operand(tiling.cuts, source, z, y, VECTOR_BYTES if planar else x, *scratch), source

    x, source = operand(problem, tiling)
    dy, _ = operand(*_as_input(problem, tiling), dense=False, segments=(0,), via=problem.operand_dtype)
    kz, ky, kx, inputs = np.ix_(*map(range, (*(axis.kernel for axis in problem.axes), problem.group_inputs)))
    along_x = np.array(form.row.starts(tiling.cuts.x.halo, source.copy.x))[kx] if form.row else kx * source.copy.x
    reads = kz * source.copy.z + ky * source.copy.y + along_x + inputs * source.copy.channel
    cycles, jobs = cost(make_form, problem), tiling.stacks * len(tiling.bands)
    rounds = max(min(int(cycles / jobs / tuning.MOST_CYCLES_PER_JOB) + 1, tiling.boxes_per_job), 1)
    data = _Sums(
        x=x,
        dy=dy,
        boxes=tiling.boxes,
        shares=tiling.stacks,
        rounds=rounds,
        round=0,
        boxes_at_once=at_once,
        block_steps=block_steps,
        bands=tables.list(tiling.bands).address,
        blocks=tables.list(blocks).address,
        add_terms=tile_routine(form.tile, total_dtype, compensated),
        terms=tables.list(terms(form, reads, layout.strides[3])),
        block_bytes=block_bytes,
        share_bytes=len(blocks) * block_bytes,
        rows=tables.scratch((rows + sum_blocks) * _ROW_BYTES),
    )
    additions = ceil_div(data.share_bytes, tuning.BYTES_PER_ADDITION) if data.shares > 1 else 0
    steps = [
        *(Step(_share_routine(), tables.add(data._replace(round=number)), jobs) for number in range(rounds)),
        Step(_addition_routine(total_dtype), tables.add(data), additions),
        plan_unpacking(problem, blocks, layout._replace(nbytes=block_bytes), total_dtype, tables),
    ]
    return Pass(tables, steps, cycles, shared_bytes=data.shares * data.share_bytes)


def _share_out(problem: Problem, form: Form, blocks: list[Block]) -> tuple[Tiling, int]:
    """The tiling, whose stacks are the shares, and how many boxes are staged and summed at once."""
    assert problem.w is not None
    size, planar = problem.sum_dtype.itemsize, form.staging.planar
    room = tuning.MOST_PARTIAL_BYTES // (len(blocks) * problem.taps * problem.group_inputs * form.width * size)
    shares = (
        1
        << int(np.clip(min(problem.pixels // tuning.LEAST_SHARE_PIXELS, room), 1, tuning.GRADIENT_JOBS)).bit_length()
        - 1
    )
    # Few shares call for more bands, so that there are jobs for several threads; so do channels too many to stage.
    least, channels = (
        tuning.LEAST_GRADIENT_JOBS,
        tuning.PLANAR_GRADIENT_CHANNELS if planar else tuning.DENSE_GRADIENT_CHANNELS,
    )
    wanted = max(tuning.GRADIENT_JOBS // shares // least, ceil_div(problem.y.shape[4], channels), least // shares)
    bands = bands_of(blocks, min(wanted, len(blocks)))
    shares = min(shares, 1 << max(tuning.GRADIENT_JOBS // len(bands), 1).bit_length() - 1)
    cell_bytes = max(band.channels.inputs for band in bands) * size * len(form.staging.segments)
    pixels = tuning.PLANAR_GRADIENT_PIXELS if planar else tuning.DENSE_GRADIENT_PIXELS
    cuts = [*map(Cut.along, problem.axes[:2]), form.x]
    widest = pixels if cuts[1].window == 1 else pixels / tuning.GRADIENT_BOX_ROWS
    fitted = fit_box(cuts, pixels / (1 if planar else 2), 2 * L2_ROOM / cell_bytes, widest)
    boxes = problem.batch * prod(cut.subgrids * cut.strips for cut in fitted)
    fitting = 4 * L2_ROOM // (prod(cut.halo for cut in fitted) * cell_bytes)
    at_once = max(min(round(pixels / prod(cut.extent for cut in fitted)), fitting), 1)
    return Tiling(fitted, boxes, max(min(shares, boxes), 1), bands), at_once


def _as_input(problem: Problem, tiling: Tiling) -> tuple[Problem, Tiling]:
    """dy as the input of a one-tap window, cut into the same boxes."""
    axes = tuple(UNIT_AXIS._replace(size=axis.outputs, outputs=axis.outputs) for axis in problem.axes)
    cuts = Cuts(*(c._replace(stride=1, before=0, spacing=c.subgrids, cell_stride=1, window=1) for c in tiling.cuts))
    bands = [band._replace(channels=band.channels._replace(inputs=band.channels.outputs)) for band in tiling.bands]
    return replace(problem, x=problem.y, axes=axes, padding_value=(0,)), replace(tiling, cuts=cuts, bands=bands)


@routine
def _share_routine() -> Job:
    def sum_share(plan: _Sums, context: Context, job: int) -> None:
        x, dy, scratch = plan.x, plan.dy, context.scratch
        box, dy_box, rows = record(Box, scratch + x.box), record(Box, scratch + dy.box), scratch + plan.rows
        band_number = quotient(job, plan.shares)
        share, band = job - band_number * plan.shares, item(Band, plan.bands, band_number)
        channels, partial = band.channels, context.shared + share * plan.share_bytes
        if plan.round == 0:
            clear(
                partial + band.first_block * plan.block_bytes, (band.stop_block - band.first_block) * plan.block_bytes
            )
        part, parts = share * plan.rounds + plan.round, plan.shares * plan.rounds
        start, stop = quotient(part * plan.boxes, parts), quotient((part + 1) * plan.boxes, parts)
        for first in range(start, stop, plan.boxes_at_once):
            count, room = 0, plan.block_steps
            for number in range(first, min(first + plan.boxes_at_once, stop)):
                if not find_box(x.cuts, number, box):
                    continue
                find_box(dy.cuts, number, dy_box)
                x_copy = scratch + x.copies + (number - first) * x.source.copy.image
                dy_copy = scratch + dy.copies + (number - first) * dy.source.copy.image
                x.source.gather(x.source, context, box, channels.first_input, channels.inputs, x_copy)
                dy.source.gather(dy.source, context, dy_box, channels.first_output, channels.outputs, dy_copy)
                for z in range(box.z.length):
                    for y in range(box.y.length):
                        x_row, dy_row = (
                            x_copy + z * x.z_pitch + y * x.y_pitch,
                            dy_copy + z * dy.z_pitch + y * dy.y_pitch,
                        )
                        left = box.x.length * dy.source.copy.x
                        while left > 0:  # a row is cut where a block ends
                            row = item(PixelRow, rows, count)
                            row.x, row.dy, row.starts_block = x_row, dy_row, room == 0
                            room = room if room else plan.block_steps
                            steps = min(quotient(left + dy.x_pitch - 1, dy.x_pitch), room)
                            row.dy_bytes = min(steps * dy.x_pitch, left)
                            x_row, dy_row = x_row + steps * x.x_pitch, dy_row + row.dy_bytes
                            count, room, left = count + 1, room - steps, left - row.dy_bytes
            for number in range(band.first_block, band.stop_block):
                block = item(Block, plan.blocks, number)
                plan.add_terms(
                    plan.terms.address, plan.terms.length, rows, rows + count * _ROW_BYTES,
                    (block.first_input - channels.first_input) * x.source.copy.channel,
                    (block.first_output - channels.first_output) * dy.source.copy.channel,
                    x.x_pitch, dy.x_pitch, dy.source.copy.channel, partial + number * plan.block_bytes,
                )  # fmt: skip

    return sum_share


@routine
def _addition_routine(dtype: np.dtype) -> Job:
    wide = FLOAT64 if is_float(dtype) else dtype

    @unrolled
    def add_up(start: Value, stop: Value, shares: Value, share_bytes: Value) -> None:
        for address in loop(start, stop, VECTOR_BYTES):
            total = Register(convert(load(address, dtype, lanes(dtype)), wide))
            for share in loop(1, shares):
                total.value += convert(load(address + share * share_bytes, dtype, lanes(dtype)), wide)
            store(address, convert(total.value, dtype))

    def add_shares(plan: _Sums, context: Context, job: int) -> None:
        first, start = context.shared, job * tuning.BYTES_PER_ADDITION
        stop = min(start + tuning.BYTES_PER_ADDITION, plan.share_bytes)
        add_up(first + start, first + stop, plan.shares, plan.share_bytes)

    return add_shares
