"""The planar core: pixels of a row in the lanes, and the window sliding along y. It suits few channels."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import product
from math import prod
from typing import NamedTuple

from convjit.backend import Kernel
from convjit.backend.cpu.cores.slide import Section, Slider, Term, plan_terms, slide_routine
from convjit.backend.cpu.finish import finish_cycles
from convjit.backend.cpu.forward import Core, plan_forward
from convjit.backend.cpu.jit import helper, routine
from convjit.backend.cpu.machine import L2_BYTES, REGISTERS, VECTOR_BYTES, ceil_div, lanes, round_up
from convjit.backend.cpu.memory import WORD, List, Tables, call, item, record
from convjit.backend.cpu.move import MOST_WAYS
from convjit.backend.cpu.pack import Format, bias_bytes, packing_cycles, plan_packing
from convjit.backend.cpu.schedule import CYCLES_PER_LAUNCH, Program, shared_memory, useful_threads
from convjit.backend.cpu.stage import Staging
from convjit.backend.cpu.tiling import (
    Band,
    Block,
    Box,
    Cut,
    Tiling,
    blocks_in_groups,
    covered,
    deal,
    fit_box,
    split_taps,
    within,
)
from convjit.geometry import UNIT_AXIS, Axis
from convjit.problem import Direction, Problem

_MOST_TAPS = 16
_LONGEST_GAP = 1024  # taps further apart along x get a segment each, so that a copied row stays short


class Shape(NamedTuple):
    """A register tile, with its cycles for one tap of one vector of one output channel."""

    cycles: float
    positions: int
    vectors: int
    outputs: int
    along_row: bool

    @property
    def rows(self) -> int:
        return 1 if self.along_row else self.positions

    @property
    def row_vectors(self) -> int:
        return self.positions if self.along_row else self.vectors


class Row(NamedTuple):
    """How stage lays out a row, so that each tap along x reads adjacent elements whatever the stride."""

    segments: list[int]  # position offsets
    taps: list[tuple[int, int]]  # the segment, and the cell in it, of each tap
    cut: Cut

    @classmethod
    def along(cls, axis: Axis, unit: int) -> "Row":
        segments: list[int] = []
        taps: list[tuple[int, int]] = []
        latest: dict[int, tuple[int, int]] = {}  # by phase: its last segment and tap
        for offset in range(0, axis.span, axis.dilation):
            segment, previous = latest.get(offset % axis.stride, (-1, 0))
            if segment < 0 or offset - previous > _LONGEST_GAP * axis.stride:
                segment = len(segments)
                segments.append(offset)
            latest[offset % axis.stride] = segment, offset
            taps.append((segment, (offset - segments[segment]) // axis.stride))
        window = max(cell for _, cell in taps) + 1
        return cls(segments, taps, Cut(axis.outputs, 1, 1, unit, 1, axis.stride, axis.before, axis.stride, 1, window))

    def starts(self, halo: int, item_size: int) -> list[int]:
        """The byte at which each tap starts to read."""
        return [segment * round_up(halo * item_size, VECTOR_BYTES) + cell * item_size for segment, cell in self.taps]


class Sweep(NamedTuple):
    """A slide routine with its terms, and the bytes in the table of sources from one output to the next."""

    slide: int
    edges: List
    rows: int
    z_entries: int
    y_entries: int


class _Planar(NamedTuple):
    sweep: Sweep
    item_size: int
    blocks: int
    weights: int  # in shared memory
    block_bytes: int
    channel_entries: int


@lru_cache(maxsize=256)
def _fastest_shape(outputs: int, taps: int, along_row: bool) -> Shape:
    """For groups of `outputs` channels, under terms of `taps` taps."""
    # More rows would be more streams than memory serves well.
    tiles = product(range(2, 15), [1]) if along_row else product(range(1, 5), (4, 2))
    shapes = []
    for (positions, vectors), together in product(tiles, range(1, min(outputs, 8) + 1)):
        sums, weights = positions * vectors * together, min(taps, positions) * together
        if sums + weights + 1 <= REGISTERS:
            # Most loads straddle two cache lines, and count twice; eight sums hide a multiply-add's latency.
            products, loads = sums * taps, 2 * (positions + taps - 1) * vectors + taps * together
            cycles = (max(products, loads, 8 * taps) + (loads + 6) / 4) / 2
            shapes.append(
                Shape(cycles / products * covered(outputs, together), positions, vectors, together, along_row)
            )
    return min(shapes)


def _row_pieces(problem: Problem) -> list[tuple[int, int]]:
    """Pieces of the taps along x that lie a whole vector apart, and so read the same vectors."""
    x = problem.axes[2]
    return split_taps(x.kernel, x.stride * lanes(problem.sum_dtype), _MOST_TAPS if x.dilation == 1 else 1)


def shape_for(problem: Problem) -> Shape:
    y, along_row = Cut.along(problem.axes[1]), problem.axes[1] == UNIT_AXIS
    pieces = _row_pieces(problem) if along_row else split_taps(y.window, y.cell_stride, _MOST_TAPS)
    return _fastest_shape(problem.group_outputs, pieces[0][1], along_row)


def declines(problem: Problem) -> str | None:
    if problem.direction is not Direction.FORWARD:
        return "it computes forward passes"
    return "it needs a whole kernel of weights" if problem.factors else None


def edge_cycles(problem: Problem) -> float:
    """What stage and finish cost for each output pixel."""
    staging = Staging(planar=True, dtype=problem.sum_dtype)
    return staging.cycles(problem, problem.axes[2].stride) + finish_cycles(problem, True, 0)


def cost(problem: Problem) -> float:
    shape = shape_for(problem)
    vectors = problem.y.shape[4] / lanes(problem.sum_dtype)
    # Rows are often short where channels are many, and then much of a tile is idle. The real width is left out of this,
    # so that a new image size does not bring in another kernel.
    idle = 1 + min(problem.groups, 64) / 64 + min(problem.group_inputs * problem.group_outputs, 2048) / 1024
    per_vector = (shape.cycles * problem.taps * problem.group_inputs + 2) * idle
    return problem.pixels * (vectors * per_vector + edge_cycles(problem)) + 8 * packing_cycles(problem, problem.taps)


def tile_rows(problem: Problem, cuts: Sequence[Cut], row: Row, blocks: Sequence[Block], cycles: float) -> Tiling:
    # Channels that share cache lines are staged together, and planes one at a time unless they are small.
    size, x = problem.sum_dtype.itemsize, problem.x
    shared_lines = abs(x.strides[4]) < abs(x.strides[3]) or abs(problem.y.strides[4]) < abs(problem.y.strides[3])
    together = 2 * MOST_WAYS if shared_lines else L2_BYTES // 8 // (prod(x.shape[1:4]) * size)
    bands = ceil_div(problem.groups, max(together // problem.group_inputs, 1))
    inputs, outputs = ceil_div(x.shape[4], bands), ceil_div(problem.y.shape[4], bands)
    cell_bytes = inputs * size * len(row.segments)
    pixels = L2_BYTES / 2 / (cell_bytes * cuts[0].cell_stride * cuts[1].cell_stride + outputs * size)
    least_rows = (4 * cuts[1].window + cuts[1].unit) * (2 * cuts[0].window - 1) if cuts[1].outputs > 1 else 1
    pixels = max(pixels, least_rows * cuts[2].unit) if cuts[1].outputs > 1 else max(pixels / 8, 4 * cuts[2].window)
    pixels = min(pixels, CYCLES_PER_LAUNCH * problem.pixels * bands / cycles)
    fitted = fit_box(cuts, pixels, 8 * L2_BYTES / cell_bytes, widest=pixels / least_rows)
    pixels = within(fitted, pixels, L2_BYTES / 8 / cell_bytes)
    return deal(problem.batch, fitted, blocks, useful_threads(cycles), pixels, 1, bands)


def plan_sweep(
    problem: Problem,
    shape: Shape,
    z: Cut,
    y: Cut,
    rows: int,
    starts: Sequence[int],
    steps: Sequence[int],
    tables: Tables,
    first: bool = True,
    last: bool = True,
) -> Sweep:
    """A sweep over planes of `rows` table entries. `steps` are the weights', along (KD, KH, KW, input)."""
    if shape.along_row:
        stride, pieces = problem.axes[2].stride, [(0, *piece) for piece in _row_pieces(problem) if len(starts) > 1]
    else:
        along_y = split_taps(y.window, y.cell_stride, _MOST_TAPS)
        stride, pieces = y.cell_stride, [(ky, kx, taps) for ky, taps in along_y for kx in range(len(starts))]
    terms = [
        (
            Section(taps),
            Term(
                entry=((channel * z.halo + kz) * rows + ky) * WORD,
                start=starts[kx],
                weights=kz * steps[0] + ky * steps[1] + kx * steps[2] + channel * steps[3],
            ),
        )
        for channel, kz, (ky, kx, taps) in product(range(problem.group_inputs), range(z.window), pieces or [(0, 0, 1)])
    ]
    dtype, pixels = problem.sum_dtype, shape.row_vectors * lanes(problem.sum_dtype) * shape.outputs
    reads = min(problem.group_inputs * problem.axes[2].stride / shape.outputs, 2)
    prefetch = int(pixels * reads) * problem.x.dtype.itemsize * first, pixels * problem.y.dtype.itemsize * last
    tile = *shape[1:4], stride, None, lanes(dtype), prefetch, shape.along_row
    slider = Slider(dtype, problem.reduction, problem.skip_zeros, *tile)
    slider, edges = plan_terms(slider, terms, tables)
    return Sweep(slide_routine(slider), edges, shape.rows, z.cell_stride * rows * WORD, y.cell_stride * WORD)


def plan(problem: Problem) -> Program:
    dtype, tables, cycles = problem.sum_dtype, Tables(), cost(problem)
    shape = shape_for(problem)
    row = Row.along(problem.axes[2], shape.row_vectors * lanes(dtype))
    blocks, layout = blocks_in_groups(problem, shape.outputs), Format.of(problem, shape.outputs, order=(3, 0, 2, 1))
    cuts = Cut.along(problem.axes[0]), Cut.along(problem.axes[1], shape.rows), row.cut
    tiling = tile_rows(problem, cuts, row, blocks, cycles)
    z, y, x = tiling.cuts
    data = _Planar(
        sweep=plan_sweep(problem, shape, z, y, y.halo, row.starts(x.halo, dtype.itemsize), layout.steps, tables),
        item_size=dtype.itemsize,
        blocks=tables.list(blocks).address,
        weights=bias_bytes(problem),
        block_bytes=layout.nbytes,
        channel_entries=z.halo * y.halo * WORD,
    )
    staging = Staging(planar=True, dtype=dtype, segments=row.segments)
    core, packing = Core(_core_routine(), tables.add(data)), plan_packing(problem, blocks, layout, tables)
    return plan_forward(problem, staging, tiling, core, packing, tables, cycles)


@helper
def run_sweep(
    sweep: Sweep, box: Box, first_input: int, first_output: int, entries: int, weights: int,
    target: int, z_step: int, y_step: int, rows: int, row_bytes: int,
) -> None:  # fmt: skip
    """Channels count from the band's first."""
    inputs, results = box.next_input, box.result
    for z in range(box.z.length):
        for y in range(0, rows, sweep.rows):
            call(
                sweep.slide, sweep.edges.address, sweep.edges.length,
                entries + z * sweep.z_entries + y * sweep.y_entries, weights, 0,
                target + z * z_step + y * y_step, y_step, box.steps.channel, rows - y, row_bytes,
                inputs.address + z * inputs.z + y * inputs.y + first_input * inputs.channel, inputs.y,
                results.address + z * results.z + y * results.y + first_output * results.channel, results.y,
            )  # fmt: skip


@routine
def _core_routine() -> Callable[..., int]:
    def planar(at: int, run: int, _scratch: int, boxes: int, count: int, band_at: int) -> int:
        plan, band = record(_Planar, at), record(Band, band_at)
        for box_number in range(count):
            box = item(Box, boxes, box_number)
            for number in range(band.first_block, band.stop_block):
                block, steps = item(Block, plan.blocks, number), box.steps
                first_input = block.first_input - band.channels.first_input
                first_output = block.first_output - band.channels.first_output
                run_sweep(
                    plan.sweep, box, first_input, first_output, box.sources + first_input * plan.channel_entries,
                    shared_memory(run) + plan.weights + number * plan.block_bytes,
                    box.target + first_output * steps.channel, steps.z, steps.y,
                    box.y.length, box.x.length * plan.item_size,
                )  # fmt: skip
        return 0

    return planar


KERNEL = Kernel("planar", declines, cost, plan)
