"""Plans how a tile and its kernel lie in memory, and how they get there and back through stage, pack and finish."""

from fractions import Fraction
from math import prod
from typing import NamedTuple

import numpy as np

from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels.fft.arithmetic import OFFSET
from convjit.backend.cpu.kernels.fft.bounds import error_bound, sum_bounds
from convjit.backend.cpu.kernels.fft.estimates import correlate_routine, estimate_routine
from convjit.backend.cpu.kernels.fft.floats import DOUBLING, LANES, bits_of
from convjit.backend.cpu.kernels.fft.parts import derive_routine, find_quantum_routine
from convjit.backend.cpu.kernels.fft.quick_sums import quick_sums_routine, vector_sums_routine
from convjit.backend.cpu.kernels.fft.rounding import ReadBox, read_box_routine, settle_routine
from convjit.backend.cpu.kernels.fft.shape import Shape, correlation_cycles, finer_cycles, sum_cycles
from convjit.backend.cpu.kernels.fft.spread import spread_routine
from convjit.backend.cpu.kernels.fft.sums import careful_sum_routine
from convjit.backend.cpu.kernels.fft.tile import Doubt, OpenTile, Tile, Types, Way
from convjit.backend.cpu.kernels.fft.transform import plan_transform, radices
from convjit.backend.cpu.runtime.jit import helper
from convjit.backend.cpu.runtime.machine import FUSES_MULTIPLY_ADD, LINE, VECTOR_BYTES, lanes
from convjit.backend.cpu.runtime.memory import Tables
from convjit.backend.cpu.runtime.records import Record, record, size_of
from convjit.backend.cpu.runtime.schedule import Context
from convjit.backend.cpu.tiling.blocks import Band, bands_of, blocks_in_groups
from convjit.backend.cpu.tiling.boxes import Box, Cuts, Strides
from convjit.backend.cpu.tiling.jobs import Tiling
from convjit.backend.cpu.transfer.finish import Finish, FinishBox, finish_routine, first_output_of, plan_finish
from convjit.backend.cpu.transfer.gather import Gather, Source, gather_routine
from convjit.backend.cpu.transfer.pack import Dimension, Transfer, plan_transfer
from convjit.backend.cpu.transfer.stage import Staging, plan_source
from convjit.counts import ceil_div, round_up
from convjit.problem import Problem
from convjit.problem.dtypes import FLOAT64


class Input(NamedTuple):
    cuts: Cuts
    depth: int  # these three are the most cells that are staged
    height: int
    width: int
    channels: int
    source: Source
    gather: Gather


class Result(NamedTuple):
    cuts: Cuts
    read_box: ReadBox
    finish_box: FinishBox
    finish: Finish
    box: int  # the rest are scratch
    work: int
    doubts: int
    signs: int
    sums: int


def count_boxes(problem: Problem, cuts: Cuts) -> int:
    return problem.batch * prod(cut.subgrids * cut.strips for cut in cuts)


def read_columns(cuts: Cuts) -> int:
    """Along x, the outputs that a stride skips are read off too."""
    return cuts.x.halo - cuts.x.window + 1


def _pitches(shape: Shape, size: int = 1) -> tuple[int, int, int, int]:
    """Along (channel, z, y, x), for cells of `size`. Rows are whole vectors, as outputs are read off in those."""
    depth, height, width = shape.cells
    row = round_up(width, LANES) * size
    return depth * height * row, height * row, row, size


def _shifts(kernel: int, pitch: int) -> list[int]:
    return [min(1 << power, kernel - (1 << power)) * pitch for power in range((kernel - 1).bit_length())]


def plan_tile(problem: Problem, shape: Shape, tables: Tables) -> Tile:
    types, pitches, size = Types.of(problem), _pitches(shape), problem.sum_dtype.itemsize
    window = [problem.group_inputs, *(axis.kernel for axis in problem.axes)]
    rows = np.ravel(sum(np.ix_(*(np.arange(window[axis]) * pitches[axis] for axis in range(3)))))
    row_vectors = ceil_div(window[3], LANES)
    taps = int(rows[-1]) + row_vectors * LANES
    last_output = sum((cut.halo - cut.window) * pitch for cut, pitch in zip(shape.cuts, pitches[1:], strict=True))
    cells = round_up(max(last_output + taps, window[0] * pitches[0]), lanes(types.sums))
    is_rough = problem.precision == "fast" and types.are_floats
    is_rounded, length = types.are_floats and not is_rough, shape.length
    (careful, bounds), scale = sum_bounds(types, len(rows), row_vectors), Fraction(2, length)

    def way(words: int, cycles: float) -> Way:
        error = 0 if is_rough else bits_of(error_bound(length, words) + careful)
        descent = (tuning.CEILING_BITS if words == 1 or types.products_round else tuning.FINE_CEILING_BITS) * DOUBLING
        spread = spread_routine(types.sums, radices(length)[0], words)
        return Way(words, plan_transform(length, words, tables), spread, error, descent, int(cycles))

    plain, first = (way(words, correlation_cycles(length, words)) for words in (1, shape.words))
    return Tile(
        length=length,
        plain=plain,
        first=first,
        finer=way(2, finer_cycles(length)) if is_rounded and FUSES_MULTIPLY_ADD and shape.words == 1 else first,
        reach_back=bits_of(OFFSET * length / 2),
        scale=bits_of(float(scale)),
        scale_low=bits_of(float(scale - Fraction(float(scale)))),
        cells=cells,
        taps=taps,
        cell_size=size,
        cells_bytes=round_up(cells * size + VECTOR_BYTES, LINE),
        taps_bytes=round_up(taps * size + VECTOR_BYTES, LINE),
        word_bytes=length * FLOAT64.itemsize,
        plane=pitches[1] * shape.cuts.z.cell_stride,
        pitch=pitches[2] * shape.cuts.y.cell_stride,
        rows=tables.list(rows),
        row_taps=window[3],
        shifts=tables.list([shift for along in zip(window, pitches, strict=True) for shift in _shifts(*along)]),
        skips_zeros=problem.skip_zeros,
        bounds=bounds,
        sum_cycles=sum_cycles(problem.axes, problem.group_inputs),
        derive=derive_routine(types.sums),
        find_quantum=find_quantum_routine(types.sums) if is_rounded else None,
        correlate=correlate_routine(),
        estimate=estimate_routine(),
        settle=settle_routine(types),
        quick_sums=quick_sums_routine(types) if is_rounded and shape.words == 1 else None,
        vector_sums=vector_sums_routine(types) if types.are_floats else None,
        careful_sum=careful_sum_routine(types),
    )


def plan_weights(problem: Problem, shape: Shape, tables: Tables) -> Transfer:
    """For one output channel."""
    assert problem.w is not None
    w, pitches = problem.w, _pitches(shape, problem.sum_dtype.itemsize)
    dimensions = [Dimension(w.shape[a], pitch, w.strides[a]) for a, pitch in zip((4, 0, 1, 2), pitches, strict=True)]
    return plan_transfer(w, dimensions, problem.sum_dtype, problem.operand_dtype, tables)


def plan_input(problem: Problem, shape: Shape, tables: Tables) -> Input:
    blocks, boxes = blocks_in_groups(problem, problem.group_outputs), count_boxes(problem, shape.cuts)
    tiling = Tiling(shape.cuts, boxes, boxes, bands_of(blocks, len(blocks)))
    source = plan_source(problem, Staging(planar=True, dtype=problem.sum_dtype), tiling, tables)
    (channel, z, y, x), (depth, height, width) = _pitches(shape, problem.sum_dtype.itemsize), shape.cells
    source = source._replace(copy=Strides(0, z, y, x, channel))
    return Input(shape.cuts, depth, height, width, problem.group_inputs, source, gather_routine())


def plan_result(problem: Problem, cuts: Cuts, bands: list[Band], tables: Tables) -> Result:
    boxes, vectors = count_boxes(problem, cuts), cuts.z.extent * cuts.y.extent * ceil_div(read_columns(cuts), LANES)
    finish = plan_finish(problem, True, 0, Tiling(cuts, boxes, boxes, bands), tables)
    return Result(
        cuts=cuts,
        read_box=read_box_routine(Types.of(problem)),
        finish_box=finish_routine(False),
        finish=finish,
        box=tables.scratch(size_of(Box)),
        work=tables.scratch(size_of(OpenTile)),
        doubts=tables.scratch(vectors * size_of(Doubt)),
        signs=tables.scratch(vectors * VECTOR_BYTES),
        sums=tables.scratch(finish.sums.image),
    )


@helper
def stage_cells(plan: Input, context: Context, box: Record, group: int, cells: int) -> None:
    """Into memory that is clear."""
    box.z.cells, box.y.cells = min(box.z.cells, plan.depth), min(box.y.cells, plan.height)
    box.x.cells = min(box.x.cells, plan.width)
    plan.gather(plan.source, context, box, group * plan.channels, plan.channels, cells)


@helper
def prepare_result(plan: Result, context: Context, box: Record, first_output: int) -> None:
    """Say where the box's sums go, and its doubts."""
    finish, work = plan.finish, record(OpenTile, context.scratch + plan.work)
    work.doubts, work.signs, work.listed = context.scratch + plan.doubts, context.scratch + plan.signs, 0
    box.in_place = box.x.length >= finish.least_columns and plan.cuts.x.subgrids == 1
    if box.in_place:
        box.target, box.strides = first_output_of(finish.result, context, box, first_output), finish.result.box_strides
    else:
        box.target, box.strides = context.scratch + plan.sums, finish.sums
