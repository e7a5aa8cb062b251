"""Stage: the only part of a pass that knows the input's type, layout and padding.

It gives a core a table of addresses for a box's halo: one per pixel (z, y, x) when channels go in the vector lanes, or
one per row (channel, z, y) when pixels do. They point into the input if it can be read as it is, and otherwise into
a converted copy of the halo.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.machine import VECTOR_BYTES, pixel_pitch, skewed
from convjit.backend.cpu.runtime.memory import WORD, Tables, call, item, put, quotient, record, size_of
from convjit.backend.cpu.runtime.schedule import locate, place
from convjit.backend.cpu.simd.sequence import put_sequence
from convjit.backend.cpu.tiling.boxes import Box, Steps
from convjit.backend.cpu.tiling.jobs import Tiling
from convjit.backend.cpu.transfer.gather import Source, gather_routine, look_up, plan_border
from convjit.backend.cpu.transfer.move import Side, find_pattern, mover
from convjit.counts import round_up
from convjit.geometry import ZERO
from convjit.problem import Problem, View


class _Edge(NamedTuple):
    cell: int
    column: int


class Staging(NamedTuple):
    """What a core asks of stage."""

    planar: bool
    dtype: np.dtype
    always_copy: bool = False
    dense: bool = False  # no gaps between copied pixels
    segments: Sequence[int] = (0,)
    via: np.dtype | None = None  # a type to round to on the way
    into: View | None = None  # gather into this, rather than into scratch memory

    def reads_in_place(self, problem: Problem) -> bool:
        """Rows are always copied: an image's pitch often puts them all in the same few cache sets."""
        x = problem.x
        return not (self.planar or self.always_copy) and x.dtype == self.dtype and x.strides[4] == x.dtype.itemsize

    def side(self, channels: int) -> Side:
        size = self.dtype.itemsize
        if self.into:
            return Side(self.dtype, (self.into.strides[3], self.into.strides[4]))
        return Side(self.dtype, (size, None) if self.planar else (channels * size if self.dense else None, size))

    def cycles(self, problem: Problem, cell_step: int) -> float:
        """Roughly, for each output pixel."""
        x = problem.x
        if self.reads_in_place(problem):
            return 0
        pattern = find_pattern(
            self.side(x.shape[4]), Side(x.dtype, (x.strides[3] * cell_step, x.strides[4])), x.shape[4]
        )
        vectors = x.shape[4] * self.dtype.itemsize / VECTOR_BYTES
        cells = prod(min(axis.stride, axis.kernel) for axis in problem.axes)
        return 1.3 * cells * pattern.cycles * (max(vectors, 1) if pattern.name == "across" else vectors)


def copy_steps(staging: Staging, tiling: Tiling) -> tuple[Steps, int]:
    """The layout of a halo's copy, and the bytes from one segment of a row to the next."""
    depth, rows, columns = (cut.halo for cut in tiling.cuts)
    size, channels = staging.dtype.itemsize, tiling.inputs_per_job
    if staging.planar:
        segment = round_up(columns * size, VECTOR_BYTES)
        row = skewed(segment * len(staging.segments))
        plane = skewed(depth * rows * row)
        return Steps(channels * plane, rows * row, row, size, plane), segment
    pixel = channels * size if staging.dense else pixel_pitch(channels * size)
    # The slack lets a core read whole vectors at the last pixel.
    total = round_up(depth * rows * columns * pixel, VECTOR_BYTES) + VECTOR_BYTES
    return Steps(total, rows * columns * pixel, columns * pixel, pixel, size), 0


def plan_source(problem: Problem, staging: Staging, tiling: Tiling, tables: Tables) -> Source:
    x, size = problem.x, problem.x.dtype.itemsize
    steps, segment_bytes = copy_steps(staging, tiling)
    channels = x.shape[4] if len(tiling.bands) == 1 and not staging.into else None
    readable = staging.reads_in_place(problem)
    movers, gather = [0, 0, 0], 0
    if not readable:
        to, inside = staging.side(tiling.inputs_per_job), x.strides[3] * tiling.cuts.x.cell_step
        sources = (inside, x.strides[4]), (None, x.strides[4]), (0, size)
        movers, gather = (
            [mover(to, Side(x.dtype, steps), channels, staging.via) for steps in sources],
            gather_routine(),
        )
    z, y, columns = (
        plan_border(a, cut.cell_step, cut.halo, tables) for a, cut in zip(problem.axes, tiling.cuts, strict=True)
    )
    move_inside, move_border, move_fill = movers
    return Source(
        start=place(x),
        steps=Steps(*x.strides),
        z=z,
        y=y,
        x=columns,
        fill=tables.keep(problem.fill),
        fill_row=x.shape[4] * size,
        item_size=size,
        move_inside=move_inside,
        move_border=move_border,
        move_fill=move_fill,
        copy=Steps(*staging.into.strides) if staging.into else steps,
        segments=tables.list(staging.segments),
        segment_bytes=segment_bytes,
        readable=readable,
        gather=gather,
        edges=tables.scratch(columns.halo * size_of(_Edge) if readable else 0),
    )


def table_entries(planar: bool, tiling: Tiling) -> int:
    z, y, x = tiling.cuts
    return z.halo * y.halo * (tiling.inputs_per_job if planar else x.halo)


def stage_routine(planar: bool) -> int:
    """`stage(source, run, box, first_channel, channels, copy, scratch)` fills the table at `box.sources`."""
    return _stage_rows_routine() if planar else _stage_pixels_routine()


@routine
def _stage_pixels_routine() -> Callable[..., int]:
    def stage_pixels(at: int, run: int, box_at: int, first_channel: int, channels: int, copy: int, scratch: int) -> int:
        source, box = record(Source, at), record(Box, box_at)
        width, pitch = box.x.cells, source.x.halo * WORD
        if not source.readable:
            call(source.gather, at, run, box_at, first_channel, channels, copy)
            return put_sequence(box.sources, box.z.cells * source.y.halo * source.x.halo, copy, source.copy.x)
        steps, step, edges = source.steps, source.x.cell_step, scratch + source.edges
        image = locate(run, source.start) + box.image * steps.image + first_channel * steps.channel
        fill = source.fill + first_channel * steps.channel
        box.zero = fill + ~ZERO * source.fill_row
        # Rows are listed as if they had no border, and then the cells of the border are put right.
        count = x = 0
        while x < width:
            position = box.x.position + x * step
            if 0 <= position < source.x.inside:
                x += quotient(source.x.inside - position + step - 1, step)
            else:
                edge = item(_Edge, edges, count)
                edge.cell, edge.column = x, look_up(source.x, position)
                count, x = count + 1, x + 1
        for z in range(box.z.cells):
            plane = look_up(source.z, box.z.position + z * source.z.cell_step)
            for y in range(box.y.cells):
                row = look_up(source.y, box.y.position + y * source.y.cell_step)
                table, start = box.sources + (z * source.y.halo + y) * pitch, image + plane * steps.z + row * steps.y
                if min(plane, row) < 0:
                    put_sequence(table, width, fill + ~min(plane, row) * source.fill_row, 0)
                else:
                    put_sequence(table, width, start + box.x.position * steps.x, step * steps.x)
                for number in range(count):
                    edge = item(_Edge, edges, number)
                    marker = min(plane, row, edge.column)
                    put(
                        table,
                        edge.cell,
                        start + edge.column * steps.x if marker >= 0 else fill + ~marker * source.fill_row,
                    )
        return 0

    return stage_pixels


@routine
def _stage_rows_routine() -> Callable[..., int]:
    def stage_rows(at: int, run: int, box_at: int, first_channel: int, channels: int, copy: int, scratch: int) -> int:
        source, box = record(Source, at), record(Box, box_at)
        call(source.gather, at, run, box_at, first_channel, channels, copy)
        rows = source.z.halo * source.y.halo
        for channel in range(channels):
            put_sequence(box.sources + channel * rows * WORD, rows, copy + channel * source.copy.channel, source.copy.y)
        return 0

    return stage_rows
