"""For a batch of boxes, a turn at a time: transform rows of x and dy, and add their products to the turn's slots.

A turn is one slot along z and along y, with the slots of one piece along x. So the factors are a small part of the
whole transform, and stay in the cache however many channels a band has.
"""

from math import prod
from typing import NamedTuple

import numpy as np

from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels.gradient.operands import (
    Operand,
    Operands,
    box_of,
    plan_operands,
    side_of,
    stage_batch,
)
from convjit.backend.cpu.kernels.gradient.shares import Core, SumBoxes, format_of, plan_shares
from convjit.backend.cpu.kernels.gradient.tile import (
    AddTerms,
    PixelRow,
    Rows,
    Steps,
    add_row,
    start_rows,
    tile_routine,
)
from convjit.backend.cpu.kernels.gradient.upcoming import Lookahead, look_ahead, plan_lookahead
from convjit.backend.cpu.kernels.gradient.winograd.design import cost, count_slots, design_for, margins_of, reading_for
from convjit.backend.cpu.kernels.gradient.winograd.survey import IsMasked, LowerLows, lows_routine, mask_routine
from convjit.backend.cpu.kernels.gradient.winograd.transforms import (
    Factors,
    Gathering,
    GatherTaps,
    Mix,
    Pairing,
    gather_routine,
)
from convjit.backend.cpu.kernels.gradient.winograd.turns import (
    Mixing,
    Regions,
    SlotProducts,
    Turn,
    plan_factors,
    plan_taps,
    plan_turns,
)
from convjit.backend.cpu.runtime.jit import helper, routine
from convjit.backend.cpu.runtime.link import Pass
from convjit.backend.cpu.runtime.machine import skewed
from convjit.backend.cpu.runtime.memory import List, Tables, clear, stack_bytes
from convjit.backend.cpu.runtime.records import Record, item, record, size_of
from convjit.backend.cpu.runtime.schedule import Context
from convjit.backend.cpu.tiling.blocks import Band, Block
from convjit.backend.cpu.tiling.boxes import Cut, Strip
from convjit.problem import Problem


class _Pairings(NamedTuple):
    y: Pairing
    x: Pairing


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
    pairings: int
    rows: int


def plan(problem: Problem) -> Pass:
    (tile, division, tiling, batch), tables, size = design_for(problem), Tables(), problem.sum_dtype.itemsize
    operands = plan_operands(problem, reading_for(problem), division, tiling, batch, tile.width, tables)
    pixels, layout = batch * prod(cut.extent for cut in tiling.cuts), format_of(problem, division, tile.width)
    x_factors = plan_factors(operands.x, tiling.inputs_per_job * size, pixels, tables)
    dy_factors = plan_factors(operands.dy, max(tiling.outputs_per_job, tile.width) * size, pixels, tables)
    copy, row_bytes, inputs = operands.x.cells, tile.width * size, np.arange(division.inputs)
    taps = [np.dot(tap, copy[1:4]) for tap in np.ndindex(*(axis.kernel for axis in problem.axes))]
    slot_bytes = skewed((division.inputs + 1) * row_bytes)
    slot_block_bytes, block = count_slots(problem) * slot_bytes, tuning.WINOGRAD_GRADIENT_BLOCK
    terms = tile.terms(division.inputs, inputs * size, inputs * row_bytes, division.inputs * row_bytes)
    data = _Winograd(
        operands=operands,
        x=_Side(x_factors, tables.list(taps), tables.scratch(len(taps) * x_factors.pitch)),
        dy=_Side(dy_factors, tables.list([0]), tables.scratch(dy_factors.pitch)),
        y_margin=margins_of(problem)[0],
        x_margin=margins_of(problem)[1],
        is_masked=mask_routine((problem.y.dtype, problem.operand_dtype, tile.dtype)),
        lower_lows=lows_routine(tile.dtype),
        lookahead=plan_lookahead(problem, operands, division.band_blocks * len(terms) * count_slots(problem), tables),
        turns=plan_turns(problem, operands, x_factors, dy_factors, slot_bytes, tables),
        steps=Steps(x_factors.pitch, dy_factors.pitch, 0, block),
        add_terms=tile_routine(tile, False),
        terms=tables.list(terms),
        gather_taps=gather_routine(tile.dtype, tile.columns),
        gathering=Gathering(plan_taps(problem, layout, slot_bytes, tables), division.inputs, layout.strides[3]),
        item_size=size,
        blocks=tables.list(division.all_blocks()).address,
        block_bytes=layout.nbytes,
        slot_block_bytes=slot_block_bytes,
        slots=tables.scratch(division.band_blocks * slot_block_bytes),
        pairings=tables.scratch(batch * size_of(_Pairings)),
        rows=tables.scratch((pixels // block + 4) * size_of(PixelRow)),
    )
    core = Core(_core_routine(), tables.add(data), tuning.WINOGRAD_GRADIENT_BATCHES * batch)
    return plan_shares(problem, division, tiling, tile.width, core, tables, cost(problem))


@helper
def _pair_up(cut: Cut, strip: Strip, margin: int, pairs_up: bool, pairing: Record) -> None:
    pairing.length, pairing.start = strip.length, margin if strip.first < cut.subgrids else 0
    stop = strip.length - (margin if strip.first + strip.length * cut.subgrids >= cut.outputs else 0)
    pairing.stop = pairing.start + (max(stop - pairing.start, 0) & -2 if pairs_up else 0)


@helper
def _survey(plan: _Winograd, context: Context, count: int, band: Band, repairs: bool) -> None:
    """Choose the pairs of each box of a batch, and note its negative cells."""
    dy = plan.operands.dy
    for index in range(count):
        box, pairings = box_of(dy, context, index), item(_Pairings, context.scratch + plan.pairings, index)
        pairs_up = not (repairs or plan.is_masked(dy, context, box, band.channels))
        _pair_up(dy.cuts.y, box.y, plan.y_margin, pairs_up, pairings.y)
        _pair_up(dy.cuts.x, box.x, plan.x_margin, pairs_up, pairings.x)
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
        pairings, box = item(_Pairings, context.scratch + plan.pairings, index), box_of(operand, context, index)
        paired = pairings.x.stop - pairings.x.start
        for z in range(box.z.length):
            y = 0
            while y < pairings.y.length:
                is_paired, row = (
                    pairings.y.start <= y < pairings.y.stop,
                    box.target + z * operand.z_pitch + y * operand.y_pitch,
                )
                for number in range(mixing.mixes.length):
                    mix = item(Mix, mixing.mixes.address, number)
                    if mix.is_paired == is_paired:
                        mixing.transform_row(
                            factors,
                            mix,
                            row,
                            pairings.x,
                            target + pairs * factors.pitch,
                            target + singles * factors.pitch,
                        )
                        pairs, singles = pairs + (paired >> 1), singles + pairings.x.length - paired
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
        slot = item(SlotProducts, turn.slots.address, index)
        start_rows(rows, plan.steps, scratch + plan.rows)
        for number in range(slot.regions.length):
            regions = item(Regions, slot.regions.address, number)
            add_row(
                rows, scratch + regions.x, scratch + regions.dy, (pairs if regions.is_paired else singles) * dy.pitch
            )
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
        for attempt in range(2):
            repairs = attempt > 0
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
