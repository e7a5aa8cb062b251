"""For a batch of patches at a time: transform the inputs, then for each block multiply and transform the outputs."""

from collections.abc import Sequence
from itertools import accumulate
from math import prod
from typing import NamedTuple

import numpy as np

from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels.forward import Compute, Core, plan_forward
from convjit.backend.cpu.kernels.winograd.algebra import make_scheme
from convjit.backend.cpu.kernels.winograd.design import cost, design_for, is_resident, least_tiles, tile_patches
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
from convjit.backend.cpu.microkernels.epilogue import (
    Ending,
    EndTypes,
    Finishing,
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
from convjit.backend.cpu.runtime.machine import skewed
from convjit.backend.cpu.runtime.memory import List, Tables, get, stack_bytes
from convjit.backend.cpu.runtime.records import WORD, item, record, size_of
from convjit.backend.cpu.runtime.schedule import Context
from convjit.backend.cpu.simd.sequence import put_sequence
from convjit.backend.cpu.tiling.blocks import Band, Block, blocks_in_groups
from convjit.backend.cpu.tiling.boxes import Box, Cuts, Entries
from convjit.backend.cpu.tiling.jobs import Tiling
from convjit.backend.cpu.transfer.stage import Staging
from convjit.backend.cpu.tuning import L1_ROOM, L2_ROOM
from convjit.counts import ceil_div, round_up
from convjit.problem import Problem
from convjit.problem.activations import activation_name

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


def plan(size: int, problem: Problem) -> Pass:
    dtype, tables, cycles = problem.sum_dtype, Tables(), cost(size, problem)
    tile, staging, checks, finishes = design_for(size, problem)
    scheme, blocks = make_scheme(problem, size), blocks_in_groups(problem, tile.width)
    packing, packed = plan_weights(problem, scheme, blocks, tile, tables)
    input_bytes, row_bytes = problem.group_inputs * tile.dot.staged.itemsize, tile.width * dtype.itemsize
    input_pitch, product_pitch = skewed(scheme.slots * input_bytes), skewed(len(scheme.depths) * row_bytes)
    # Weights that stay in the cache need no reuse, so the batch can be small enough to stay nearer still.
    resident = is_resident(problem, packing.nbytes)
    room = L1_ROOM if resident else L2_ROOM
    tiles = room // (tile.rows * (input_pitch + product_pitch))
    least = least_tiles(problem, packing.nbytes, tile.rows * input_pitch)
    batch = tile.rows * int(np.clip(tiles, least, tuning.MOST_TILES_PER_BATCH))
    outputs, tiling = prod(scheme.patch), tile_patches(problem, tile, staging, scheme.patch, blocks, resident, cycles)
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
