"""Direct sums for what Winograd cannot give: blocks with masked taps, and outputs that it made non-finite.

Both are rare, so the block's plain weights are packed here, when they are needed. Finite outputs keep their bits.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from convjit.backend.cpu.kernels.direct import Direct, plan_direct
from convjit.backend.cpu.microkernels.product import ProductTile
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.machine import VECTOR_BYTES, lanes
from convjit.backend.cpu.runtime.memory import Tables, clear, get
from convjit.backend.cpu.runtime.records import WORD, item
from convjit.backend.cpu.runtime.schedule import Context
from convjit.backend.cpu.simd import Value, load, loop, select, store, unrolled, when
from convjit.backend.cpu.simd.sequence import put_sequence
from convjit.backend.cpu.tiling.blocks import Band, Block
from convjit.backend.cpu.tiling.jobs import Tiling
from convjit.backend.cpu.tiling.pixels import list_pixels
from convjit.backend.cpu.transfer.pack import Format, Transfer, block_offset, plan_block, transfer
from convjit.backend.cpu.transfer.stage import Staging
from convjit.problem import Problem


class Repair(NamedTuple):
    direct: Direct
    copy: Transfer
    raw_offsets: int
    row_bytes: int
    weights: int  # these three are scratch
    sums: int
    sum_list: int


class RepairBlock(Protocol):
    def __call__(
        self, plan: Repair, context: Context, boxes: int, count: int, band: Band, number: int, masked: int
    ) -> None: ...


def plan_repair(
    problem: Problem, staging: Staging, tiling: Tiling, tile: ProductTile, blocks: Sequence[Block], tables: Tables
) -> Repair:
    assert problem.w is not None
    layout, pixels = Format.of(problem, tile.width), tiling.pixels_per_job + tile.rows
    return Repair(
        direct=plan_direct(problem, staging, tiling, tile, blocks, tables),
        copy=plan_block(problem, blocks[0], layout, problem.group_inputs, tables),
        raw_offsets=tables.list([block_offset(problem.w, block) for block in blocks]).address,
        row_bytes=tile.vectors * VECTOR_BYTES,
        weights=tables.scratch(layout.nbytes),
        sums=tables.scratch(pixels * tile.vectors * VECTOR_BYTES),
        sum_list=tables.scratch(pixels * WORD),
    )


@routine
def repair_routine(dtype: np.dtype) -> RepairBlock:
    width, size = lanes(dtype), dtype.itemsize

    @unrolled
    def merge(target: Value, sums: Value, outputs: Value, replaces_all: Value) -> None:
        for lane in loop(0, outputs, width):
            address, count = target + lane * size, outputs - lane
            direct = load(sums + lane * size, dtype, width)
            with when(replaces_all > 0):
                store(address, direct, count)
            old = load(address, dtype, width, count)
            store(address, select((old - old).is_nan(), direct, old), count)

    def repair(plan: Repair, context: Context, boxes: int, count: int, band: Band, number: int, masked: int) -> None:
        scratch, channels = context.scratch, band.channels
        direct, weights, sum_list = plan.direct, scratch + plan.weights, scratch + plan.sum_list
        block, pixels = item(Block, direct.blocks, number), list_pixels(direct.pixels, scratch, boxes, count)
        if block.outputs * size < plan.row_bytes:
            clear(weights, direct.block_bytes)
        transfer(plan.copy, context, get(plan.raw_offsets, number), weights)
        put_sequence(sum_list, pixels + direct.pixels.tile_rows, scratch + plan.sums, plan.row_bytes)
        direct.multiply(
            direct.panels, scratch + direct.pixels.entries, sum_list, pixels,
            weights, (block.first_input - channels.first_input) * size, 0, 0, direct.ending, scratch,
        )  # fmt: skip
        for pixel in range(pixels):
            target = get(scratch + direct.pixels.targets, pixel) + (block.first_output - channels.first_output) * size
            merge(target, get(sum_list, pixel), block.outputs, masked)

    return repair
