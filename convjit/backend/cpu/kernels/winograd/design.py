"""Which problems Winograd takes, in which types and jobs, and at what cost."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels import dense, direct
from convjit.backend.cpu.kernels.forward import forward_cycles
from convjit.backend.cpu.kernels.winograd.algebra import patch_of, split_axes
from convjit.backend.cpu.microkernels.dots import Dot
from convjit.backend.cpu.microkernels.epilogue import (
    can_finish,
)
from convjit.backend.cpu.microkernels.product import (
    ProductTile,
)
from convjit.backend.cpu.runtime.machine import lanes
from convjit.backend.cpu.tiling.blocks import Block, blocks_in_groups
from convjit.backend.cpu.tiling.boxes import Cut
from convjit.backend.cpu.tiling.jobs import Tiling
from convjit.backend.cpu.transfer.pack import packing_cycles
from convjit.backend.cpu.transfer.stage import Staging
from convjit.backend.cpu.tuning import L2_ROOM
from convjit.counts import ceil_div, round_up
from convjit.problem import Problem
from convjit.problem.dtypes import is_bfloat16, is_float

_STREAMED = tuning.STREAMED_TILES_PER_BATCH


class Design(NamedTuple):
    tile: ProductTile
    staging: Staging
    checks: bool
    finishes: bool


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


def design_for(size: int, problem: Problem) -> Design:
    """bfloat16 under "fast" goes unchecked, so it needs no float32 copy of the input or of the result."""
    dot, staging = Dot.plain(problem.sum_dtype), direct.staging_for(problem)
    checks = problem.precision != "fast" or not is_bfloat16(problem.x.dtype)
    if not checks:
        staging = staging._replace(dtype=problem.x.dtype)
        # Larger patches would magnify the rounding of the factors beyond the error bound.
        if size == 2 and problem.group_inputs % Dot.of(problem).bundle == 0:
            dot = Dot.of(problem)
    finishes = not checks and can_finish(problem, converts=True)
    return Design(
        dense.choose_tile(problem, dot, tuning.TRANSFORMING_PIXELS, parts_overlaps=False), staging, checks, finishes
    )


def cost(size: int, problem: Problem) -> float:
    (tile, staging, _, finishes), patch = design_for(size, problem), patch_of(problem, size)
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
    tiling = tile_patches(problem, tile, staging, patch, blocks, is_resident(problem, nbytes), 0)
    patches = round_up(problem.batch * prod(cut.subgrids * cut.units for cut in tiling.cuts), tile.rows)
    patch_bytes = slots * inputs * tile.dot.staged.itemsize
    batch = tile.rows * least_tiles(problem, nbytes, tile.rows * patch_bytes)
    streamed = 0 if is_resident(problem, nbytes) else patches * nbytes * tuning.STREAMED_WEIGHT_CYCLES / batch
    waiting = max(nbytes - tuning.CACHED_WEIGHT_BYTES, 0) * max(1 - patches / tuning.PATCHES_THAT_HIDE_WEIGHTS, 0)
    transforming = nbytes * tuning.TRANSFORMED_WEIGHT_CYCLES + max(nbytes - L2_ROOM, 0) * tuning.SPILLED_WEIGHT_CYCLES
    batch_bytes = patch_bytes * min(patches, batch)
    transforms += patch_bytes * max(1 - L2_ROOM / batch_bytes, 0) * tuning.SPILLED_PATCH_CYCLES
    cycles = (
        patches * problem.groups * (products + transforms + tuning.PATCH_CYCLES)
        + streamed
        + waiting * tuning.AWAITED_WEIGHT_CYCLES
        + (not problem.reuses_weights) * transforming
        + forward_cycles(problem, staging, tiling, tile.width - blocks[0].outputs, finishes)
        + packing_cycles(problem, slots, len(blocks) * tile.width, tile.dot.packed)
    )
    # Larger inputs take Winograd, so a near tie goes to it too, or a layer would keep its weights packed both ways.
    return cycles * tuning.KEPT_WINOGRAD_DISCOUNT if problem.reuses_weights else cycles


def is_resident(problem: Problem, packed_bytes: int) -> bool:
    return packed_bytes / problem.groups <= L2_ROOM


def least_tiles(problem: Problem, packed_bytes: int, tile_bytes: int) -> int:
    """In a batch. Weights that are streamed need reuse, but not from patches that outweigh them."""
    if is_resident(problem, packed_bytes):
        return 1
    return min(ceil_div(packed_bytes // problem.groups, tuning.WEIGHTS_PER_BATCH * tile_bytes), _STREAMED)


def tile_patches(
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
    return dense.tile_pixels(problem, staging, blocks, cuts, most * pixels, least * pixels, cycles)
