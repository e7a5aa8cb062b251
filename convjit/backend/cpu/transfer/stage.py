"""Stage: the only part of a pass that knows the input's type, layout and padding.

It gives a core a table of addresses for a box's halo: one per pixel (z, y, x) when channels go in the vector lanes, or
one per row (channel, z, y) when pixels do. They point into the input if it can be read as it is, and otherwise into
a converted copy of the halo.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from convjit.backend.cpu.runtime.jit import helper, routine
from convjit.backend.cpu.runtime.machine import VECTOR_BYTES, lanes, pixel_pitch, skewed
from convjit.backend.cpu.runtime.memory import Tables, address, put, quotient
from convjit.backend.cpu.runtime.records import NO_ROUTINE, WORD, item, record, size_of
from convjit.backend.cpu.runtime.schedule import Context, locate, place
from convjit.backend.cpu.simd.sequence import put_sequence
from convjit.backend.cpu.tiling.boxes import Box, Cut, Strides, Strip
from convjit.backend.cpu.tiling.jobs import Tiling
from convjit.backend.cpu.transfer.gather import Border, Gaps, Source, gather_routine, look_up, plan_border
from convjit.backend.cpu.transfer.move import Side, mover
from convjit.counts import round_up
from convjit.geometry import ZERO
from convjit.problem import Problem, View


class Stage(Protocol):
    """Fills the table at `box.sources`, with `copy` as room for the halo."""

    def __call__(
        self, source: Source, context: Context, box: Box, first_channel: int, channels: int, copy: int
    ) -> None: ...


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
    leaves_gaps: bool = False  # planes and rows that lie between windows are not copied
    marks_zeros: bool = False  # even in a copy's table, zero padding is `box.zero`; the copy must be of x's type
    lends_rows: bool = False  # away from the border, planar rows are read in place

    def gaps(self, cut: Cut) -> Gaps:
        return Gaps(cut.cell_stride, cut.window) if self.leaves_gaps and cut.cell_stride > cut.window else Gaps()

    def reads_in_place(self, problem: Problem) -> bool:
        """Rows are mostly copied: an image's pitch often puts them all in the same few cache sets."""
        x = problem.x
        return not (self.planar or self.always_copy) and x.dtype == self.dtype and x.strides[4] == x.dtype.itemsize

    def side(self, channels: int) -> Side:
        size = self.dtype.itemsize
        if self.into:
            return Side(self.dtype, (self.into.strides[3], self.into.strides[4]))
        return Side(self.dtype, (size, None) if self.planar else (channels * size if self.dense else None, size))


def copy_strides(staging: Staging, tiling: Tiling) -> tuple[Strides, int]:
    """The layout of a halo's copy, and the bytes from one segment of a row to the next."""
    depth, rows, columns = (cut.halo for cut in tiling.cuts)
    size, channels = staging.dtype.itemsize, tiling.inputs_per_job
    if staging.planar:
        segment = round_up(columns * size, VECTOR_BYTES)
        row = skewed(segment * len(staging.segments))
        plane = skewed(depth * rows * row)
        return Strides(channels * plane, rows * row, row, size, plane), segment
    pixel = channels * size if staging.dense else pixel_pitch(channels * size)
    # The slack lets a core read whole vectors at the last pixel.
    total = round_up(depth * rows * columns * pixel, VECTOR_BYTES) + VECTOR_BYTES
    return Strides(total, rows * columns * pixel, columns * pixel, pixel, size), 0


def plan_source(problem: Problem, staging: Staging, tiling: Tiling, tables: Tables) -> Source:
    x, size = problem.x, problem.x.dtype.itemsize
    strides, segment_bytes = copy_strides(staging, tiling)
    takes_planes = staging.into and staging.into.strides[4] != size  # a few at a time
    channels = x.shape[4] if len(tiling.bands) == 1 and not takes_planes else None
    readable = staging.reads_in_place(problem)
    movers = [NO_ROUTINE] * 3
    if not readable:
        copied, inside = staging.side(tiling.inputs_per_job), x.strides[3] * tiling.cuts.x.spacing
        sources = (inside, x.strides[4]), (None, x.strides[4]), (0, size)
        movers = [mover(copied, Side(x.dtype, pitches), channels, staging.via) for pitches in sources]
    z, y, columns = (
        plan_border(a, cut.spacing, cut.halo, tables) for a, cut in zip(problem.axes, tiling.cuts, strict=True)
    )
    move_inside, move_border, move_fill = movers
    fill = np.tile(problem.fill, tiling.cuts.x.window if staging.dense and staging.marks_zeros else 1)
    y_gaps = Gaps() if readable else staging.gaps(tiling.cuts.y)
    return Source(
        start=place(x),
        strides=Strides(*x.strides),
        z=z,
        y=y._replace(spacing=y.spacing * y_gaps.period),
        x=columns,
        z_gaps=staging.gaps(tiling.cuts.z),
        y_gaps=y_gaps,
        fill=tables.keep(fill),
        fill_row=fill.shape[1] * size,
        item_size=size,
        move_inside=move_inside,
        move_border=move_border,
        move_fill=move_fill,
        copy=Strides(*staging.into.strides) if staging.into else strides,
        segments=tables.list(staging.segments),
        segment_bytes=segment_bytes,
        gather=NO_ROUTINE if readable else gather_routine(),
        least_lent_columns=lanes(staging.dtype) * staging.lends_rows,
        edges=tables.scratch(columns.halo * size_of(_Edge) if readable else 0),
    )


def table_entries(planar: bool, tiling: Tiling) -> int:
    z, y, x = tiling.cuts
    return z.halo * y.halo * (tiling.inputs_per_job if planar else x.halo)


def stage_routine(problem: Problem, staging: Staging) -> Stage:
    if staging.planar:
        return _copy_rows_routine()
    if staging.reads_in_place(problem):
        return _list_pixels_routine()
    return _copy_pixels_routine(staging.marks_zeros, staging.marks_zeros and not staging.dense)


@helper
def _list_with_zeros(source: Source, box: Box, copy: int, marks_columns: bool) -> None:
    zero = record(Box, address(box)).zero = source.fill + ~ZERO * source.fill_row
    row_spacing = quotient(source.y.spacing, source.y_gaps.period)
    for z in range(box.z.cells):
        plane = look_up(source.z, box.z.position + z * source.z.spacing)
        for y in range(box.y.cells):
            row = min(plane, look_up(source.y, box.y.position + y * row_spacing))
            first = (z * source.y.halo + y) * source.x.halo
            entries = box.sources + first * WORD
            if row == ZERO and not marks_columns:
                put_sequence(entries, box.x.cells, zero, 0)
            else:
                put_sequence(entries, box.x.cells, copy + first * source.copy.x, source.copy.x)
            for x in range(box.x.cells if marks_columns else 0):
                if min(row, look_up(source.x, box.x.position + x * source.x.spacing)) == ZERO:
                    put(entries, x, zero)


@routine
def _copy_pixels_routine(marks_zeros: bool, marks_columns: bool) -> Stage:
    """A run of a dense copy goes on through the cells that follow its first, so there only whole rows are marked."""

    def copy_pixels(source: Source, context: Context, box: Box, first_channel: int, channels: int, copy: int) -> None:
        source.gather(source, context, box, first_channel, channels, copy)
        if marks_zeros:
            _list_with_zeros(source, box, copy, marks_columns)
        else:
            put_sequence(box.sources, box.z.cells * source.y.halo * source.x.halo, copy, source.copy.x)

    return copy_pixels


@routine
def _list_pixels_routine() -> Stage:
    def list_pixels(source: Source, context: Context, box: Box, first_channel: int, channels: int, copy: int) -> None:
        width, pitch = box.x.cells, source.x.halo * WORD
        strides, spacing, edges = source.strides, source.x.spacing, context.scratch + source.edges
        image = locate(context, source.start) + box.image * strides.image + first_channel * strides.channel
        fill = source.fill + first_channel * strides.channel
        record(Box, address(box)).zero = fill + ~ZERO * source.fill_row
        # Rows are listed as if they had no border, and then the cells of the border are put right.
        count = x = 0
        while x < width:
            position = box.x.position + x * spacing
            if 0 <= position < source.x.inside:
                x += quotient(source.x.inside - position + spacing - 1, spacing)
            else:
                edge = item(_Edge, edges, count)
                edge.cell, edge.column = x, look_up(source.x, position)
                count, x = count + 1, x + 1
        for z in range(box.z.cells):
            plane = look_up(source.z, box.z.position + z * source.z.spacing)
            for y in range(box.y.cells):
                row = look_up(source.y, box.y.position + y * source.y.spacing)
                table, start = (
                    box.sources + (z * source.y.halo + y) * pitch,
                    image + plane * strides.z + row * strides.y,
                )
                if min(plane, row) < 0:
                    put_sequence(table, width, fill + ~min(plane, row) * source.fill_row, 0)
                else:
                    put_sequence(table, width, start + box.x.position * strides.x, spacing * strides.x)
                for number in range(count):
                    edge = item(_Edge, edges, number)
                    marker = min(plane, row, edge.column)
                    put(
                        table,
                        edge.cell,
                        start + edge.column * strides.x if marker >= 0 else fill + ~marker * source.fill_row,
                    )

    return list_pixels


@helper
def _is_inside(border: Border, strip: Strip) -> bool:
    return strip.position >= 0 and strip.position + (strip.cells - 1) * border.spacing < border.inside


@helper
def _lend_rows(source: Source, context: Context, box: Box, first_channel: int, channels: int) -> None:
    strides, rows = source.strides, source.y.halo
    start = locate(context, source.start) + box.image * strides.image + first_channel * strides.channel
    start += box.z.position * strides.z + box.y.position * strides.y + box.x.position * strides.x
    if source.z.halo * rows == 1:
        put_sequence(box.sources, channels, start, strides.channel)
        return
    for channel in range(channels):
        for z in range(box.z.cells):
            first = start + channel * strides.channel + z * source.z.spacing * strides.z
            entries = box.sources + (channel * source.z.halo + z) * rows * WORD
            put_sequence(entries, box.y.cells, first, source.y.spacing * strides.y)


@routine
def _copy_rows_routine() -> Stage:
    def copy_rows(source: Source, context: Context, box: Box, first_channel: int, channels: int, copy: int) -> None:
        inside = _is_inside(source.z, box.z) and _is_inside(source.y, box.y) and _is_inside(source.x, box.x)
        if inside and 0 < source.least_lent_columns <= box.x.length:
            _lend_rows(source, context, box, first_channel, channels)
            return
        source.gather(source, context, box, first_channel, channels, copy)
        rows = source.z.halo * source.y.halo
        for channel in range(channels):
            put_sequence(box.sources + channel * rows * WORD, rows, copy + channel * source.copy.channel, source.copy.y)

    return copy_rows
