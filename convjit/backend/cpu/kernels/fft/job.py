"""The jobs: one prepares a kernel, and one takes a tile of one output channel through stage, the FFT and finish."""

from typing import NamedTuple

from convjit.backend.cpu.kernels.fft.remedies import NON_FINITE, Remedy
from convjit.backend.cpu.kernels.fft.rounding import ReadBox
from convjit.backend.cpu.kernels.fft.spread import WHOLE
from convjit.backend.cpu.kernels.fft.tile import Tile, Work
from convjit.backend.cpu.kernels.fft.transform import LANES, Level, transform
from convjit.backend.cpu.runtime.jit import helper, routine
from convjit.backend.cpu.runtime.machine import LINE, VECTOR_BYTES
from convjit.backend.cpu.runtime.memory import clear, get, put, quotient
from convjit.backend.cpu.runtime.records import Record, record
from convjit.backend.cpu.runtime.schedule import Context, Job, pause_if_late
from convjit.backend.cpu.tiling.boxes import Box, Cuts, find_box
from convjit.backend.cpu.transfer.finish import Finish, FinishBox, first_output_of
from convjit.backend.cpu.transfer.gather import Gather, Source
from convjit.backend.cpu.transfer.pack import Transfer, transfer


class Kernels(NamedTuple):
    """A prepared kernel is a line with the norm of its taps, then their spectrum, and then the taps."""

    weights: Transfer
    group_outputs: int
    group_pitch: int
    output_pitch: int
    distinct: int
    prepare: Job
    are_shared: bool  # or else each tile prepares its own
    start: int  # in shared or scratch memory
    pitch: int


class Scratch(NamedTuple):
    box: int
    work: int
    cells: int
    data: int
    ones: int
    doubts: int
    carries: int
    sums: int


class Tiles(NamedTuple):
    tile: Tile
    cuts: Cuts
    depth: int  # these three are the most cells that are staged
    height: int
    width: int
    inputs: int
    channels: int
    kernels: Kernels
    source: Source
    gather: Gather
    read_box: ReadBox
    remedy: Remedy
    finish_box: FinishBox
    finish: Finish
    scratch: Scratch


@helper
def _kernel_at(kernels: Kernels, context: Context, number: int) -> int:
    return kernels.start + (context.shared + number * kernels.pitch if kernels.are_shared else context.scratch)


@routine
def prepare_routine() -> Job:
    def prepare(plan: Tiles, context: Context, number: int) -> None:
        tile, kernels = plan.tile, plan.kernels
        kernel, group = _kernel_at(kernels, context, number), quotient(number, kernels.group_outputs)
        spectrum, output = kernel + LINE, number - group * kernels.group_outputs
        taps = spectrum + tile.spectrum_bytes
        clear(taps, (tile.taps + LANES) * tile.cell_bytes)
        transfer(kernels.weights, context, group * kernels.group_pitch + output * kernels.output_pitch, taps)
        put(kernel, 0, tile.spread(spectrum, tile.length, taps, tile.taps, WHOLE, 0, 0))
        transform(record(Level, tile.top), spectrum, 0)

    return prepare


@helper
def _stage(plan: Tiles, context: Context, box: Record, channel: int, cells: int) -> None:
    box.z.cells, box.y.cells = min(box.z.cells, plan.depth), min(box.y.cells, plan.height)
    box.x.cells = min(box.x.cells, plan.width)
    clear(cells, plan.tile.cells * plan.tile.cell_bytes + VECTOR_BYTES)
    first_input = quotient(channel, plan.kernels.group_outputs) * plan.inputs
    plan.gather(plan.source, context, box, first_input, plan.inputs, cells)
    box.in_place = box.x.length >= plan.finish.least_columns and plan.cuts.x.subgrids == 1
    if box.in_place:
        result = plan.finish.result
        box.target, box.strides = first_output_of(result, context, box, channel), result.box_strides
    else:
        box.target, box.strides = context.scratch + plan.scratch.sums, plan.finish.sums


@helper
def _start_work(plan: Tiles, context: Context, work: Record, channel: int) -> None:
    tile, kernels, scratch, offsets = plan.tile, plan.kernels, context.scratch, plan.scratch
    number = channel % kernels.distinct
    if not kernels.are_shared:
        kernels.prepare(plan, context, number)
    kernel = _kernel_at(kernels, context, number)
    work.taps_norm, work.spectrum, work.taps = get(kernel, 0), kernel + LINE, kernel + LINE + tile.spectrum_bytes
    work.cells, work.data, work.ones = scratch + offsets.cells, scratch + offsets.data, scratch + offsets.ones
    work.spare, work.step = work.data + tile.spectrum_bytes, NON_FINITE
    work.doubts, work.carries = scratch + offsets.doubts, scratch + offsets.carries


@routine
def job_routine() -> Job:
    def filter_tile(plan: Tiles, context: Context, job: int) -> None:
        box, work = record(Box, context.scratch + plan.scratch.box), record(Work, context.scratch + plan.scratch.work)
        tile, number = plan.tile, quotient(job, plan.channels)
        channel = job - number * plan.channels
        if not context.resumes:
            if not find_box(plan.cuts, number, box):
                return
            _start_work(plan, context, work, channel)
            _stage(plan, context, box, channel, work.cells)
            work.norms = tile.correlate(tile, work, WHOLE, 0, 0, work.taps, WHOLE, 0, 0)
            plan.read_box(tile, work, box)
        # What the doubts cost depends on the data, so no plan can bound it.
        while work.count:
            work.step = plan.remedy(tile, work)
            if pause_if_late(context):
                return
        plan.finish_box(plan.finish, context, box, channel, 1)

    return filter_tile
