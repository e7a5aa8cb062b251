"""A box's first fold, which reads the input and leaves padded rows in scratch memory.

Padding along x comes after the fold, since a column of the border folds to what the column that it copies did.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np

from convjit.backend.cpu.kernels.separable.design import Design
from convjit.backend.cpu.kernels.separable.types import arithmetic
from convjit.backend.cpu.microkernels.folds.border import Padder, border_routine
from convjit.backend.cpu.microkernels.folds.common import Factors, Fold
from convjit.backend.cpu.microkernels.folds.direct import Shuffles, direct_routine
from convjit.backend.cpu.microkernels.folds.square import Square, square_routine
from convjit.backend.cpu.microkernels.folds.totals import totals_routine
from convjit.backend.cpu.runtime.jit import helper, routine
from convjit.backend.cpu.runtime.machine import lanes, skewed
from convjit.backend.cpu.runtime.memory import Tables, quotient
from convjit.backend.cpu.runtime.records import WORD, Record, item, record, size_of
from convjit.backend.cpu.simd.sequence import put_sequence
from convjit.backend.cpu.tiling.boxes import Strip
from convjit.backend.cpu.transfer.gather import Border, next_run, plan_border
from convjit.backend.cpu.transfer.move import Mover, Side, mover
from convjit.geometry import period
from convjit.problem import Problem


class CellRun(NamedTuple):
    """Cells of a row whose sources are `change` apart: columns of the input or a marker, or other cells of the row."""

    cell: int
    length: int
    source: int
    change: int
    is_copy: bool
    is_fill: bool
    windows: int  # the run is repeated for so many, if gaps are skipped


class Read(Protocol):
    """Folds along `strip` from `start` in the input, unless `marker` says that all of it is padding."""

    def __call__(
        self, reader: Any, scratch: int, strip: Strip, runs: int,
        start: int, marker: int, channel: int, target: int, has_fill: int,
    ) -> None: ...  # fmt: skip


class Reader(NamedTuple):
    read: Read
    fold: Fold
    along: Border
    pitch: int  # of the input, along the fold
    x: Border
    span: int  # of the cells that follow each other in the input too
    stride: int  # from one such stretch to the next
    x_pitch: int
    channel_pitch: int
    channels: int
    item_size: int
    pixel_bytes: int  # in scratch memory
    fill: int
    fill_row: int
    channel_fill: int
    pad: Padder | None
    stage: Mover | None
    staged_pitch: int
    staged: int  # these four are scratch
    table: int
    runs: int
    factors: int


def plan_reader(problem: Problem, design: Design, weights: int | None, tables: Tables) -> Reader:
    grid, cut, dtype, total = design.grid, design.first.cut, problem.x.dtype, design.types.total
    along, axis, channels = grid.z if design.is_deep else grid.y, grid.x.axis, grid.channels.axis.size
    cells, size = axis.cells_under(design.pixels), dtype.itemsize
    if design.totals_first:
        run = totals_routine(arithmetic(problem, dtype, total), channels, axis.dilation)
        fold = Fold(run, axis.kernel, axis.stride, design.pitch)
    elif design.is_square:
        kind, square = arithmetic(problem, dtype, total, weights is not None), Square.of(axis, channels, lanes(total))
        run = square_routine(kind, problem.y.dtype, design.types.division, square)
        fold = Fold(run, target_pitch=grid.y.y_pitch * cut.subgrids)
    elif design.only_descends:
        kind = arithmetic(problem, dtype, total, 0 if weights is None else cut.window)
        run = direct_routine(kind, problem.y.dtype, design.types.division, Shuffles(), descends=True)
        fold = Fold(run, cut.window, cut.cell_stride, grid.y.y_pitch * cut.subgrids, weights=weights or 0)
    else:
        pitch = skewed(design.y.cut.halo * design.pitch) if design.is_deep else design.pitch
        fold = design.first.plan(problem, weights, dtype, pitch)
        fold = fold._replace(start_row=axis.stride * grid.x.x_pitch, target_row=axis.span * design.pixel_bytes)
    pitches = grid.x.x_pitch, grid.channels.x_pitch if channels > 1 else size
    staged_pitch = skewed(cells * channels * size) * design.is_staged
    span = axis.span if design.skips_gaps else max(cells, axis.size * design.is_square)
    # Each edge has up to two kinds of run, and a border that copies turns twice in each period.
    turns = 4 + (3 * span // period(axis) if period(axis) > 1 and axis.is_padded else 0)
    if design.skips_gaps:
        turns *= 1 + min(axis.outputs - len(axis.inner_windows), design.pixels)
    fill = _fill_rows(problem, channels, cells if grid.z.axis.is_padded or grid.y.axis.is_padded else 1)
    return Reader(
        read=_read_routine(),
        fold=fold,
        along=plan_border(along.axis, cut.spacing, cut.halo, tables),
        pitch=along.x_pitch,
        x=plan_border(axis, 1, cells, tables),
        span=span,
        stride=axis.stride,
        x_pitch=pitches[0],
        channel_pitch=pitches[1],
        channels=channels,
        item_size=size,
        pixel_bytes=design.pixel_bytes,
        fill=tables.keep(fill),
        fill_row=fill[0, 0].nbytes,
        channel_fill=fill[0].nbytes * (len(fill) > 1),
        pad=border_routine(total.itemsize, channels == 1) if axis.is_padded and not design.is_square else None,
        stage=mover(Side(dtype, (channels * size, size)), Side(dtype, pitches), channels) if design.is_staged else None,
        staged_pitch=staged_pitch,
        staged=tables.scratch(cut.halo * staged_pitch),
        table=tables.scratch(cut.halo * WORD),
        runs=tables.scratch(2 * turns * size_of(CellRun)),
        factors=tables.scratch(size_of(Factors)),
    )


def _fill_rows(problem: Problem, channels: int, pixels: int) -> np.ndarray:
    """A row of each kind of padding, for each image that is a channel with a value of its own."""
    if len(problem.padding_value) == 1:
        return np.repeat(problem.fill[None, :, :1], pixels * channels, axis=2)
    return np.ascontiguousarray(np.tile(problem.fill[None] if channels > 1 else problem.fill.T[..., None], pixels))


@helper
def _set_run(run: Record, cell: int, length: int, source: int, change: int, is_copy: bool, is_fill: bool) -> None:
    run.cell, run.length, run.source, run.change = cell, length, source, change
    run.is_copy, run.is_fill, run.windows = is_copy, is_fill, 1


@helper
def _list_stretch(x: Border, position: int, first: int, cells: int, runs: int, count: int) -> int:
    """List the runs of `cells` from the row's `first` on, after `count` others. Return how many there are then."""
    cell, shift = first, position - first
    while cell < first + cells:
        index, change, length = next_run(x, cell + shift, first + cells - cell)
        if not -1 <= change <= 1:  # a circular border wraps around here
            change, length = 0, 1
        last, run = index + (length - 1) * change, item(CellRun, runs, count)
        in_row = max(position, 0) <= min(index, last) and max(index, last) < min(position + cells, x.inside)
        if in_row and index != cell + shift:
            _set_run(run, cell, length, index - shift, change, True, False)
        else:
            _set_run(run, cell, length if change else 1, index, change, False, index < 0)
            if length > 1 and not change:
                count += 1
                _set_run(item(CellRun, runs, count), cell + 1, length - 1, cell, 0, True, index < 0)
        cell, count = cell + length, count + 1
    return count


@helper
def list_runs(reader: Reader, position: int, cells: int, runs: int) -> int:
    """Say where a row gets each cell from, and return the number of runs."""
    cell = count = 0
    while cell < cells:
        span, windows = min(reader.span, cells), 1
        room = reader.x.inside - position - span
        count = _list_stretch(reader.x, position, cell, span, runs, count)
        if span < cells and min(position, room) >= 0:
            windows = min(quotient(room, reader.stride) + 1, quotient(cells - cell, span))
            item(CellRun, runs, count - 1).windows = windows
        cell, position = cell + windows * span, position + windows * reader.stride
    return count


@helper
def _list_lines(reader: Reader, scratch: int, strip: Strip, start: int, marker: int, fill: int, pixels: int) -> None:
    """Fill the table with a line for each cell of the strip, which is in the input, a copy, or a row of fill values."""
    table, channels, size, cell = scratch + reader.table, reader.channels, reader.item_size, 0
    while cell < strip.cells:
        index, change, lines = next_run(reader.along, strip.position + cell * reader.along.spacing, strip.cells - cell)
        line, pitch = start + index * reader.pitch, change * reader.pitch
        if min(index, marker) < 0:
            line, pitch = fill + ~min(index, marker) * reader.fill_row, 0
        elif reader.stage:
            copy = scratch + reader.staged + cell * reader.staged_pitch
            reader.stage(
                copy, reader.staged_pitch, channels * size, size,
                line, pitch, reader.x_pitch, reader.channel_pitch, lines, pixels, channels,
            )  # fmt: skip
            line, pitch = copy, reader.staged_pitch
        put_sequence(table + cell * WORD, lines, line, pitch)
        cell += lines


@routine
def _read_routine() -> Read:
    def read(
        reader: Reader, scratch: int, strip: Strip, runs: int,
        start: int, marker: int, channel: int, target: int, has_fill: int,
    ) -> None:  # fmt: skip
        """With `has_fill`, the rows already hold the cells that are fill values."""
        fold, table, channels = reader.fold, scratch + reader.table, reader.channels
        fill, factors = reader.fill + channel * reader.channel_fill, record(Factors, scratch + reader.factors)
        for number in range(runs):
            run = item(CellRun, scratch + reader.runs, number)
            done = run.length if run.is_copy or run.is_fill * has_fill else 0
            while done < run.length:
                column, pixels = run.source + done * run.change, run.length if run.change == 1 else 1
                _list_lines(reader, scratch, strip, start + column * reader.x_pitch, min(column, marker), fill, pixels)
                cells = target + (run.cell + done) * reader.pixel_bytes
                fold.run(fold, factors, table, 0, cells, run.windows, strip.length, pixels * channels)
                done += pixels
        for number in range(runs):
            run = item(CellRun, scratch + reader.runs, number)
            if reader.pad and run.is_copy and not run.is_fill * has_fill:
                cells, source = target + run.cell * reader.pixel_bytes, target + run.source * reader.pixel_bytes
                reader.pad(cells, source, run.change, run.length, channels, strip.length, fold.target_pitch)

    return read
