"""Direct sums for what Winograd cannot give: blocks with masked taps, and outputs that it made non-finite.

Both are rare, so the block's plain weights are packed here, when they are needed. Finite outputs keep their bits.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from convjit.backend.cpu.kernels.direct import Direct, list_pixels, plan_direct
from convjit.backend.cpu.microkernels.product import Tile
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.machine import VECTOR_BYTES, lanes
from convjit.backend.cpu.runtime.memory import WORD, Tables, call, clear, get, item, record
from convjit.backend.cpu.simd import Value, load, loop, select, store, unrolled, when
from convjit.backend.cpu.simd.sequence import put_sequence
from convjit.backend.cpu.tiling.blocks import Band, Block
from convjit.backend.cpu.tiling.jobs import Tiling
from convjit.backend.cpu.transfer.pack import Format, Transfer, block_offset, plan_block, transfer
from convjit.backend.cpu.transfer.stage import Staging
from convjit.problem import Problem


class _Repair(NamedTuple):
    direct: Direct
    copy: Transfer
    raw_offsets: int
    row_bytes: int
    weights: int  # these three are scratch
    sums: int
    sum_list: int


def plan_repair(
    problem: Problem, staging: Staging, tiling: Tiling, tile: Tile, blocks: Sequence[Block], tables: Tables
) -> tuple[int, int]:
    """The routine, and its data."""
    assert problem.w is not None
    layout, pixels = Format.of(problem, tile.width), tiling.pixels_per_job + tile.rows
    data = _Repair(
        direct=plan_direct(problem, staging, tiling, tile, blocks, tables),
        copy=plan_block(problem, blocks[0], layout, problem.group_inputs, tables),
        raw_offsets=tables.list([block_offset(problem.w, block) for block in blocks]).address,
        row_bytes=tile.vectors * VECTOR_BYTES,
        weights=tables.scratch(layout.nbytes),
        sums=tables.scratch(pixels * tile.vectors * VECTOR_BYTES),
        sum_list=tables.scratch(pixels * WORD),
    )
    return _repair_routine(problem.sum_dtype), tables.add(data)


@routine
def _repair_routine(dtype: np.dtype) -> Callable[..., int]:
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

    def repair(at: int, run: int, scratch: int, boxes: int, count: int, band: int, number: int, masked: int) -> int:
        plan, channels = record(_Repair, at), record(Band, band).channels
        direct, weights, sum_list = plan.direct, scratch + plan.weights, scratch + plan.sum_list
        block, pixels = item(Block, direct.blocks, number), list_pixels(direct, scratch, boxes, count)
        if block.outputs * size < plan.row_bytes:
            clear(weights, direct.block_bytes)
        transfer(plan.copy, run, get(plan.raw_offsets, number), weights)
        put_sequence(sum_list, pixels + direct.rows, scratch + plan.sums, plan.row_bytes)
        call(
            direct.multiply, direct.panels.address, direct.panels.length, scratch + direct.entries, sum_list, pixels,
            weights, (block.first_input - channels.first_input) * size, 0, 0,
        )  # fmt: skip
        for pixel in range(pixels):
            target = get(scratch + direct.targets, pixel) + (block.first_output - channels.first_output) * size
            merge(target, get(sum_list, pixel), block.outputs, masked)
        return 0

    return repair
