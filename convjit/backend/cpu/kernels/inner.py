"""The inner-product core: input channels in the lanes. It suits few outputs, which would leave a direct tile empty.

Weights whose inputs are adjacent need no packing, so it also suits a few pixels, as in a classifier's last layer.
"""

from math import prod
from typing import NamedTuple

import numpy as np

from convjit.backend import Kernel
from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels import dense, direct
from convjit.backend.cpu.kernels.forward import Compute, Core, forward_cycles, plan_forward
from convjit.backend.cpu.microkernels.dots import Dot
from convjit.backend.cpu.microkernels.inner import InnerTile, Matrix, MultiplyInner, inner_routine
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.link import Packing, Pass
from convjit.backend.cpu.runtime.machine import L1_BYTES, VECTOR_BYTES, lanes, pixel_pitch
from convjit.backend.cpu.runtime.memory import List, Tables, get
from convjit.backend.cpu.runtime.records import item
from convjit.backend.cpu.runtime.schedule import Context, Place, locate, place
from convjit.backend.cpu.tiling.blocks import Band, Block, blocks_in_groups
from convjit.backend.cpu.tiling.boxes import Cut, Cuts
from convjit.backend.cpu.tiling.jobs import Tiling, is_distant
from convjit.backend.cpu.tiling.pixels import PixelList, list_pixels
from convjit.backend.cpu.transfer.pack import (
    Dimension,
    Offsets,
    bias_bytes,
    block_offset,
    packing_of,
    plan_bias,
    plan_copy,
)
from convjit.backend.cpu.transfer.stage import Staging
from convjit.counts import ceil_div, round_up, starts
from convjit.problem import Problem, View
from convjit.problem.dtypes import is_float, longest_chain


class _Inner(NamedTuple):
    multiply: MultiplyInner
    matrix: Matrix
    pixels: PixelList
    packs: bool
    raw_weights: Place
    blocks: int
    block_offsets: int  # in the raw weights, or in shared memory
    input_size: int
    sum_size: int


class Products(NamedTuple):
    """A microkernel, and the weights that it reads: the caller's own, unless there is a `packing`."""

    multiply: MultiplyInner
    matrix: Matrix
    tile_pixels: int
    w: View
    packing: Packing | None = None


class _Design(NamedTuple):
    dot: Dot
    tile: InnerTile
    staging: Staging
    merged: int  # taps along x whose inputs make one run
    packs: bool
    blocks: list[Block]
    tiling: Tiling


def can_read_weights(problem: Problem) -> bool:
    w, dot = problem.w, Dot.simple(problem)
    is_rounded = dot.bundle > 1 or problem.operand_dtype == dot.packed
    return w is not None and w.dtype == dot.packed and is_rounded and w.strides[4] == w.dtype.itemsize


def weight_bytes(problem: Problem) -> int:
    return problem.taps * problem.group_inputs * problem.y.shape[4] * Dot.simple(problem).packed.itemsize


def declines(problem: Problem) -> str | None:
    if reason := direct.declines(problem):
        return reason
    if problem.sum_dtype.kind != "f" and Dot.simple(problem).bundle == 1:
        return "it adds up floats, and integers that a dot product takes as they are"
    too_many = not can_read_weights(problem) and weight_bytes(problem) > tuning.CACHED_WEIGHT_BYTES
    return "it would pack too many weights" if too_many else None


def _design(problem: Problem, cycles: float) -> _Design:
    dot = Dot.simple(problem)
    streams = problem.taps * problem.group_inputs * dot.packed.itemsize >= tuning.LEAST_STREAMED_SUM
    tile, staging = InnerTile.fastest(problem.pixels, problem.group_outputs, streams), direct.staging_for(problem, dot)
    merged, blocks = direct.merged_taps(problem, staging), blocks_in_groups(problem, tile.outputs)
    # Packing aligns the weights, which repays itself over many pixels.
    aligns = problem.pixels > tuning.MOST_UNPACKED_PIXELS and weight_bytes(problem) <= tuning.L2_ROOM
    packs = merged > 1 or aligns or not can_read_weights(problem)
    most, least = tuning.DIRECT_TILES_PER_JOB * tile.pixels, tuning.LEAST_DIRECT_TILES_PER_JOB * tile.pixels
    tiling = dense.tile_pixels(problem, staging, blocks, [*map(Cut.along, problem.axes)], most, least, cycles)
    return _Design(dot, tile, staging, merged, packs, blocks, tiling)


def cost(problem: Problem) -> float:
    is_wide = problem.group_outputs > tuning.MOST_INNER_GROUP_OUTPUTS and problem.pixels > tuning.MOST_UNPACKED_PIXELS
    return np.inf if is_wide else _cycles(problem)


def _cycles(problem: Problem) -> float:
    dot, tile, staging, merged, packs, blocks, tiling = _design(problem, 0)
    runs, vectors = problem.taps // merged, ceil_div(merged * problem.group_inputs, lanes(dot.staged))
    per_product = tuning.INNER_PRODUCT_CYCLES if dot.bundle == 1 else tuning.INNER_DOT_CYCLES
    per_run = vectors * tile.cycles * per_product + tile.pixels * tuning.INNER_RUN_CYCLES
    loads, run_bytes = tile.pixels + tile.outputs, merged * problem.group_inputs * dot.staged.itemsize
    if run_bytes % VECTOR_BYTES:
        per_run += loads * tuning.INNER_PART_CYCLES
    if loads * runs * run_bytes > tuning.L1_ROOM:
        per_run += loads * vectors * tuning.INNER_SPILLED_CYCLES
    if staging.reads_in_place(problem) and problem.x.strides[3] % VECTOR_BYTES:
        per_run += tile.pixels * vectors * tuning.INNER_STRADDLING_CYCLES
    if not packs and run_bytes % VECTOR_BYTES:
        per_run += tile.outputs * vectors * tuning.INNER_STRADDLING_CYCLES
    if tile.outputs * runs * run_bytes > L1_BYTES:
        per_run += loads * vectors * tuning.INNER_STREAMED_CYCLES
    if tile.outputs * runs * run_bytes > tuning.L2_ROOM // 2:
        per_run += loads * vectors * tuning.INNER_CROWDED_CYCLES
    per_tile = runs * per_run + tile.sums * tuning.INNER_SUM_CYCLES + tile.pixels * tuning.INNER_STORE_CYCLES
    nbytes = weight_bytes(problem)
    packing = nbytes * tuning.INNER_PACKED_BYTE_CYCLES
    packing += problem.taps * problem.y.shape[4] * tuning.INNER_PACKED_TAP_CYCLES
    # A tile takes its operands faster than they arrive from beyond the cache.
    pixels = min(prod(problem.x.shape[:4]), problem.pixels * problem.taps) if staging.reads_in_place(problem) else 0
    input_bytes = pixels * problem.x.shape[4] * problem.x.dtype.itemsize
    distant = sum(max(each - tuning.L2_ROOM, 0) for each in (nbytes, input_bytes))
    return (
        len(blocks) * ceil_div(problem.pixels, tile.pixels) * per_tile
        + forward_cycles(problem, staging, tiling, 0, False)
        + nbytes * tuning.INNER_WEIGHT_BYTE_CYCLES
        + distant * tuning.INNER_DISTANT_BYTE_CYCLES
        + (packs and not problem.reuses_weights) * packing
    )


def _pack(problem: Problem, w: View, dtype: np.dtype, merged: int, tables: Tables) -> tuple[View, Packing]:
    """By output, tap and input. Each run of inputs starts a vector."""
    (depth, rows, columns, groups, inputs, outputs), size = w.shape, dtype.itemsize
    run = round_up(merged * inputs * size, VECTOR_BYTES)
    row = columns // merged * run
    output = pixel_pitch(depth * rows * row)
    strides = rows * row, row, inputs * size if merged > 1 else run, outputs * output, size, output
    lengths = *w.shape[:5], min(outputs, tuning.INNER_PACKED_OUTPUTS)
    dimensions = [Dimension(lengths[axis], strides[axis], w.strides[axis]) for axis in (3, 5, 0, 1, 2, 4)]
    pieces = [Offsets(first * output, first * w.strides[5]) for first in starts(outputs, lengths[5])]
    steps = [*plan_bias(problem, tables), plan_copy(problem, w, dimensions, tables, bias_bytes(problem), dtype, pieces)]
    nbytes = bias_bytes(problem) + groups * outputs * output
    return w._replace(strides=strides), packing_of(problem, steps, nbytes, "inner", strides, dtype)


def _bytes_ahead(problem: Problem, staging: Staging, tile: InnerTile) -> int:
    pitch = problem.x.strides[3] * problem.axes[2].stride
    if not (pitch and is_distant(problem) and staging.reads_in_place(problem)):
        return 0
    return pitch * max(tuning.INNER_BYTES_AHEAD // abs(pitch), tile.pixels)


def plan(problem: Problem) -> Pass:
    assert problem.w is not None
    tables, cycles = Tables(), _cycles(problem)
    dot, tile, staging, merged, packs, blocks, tiling = _design(problem, cycles)
    w, packing = _pack(problem, problem.w, dot.packed, merged, tables) if packs else (problem.w, None)
    taps, inputs = list_taps(w, tiling.cuts, merged, tables), merged * problem.group_inputs
    chain = taps.length * ceil_div(inputs, lanes(dot.accumulator)) + lanes(dot.accumulator).bit_length()
    in_blocks = is_float(dot.accumulator) and chain > longest_chain(dot.accumulator)
    multiply = inner_routine(dot, problem.sum_dtype, tile, in_blocks)
    matrix = Matrix(taps, inputs, tile.outputs, w.strides[5], _bytes_ahead(problem, staging, tile))
    products = Products(multiply, matrix, tile.pixels, w, packing)
    return plan_products(problem, products, staging, blocks, tiling, tables, cycles)


def list_taps(w: View, cuts: Cuts, merged: int, tables: Tables) -> List:
    """A `Tap` for each run of `merged` taps along x."""
    taps = np.indices((*w.shape[:2], w.shape[2] // merged)).reshape(3, -1)
    return tables.list(np.c_[cuts.entry(*taps), np.dot(w.strides[:3], taps)])


def plan_products(
    problem: Problem,
    products: Products,
    staging: Staging,
    blocks: list[Block],
    tiling: Tiling,
    tables: Tables,
    cycles: float,
) -> Pass:
    """A pass that takes each block in turn over all the pixels of a job."""
    multiply, matrix, tile_pixels, w, packing = products
    start = bias_bytes(problem) if packing else 0
    data = _Inner(
        multiply=multiply,
        matrix=matrix,
        pixels=PixelList.of(tiling, tile_pixels, tables),
        packs=packing is not None,
        raw_weights=place(w),
        blocks=tables.list(blocks).address,
        block_offsets=tables.list([start + block_offset(w, block) for block in blocks]).address,
        input_size=staging.dtype.itemsize,
        sum_size=problem.sum_dtype.itemsize,
    )
    packing = packing or packing_of(problem, plan_bias(problem, tables), bias_bytes(problem))
    return plan_forward(problem, staging, tiling, Core(_core_routine(), tables.add(data)), packing, tables, cycles)


@routine
def _core_routine() -> Compute:
    def inner(plan: _Inner, context: Context, boxes: int, count: int, band: Band) -> None:
        scratch, pixels = context.scratch, list_pixels(plan.pixels, context.scratch, boxes, count)
        weights = context.shared if plan.packs else locate(context, plan.raw_weights)
        for number in range(band.first_block, band.stop_block):
            block = item(Block, plan.blocks, number)
            plan.multiply(
                plan.matrix, weights + get(plan.block_offsets, number),
                scratch + plan.pixels.entries, scratch + plan.pixels.targets, pixels,
                (block.first_input - band.channels.first_input) * plan.input_size,
                (block.first_output - band.channels.first_output) * plan.sum_size,
            )  # fmt: skip

    return inner


KERNEL = Kernel("inner", declines, cost, plan)
