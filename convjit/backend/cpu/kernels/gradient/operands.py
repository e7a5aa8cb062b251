"""Stages x and dy for a batch of boxes. dy is the input of a one-tap window, and is cut into the same boxes."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels.gradient.bundles import (
    BundleBox,
    Bundling,
    bundle_routine,
    bundling_cycles,
    plan_bundling,
)
from convjit.backend.cpu.kernels.gradient.division import Division
from convjit.backend.cpu.runtime.jit import helper
from convjit.backend.cpu.runtime.machine import VECTOR_BYTES
from convjit.backend.cpu.runtime.memory import Tables
from convjit.backend.cpu.runtime.records import NO_ROUTINE, WORD, item, record, size_of
from convjit.backend.cpu.runtime.schedule import Context, locate
from convjit.backend.cpu.tiling.blocks import Band
from convjit.backend.cpu.tiling.boxes import Box, Cut, Cuts, Strides, find_box
from convjit.backend.cpu.tiling.jobs import Tiling, fit_box
from convjit.backend.cpu.transfer.costs import stage_cycles
from convjit.backend.cpu.transfer.gather import Source
from convjit.backend.cpu.transfer.stage import Stage, Staging, plan_source, stage_routine, table_entries
from convjit.geometry import UNIT_AXIS
from convjit.problem import Problem


class Reading(NamedTuple):
    """How a core reads x and dy. It is lent an operand that needs no copy, if it `borrows` that."""

    staging: Staging
    borrows: tuple[bool, bool] = (False, False)
    bundles: bool = False


class Operand(NamedTuple):
    """After staging, a box's cells start at its `target`, and have the strides `cells`."""

    cuts: Cuts
    stage: Stage  # unless it is lent
    source: Source
    bundle: BundleBox  # for a dot product
    bundling: int
    cells: Strides
    z_pitch: int  # these three are the bytes from one output's first cell to the next's, or from a tile's step
    y_pitch: int
    x_pitch: int
    boxes: int  # these three are scratch
    table: int  # which is the last box's
    copies: int


class Operands(NamedTuple):
    x: Operand
    dy: Operand
    batch: int  # the boxes that are staged at once


class _Side(NamedTuple):
    """x or dy, as the input of a problem."""

    problem: Problem
    staging: Staging
    tiling: Tiling
    is_lent: bool


def fit_copies(cuts: Sequence[Cut], pixels: float, cell_bytes: int) -> Cuts:
    """Boxes of at most about `pixels` outputs, which are squarish if they have a halo of rows."""
    widest = pixels if cuts[1].window == 1 else max(pixels / tuning.GRADIENT_BOX_ROWS, tuning.GRADIENT_BOX_WIDTH)
    return fit_box(cuts, pixels, 2 * tuning.L2_ROOM / cell_bytes, widest)


def boxes_in_batch(tiling: Tiling, pixels: float, cell_bytes: int) -> int:
    fitting = 2 * tuning.L2_ROOM // (prod(cut.halo for cut in tiling.cuts) * cell_bytes)
    return max(min(round(pixels / prod(cut.extent for cut in tiling.cuts)), fitting, tiling.boxes_per_job), 1)


def _can_lend(problem: Problem, staging: Staging, cut: Cut) -> bool:
    """Whether x already lies as a copy would, but for gaps between its rows, or pixels."""
    x, size = problem.x, staging.dtype.itemsize
    if x.dtype != staging.dtype or staging.via not in (None, x.dtype) or any(axis.is_padded for axis in problem.axes):
        return False
    pixel_pitch = x.strides[3] * cut.spacing
    if staging.planar:
        return pixel_pitch == size and len(staging.segments) == 1
    if staging.dense:
        return x.strides[4] == size and pixel_pitch == x.shape[4] * size
    return x.strides[4] == size and pixel_pitch > 0 and pixel_pitch % tuning.CROWDED_PITCH > 0


def _sides(problem: Problem, reading: Reading, tiling: Tiling) -> list[_Side]:
    axes = tuple(UNIT_AXIS.over(axis.outputs) for axis in problem.axes)
    cuts = Cuts(*(c._replace(stride=1, before=0, spacing=c.subgrids, cell_stride=1, window=1) for c in tiling.cuts))
    bands = [band._replace(channels=band.channels._replace(inputs=band.channels.outputs)) for band in tiling.bands]
    copies = reading.staging.always_copy or problem.y.dtype != problem.operand_dtype
    dy = (
        replace(problem, x=problem.y, axes=axes, padding_value=(0,)),
        reading.staging._replace(always_copy=copies, dense=False, segments=(0,), via=problem.operand_dtype),
        replace(tiling, cuts=cuts, bands=bands),
    )
    sides = zip(((problem, reading.staging, tiling), dy), reading.borrows, strict=True)
    return [_Side(each, how, cut, borrows and _can_lend(each, how, cut.cuts.x)) for (each, how, cut), borrows in sides]


def staging_cycles(problem: Problem, reading: Reading, division: Division, tiling: Tiling) -> float:
    """Bands that share channels each stage them."""
    bands = len(division.first_inputs) * len(division.bands)
    cycles: float = tiling.boxes * bands * tuning.BOX_CYCLES
    for side in _sides(problem, reading, tiling):
        distinct = max(round(side.problem.x.shape[4] / side.tiling.inputs_per_job), 1)
        once = 0 if side.is_lent else stage_cycles(side.problem, side.staging, side.tiling.cuts, distinct)
        once += bundling_cycles(side.problem, side.tiling) if reading.bundles else 0
        cycles += once * bands / distinct
    return cycles


def plan_operands(
    problem: Problem, reading: Reading, division: Division, tiling: Tiling, batch: int, width: int, tables: Tables
) -> Operands:
    """In a copy, a core may read `width` channels from the start of any block."""

    def plan_operand(problem: Problem, staging: Staging, tiling: Tiling, is_lent: bool) -> Operand:
        source = plan_source(problem, staging._replace(always_copy=staging.always_copy and not is_lent), tiling, tables)
        if is_lent:
            z, y, x = (stride * cut.spacing for stride, cut in zip(source.strides[1:4], tiling.cuts, strict=True))
            source = source._replace(copy=Strides(0, z, y, x, source.strides.channel))
        bundling = plan_bundling(tiling, staging.dense, batch, width, tables) if reading.bundles else None
        cells = bundling.strides if bundling else source.copy
        z, y, x = (pitch * cut.cell_stride for pitch, cut in zip(cells[1:4], tiling.cuts, strict=True))
        return Operand(
            cuts=tiling.cuts,
            stage=NO_ROUTINE if is_lent else stage_routine(problem, staging),
            source=source,
            bundle=bundle_routine() if bundling else NO_ROUTINE,
            bundling=tables.add(bundling) if bundling else 0,
            cells=cells,
            z_pitch=z,
            y_pitch=y,
            x_pitch=VECTOR_BYTES if staging.planar else bundling.kept * cells.x if bundling else x,
            boxes=tables.scratch(batch * size_of(Box)),
            table=tables.scratch(table_entries(staging.planar, tiling) * WORD),
            copies=tables.scratch(batch * source.copy.image + width * staging.dtype.itemsize if source.gather else 0),
        )

    x, dy = (plan_operand(*side) for side in _sides(problem, reading, replace(tiling, bands=division.all_bands())))
    return Operands(x, dy, batch)


@helper
def box_of(operand: Operand, context: Context, index: int) -> Box:
    return item(Box, context.scratch + operand.boxes, index)


@helper
def side_of(operands: Operands, band: Band, is_dy: int) -> tuple[Operand, int, int]:
    """x or dy, with the first of the band's channels in it, and their number."""
    channels = band.channels
    if is_dy:
        return operands.dy, channels.first_output, channels.outputs
    return operands.x, channels.first_input, channels.inputs


@helper
def corner_of(source: Source, context: Context, box: Box, channel: int) -> int:
    """Where the first cell of a box lies in the caller's array, or would, if it is on the border."""
    strides = source.strides
    offset = box.z.position * strides.z + box.y.position * strides.y + box.x.position * strides.x
    return locate(context, source.start) + box.image * strides.image + offset + channel * strides.channel


@helper
def stage_batch(operands: Operands, context: Context, first: int, stop: int, band: Band) -> int:
    """Stage a batch from box `first` on, and count its boxes: those without outputs are left out."""
    count = 0
    for number in range(first, min(first + operands.batch, stop)):
        for is_dy in range(2):
            operand, channel, channels = side_of(operands, band, is_dy)
            box = box_of(operand, context, count)
            if not find_box(operand.cuts, number, box):
                break
            if operand.stage:
                box.sources = context.scratch + operand.table
                box.target = context.scratch + operand.copies + count * operand.source.copy.image
                operand.stage(operand.source, context, box, channel, channels, box.target)
            else:
                box.target = corner_of(operand.source, context, box, channel)
            if operand.bundle:
                bundling = record(Bundling, operand.bundling)
                bundles = context.scratch + bundling.start + count * bundling.strides.image
                operand.bundle(bundling, box, operand.source.copy, channels, bundles)
                box.target = bundles
            count += is_dy
    return count
