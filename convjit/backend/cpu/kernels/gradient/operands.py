"""Stages x and dy for a batch of boxes. dy is the input of a one-tap window, and is cut into the same boxes."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from convjit.backend.cpu import tuning
from convjit.backend.cpu.runtime.jit import helper
from convjit.backend.cpu.runtime.machine import VECTOR_BYTES
from convjit.backend.cpu.runtime.memory import Tables
from convjit.backend.cpu.runtime.records import WORD, item, size_of
from convjit.backend.cpu.runtime.schedule import Context
from convjit.backend.cpu.tiling.blocks import Band
from convjit.backend.cpu.tiling.boxes import Box, Cut, Cuts, find_box
from convjit.backend.cpu.tiling.jobs import Tiling, fit_box
from convjit.backend.cpu.transfer.costs import stage_cycles
from convjit.backend.cpu.transfer.gather import Source
from convjit.backend.cpu.transfer.stage import Stage, Staging, plan_source, stage_routine, table_entries
from convjit.geometry import UNIT_AXIS
from convjit.problem import Problem


class Operand(NamedTuple):
    cuts: Cuts
    stage: Stage
    source: Source
    z_pitch: int  # these three are the bytes in a copy from one output's first cell to the next's
    y_pitch: int
    x_pitch: int
    boxes: int  # these three are scratch
    table: int  # which is the last box's
    copies: int


class Operands(NamedTuple):
    x: Operand
    dy: Operand
    batch: int  # the boxes that are staged at once


def fit_copies(cuts: Sequence[Cut], pixels: float, cell_bytes: int) -> Cuts:
    """Boxes of at most about `pixels` outputs, which are squarish if they have a halo of rows."""
    widest = pixels if cuts[1].window == 1 else max(pixels / tuning.GRADIENT_BOX_ROWS, tuning.GRADIENT_BOX_WIDTH)
    return fit_box(cuts, pixels, 2 * tuning.L2_ROOM / cell_bytes, widest)


def boxes_in_batch(tiling: Tiling, pixels: float, cell_bytes: int) -> int:
    fitting = 2 * tuning.L2_ROOM // (prod(cut.halo for cut in tiling.cuts) * cell_bytes)
    return max(min(round(pixels / prod(cut.extent for cut in tiling.cuts)), fitting, tiling.boxes_per_job), 1)


def _sides(problem: Problem, staging: Staging, tiling: Tiling) -> list[tuple[Problem, Staging, Tiling]]:
    axes = tuple(UNIT_AXIS._replace(size=axis.outputs, outputs=axis.outputs) for axis in problem.axes)
    cuts = Cuts(*(c._replace(stride=1, before=0, spacing=c.subgrids, cell_stride=1, window=1) for c in tiling.cuts))
    bands = [band._replace(channels=band.channels._replace(inputs=band.channels.outputs)) for band in tiling.bands]
    copies = staging.always_copy or problem.y.dtype != problem.operand_dtype
    return [
        (problem, staging, tiling),
        (
            replace(problem, x=problem.y, axes=axes, padding_value=(0,)),
            staging._replace(always_copy=copies, dense=False, segments=(0,), via=problem.operand_dtype),
            replace(tiling, cuts=cuts, bands=bands),
        ),
    ]


def staging_cycles(problem: Problem, staging: Staging, tiling: Tiling) -> float:
    """Bands that share channels each stage them."""
    cycles = tiling.boxes * len(tiling.bands) * tuning.BOX_CYCLES
    for side, side_staging, side_tiling in _sides(problem, staging, tiling):
        distinct = max(round(side.x.shape[4] / side_tiling.inputs_per_job), 1)
        cycles += stage_cycles(side, side_staging, side_tiling.cuts, distinct) * len(tiling.bands) / distinct
    return cycles


def plan_operands(
    problem: Problem, staging: Staging, tiling: Tiling, batch: int, width: int, tables: Tables
) -> Operands:
    """A core may read `width` channels from the start of any block."""

    def plan_operand(side: Problem, staging: Staging, tiling: Tiling) -> Operand:
        source = plan_source(side, staging, tiling, tables)
        z, y, x = (pitch * cut.cell_stride for pitch, cut in zip(source.copy[1:4], tiling.cuts, strict=True))
        return Operand(
            cuts=tiling.cuts,
            stage=stage_routine(side, staging),
            source=source,
            z_pitch=z,
            y_pitch=y,
            x_pitch=VECTOR_BYTES if staging.planar else x,
            boxes=tables.scratch(batch * size_of(Box)),
            table=tables.scratch(table_entries(staging.planar, tiling) * WORD),
            copies=tables.scratch(batch * source.copy.image + width * staging.dtype.itemsize if source.gather else 0),
        )

    x, dy = (plan_operand(*side) for side in _sides(problem, staging, tiling))
    return Operands(x, dy, batch)


@helper
def copy_of(operand: Operand, context: Context, index: int) -> int:
    return context.scratch + operand.copies + index * operand.source.copy.image


@helper
def box_of(operand: Operand, context: Context, index: int) -> Box:
    return item(Box, context.scratch + operand.boxes, index)


@helper
def stage_batch(operands: Operands, context: Context, first: int, stop: int, band: Band) -> int:
    """Stage a batch from box `first` on, and count its boxes: those without outputs are left out."""
    count, channels = 0, band.channels
    for number in range(first, min(first + operands.batch, stop)):
        for side in range(2):
            operand = operands.dy if side else operands.x
            box = item(Box, context.scratch + operand.boxes, count)
            if not find_box(operand.cuts, number, box):
                break
            box.sources = context.scratch + operand.table
            start, length = (
                (channels.first_output, channels.outputs) if side else (channels.first_input, channels.inputs)
            )
            operand.stage(operand.source, context, box, start, length, copy_of(operand, context, count))
            count += side
    return count
