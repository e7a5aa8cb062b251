"""One transform of the whole input, which all threads share, for a kernel that is nearly as large. Only under "fast".

The top level's butterflies are cut into stretches, and each of its parts then goes there and back in a job of its own.
No output is checked, so a NaN reaches them all.
"""

from math import inf
from typing import NamedTuple

from convjit.backend import Kernel
from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels.fft import layout, tiled
from convjit.backend.cpu.kernels.fft.floats import LANES
from convjit.backend.cpu.kernels.fft.layout import Input, Result, prepare_result, stage_cells
from convjit.backend.cpu.kernels.fft.shape import whole_shape
from convjit.backend.cpu.kernels.fft.tile import OpenTile, Tile, Types
from convjit.backend.cpu.kernels.fft.transform import Level, radices
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.link import Pass
from convjit.backend.cpu.runtime.memory import Tables, clear
from convjit.backend.cpu.runtime.records import item, record
from convjit.backend.cpu.runtime.schedule import Context, Job, Step
from convjit.backend.cpu.tiling.blocks import bands_of, blocks_in_groups
from convjit.backend.cpu.tiling.boxes import Box, Cut, find_box
from convjit.backend.cpu.tiling.jobs import fit_box
from convjit.backend.cpu.transfer.pack import Transfer, bias_bytes, plan_bias, transfer
from convjit.counts import ceil_div
from convjit.problem import Problem

_STRETCH, _CLEARED = tuning.FFT_STRETCH_BYTES, tuning.FFT_CLEARED_BYTES


class _Whole(NamedTuple):
    tile: Tile
    weights: Transfer
    input: Input
    result: Result
    cells: int  # these four are in shared memory, in this order
    taps: int
    data: int
    spectrum: int


def declines(problem: Problem) -> str | None:
    if reason := tiled.declines(problem):
        return reason
    if problem.precision != "fast" or not Types.of(problem).are_floats:
        return "it takes only floating sums, under precision='fast'"
    if problem.skip_padding:
        return "it multiplies the padding"
    if any(cut.subgrids > 1 or cut.cell_stride > 1 for cut in map(Cut.along, problem.axes)):
        return "it has no stride or dilation"
    return None if problem.batch * problem.y.shape[4] == 1 else "it computes one channel of one image"


def cost(problem: Problem) -> float:
    return whole_shape(problem.axes, problem.group_inputs).cycles if problem.taps >= tuning.FEWEST_FFT_TAPS else inf


def plan(problem: Problem) -> Pass:
    tables, shape = Tables(), whole_shape(problem.axes, problem.group_inputs)
    tile, radix = layout.plan_tile(problem, shape, tables), radices(shape.length)[0]
    cuts = [shape.cuts.z, shape.cuts.y, Cut.along(problem.axes[2], LANES)]
    pieces = fit_box(cuts, tuning.FFT_PIECE_OUTPUTS, inf, widest=tuning.FFT_PIECE_OUTPUTS, flat=True)
    cells = bias_bytes(problem)
    data = cells + tile.cells_bytes + tile.taps_bytes
    whole = _Whole(
        tile=tile,
        weights=layout.plan_weights(problem, shape, tables),
        input=layout.plan_input(problem, shape, tables),
        result=layout.plan_result(problem, pieces, bands_of(blocks_in_groups(problem, 1), 1), tables),
        cells=cells,
        taps=cells + tile.cells_bytes,
        data=data,
        spectrum=data + tile.word_bytes,
    )
    at, stretches = tables.add(whole), ceil_div(tile.word_bytes // radix, _STRETCH)
    steps = [
        *plan_bias(problem, tables),
        Step(_clear_routine(), at, ceil_div(data - cells, _CLEARED)),
        Step(_stage_routine(), at, 2),
        Step(_split_routine(), at, 2 * stretches),
        Step(_part_routine(), at, radix),
        Step(_join_routine(), at, stretches),
        Step(_finish_routine(), at, layout.count_boxes(problem, pieces)),
    ]
    return Pass(tables, steps, shape.cycles, shared_bytes=whole.spectrum + tile.word_bytes)


@routine
def _clear_routine() -> Job:
    def clear_sequences(plan: _Whole, context: Context, job: int) -> None:
        start = plan.cells + job * _CLEARED
        clear(context.shared + start, min(plan.data - start, _CLEARED))

    return clear_sequences


@routine
def _stage_routine() -> Job:
    def stage_sequence(plan: _Whole, context: Context, job: int) -> None:
        if job:
            transfer(plan.weights, context, 0, context.shared + plan.taps)
        else:
            box = record(Box, context.scratch + plan.result.box)
            find_box(plan.input.cuts, 0, box)
            stage_cells(plan.input, context, box, 0, context.shared + plan.cells)

    return stage_sequence


@routine
def _split_routine() -> Job:
    def split_sequence(plan: _Whole, context: Context, job: int) -> None:
        """A stretch of the cells or of the taps, in turn."""
        tile, shared, top, start = plan.tile, context.shared, record(Level, plan.tile.plain.top), (job >> 1) * _STRETCH
        data, cells, count = (plan.spectrum, plan.taps, tile.taps) if job & 1 else (plan.data, plan.cells, tile.cells)
        tile.plain.spread(top, shared + data, start, min(top.part_bytes - start, _STRETCH), shared + cells, count, 0)

    return split_sequence


@routine
def _part_routine() -> Job:
    def correlate_part(plan: _Whole, context: Context, part: int) -> None:
        top = plan.tile.plain.top
        start, below = context.shared + part * record(Level, top).part_bytes, item(Level, top, 1)
        below.transform(below, start + plan.spectrum, 0, part, 1, 0, 0)
        below.transform(below, start + plan.data, start + plan.spectrum, part, 1, 0, 0)

    return correlate_part


@routine
def _join_routine() -> Job:
    def join_stretch(plan: _Whole, context: Context, job: int) -> None:
        top, start = record(Level, plan.tile.plain.top), job * _STRETCH
        nbytes = min(top.part_bytes - start, _STRETCH)
        top.join(context.shared + plan.data + start, nbytes, top.part_bytes, top.twiddles, 0)

    return join_stretch


@routine
def _finish_routine() -> Job:
    def finish_piece(plan: _Whole, context: Context, number: int) -> None:
        tile, result = plan.tile, plan.result
        box, work = record(Box, context.scratch + result.box), record(OpenTile, context.scratch + result.work)
        find_box(result.cuts, number, box)
        prepare_result(result, context, box, 0)
        work.data, work.words, work.error, work.quantum = context.shared + plan.data, 1, 0, 0
        result.read_box(tile, work, box, box.z.first * tile.plane + box.y.first * tile.pitch + box.x.first, box.target)
        result.finish_box(result.finish, context, box, 0, 1)

    return finish_piece


KERNEL = Kernel("whole-fft", declines, cost, plan)
