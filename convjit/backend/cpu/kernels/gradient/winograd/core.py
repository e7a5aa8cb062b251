"""For a batch of boxes, a turn at a time: transform rows of x and dy, and add their products to the turn's slots.

A turn is one slot along z and along y, with the slots of one piece along x. So the factors are a small part of the
whole transform, and stay in the cache however many channels a band has.
"""

from math import prod
from typing import NamedTuple

import numpy as np

from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels.gradient import division
from convjit.backend.cpu.kernels.gradient.division import Division, divide, share_boxes, square_band
from convjit.backend.cpu.kernels.gradient.operands import (
    Operand,
    Operands,
    Reading,
    box_of,
    boxes_in_batch,
    fit_copies,
    plan_operands,
    side_of,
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
from convjit.backend.cpu.kernels.gradient.winograd.slots import PATCH, slots_along_axes
from convjit.backend.cpu.kernels.gradient.winograd.survey import IsMasked, LowerLows, lows_routine, mask_routine
from convjit.backend.cpu.kernels.gradient.winograd.transforms import (
    Factors,
    Gathering,
    GatherTaps,
    Mix,
    Span,
    gather_routine,
)
from convjit.backend.cpu.kernels.gradient.winograd.turns import (
    Mixing,
    Run,
    SlotRuns,
    Turn,
    plan_factors,
    plan_taps,
    plan_turns,
)
from convjit.backend.cpu.kernels.winograd.algebra import split_axes
from convjit.backend.cpu.runtime.jit import helper, routine
from convjit.backend.cpu.runtime.link import Pass
from convjit.backend.cpu.runtime.machine import lanes, skewed
from convjit.backend.cpu.runtime.memory import List, Tables, clear, stack_bytes
from convjit.backend.cpu.runtime.records import Record, item, record, size_of
from convjit.backend.cpu.runtime.schedule import Context
from convjit.backend.cpu.tiling.blocks import Band, Block, blocks_in_groups
from convjit.backend.cpu.tiling.boxes import Cut, Strip
from convjit.backend.cpu.tiling.jobs import Tiling
from convjit.backend.cpu.transfer.stage import Staging
from convjit.counts import ceil_div
from convjit.problem import Problem
from convjit.problem.dtypes import is_float


class _Design(NamedTuple):
    tile: GradientTile
    division: Division
    tiling: Tiling
    batch: int


class _Spans(NamedTuple):
    y: Span
    x: Span


class _Side(NamedTuple):
    """x or dy."""

    factors: Factors
    taps: List  # their offsets in the copy
    lows: int  # scratch


class _Winograd(NamedTuple):
    operands: Operands
    x: _Side
    dy: _Side
    y_margin: int  # these two are the single outputs at each end of a sub-grid
    x_margin: int
    is_masked: IsMasked
    lower_lows: LowerLows
    lookahead: Lookahead
    turns: List
    steps: Steps
    add_terms: AddTerms
    terms: List
    gather_taps: GatherTaps
    gathering: Gathering
    item_size: int
    blocks: int
    block_bytes: int
    slot_block_bytes: int
    slots: int  # these three are scratch
    spans: int
    rows: int


def declines(problem: Problem) -> str | None:
    if reason := division.declines(problem):
        return reason
    if problem.precision == "highest":
        return "precision='highest' rules it out"
    if not is_float(problem.sum_dtype):
        return "integers are summed exactly"
    if problem.group_inputs < tuning.LEAST_WINOGRAD_INPUTS:
        return f"a group has fewer than {tuning.LEAST_WINOGRAD_INPUTS} input channels"
    if problem.taps > tuning.MOST_WINOGRAD_GRADIENT_TAPS:
        return "the sums of its transformed taps would be far larger than the cache"
    return None if any(_longest_pieces(problem) > 1) else "no two windows share a pixel"


def _longest_pieces(problem: Problem) -> np.ndarray:
    """Their taps, along y and x."""
    return np.array([max(taps for _, taps in pieces) for pieces in split_axes(problem, PATCH)[1:]])


def _margins(problem: Problem) -> list[int]:
    """A pair of outputs mixes no cell into a piece of two taps that both do not weigh."""
    return [int(taps > 2) for taps in _longest_pieces(problem)]


def _reading(problem: Problem) -> Reading:
    return Reading(Staging(False, problem.sum_dtype, always_copy=True))


def _count_slots(problem: Problem) -> int:
    return prod(sum(map(len, pieces)) for pieces in slots_along_axes(problem))


def _design(problem: Problem) -> _Design:
    dtype, size = problem.sum_dtype, problem.sum_dtype.itemsize
    width = GradientTile.for_channels(dtype, 1, problem.group_outputs).width
    band = square_band(problem, width, tuning.BAND_SLOT_BYTES / _count_slots(problem) / size)
    cycles = problem.pixels * problem.taps * problem.group_inputs * problem.y.shape[4] / lanes(dtype) / 4
    parts = divide(problem, blocks_in_groups(problem, width), band, tuning.LEAST_SHARE_PIXELS, cycles)
    cuts = [
        Cut.along(axis)._replace(unit=min(unit, axis.outputs)) for axis, unit in zip(problem.axes, PATCH, strict=True)
    ]
    pixels, cell_bytes = tuning.WINOGRAD_GRADIENT_PATCHES * prod(cut.unit for cut in cuts), parts.band_inputs * size
    tiling = share_boxes(problem, parts, fit_copies(cuts, pixels, cell_bytes))
    tile = GradientTile.for_channels(dtype, parts.inputs, problem.group_outputs)
    return _Design(tile, parts, tiling, boxes_in_batch(tiling, pixels, cell_bytes))


def _count_products(cut: Cut, pieces: list[tuple[int, int]], margin: int) -> float:
    """Along one axis. The margin leaves the first and last strips with an odd output each."""
    outputs = cut.outputs / cut.subgrids
    singles = outputs if cut.unit == 1 else min(2 * margin * min(cut.strips, 2) + outputs % 2, outputs)
    return cut.subgrids * sum(singles * taps + (outputs - singles) / 2 * (taps + 1) for _, taps in pieces)


def cost(problem: Problem) -> float:
    tile, parts, tiling, batch = _design(problem)
    along, vector = split_axes(problem, PATCH), lanes(tile.dtype)
    products = problem.batch * prod(map(_count_products, tiling.cuts, along, (0, *_margins(problem))))
    visits = _count_slots(problem) * (tiling.boxes / batch * tuning.SLOT_STEPS + tiling.stacks * tuning.GATHER_STEPS)
    shared = prod(map(len, along))  # pieces have much the same factors of dy
    vectors = sum(
        ceil_div(each.inputs, vector) + ceil_div(each.outputs, vector) / shared for each, _, _ in tiling.bands
    )
    return (
        (products + visits)
        * len(parts.blocks)
        * parts.inputs
        * tile.cycles(parts.inputs)
        * tuning.GRADIENT_PRODUCT_CYCLES
        + products * vectors * tuning.FACTOR_CYCLES
        + staging_cycles(problem, _reading(problem), tiling)
        + sharing_cycles(problem, parts, tile.width)
    )


def plan(problem: Problem) -> Pass:
    (tile, parts, tiling, batch), tables, size = _design(problem), Tables(), problem.sum_dtype.itemsize
    operands = plan_operands(problem, _reading(problem), tiling, batch, tile.width, tables)
    pixels, layout = batch * prod(cut.extent for cut in tiling.cuts), format_of(problem, parts, tile.width)
    x_factors, dy_factors = (
        plan_factors(operand, channels * size, pixels, tables)
        for operand, channels in (
            (operands.x, tiling.inputs_per_job),
            (operands.dy, max(tiling.outputs_per_job, tile.width)),
        )
    )
    copy, row_bytes, inputs = operands.x.source.copy, tile.width * size, np.arange(parts.inputs)
    taps = [np.dot(tap, copy[1:4]) for tap in np.ndindex(*(axis.kernel for axis in problem.axes))]
    slot_bytes = skewed((parts.inputs + 1) * row_bytes)
    slot_block_bytes, block = _count_slots(problem) * slot_bytes, tuning.WINOGRAD_GRADIENT_BLOCK
    terms = tile.terms(parts.inputs, inputs * size, inputs * row_bytes, parts.inputs * row_bytes)
    data = _Winograd(
        operands,
        _Side(x_factors, tables.list(taps), tables.scratch(len(taps) * x_factors.pitch)),
        _Side(dy_factors, tables.list([0]), tables.scratch(dy_factors.pitch)),
        *_margins(problem),
        is_masked=mask_routine((problem.y.dtype, problem.operand_dtype, tile.dtype)),
        lower_lows=lows_routine(tile.dtype),
        lookahead=plan_lookahead(problem, parts.band_blocks * len(terms) * _count_slots(problem), tables),
        turns=plan_turns(problem, operands, x_factors, dy_factors, slot_bytes, tables),
        steps=Steps(x_factors.pitch, dy_factors.pitch, 0, block),
        add_terms=tile_routine(tile, False),
        terms=tables.list(terms),
        gather_taps=gather_routine(tile.dtype, tile.columns),
        gathering=Gathering(plan_taps(problem, layout, slot_bytes, tables), parts.inputs, layout.strides[3]),
        item_size=size,
        blocks=tables.list(parts.blocks).address,
        block_bytes=layout.nbytes,
        slot_block_bytes=slot_block_bytes,
        slots=tables.scratch(parts.band_blocks * slot_block_bytes),
        spans=tables.scratch(batch * size_of(_Spans)),
        rows=tables.scratch((pixels // block + 4) * size_of(PixelRow)),
    )
    core = Core(_core_routine(), tables.add(data), tuning.WINOGRAD_GRADIENT_BATCHES * batch)
    return plan_shares(problem, parts, tiling, tile.width, core, tables, cost(problem))


@helper
def _find_span(cut: Cut, strip: Strip, margin: int, pairs_up: bool, span: Record) -> None:
    span.length, span.start = strip.length, margin if strip.first < cut.subgrids else 0
    stop = strip.length - (margin if strip.first + strip.length * cut.subgrids >= cut.outputs else 0)
    span.stop = span.start + (max(stop - span.start, 0) & -2 if pairs_up else 0)


@helper
def _survey(plan: _Winograd, context: Context, count: int, band: Band, repairs: bool) -> None:
    """Choose the pairs of each box of a batch, and note its negative cells."""
    dy = plan.operands.dy
    for index in range(count):
        box, spans = box_of(dy, context, index), item(_Spans, context.scratch + plan.spans, index)
        pairs_up = not (repairs or plan.is_masked(dy, context, box, band.channels))
        _find_span(dy.cuts.y, box.y, plan.y_margin, pairs_up, spans.y)
        _find_span(dy.cuts.x, box.x, plan.x_margin, pairs_up, spans.x)
        for is_dy in range(2):
            (operand, _, channels), side = side_of(plan.operands, band, is_dy), plan.dy if is_dy else plan.x
            lows = context.scratch + side.lows
            plan.lower_lows(operand, box_of(operand, context, index), channels, side.taps, lows, side.factors.pitch)


@helper
def _transform(
    plan: _Winograd, context: Context, count: int, operand: Operand, factors: Factors, mixing: Mixing
) -> tuple[int, int]:
    """The factors of a batch. Returns how many pairs and singles along x they have."""
    pairs, singles, target = 0, 0, context.scratch + factors.start
    for index in range(count):
        spans, box = item(_Spans, context.scratch + plan.spans, index), box_of(operand, context, index)
        paired = spans.x.stop - spans.x.start
        for z in range(box.z.length):
            y = 0
            while y < spans.y.length:
                is_paired, row = (
                    spans.y.start <= y < spans.y.stop,
                    box.target + z * operand.z_pitch + y * operand.y_pitch,
                )
                for number in range(mixing.mixes.length):
                    mix = item(Mix, mixing.mixes.address, number)
                    if mix.is_paired == is_paired:
                        mixing.transform_row(
                            factors, mix, row, spans.x, target + pairs * factors.pitch, target + singles * factors.pitch
                        )
                        pairs, singles = pairs + (paired >> 1), singles + spans.x.length - paired
                y += 1 + is_paired
    return pairs, singles


@helper
def _take_turn(
    plan: _Winograd, context: Context, count: int, band: Band, turn: Turn, rows: Rows, accumulates: bool
) -> None:
    x, dy, scratch, channels = plan.x.factors, plan.dy.factors, context.scratch, band.channels
    if turn.dy.mixes.length:
        _transform(plan, context, count, plan.operands.dy, dy, turn.dy)
    pairs, singles = _transform(plan, context, count, plan.operands.x, x, turn.x)
    for index in range(turn.slots.length):
        slot = item(SlotRuns, turn.slots.address, index)
        start_rows(rows, plan.steps, scratch + plan.rows)
        for number in range(slot.runs.length):
            run = item(Run, slot.runs.address, number)
            add_row(rows, scratch + run.x, scratch + run.dy, (pairs if run.is_paired else singles) * dy.pitch)
        if accumulates and rows.stop == rows.first:
            continue
        for number in range(band.first_block, band.stop_block):
            block = item(Block, plan.blocks, number)
            plan.add_terms(
                plan.terms, rows,
                (block.first_input - channels.first_input) * plan.item_size,
                (block.first_output - channels.first_output) * plan.item_size,
                scratch + plan.slots + (number - band.first_block) * plan.slot_block_bytes + slot.offset, accumulates,
            )  # fmt: skip


@routine
def _core_routine() -> SumBoxes:
    new_rows = stack_bytes(size_of(Rows))

    def sum_boxes(plan: _Winograd, context: Context, first: int, stop: int, band: Band, sums: int) -> None:
        x, dy, scratch, channels, rows = plan.x, plan.dy, context.scratch, band.channels, record(Rows, new_rows())
        clear(scratch + x.lows, x.taps.length * x.factors.pitch)
        clear(scratch + dy.lows, dy.factors.pitch)
        # What is not finite is summed again, with every output single.
        for repairs in range(2):
            for start in range(first, stop, plan.operands.batch):
                count = stage_batch(plan.operands, context, start, stop, band)
                _survey(plan, context, count, band, repairs)
                look_ahead(
                    plan.lookahead, plan.operands, context, start + plan.operands.batch, stop, band, rows.upcoming
                )
                for number in range(plan.turns.length):
                    _take_turn(plan, context, count, band, item(Turn, plan.turns.address, number), rows, start > first)
            flaws = 0
            for index in range(band.stop_block - band.first_block):
                block = item(Block, plan.blocks, band.first_block + index)
                flaws |= plan.gather_taps(
                    plan.gathering, scratch + plan.slots + index * plan.slot_block_bytes,
                    scratch + x.lows + (block.first_input - channels.first_input) * plan.item_size, x.factors.pitch,
                    scratch + dy.lows + (block.first_output - channels.first_output) * plan.item_size, block.outputs,
                    sums + index * plan.block_bytes, repairs,
                )  # fmt: skip
            if not flaws:
                return

    return sum_boxes
