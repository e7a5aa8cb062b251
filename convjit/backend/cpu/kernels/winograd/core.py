"""For a batch of patches at a time: transform the inputs, then for each block multiply and transform the outputs."""

from collections.abc import Callable
from itertools import accumulate
from math import prod
from typing import NamedTuple

import numpy as np

from convjit.backend.cpu.kernels import direct
from convjit.backend.cpu.kernels.forward import Core, plan_forward
from convjit.backend.cpu.kernels.winograd.algebra import make_scheme, patch_of, split_axes
from convjit.backend.cpu.kernels.winograd.repair import plan_repair
from convjit.backend.cpu.kernels.winograd.transforms import PATCH_BYTES, Patch, input_routine, output_routine
from convjit.backend.cpu.kernels.winograd.weights import PackedBlocks, plan_weights
from convjit.backend.cpu.microkernels.product import Run, Tile, plan_panels, product_routine
from convjit.backend.cpu.runtime.jit import helper, routine
from convjit.backend.cpu.runtime.machine import L1_BYTES, L2_BYTES, lanes, skewed
from convjit.backend.cpu.runtime.memory import WORD, List, Tables, call, get, item, record
from convjit.backend.cpu.runtime.schedule import Program, shared_memory
from convjit.backend.cpu.simd.sequence import put_sequence
from convjit.backend.cpu.tiling.blocks import Band, Block, blocks_in_groups
from convjit.backend.cpu.tiling.boxes import Box, Cut, Cuts, Entries
from convjit.backend.cpu.transfer.pack import packing_cycles
from convjit.counts import ceil_div, round_up
from convjit.problem import Problem
from convjit.problem.dtypes import is_float

_LEAST_INPUTS = 16
_MOST_PATCH_BYTES = 256 << 10


class _Piece(NamedTuple):
    transform: int
    entry: int
    slots: int


class _Winograd(NamedTuple):
    cuts: Cuts  # whose units are the patch
    steps: Entries
    pieces: List
    multiply: int
    panels: List
    transform_outputs: int
    repair: Core
    rows: int
    batch: int
    item_size: int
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
    discard: int


def declines(size: int, problem: Problem) -> str | None:
    if reason := direct.declines(problem):
        return reason
    if problem.precision == "highest" or (size > 2 and problem.precision != "fast"):
        return f"precision={problem.precision!r} rules it out"
    if not is_float(problem.sum_dtype) or not is_float(problem.x.dtype):
        return "integers are summed exactly"
    if problem.group_inputs < _LEAST_INPUTS:
        return f"a group has fewer than {_LEAST_INPUTS} input channels"
    if size > 2 and problem.sum_dtype.itemsize > 4:
        return "float64 keeps its accuracy at every precision"
    if _slots(problem, patch_of(problem, size)) * problem.group_inputs * problem.sum_dtype.itemsize > _MOST_PATCH_BYTES:
        return "a batch of transformed patches would be far larger than the cache"
    return "no two windows share a pixel" if prod(patch_of(problem, size)) == 1 else None


def _slots(problem: Problem, patch: tuple[int, ...]) -> int:
    along = zip(patch, split_axes(problem, patch), strict=True)
    return prod(sum(outputs + taps - 1 for _, taps in pieces) for outputs, pieces in along)


def cost(size: int, problem: Problem) -> float:
    tile, patch = Tile.for_outputs(problem.sum_dtype, problem.group_outputs), patch_of(problem, size)
    along = list(zip(patch, split_axes(problem, patch), strict=True))
    slots = _slots(problem, patch)
    points = prod(outputs + max(taps for _, taps in pieces) - 1 for outputs, pieces in along)
    inputs, width = problem.group_inputs, lanes(problem.sum_dtype)
    transforms = slots * ceil_div(inputs, width) + 1.5 * points * round_up(problem.group_outputs, tile.width) / width
    per_patch = problem.groups * (tile.cycles(problem.group_outputs) * slots * inputs + transforms * (1 + size / 4))
    cuts = map(Cut.along, problem.axes, patch)
    patches = round_up(problem.batch * prod(cut.phases * cut.units for cut in cuts), tile.rows)
    edges = problem.pixels * direct.edge_cycles(problem, tile)
    return patches * per_patch + edges + packing_cycles(problem, slots + problem.taps / 2)


def plan(size: int, problem: Problem) -> Program:
    dtype, tables, cycles = problem.sum_dtype, Tables(), cost(size, problem)
    tile, scheme = Tile.for_outputs(dtype, problem.group_outputs), make_scheme(problem, size)
    blocks, staging = blocks_in_groups(problem, tile.width), direct.staging_for(problem)
    packing, packed = plan_weights(problem, scheme, blocks, tile.width, tables)
    input_bytes, row_bytes = problem.group_inputs * dtype.itemsize, tile.width * dtype.itemsize
    input_pitch, product_pitch = skewed(scheme.slots * input_bytes), skewed(len(scheme.depths) * row_bytes)
    # Weights that stay in the cache need no reuse, so the batch can be small enough to stay nearer still.
    resident = packing.nbytes / problem.groups <= L2_BYTES
    room = L1_BYTES if resident else L2_BYTES
    batch = tile.rows * int(np.clip(room // (tile.rows * (input_pitch + product_pitch)), 1 if resident else 8, 12))
    outputs = prod(scheme.patch)
    most, least = 24 * tile.rows, tile.rows * (3 if resident else 8)
    cuts = list(map(Cut.along, problem.axes, scheme.patch))
    tiling = direct.tile_pixels(problem, staging, blocks, cuts, most * outputs, least * outputs, cycles)
    patches = tiling.pixels_per_job // outputs
    if not resident:  # a few patches left over must not cost another pass over the weights
        batch = round_up(ceil_div(patches, ceil_div(patches, batch)), tile.rows)

    _, y, x = tiling.cuts
    entry_steps = y.halo * x.halo * WORD, x.halo * WORD, WORD
    pieces = [
        _Piece(
            input_routine(dtype, scheme.patch, piece.taps, x.cell_stride),
            int(np.dot(piece.first, entry_steps)),
            tables.list([slot * input_bytes for slot in piece.slots]).address,
        )
        for piece in scheme.pieces
    ]
    sums = [
        (point * row_bytes, [Run(0, (stop - depth) * problem.group_inputs, depth * problem.group_inputs)])
        for point, (depth, stop) in enumerate(zip(scheme.depths, accumulate(scheme.depths), strict=True))
    ]
    data = _Winograd(
        cuts=tiling.cuts,
        steps=Entries.of(tiling.cuts),
        pieces=tables.list(pieces),
        multiply=product_routine(tile, False),
        panels=plan_panels(tile, sums, tables),
        transform_outputs=output_routine(dtype, scheme.patch, scheme.longest, tile.vectors),
        repair=Core(*plan_repair(problem, staging, tiling, tile, blocks, tables)),
        rows=tile.rows,
        batch=batch,
        item_size=dtype.itemsize,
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
        discard=tables.scratch((tiling.outputs_per_job + tile.width) * dtype.itemsize),
    )
    core = Core(_core_routine(), tables.add(data))
    return plan_forward(problem, staging, tiling, core, packing, tables, cycles, tile.width - blocks[0].outputs)


@helper
def _list_patches(plan: _Winograd, patches: int, boxes: int, count: int) -> int:
    total = 0
    for number in range(count):
        box = item(Box, boxes, number)
        z = y = x = 0
        while z < box.z.length:
            patch = item(Patch, patches, total)
            patch.entry = box.sources + z * plan.steps.z + y * plan.steps.y + x * plan.steps.x
            patch.target = box.target + z * box.steps.z + y * box.steps.y + x * box.steps.x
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
    for flag in range(packed.flags):
        masked |= get(block, flag)
    return masked


@routine
def _core_routine() -> Callable[..., int]:
    def winograd(at: int, run: int, scratch: int, boxes: int, count: int, band_at: int) -> int:
        plan, band, steps = record(_Winograd, at), record(Band, band_at), record(Box, boxes).steps
        total = _list_patches(plan, scratch + plan.patches, boxes, count)
        inputs, products, size = scratch + plan.inputs, scratch + plan.products, plan.item_size
        weights, poisoned = shared_memory(run) + plan.packed.start, 0
        put_sequence(scratch + plan.entry_list, plan.batch, scratch + plan.input_list, WORD)
        put_sequence(scratch + plan.product_list, plan.batch, products, plan.product_pitch)
        for first in range(0, total, plan.batch):
            patches, length = scratch + plan.patches + first * PATCH_BYTES, min(plan.batch, total - first)
            put_sequence(scratch + plan.input_list, length, inputs, plan.input_pitch)
            put_sequence(scratch + plan.input_list + length * WORD, plan.batch - length, inputs, 0)
            transformed = -1
            for number in range(band.first_block, band.stop_block):
                block, packed = item(Block, plan.blocks, number), weights + number * plan.packed.block_bytes
                if _is_masked(plan.packed, packed):
                    continue
                for index in range(plan.pieces.length if block.first_input != transformed else 0):
                    piece = item(_Piece, plan.pieces.address, index)
                    call(
                        piece.transform, patches, length, piece.entry, plan.steps.z, plan.steps.y,
                        (block.first_input - band.channels.first_input) * size, block.inputs * size,
                        inputs, plan.input_pitch, piece.slots,
                    )  # fmt: skip
                transformed = block.first_input
                call(
                    plan.multiply, plan.panels.address, plan.panels.length, scratch + plan.entry_list,
                    scratch + plan.product_list, length, packed + plan.packed.flag_bytes, 0, 0, 0,
                )  # fmt: skip
                poisoned |= call(
                    plan.transform_outputs, patches, length, products, plan.product_pitch,
                    (block.first_output - band.channels.first_output) * size, scratch + plan.discard,
                    steps.z, steps.y, steps.x,
                )  # fmt: skip
        for number in range(band.first_block, band.stop_block):
            masked = _is_masked(plan.packed, weights + number * plan.packed.block_bytes)
            if masked | poisoned:
                call(plan.repair.routine, plan.repair.data, run, scratch, boxes, count, band_at, number, masked)
        return 0

    return winograd
