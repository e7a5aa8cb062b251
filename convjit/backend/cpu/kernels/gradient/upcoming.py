"""The lines of x and dy that the next batch will stage. Tiles prefetch a few at a time, so that memory keeps busy."""

from math import prod
from typing import NamedTuple

from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels.gradient.operands import Operand, Operands, corner_of, side_of
from convjit.backend.cpu.runtime.jit import helper
from convjit.backend.cpu.runtime.machine import LINE
from convjit.backend.cpu.runtime.memory import Tables, quotient
from convjit.backend.cpu.runtime.records import WORD, Record, record, size_of
from convjit.backend.cpu.runtime.schedule import Context
from convjit.backend.cpu.simd import Value, loop, minimum, prefetch, store, word
from convjit.backend.cpu.simd.sequence import put_sequence
from convjit.backend.cpu.tiling.blocks import Band
from convjit.backend.cpu.tiling.boxes import Box, find_box
from convjit.problem import Problem


class Lookahead(NamedTuple):
    nbytes: int  # of the list of lines
    bursts: int  # about how many fall to a batch
    lines: int  # these two are scratch
    box: int


class Cursor(NamedTuple):
    """In the list of lines."""

    next: int
    stop: int
    burst: int


def plan_lookahead(problem: Problem, operands: Operands, bursts: int, tables: Tables) -> Lookahead:
    """A tile that reads dy in place waits for nothing that a cache has, since the processor sees its stream."""
    least = tuning.PREFETCHED_COPY_BYTES if operands.dy.stage or operands.dy.bundle else tuning.PREFETCHED_STREAM_BYTES
    is_near = sum(prod(view.shape) * view.dtype.itemsize for view in (problem.x, problem.y)) < least
    nbytes = 0 if is_near else tuning.L2_ROOM // LINE * WORD
    return Lookahead(nbytes, max(bursts, 1), tables.scratch(nbytes), tables.scratch(size_of(Box)))


@helper
def _list_lines(operand: Operand, context: Context, box: Box, channel: int, channels: int, at: int, stop: int) -> int:
    """Returns the new end of the list. They are only hints, so a border is taken to go on like the rest."""
    source, strides = operand.source, operand.source.strides
    corner = corner_of(source, context, box, channel)
    runs, run_pitch, run_bytes = box.x.cells, strides.x * source.x.spacing, channels * strides.channel
    if strides.channel > run_pitch:
        runs, run_pitch, run_bytes = channels, strides.channel, runs * run_pitch
    if run_pitch < run_bytes + LINE:
        runs, run_bytes = 1, runs * run_pitch
    if run_bytes < tuning.LEAST_PREFETCHED_RUN:
        return at
    for z in range(box.z.cells):
        for y in range(box.y.cells):
            for run in range(runs):
                start = corner + z * source.z.spacing * strides.z + y * source.y.spacing * strides.y + run * run_pitch
                count = min(quotient(start % LINE + run_bytes + LINE - 1, LINE), quotient(stop - at, WORD))
                put_sequence(at, count, start, LINE)
                at += count * WORD
    return at


@helper
def look_ahead(
    plan: Lookahead, operands: Operands, context: Context, first: int, stop: int, band: Band, cursor: Record
) -> None:
    """To the batch from box `first` on."""
    box = record(Box, context.scratch + plan.box)
    cursor.next = cursor.stop = context.scratch + plan.lines
    for number in range(first, min(first + operands.batch, stop) if plan.nbytes else 0):
        for is_dy in range(2):
            operand, channel, channels = side_of(operands, band, is_dy)
            find_box(operand.cuts, number, box)
            cursor.stop = _list_lines(operand, context, box, channel, channels, cursor.stop, cursor.next + plan.nbytes)
    cursor.burst = (quotient(cursor.stop - cursor.next, WORD * plan.bursts) + 1) * WORD


def prefetch_burst(cursor: Value) -> None:
    start, stop, burst = (word(cursor, field) for field in range(len(Cursor._fields)))
    stop = minimum(start + burst, stop)
    for line in loop(start, stop, WORD):
        prefetch(word(line), level=2)
    store(cursor, stop)
