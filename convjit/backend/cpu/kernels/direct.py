"""The direct core: output channels in the lanes, and every product of the window taken as it is."""

from collections.abc import Sequence
from itertools import product
from math import prod
from typing import NamedTuple

from convjit.backend import Kernel
from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels.dense import choose_tile, tile_pixels
from convjit.backend.cpu.kernels.forward import Compute, Core, forward_cycles, plan_forward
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
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.link import Packing, Pass
from convjit.backend.cpu.runtime.machine import LINE, VECTOR_BYTES
from convjit.backend.cpu.runtime.memory import List, Tables, stack_bytes
from convjit.backend.cpu.runtime.records import item, record, size_of
from convjit.backend.cpu.runtime.schedule import Context
from convjit.backend.cpu.tiling.blocks import Band, Block, blocks_in_groups, without_overlaps
from convjit.backend.cpu.tiling.boxes import Box, Cut
from convjit.backend.cpu.tiling.jobs import Tiling, is_distant
from convjit.backend.cpu.tiling.pixels import PixelList, list_pixels, outputs_off_padding
from convjit.backend.cpu.transfer.bundles import plan_bundling
from convjit.backend.cpu.transfer.pack import Format, bias_bytes, packing_cycles, plan_packing
from convjit.backend.cpu.transfer.stage import Staging
from convjit.counts import ceil_div, round_up
from convjit.geometry import Axis
from convjit.problem import Direction, Problem, Reduction
from convjit.problem.activations import activation_name
from convjit.problem.dtypes import is_float


class Direct(NamedTuple):
    multiply: Multiply
    panels: List
    pixels: PixelList
    skips: bool
    input_size: int
    blocks: int
    weights: int  # in shared memory
    block_bytes: int
    ending: Ending  # with no epilogue


class _Core(NamedTuple):
    direct: Direct
    finishing: Finishing


def declines(problem: Problem) -> str | None:
    if problem.direction is not Direction.FORWARD:
        return "it computes forward passes"
    if problem.reduction is not Reduction.MULTIPLY or problem.w is None:
        return "it needs a whole kernel of weights"
    return "it cannot skip zero taps" if problem.skip_zeros else None


def staging_for(problem: Problem, dot: Dot | None = None) -> Staging:
    dot = dot or Dot.plain(problem.sum_dtype)
    merges = problem.groups == 1 and problem.group_inputs < tuning.SHORT_RUN * dot.bundle and problem.axes[2].kernel > 1
    is_ragged = problem.group_inputs % dot.bundle > 0  # only a copy has room for the rest of its last bundle
    apart = Staging(planar=False, dtype=dot.staged, always_copy=is_ragged)
    # A copy has cells that nobody reads where windows lie apart.
    merges &= not apart.reads_in_place(problem) or all(a.stride <= a.kernel for a in problem.axes)
    return apart._replace(always_copy=True, dense=True) if merges else apart


def merged_taps(problem: Problem, staging: Staging) -> int:
    """Those whose inputs make one run."""
    return problem.axes[2].kernel if staging.dense else 1


def plan_weights(
    problem: Problem, dot: Dot, width: int, staging: Staging, blocks: Sequence[Block], tables: Tables
) -> Packing:
    """Each block is a row of `width` lanes for each bundle of each run."""
    if dot.bundle == 1:
        return plan_packing(problem, blocks, Format.of(problem, width), tables)
    return plan_bundling(problem, blocks, width, dot.packed, merged_taps(problem, staging), tables)


def _choose_tile(problem: Problem) -> ProductTile:
    return choose_tile(problem, Dot.of(problem), tuning.PACKING_PIXELS, parts_overlaps=True)


def _stagings(problem: Problem, dot: Dot) -> list[Staging]:
    """Those to choose from. Longer runs may not repay a copy, or one that cuts a dilated row into sub-grids."""
    stagings = [staging_for(problem, dot)]
    if stagings[0].dense and dot.bundle == 1:
        stagings.append(Staging(planar=False, dtype=dot.staged))
    return [each._replace(marks_zeros=_marks_zeros(problem, dot, each)) for each in stagings]


def _marks_zeros(problem: Problem, dot: Dot, staging: Staging) -> bool:
    """A dense copy can skip only whole rows of a window, which repays the search for them in a volume."""
    if staging.dtype != problem.x.dtype or dot.shifts or (staging.always_copy and dot.bundle > 1):
        return False
    if staging.dense:
        return problem.axes[0].kernel > 1 and all(axis.mode == "zeros" for axis in problem.axes)
    return any(axis.kernel > 1 and axis.mode == "zeros" for axis in problem.axes)


def _skipping_axes(problem: Problem, staging: Staging) -> list[Axis]:
    """As tiles see them: zero padding that lies within a run is multiplied like any other."""
    z, y, x = problem.axes
    return [z, y, x._replace(mode="constant") if staging.dense else x]


def _share_multiplied(problem: Problem, tile: ProductTile, staging: Staging) -> float:
    """Of all the taps of all the tiles, which skip those that lie on zero padding where that pays."""
    if not staging.marks_zeros:
        return 1
    axes = _skipping_axes(problem, staging)
    z, y, x = map(_share_off_padding, axes)
    tiles = min(ceil_div(problem.pixels, tile.rows), tuning.DIRECT_TILES_PER_JOB)
    # With more regions than tiles, a tile's pixels lie all along a row, so it skips nothing there.
    regions = prod(min(a.outputs, 1 + min(a.lead, a.kernel - 1) + min(max(a.after, 0), a.kernel - 1)) for a in axes)
    return min(max(z * y * x + tuning.UNSKIPPED_TILES / tiles, z * y * (regions > tiles)), 1)


def _share_off_padding(axis: Axis) -> float:
    taps = range(0, axis.kernel, ceil_div(axis.kernel, tuning.MOST_REGION_TAPS))
    return sum(len(outputs_off_padding(axis, tap)) for tap in taps) / (len(taps) * axis.outputs)


def _cuts(problem: Problem, staging: Staging) -> list[Cut]:
    is_dilated = any(axis.dilation > 1 and axis.mode == "zeros" for axis in problem.axes)
    is_small = prod(axis.span for axis in problem.axes) <= tuning.LARGEST_UNCUT_WINDOW
    # Each output then has a whole column of cells listed, which only many products repay.
    products = problem.taps * problem.group_inputs * problem.y.shape[4]
    is_small &= prod(axis.span for axis in problem.axes[:2]) * tuning.PRODUCTS_PER_LISTED_CELL <= products
    if is_dilated and is_small and staging.reads_in_place(problem):  # whole rows have longer stretches to skip
        return [*map(Cut.whole, problem.axes)]
    z, y, x = map(Cut.along, problem.axes)
    # A sub-grid of a row that lies in a plane would be moved cell by cell, which costs more than a wider halo.
    along_x = problem.axes[2]
    is_scattered = x.spacing > tuning.MOST_SPREAD and problem.x.strides[3] == problem.x.dtype.itemsize
    is_scattered &= along_x.stride == 1 or x.subgrids > tuning.MOST_SPREAD
    if is_scattered and along_x.span <= tuning.WIDEST_UNCUT_ROW and not staging.dense:
        x = Cut.whole(along_x)
    return [z, y, x]


def _tiling(problem: Problem, tile: ProductTile, staging: Staging, blocks: Sequence[Block], cycles: float) -> Tiling:
    most, least = tuning.DIRECT_TILES_PER_JOB * tile.rows, tuning.LEAST_DIRECT_TILES_PER_JOB * tile.rows
    return tile_pixels(problem, staging, without_overlaps(blocks), _cuts(problem, staging), most, least, cycles)


def cost(problem: Problem) -> float:
    tile = _choose_tile(problem)
    return min(_cycles(problem, tile, staging) for staging in _stagings(problem, tile.dot))


def _cycles(problem: Problem, tile: ProductTile, staging: Staging) -> float:
    blocks, pixels = blocks_in_groups(problem, tile.width), round_up(problem.pixels, tile.tail.rows)
    tiling, merged = _tiling(problem, tile, staging, blocks, 0), merged_taps(problem, staging)
    runs, bundles = problem.taps // merged, ceil_div(merged * problem.group_inputs, tile.dot.bundle)
    share, finishes = _share_multiplied(problem, tile, staging), can_finish(problem, converts=tile.dot.bundle > 1)
    products = share * problem.groups * tile.cycles(problem.group_outputs) * runs * bundles
    per_block = runs * tuning.SPAN_CYCLES + tile.vectors * tuning.PRODUCT_SUM_CYCLES
    per_product = tuning.NARROW_PRODUCT_CYCLES if tile.vectors == 1 else tuning.PRODUCT_CYCLES
    return (
        pixels * (products * per_product + len(blocks) * per_block + tuning.PIXEL_CYCLES)
        + forward_cycles(problem, staging, tiling, tile.width - blocks[0].outputs, finishes)
        + packing_cycles(problem, problem.taps, len(blocks) * tile.width, tile.dot.packed)
    )


def plan(problem: Problem) -> Pass:
    tile, tables = _choose_tile(problem), Tables()
    cycles, staging = min((_cycles(problem, tile, staging), staging) for staging in _stagings(problem, tile.dot))
    blocks = blocks_in_groups(problem, tile.width)
    tiling = _tiling(problem, tile, staging, blocks, cycles)
    finishes = can_finish(problem, converts=tile.dot.bundle > 1)
    activation = activation_name(problem.activation) if finishes else None
    direct = plan_direct(problem, staging, tiling, tile, blocks, tables, activation, EndTypes.of(problem, finishes))
    data = _Core(direct, Finishing.of(problem, finishes, tile.width, tables))
    core = Core(_core_routine(), tables.add(data))
    packing = plan_weights(problem, tile.dot, tile.width, staging, blocks, tables)
    if finishes:
        return plan_forward(left_to_finish(problem), staging, tiling, core, packing, tables, cycles)
    return plan_forward(problem, staging, tiling, core, packing, tables, cycles, tile.width - blocks[0].outputs)


def _streams(problem: Problem, staging: Staging, tile: ProductTile) -> tuple[bool, bool]:
    """Whether the input, and the result, come from so far that a shallow sum would wait for them."""
    is_pointwise = problem.taps == 1 and staging.reads_in_place(problem) and abs(problem.x.strides[3]) >= LINE
    is_masked = problem.group_outputs < tile.width  # the processor does not fetch ahead of such stores
    is_far = is_distant(problem, tuning.NARROW_CACHED_BYTES if is_masked else tuning.DISTANT_BYTES)
    return is_pointwise and is_distant(problem), is_far and problem.y.strides[4] == problem.y.dtype.itemsize


def plan_direct(
    problem: Problem,
    staging: Staging,
    tiling: Tiling,
    tile: ProductTile,
    blocks: Sequence[Block],
    tables: Tables,
    activation: str | None = None,
    types: EndTypes | None = None,
) -> Direct:
    _, y, x = tiling.cuts
    merged = merged_taps(problem, staging)
    depth, rows, columns = (
        range(0, c.window, max(a.dilation // c.spacing, 1)) for a, c in zip(problem.axes, tiling.cuts, strict=True)
    )
    taps = product(depth, rows, columns[::merged])
    runs = [InputRun((kz * y.halo + ky) * x.halo + kx, 0, merged * problem.group_inputs) for kz, ky, kx in taps]
    skips = _share_multiplied(problem, tile, staging) < 1
    has_odd_runs = is_float(tile.dtype) and runs[0].length % tile.dot.bundle > 0
    return Direct(
        multiply=product_routine(tile, staging.marks_zeros, activation, types, has_odd_runs),
        panels=plan_panels(tile, [(0, runs)], tables, fetches=_streams(problem, staging, tile)),
        pixels=PixelList.of(tiling, tile.rows, tables, _skipping_axes(problem, staging) if skips else ()),
        skips=skips,
        input_size=staging.dtype.itemsize,
        blocks=tables.list(blocks).address,
        weights=bias_bytes(problem),
        block_bytes=len(runs) * ceil_div(runs[0].length, tile.dot.bundle) * tile.vectors * VECTOR_BYTES,
        ending=Ending(tables.scratch(tile.partial_bytes(tiling.pixels_per_job))),
    )


@routine
def _core_routine() -> Compute:
    new_ending = stack_bytes(size_of(Ending))

    def direct(core: _Core, context: Context, boxes: int, count: int, band: Band) -> None:
        plan, scratch, ending = core.direct, context.scratch, record(Ending, new_ending())
        pixels, written = list_pixels(plan.pixels, scratch, boxes, count), band.channels.first_output
        ending.partials, zero = plan.ending.partials, record(Box, boxes).zero if plan.skips else 0
        for number in range(band.first_block, band.stop_block):
            block = item(Block, plan.blocks, number)
            set_ending(ending, core.finishing, context, block, written)
            written = block.first_output + block.outputs
            plan.multiply(
                plan.panels, scratch + plan.pixels.entries, scratch + plan.pixels.targets, pixels,
                context.shared + plan.weights + number * plan.block_bytes,
                (block.first_input - band.channels.first_input) * plan.input_size,
                (block.first_output - band.channels.first_output) * core.finishing.target_size,
                zero, ending, scratch,
            )  # fmt: skip

    return direct


KERNEL = Kernel("direct", declines, cost, plan)
