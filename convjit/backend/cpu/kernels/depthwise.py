"""The depthwise core: one output channel in each lane, several groups to a vector, and the window sliding along x."""

from itertools import product
from math import prod
from typing import NamedTuple

from convjit.backend import Kernel
from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels.forward import Compute, Core, forward_cycles, plan_forward
from convjit.backend.cpu.microkernels.epilogue import can_finish, left_to_finish, plan_slopes
from convjit.backend.cpu.microkernels.slide import Section, Slide, SlideTile, Term, plan_terms, slide_routine
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.link import Pass
from convjit.backend.cpu.runtime.machine import VECTOR_BYTES, lanes
from convjit.backend.cpu.runtime.memory import List, Tables, get, quotient
from convjit.backend.cpu.runtime.records import item
from convjit.backend.cpu.runtime.schedule import Context, place
from convjit.backend.cpu.tiling.blocks import Band, Block, blocks_across_groups, fitting_lanes
from convjit.backend.cpu.tiling.boxes import Box, Cut, Cuts, Entries
from convjit.backend.cpu.tiling.jobs import Tiling, fit_box, is_distant, limit_by_halos, plan_jobs
from convjit.backend.cpu.transfer.pack import Format, bias_bytes, packing_cycles, plan_packing
from convjit.backend.cpu.transfer.stage import Staging
from convjit.backend.cpu.tuning import L1_ROOM, L2_ROOM
from convjit.counts import ceil_div, split_taps
from convjit.problem import Direction, Problem, Reduction
from convjit.problem.activations import activation_name
from convjit.problem.dtypes import is_bfloat16


class _Ahead(NamedTuple):
    """Where a tile finds the cells to prefetch, further along its row or in the next, in bytes."""

    entry: int = 0  # from the tile's first to one in the last row of its window
    inputs: int = 0  # from the cell that is listed there
    input_pitch: int = 0
    results: int = 0  # from the tile's target
    result_pitch: int = 0


class _Depthwise(NamedTuple):
    slide_long: Slide
    slide_short: Slide
    long: int
    short: int
    edges: List
    item_size: int
    weights: int  # in shared memory
    block_bytes: int
    entry_pitches: Entries
    adds_bias: bool
    slopes: int
    ahead: _Ahead


def groups_fit_vectors(problem: Problem) -> str | None:
    """Why whole groups cannot fill a vector."""
    width = lanes(problem.sum_dtype)
    if width % problem.group_outputs:
        return f"a vector of {width} lanes does not hold a whole number of groups of {problem.group_outputs} outputs"
    if problem.group_inputs > min(problem.group_outputs, tuning.MOST_GROUP_INPUTS):
        return f"a group has more inputs than outputs, or more than {tuning.MOST_GROUP_INPUTS}"
    return None


def declines(problem: Problem) -> str | None:
    if problem.direction is not Direction.FORWARD:
        return "it computes forward passes"
    # Each pool would be a routine of its own. Means of three round a constant, which only full vectors are worth.
    fills_vectors = problem.y.shape[4] >= lanes(problem.sum_dtype)
    longest = tuning.LONGEST_DEPTHWISE_POOL if problem.reduction.selects or fills_vectors else 2
    if problem.w is None and problem.taps > 1 and any(max(axis.kernel, axis.stride) > longest for axis in problem.axes):
        return f"a pool's window or stride is longer than {longest}"
    return "it needs a whole kernel of weights" if problem.factors else groups_fit_vectors(problem)


def _short_tiles(problem: Problem) -> tuple[int, ...]:
    """Those to choose from. A tile's code depends on its stride, so long strides take one output at a time."""
    x = Cut.along(problem.axes[2])
    if problem.w is None or (x.cell_stride == 1 and problem.taps <= tuning.FEW_TAPS):
        return tuning.SHORT_POSITIONS[:1]
    shares_loads = x.cell_stride <= min(2 * x.window - 1, tuning.LONGEST_COMPILED_STRIDE) and x.outputs > 1
    return (*tuning.SHORT_POSITIONS, 1) if shares_loads or not x.is_sparse else (1,)


def _has_many_taps(problem: Problem) -> bool:
    """For each cell of a plane. A window's depth does not count, since a copy's halo grows with it."""
    _, y, x = map(Cut.along, problem.axes)
    return y.window * x.window > tuning.MANY_TAPS * y.cell_stride * x.cell_stride


def _staging(problem: Problem) -> Staging:
    copies = _has_many_taps(problem) and not Cut.along(problem.axes[2]).is_sparse
    as_it_is = Staging(planar=False, dtype=problem.x.dtype, always_copy=copies)
    widens = is_bfloat16(problem.x.dtype) and as_it_is.reads_in_place(problem)  # which costs less than a copy
    return as_it_is if widens else as_it_is._replace(dtype=problem.sum_dtype)


def _finishes(problem: Problem) -> bool:
    """The last tile of a pixel steps back, and would finish cells twice if a residual or x were the result."""
    reads_result = problem.residual is not None or place(problem.x) == place(problem.y)
    converts = is_bfloat16(problem.y.dtype)
    return can_finish(problem, converts) and not reads_result


def cost(problem: Problem) -> float:
    return min(_cycles(problem, short) for short in _short_tiles(problem))


def _cycles(problem: Problem, short: int) -> float:
    width, staging = fitting_lanes(problem.y.shape[4], problem.sum_dtype), _staging(problem)
    blocks = blocks_across_groups(problem, width)
    tiling = _tiling(problem, staging, blocks, short, 0)
    (z, y, x), in_place = tiling.cuts, staging.reads_in_place(problem)
    rows = problem.pixels / x.outputs * x.subgrids
    positions = rows * x.units * short
    long_tiles, short_tiles = divmod(ceil_div(x.units, x.strips), 2) if short > 1 else (x.units / x.strips, 0)
    tiles = rows * x.strips * (long_tiles + short_tiles)
    pieces = len(split_taps(x.window, x.cell_stride if short > 1 else 1, tuning.MOST_DEPTHWISE_TAPS))
    per_tap = tuning.DEPTHWISE_TAP_CYCLES if problem.group_outputs == 1 else tuning.GROUPED_TAP_CYCLES
    # A short tile waits for its few sums.
    slots = positions + rows * x.strips * short_tiles * max(tuning.SUMS_TO_HIDE_LATENCY - short, 0)
    products = slots * x.window * (per_tap if short > 1 else tuning.SPARSE_TAP_CYCLES)
    per_load = tuning.DEPTHWISE_LOAD_CYCLES if in_place else tuning.COPIED_LOAD_CYCLES
    if in_place and problem.x.strides[3] % (width * staging.dtype.itemsize):
        per_load = per_load + tuning.STRADDLING_LOAD_CYCLES
    loads = positions * pieces + tiles * (x.window - pieces)
    per_input = products + loads * per_load + tiles * pieces * tuning.DEPTHWISE_TERM_CYCLES
    per_kernel_row = problem.group_inputs * per_input
    if z.window * y.window * x.halo * tiling.inputs_per_job * staging.dtype.itemsize > L1_ROOM:
        per_kernel_row += loads * tuning.SPILLED_LOAD_CYCLES
    per_block = z.window * y.window * per_kernel_row + positions * tuning.DEPTHWISE_SUM_CYCLES
    return (
        len(blocks) * per_block
        + tiles * len(tiling.bands) * tuning.SLIDE_CYCLES
        + forward_cycles(problem, staging, tiling, 0, _finishes(problem))
        + packing_cycles(problem, problem.taps)
    )


def _tiling(problem: Problem, staging: Staging, blocks: list[Block], short: int, cycles: float) -> Tiling:
    cuts = [Cut.along(axis, unit) for axis, unit in zip(problem.axes, (1, 1, short), strict=True)]
    in_place, x = staging.reads_in_place(problem), problem.x
    if _has_many_taps(problem) and not in_place:
        band_blocks = 1
    elif abs(x.strides[4]) > abs(x.strides[3]):  # planes, taken few at a time unless they are small
        band_blocks = ceil_div(L1_ROOM, prod(x.shape[1:4]) * VECTOR_BYTES)
    else:
        band_blocks = tuning.BAND_BYTES // VECTOR_BYTES
    bands = ceil_div(len(blocks), band_blocks)
    cell_bytes = ceil_div(len(blocks), bands) * VECTOR_BYTES
    room = L2_ROOM if in_place else L2_ROOM // 2
    rows = tuning.WINDOWS_PER_BOX * (cuts[1].window - 1) + 1
    pixels = max(
        room / cell_bytes / prod(cut.cell_stride for cut in cuts),
        min(rows, tuning.MOST_DEPTHWISE_ROWS) * 2 * cuts[2].unit,
    )
    fitted = fit_box(
        cuts,
        pixels,
        tuning.MOST_HALO_ROOMS * room / cell_bytes,
        widest=max(pixels / rows, tuning.LEAST_TILES_ACROSS * tuning.SHORT_POSITIONS[0]),
    )
    pixels = limit_by_halos(fitted, pixels, room / cell_bytes)
    return plan_jobs(problem.batch, fitted, blocks, cycles, pixels, 1, bands)


def _plan_ahead(problem: Problem, cuts: Cuts) -> _Ahead:
    """The processor fetches wide pixels well enough from the last-level cache, but not narrow ones."""
    (z, y, x), is_narrow = cuts, abs(problem.x.strides[3]) <= VECTOR_BYTES
    is_far = is_distant(problem, tuning.NARROW_CACHED_BYTES if is_narrow else tuning.DISTANT_BYTES)
    if not is_far or y.cell_stride > 1 or x.cell_stride > 1:
        return _Ahead()
    x_pitch, y_pitch = problem.x.strides[3] * x.spacing, problem.y.strides[3] * x.subgrids
    # The first cells of a row may be padding, whose addresses say nothing.
    entry = cuts.entry(z.window - 1, y.window - 1, x.window - 1)
    if y.subgrids > 1:  # the next row of a sub-grid does not follow this one
        return _Ahead(entry, problem.x.strides[2] * y.spacing, x_pitch, problem.y.strides[2] * y.subgrids, y_pitch)
    cells = max(tuning.DEPTHWISE_BYTES_AHEAD // max(abs(x_pitch), 1), 2 * x.unit)
    return _Ahead(entry, cells * x_pitch, x_pitch, cells * y_pitch, y_pitch)


def plan(problem: Problem) -> Pass:
    dtype, tables, staging = problem.sum_dtype, Tables(), _staging(problem)
    cycles, short = min((_cycles(problem, short), short) for short in _short_tiles(problem))
    width, size = fitting_lanes(problem.y.shape[4], problem.sum_dtype), dtype.itemsize
    blocks, layout = blocks_across_groups(problem, width), Format.of(problem, width, order=(3, 0, 1, 2))
    tiling = _tiling(problem, staging, blocks, short, cycles)
    z, y, x = tiling.cuts
    z_pitch, y_pitch, x_pitch, input_pitch = layout.strides
    long, stride = (1, 1) if short == 1 else (2 * short, x.cell_stride)
    pieces = split_taps(x.window, stride, tuning.MOST_DEPTHWISE_TAPS)
    window = product(range(problem.group_inputs), range(z.window), range(y.window), pieces)
    terms = [
        (
            Section(taps, group_input),
            Term(
                entry=tiling.cuts.entry(kz, ky, kx),
                start=0,
                weights=kz * z_pitch + ky * y_pitch + kx * x_pitch + group_input * input_pitch,
            ),
        )
        for group_input, kz, ky, (kx, taps) in window
    ]
    group = problem.group_inputs, problem.group_outputs
    tile = SlideTile(dtype, problem.reduction, problem.skip_zeros, width, stride, positions=short, group=group)
    finishes = _finishes(problem)
    if finishes:
        tile = tile._replace(activation=activation_name(problem.activation), target_dtype=problem.y.dtype)
        tile = tile._replace(divisor=problem.taps if problem.reduction is Reduction.AVERAGE else 1)
    prefetch = width * problem.x.dtype.itemsize, width * problem.y.dtype.itemsize
    tile = tile._replace(cell_dtype=staging.dtype, is_masked=blocks[0].outputs < width, prefetch=prefetch)
    tile, edges = plan_terms(tile, terms, tables)
    data = _Depthwise(
        slide_long=slide_routine(tile._replace(positions=long)),
        slide_short=slide_routine(tile),
        long=long,
        short=short,
        edges=edges,
        item_size=size,
        weights=bias_bytes(problem),
        block_bytes=layout.nbytes,
        entry_pitches=Entries.of(tiling.cuts),
        adds_bias=finishes and problem.bias is not None,
        slopes=plan_slopes(problem, width, tables),
        ahead=_plan_ahead(problem, tiling.cuts) if staging.reads_in_place(problem) else _Ahead(),
    )
    core, packing = Core(_core_routine(), tables.add(data)), plan_packing(problem, blocks, layout, tables)
    unfinished = left_to_finish(problem) if finishes else problem
    return plan_forward(unfinished, staging, tiling, core, packing, tables, cycles)


@routine
def _core_routine() -> Compute:
    def depthwise(plan: _Depthwise, context: Context, boxes: int, count: int, band: Band) -> None:
        entries, weights = plan.entry_pitches, context.shared + plan.weights + band.first_block * plan.block_bytes
        channel, ahead = band.channels.first_output * plan.item_size, plan.ahead
        bias, slopes = context.shared + channel if plan.adds_bias else 0, plan.slopes + channel
        for number in range(count):
            box = item(Box, boxes, number)
            left = box.x.length - quotient(box.x.length, plan.long) * plan.long
            in_long_tiles = box.x.length - (left if left <= plan.short else 0)
            for z in range(box.z.length):
                for y in range(box.y.length):
                    x = 0
                    while x < box.x.length:
                        slide, stop = (
                            (plan.slide_long, in_long_tiles) if x < in_long_tiles else (plan.slide_short, box.x.length)
                        )
                        entry = box.sources + z * entries.z + y * entries.y + x * entries.x
                        target = box.target + z * box.strides.z + y * box.strides.y + x * box.strides.x
                        slide(
                            plan.edges.address, plan.edges.length, entry, entries.x, weights, plan.block_bytes,
                            target, box.strides.x, 0, stop - x, band.channels.outputs * plan.item_size,
                            get(entry + ahead.entry, 0) + ahead.inputs if ahead.inputs else 0, ahead.input_pitch,
                            target + ahead.results, ahead.result_pitch,
                            bias, slopes,
                        )  # fmt: skip
                        x = stop

    return depthwise


KERNEL = Kernel("depthwise", declines, cost, plan)
