"""For a batch of patches at a time: transform the inputs, then for each block multiply and transform the outputs."""

from collections.abc import Sequence
from itertools import accumulate
from math import prod
from typing import NamedTuple

import numpy as np

from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels import direct
from convjit.backend.cpu.kernels.forward import Compute, Core, forward_cycles, plan_forward
from convjit.backend.cpu.kernels.winograd.algebra import make_scheme, patch_of, split_axes
from convjit.backend.cpu.kernels.winograd.repair import Repair, RepairBlock, plan_repair, repair_routine
from convjit.backend.cpu.kernels.winograd.signs import RaiseToFloors, floor_routine
from convjit.backend.cpu.kernels.winograd.transforms import (
    PATCH_BYTES,
    Patch,
    TransformInputs,
    TransformOutputs,
    input_routine,
    output_routine,
)
from convjit.backend.cpu.kernels.winograd.weights import PackedBlocks, plan_weights
from convjit.backend.cpu.microkernels.dots import Dot
from convjit.backend.cpu.microkernels.epilogue import (
    Ending,
    EndTypes,
    Finishing,
    can_finish,
    left_to_finish,
    set_ending,
)
from convjit.backend.cpu.microkernels.product import (
    InputRun,
    Multiply,
    ProductTile,
    plan_panels,
    product_routine,
)
from convjit.backend.cpu.runtime.jit import helper, routine
from convjit.backend.cpu.runtime.link import Pass
from convjit.backend.cpu.runtime.machine import lanes, skewed
from convjit.backend.cpu.runtime.memory import List, Tables, get, stack_bytes
from convjit.backend.cpu.runtime.records import WORD, item, record, size_of
from convjit.backend.cpu.runtime.schedule import Context
from convjit.backend.cpu.simd.sequence import put_sequence
from convjit.backend.cpu.tiling.blocks import Band, Block, blocks_in_groups
from convjit.backend.cpu.tiling.boxes import Box, Cut, Cuts, Entries
from convjit.backend.cpu.tiling.jobs import Tiling
from convjit.backend.cpu.transfer.pack import packing_cycles
from convjit.backend.cpu.transfer.stage import Staging
from convjit.backend.cpu.tuning import L1_ROOM, L2_ROOM
from convjit.counts import ceil_div, round_up
from convjit.problem import Problem
from convjit.problem.activations import activation_name
from convjit.problem.dtypes import is_bfloat16, is_float

_STREAMED = tuning.STREAMED_TILES_PER_BATCH
_TRANSFORM_CHAIN = 12  # the transforms round about as much as a chain of this many additions


class _InputTransform(NamedTuple):
    transform: TransformInputs
    entry: int
    slots: int


class _Checks(NamedTuple):
    """What keeps the promises about NaN, masks and signs."""

    repair_block: RepairBlock
    repair: Repair
    raise_to_floors: RaiseToFloors


class _Design(NamedTuple):
    tile: ProductTile
    staging: Staging
    checks: bool
    finishes: bool


class _Winograd(NamedTuple):
    cuts: Cuts  # whose units are the patch
    entry_pitches: Entries
    pieces: List
    multiply: Multiply
    panels: List
    ending: Ending
    transform_outputs: TransformOutputs
    finishing: Finishing
    checks: int  # or 0
    rows: int
    batch: int
    cell_size: int
    blocks: int
    packed: PackedBlocks
    input_pitch: int
    product_pitch: int
    patches: int  # the rest are scratch
    inputs: int
    products: int
    input_list: int
    entry_list: int
    product_list: int


def declines(size: int, problem: Problem) -> str | None:
    if reason := direct.declines(problem):
        return reason
    if problem.precision == "highest" or (size > 2 and problem.precision != "fast"):
        return f"precision={problem.precision!r} rules it out"
    if not is_float(problem.sum_dtype) or not is_float(problem.x.dtype):
        return "integers are summed exactly"
    if problem.group_inputs < tuning.LEAST_WINOGRAD_INPUTS:
        return f"a group has fewer than {tuning.LEAST_WINOGRAD_INPUTS} input channels"
    if size > 2 and problem.sum_dtype.itemsize > 4:
        return "float64 keeps its accuracy at every precision"
    if (
        _slots(problem, patch_of(problem, size)) * problem.group_inputs * problem.sum_dtype.itemsize
        > tuning.MOST_PATCH_BYTES
    ):
        return "a batch of transformed patches would be far larger than the cache"
    return "no two windows share a pixel" if prod(patch_of(problem, size)) == 1 else None


def _slots(problem: Problem, patch: tuple[int, ...]) -> int:
    along = zip(patch, split_axes(problem, patch), strict=True)
    return prod(sum(outputs + taps - 1 for _, taps in pieces) for outputs, pieces in along)


def _design(size: int, problem: Problem) -> _Design:
    """bfloat16 under "fast" goes unchecked, so it needs no float32 copy of the input or of the result."""
    dot, staging = Dot.plain(problem.sum_dtype), direct.staging_for(problem)
    checks = problem.precision != "fast" or not is_bfloat16(problem.x.dtype)
    if not checks:
        staging = staging._replace(dtype=problem.x.dtype)
        # Larger patches would magnify the rounding of the factors beyond the error bound.
        if size == 2 and problem.group_inputs % Dot.of(problem).bundle == 0:
            dot = Dot.of(problem)
    finishes = not checks and can_finish(problem, converts=True)
    return _Design(ProductTile.for_outputs(dot, problem.group_outputs), staging, checks, finishes)


def cost(size: int, problem: Problem) -> float:
    (tile, staging, _, finishes), patch = _design(size, problem), patch_of(problem, size)
    along = list(zip(patch, split_axes(problem, patch), strict=True))
    slots = _slots(problem, patch)
    points = prod(outputs + max(taps for _, taps in pieces) - 1 for outputs, pieces in along)
    inputs, width = problem.group_inputs, lanes(problem.sum_dtype)
    output_vectors = points * round_up(problem.group_outputs, tile.width) / width
    per_input = tuning.INPUT_TRANSFORM_CYCLES if tile.dot.bundle == 1 else tuning.BFLOAT16_TRANSFORM_CYCLES
    transforms = slots * ceil_div(inputs, width) * per_input
    transforms = (transforms + output_vectors * tuning.OUTPUT_TRANSFORM_CYCLES) * (2 + size / 2) / 3
    products = tile.cycles(problem.group_outputs) * slots * inputs / tile.dot.bundle * tuning.WINOGRAD_PRODUCT_CYCLES
    blocks = blocks_in_groups(problem, tile.width)
    nbytes = slots * inputs * len(blocks) * tile.width * tile.dot.packed.itemsize
    tiling = _tiling(problem, tile, staging, patch, blocks, _is_resident(problem, nbytes), 0)
    patches = round_up(problem.batch * prod(cut.subgrids * cut.units for cut in tiling.cuts), tile.rows)
    streamed = (
        0 if _is_resident(problem, nbytes) else patches * nbytes * tuning.STREAMED_WEIGHT_CYCLES / _STREAMED / tile.rows
    )
    waiting = max(nbytes - tuning.CACHED_WEIGHT_BYTES, 0) * max(1 - patches / tuning.PATCHES_THAT_HIDE_WEIGHTS, 0)
    transforming = nbytes * tuning.TRANSFORMED_WEIGHT_CYCLES + max(nbytes - L2_ROOM, 0) * tuning.SPILLED_WEIGHT_CYCLES
    patch_bytes = slots * inputs * tile.dot.staged.itemsize
    batch_bytes = patch_bytes * min(patches, tile.rows * (1 if _is_resident(problem, nbytes) else _STREAMED))
    transforms += patch_bytes * max(1 - L2_ROOM / batch_bytes, 0) * tuning.SPILLED_PATCH_CYCLES
    return (
        patches * problem.groups * (products + transforms + tuning.PATCH_CYCLES)
        + streamed
        + waiting * tuning.AWAITED_WEIGHT_CYCLES
        + (not problem.reuses_weights) * transforming
        + forward_cycles(problem, staging, tiling, tile.width - blocks[0].outputs, finishes)
        + packing_cycles(problem, slots, len(blocks) * tile.width, tile.dot.packed)
    )


def _is_resident(problem: Problem, packed_bytes: int) -> bool:
    return packed_bytes / problem.groups <= L2_ROOM


def _tiling(
    problem: Problem,
    tile: ProductTile,
    staging: Staging,
    patch: Sequence[int],
    blocks: Sequence[Block],
    resident: bool,
    cycles: float,
) -> Tiling:
    most, least = tuning.WINOGRAD_TILES_PER_JOB, tuning.RESIDENT_TILES_PER_JOB if resident else _STREAMED
    cuts, pixels = list(map(Cut.along, problem.axes, patch)), tile.rows * prod(patch)
    return direct.tile_pixels(problem, staging, blocks, cuts, most * pixels, least * pixels, cycles)


def plan(size: int, problem: Problem) -> Pass:
    dtype, tables, cycles = problem.sum_dtype, Tables(), cost(size, problem)
    tile, staging, checks, finishes = _design(size, problem)
    scheme, blocks = make_scheme(problem, size), blocks_in_groups(problem, tile.width)
    packing, packed = plan_weights(problem, scheme, blocks, tile, tables)
    input_bytes, row_bytes = problem.group_inputs * tile.dot.staged.itemsize, tile.width * dtype.itemsize
    input_pitch, product_pitch = skewed(scheme.slots * input_bytes), skewed(len(scheme.depths) * row_bytes)
    # Weights that stay in the cache need no reuse, so the batch can be small enough to stay nearer still.
    resident = _is_resident(problem, packing.nbytes)
    room = L1_ROOM if resident else L2_ROOM
    tiles = room // (tile.rows * (input_pitch + product_pitch))
    batch = tile.rows * int(np.clip(tiles, 1 if resident else _STREAMED, tuning.MOST_TILES_PER_BATCH))
    outputs, tiling = prod(scheme.patch), _tiling(problem, tile, staging, scheme.patch, blocks, resident, cycles)
    patches = tiling.pixels_per_job // outputs
    if not resident:  # a few patches left over must not cost another pass over the weights
        batch = round_up(ceil_div(patches, ceil_div(patches, batch)), tile.rows)

    _, y, x = tiling.cuts
    entry_strides = y.halo * x.halo * WORD, x.halo * WORD, WORD
    pieces = [
        _InputTransform(
            input_routine(tile.dot, staging.dtype, scheme.patch, piece.taps, x.cell_stride),
            int(np.dot(piece.first, entry_strides)),
            tables.list([slot * input_bytes for slot in piece.slots]).address,
        )
        for piece in scheme.pieces
    ]
    sums = [
        (point * row_bytes, [InputRun(0, (stop - depth) * problem.group_inputs, depth * problem.group_inputs)])
        for point, (depth, stop) in enumerate(zip(scheme.depths, accumulate(scheme.depths), strict=True))
    ]
    epilogue = (EndTypes.of(problem, True), activation_name(problem.activation)) if finishes else (None, None)
    data = _Winograd(
        cuts=tiling.cuts,
        entry_pitches=Entries.of(tiling.cuts),
        pieces=tables.list(pieces),
        multiply=product_routine(tile, False, None),
        panels=plan_panels(tile, sums, tables, _TRANSFORM_CHAIN),
        ending=Ending(tables.scratch(tile.partial_bytes(batch))),
        transform_outputs=output_routine(tile.dot, scheme.patch, scheme.longest, tile.vectors, *epilogue),
        finishing=Finishing.of(problem, finishes, tile.width, tables),
        checks=tables.add(_plan_checks(problem, staging, tiling, tile, blocks, tables)) if checks else 0,
        rows=tile.rows,
        batch=batch,
        cell_size=staging.dtype.itemsize,
        blocks=tables.list(blocks).address,
        packed=packed,
        input_pitch=input_pitch,
        product_pitch=product_pitch,
        patches=tables.scratch(patches * PATCH_BYTES),
        inputs=tables.scratch(batch * input_pitch),
        products=tables.scratch(batch * product_pitch),
        input_list=tables.scratch(batch * WORD),
        entry_list=tables.scratch(batch * WORD),
        product_list=tables.scratch(batch * WORD),
    )
    core = Core(_core_routine(), tables.add(data))
    if finishes:
        return plan_forward(left_to_finish(problem), staging, tiling, core, packing, tables, cycles)
    return plan_forward(problem, staging, tiling, core, packing, tables, cycles, tile.width - blocks[0].outputs)


def _plan_checks(
    problem: Problem, staging: Staging, tiling: Tiling, tile: ProductTile, blocks: Sequence[Block], tables: Tables
) -> _Checks:
    repair = plan_repair(problem, staging, tiling, tile, blocks, tables)
    return _Checks(repair_routine(tile.dtype), repair, floor_routine(tile.dtype, tile.vectors))


@helper
def _list_patches(plan: _Winograd, patches: int, boxes: int, count: int) -> int:
    total = 0
    for number in range(count):
        box = item(Box, boxes, number)
        z = y = x = 0
        while z < box.z.length:
            patch = item(Patch, patches, total)
            patch.entry = box.sources + z * plan.entry_pitches.z + y * plan.entry_pitches.y + x * plan.entry_pitches.x
            patch.target = box.target + z * box.strides.z + y * box.strides.y + x * box.strides.x
            patch.depth, patch.rows, patch.columns = box.z.length - z, box.y.length - y, box.x.length - x
            total, x = total + 1, x + plan.cuts.x.unit
            if x >= box.x.length:
                x, y = 0, y + plan.cuts.y.unit
                if y >= box.y.length:
                    y, z = 0, z + plan.cuts.z.unit
    return total


@helper
def _is_masked(packed: PackedBlocks, block: int) -> int:
    masked = 0
    for flag in range(packed.floors.chunks):
        masked |= get(block, flag)
    return masked


@routine
def _core_routine() -> Compute:
    new_ending = stack_bytes(size_of(Ending))

    def winograd(plan: _Winograd, context: Context, boxes: int, count: int, band: Band) -> None:
        scratch = context.scratch
        total = _list_patches(plan, scratch + plan.patches, boxes, count)
        inputs, products, size = scratch + plan.inputs, scratch + plan.products, plan.cell_size
        weights, poisoned, ending = context.shared + plan.packed.start, 0, record(Ending, new_ending())
        put_sequence(scratch + plan.entry_list, plan.batch, scratch + plan.input_list, WORD)
        put_sequence(scratch + plan.product_list, plan.batch, products, plan.product_pitch)
        for first in range(0, total, plan.batch):
            patches, length = scratch + plan.patches + first * PATCH_BYTES, min(plan.batch, total - first)
            put_sequence(scratch + plan.input_list, length, inputs, plan.input_pitch)
            put_sequence(scratch + plan.input_list + length * WORD, plan.batch - length, inputs, 0)
            transformed, written = -1, band.channels.first_output
            for number in range(band.first_block, band.stop_block):
                block, packed = item(Block, plan.blocks, number), weights + number * plan.packed.block_bytes
                if plan.checks and _is_masked(plan.packed, packed):
                    continue
                for index in range(plan.pieces.length if block.first_input != transformed else 0):
                    piece = item(_InputTransform, plan.pieces.address, index)
                    piece.transform(
                        patches, length, piece.entry, plan.entry_pitches.z, plan.entry_pitches.y,
                        (block.first_input - band.channels.first_input) * size, block.inputs * size,
                        inputs, plan.input_pitch, piece.slots,
                    )  # fmt: skip
                transformed = block.first_input
                plan.multiply(
                    plan.panels, scratch + plan.entry_list,
                    scratch + plan.product_list, length, packed + plan.packed.header_bytes, 0, 0, 0,
                    plan.ending, scratch,
                )  # fmt: skip
                set_ending(ending, plan.finishing, context, block, written)
                written = block.first_output + block.outputs
                poisoned |= plan.transform_outputs(
                    patches, length, products, plan.product_pitch,
                    (block.first_output - band.channels.first_output) * plan.finishing.target_size, ending,
                    record(Box, boxes).strides,
                )  # fmt: skip
        checks = record(_Checks, plan.checks)
        for number in range(band.first_block, band.stop_block if plan.checks else 0):
            packed = weights + number * plan.packed.block_bytes
            masked = _is_masked(plan.packed, packed)
            if masked | poisoned:
                checks.repair_block(checks.repair, context, boxes, count, band, number, masked)
            checks.raise_to_floors(
                checks.repair.direct, plan.packed.floors, context, boxes, count, band, number, packed
            )

    return winograd
