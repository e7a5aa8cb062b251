"""A `Selection`. A job copies a box of windows to scratch memory, with an axis that has no window in the vector lanes.

A gradient's box owns the cells from its first window up to the next box's, and also goes through the earlier windows
that reach them. So no two jobs write one cell, and each cell's terms are added in the order of the windows.
"""

from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from convjit.backend.cpu import tuning
from convjit.backend.cpu.runtime.jit import helper, routine
from convjit.backend.cpu.runtime.link import Pass
from convjit.backend.cpu.runtime.machine import lanes
from convjit.backend.cpu.runtime.memory import Tables, clear, put, quotient
from convjit.backend.cpu.runtime.records import WORD, Record, item, offset_of, record, size_of
from convjit.backend.cpu.runtime.schedule import Context, Job, Place, Step, locate, place
from convjit.backend.cpu.simd import (
    Register,
    Value,
    constant,
    load,
    loop,
    minimum,
    select,
    splat,
    store,
    unrolled,
    when,
    word,
)
from convjit.backend.cpu.tiling.boxes import Strides
from convjit.backend.cpu.transfer.move import Mover, Side, mover
from convjit.counts import ceil_div, round_up
from convjit.geometry import UNIT_AXIS, Axis
from convjit.problem import Direction, Reduction, Selection, View
from convjit.problem.dtypes import INT32, INT64


class _Cut(NamedTuple):
    """An axis, in boxes of `box` windows."""

    size: int
    stride: int
    dilation: int
    span: int
    before: int
    counted: int  # cells from here on are in no window
    outputs: int
    box: int
    earlier: int  # windows that reach into a box from before it
    taps: int  # scratch: the byte offsets of the first and last cell of each window


class _Stretch(NamedTuple):
    """A job's cells or windows along one axis, and where they lie in their copy."""

    first: int
    length: int
    offset: int
    pitch: int


class _Reach(NamedTuple):
    """What a job touches along one axis."""

    halo: _Stretch
    windows: _Stretch
    owned: _Stretch
    tap_pitch: int
    taps: int


class _Part(NamedTuple):
    """A job's share of the axes with no window."""

    image: int
    channel: int
    channels: int


class _Operand(NamedTuple):
    start: Place
    strides: Strides
    is_written: bool
    move: Mover
    copy: int  # scratch
    copy_itemsize: int


class _Selection(NamedTuple):
    cuts: int  # these two have three records each
    reaches: int  # scratch
    part: int  # scratch
    channels: int
    block: int
    keys: _Operand
    cells: _Operand
    windows: _Operand


def plan(selection: Selection) -> Pass:
    dtype, tables, gives_cells = selection.sum_dtype, Tables(), selection.direction is Direction.INPUT_GRADIENT
    axes, (keys, cells, windows) = _arranged(selection)
    images, *_, channels = keys.shape
    width = min(lanes(dtype), 1 << (channels - 1).bit_length())
    most = tuning.SELECTION_VECTORS * width if keys.strides[4] == keys.dtype.itemsize else width
    block = round_up(ceil_div(channels, ceil_div(channels, most)), width)
    pixel = block * dtype.itemsize
    earlier = [(axis.span - 1) // axis.stride if gives_cells else 0 for axis in axes]
    box = _fit_box(axes, earlier, tuning.SELECTION_HALO_BYTES // pixel)
    visited = [own + more for own, more in zip(box, earlier, strict=True)]
    halo_bytes = pixel * prod(map(_halo, axes, visited))

    def operand(view: View, nbytes: int, is_written: bool) -> _Operand:
        sides = Side(dtype, (pixel, dtype.itemsize)), Side(view.dtype, (view.strides[3], view.strides[4]))
        move = mover(*sides[::-1]) if is_written else mover(*sides)
        return _Operand(place(view), Strides(*view.strides), is_written, move, tables.scratch(nbytes), dtype.itemsize)

    cuts = [
        _Cut(
            *(axis.size, axis.stride, axis.dilation, axis.span, axis.before, axis.counted[1], axis.outputs),
            *(own, more, tables.scratch(2 * WORD * (own + more))),
        )
        for axis, own, more in zip(axes, box, earlier, strict=True)
    ]
    data = _Selection(
        cuts=tables.list(cuts).address,
        reaches=tables.scratch(3 * size_of(_Reach)),
        part=tables.scratch(size_of(_Part)),
        channels=channels,
        block=block,
        keys=operand(keys, halo_bytes, False),
        cells=operand(cells, halo_bytes, gives_cells),
        windows=operand(windows, pixel * prod(visited), not gives_cells),
    )
    kernel = tuple(axis.kernel for axis in axes)
    short = kernel if max(kernel) <= tuning.SELECTION_UNROLLED_TAPS else None
    job = _job_routine(dtype, width, selection.reduction is Reduction.MAXIMUM, gives_cells, short)
    jobs = images * ceil_div(channels, block) * prod(ceil_div(cut.outputs, cut.box) for cut in cuts)
    vectors = jobs * (2 * halo_bytes + pixel * prod(visited) * prod(kernel)) / (width * dtype.itemsize)
    return Pass(tables, [Step(job, tables.add(data), jobs)], vectors * tuning.STREAMED_VECTOR_CYCLES)


def _arranged(selection: Selection) -> tuple[list[Axis], list[View]]:
    """The keys, x and y, where the channels are whichever axis with no window fills vectors best."""
    views = [selection.keys, selection.x, selection.y]
    images, *_, channels = selection.x.shape
    if all(view.strides[0] == channels * view.strides[4] for view in views):
        views = [view._replace(shape=(1, *view.shape[1:4], images * channels)) for view in views]
    keys = views[0]
    axes = [UNIT_AXIS.over(keys.shape[0]), *selection.axes, UNIT_AXIS.over(keys.shape[4])]
    plain = [n for n in (4, 3, 2, 1, 0) if axes[n].is_plain and axes[n].counted[1] == axes[n].size]
    best = max(plain, key=lambda n: (min(keys.shape[n], lanes(selection.sum_dtype)), -abs(keys.strides[n])))
    order = [*(n for n in (0, 4, 1, 2, 3) if n != best), best]
    return [axes[n] for n in order[1:4]], [view.permute(*order) for view in views]


def _halo(axis: Axis, windows: int) -> int:
    """The most cells that so many windows read or own. The outermost boxes also own those that no window reads."""
    unread = max(-axis.before, 0) + max(axis.size - axis.end, 0)
    return min((windows - 1) * axis.stride + max(axis.span, axis.stride) + unread, axis.size)


def _fit_box(axes: Sequence[Axis], earlier: Sequence[int], most_pixels: int) -> list[int]:
    """Halve the axis that adds the least work, and keep rows long."""
    box = [axis.outputs for axis in axes]
    while prod(_halo(axes[n], box[n] + earlier[n]) for n in range(3)) > most_pixels:
        if not (longer := [n for n in range(3) if box[n] > 4 * earlier[n] + 1]):
            break
        cut = max(longer, key=lambda n: box[n] / (earlier[n] + (1 if n == 2 else 1 / 64)))
        box[cut] = ceil_div(box[cut], 2)
    return box


@helper
def _find_reach(cut: _Cut, number: int, cell_pitch: int, window_pitch: int, reach: Record) -> None:
    """Of box `number`."""
    first, stop = number * cut.box, min((number + 1) * cut.box, cut.outputs)
    low = min(max(first * cut.stride - cut.before, 0), cut.size) if first else 0
    high = min(max(stop * cut.stride - cut.before, 0), cut.size) if stop < cut.outputs else cut.size
    reach.owned.first, reach.owned.length = low, high - low
    first = max(first - cut.earlier, 0)
    reach.windows.first, reach.windows.length = first, stop - first
    low = min(low, max(first * cut.stride - cut.before, 0))
    high = min(max(high, (stop - 1) * cut.stride - cut.before + cut.span), cut.size)
    reach.halo.first, reach.halo.length = low, high - low
    reach.halo.offset, reach.windows.offset, reach.owned.offset = 0, 0, (reach.owned.first - low) * cell_pitch
    reach.halo.pitch, reach.windows.pitch, reach.owned.pitch = cell_pitch, window_pitch, cell_pitch
    reach.tap_pitch = cut.dilation * cell_pitch


@helper
def _list_taps(cut: _Cut, reach: _Reach) -> None:
    """A window with no cell gets a last one before its first."""
    for window in range(reach.windows.length):
        first = (reach.windows.first + window) * cut.stride - cut.before
        last = first + cut.span - 1
        if first < 0:
            first += quotient(cut.dilation - 1 - first, cut.dilation) * cut.dilation
        if last >= cut.counted:
            last -= quotient(last - cut.counted + cut.dilation, cut.dilation) * cut.dilation
        first, last = (0, -1) if last < first else (first - reach.halo.first, last - reach.halo.first)
        put(reach.taps, 2 * window, first * reach.halo.pitch)
        put(reach.taps, 2 * window + 1, last * reach.halo.pitch)


@helper
def _transfer(context: Context, operand: _Operand, part: _Part, z: _Stretch, y: _Stretch, x: _Stretch) -> None:
    """Between an operand and its copy."""
    strides, copy = operand.strides, context.scratch + operand.copy + z.offset + y.offset + x.offset
    start = locate(context, operand.start) + part.image * strides.image + part.channel * strides.channel
    start += z.first * strides.z + y.first * strides.y + x.first * strides.x
    for depth in range(z.length if y.length * x.length else 0):
        ours = copy + depth * z.pitch, y.pitch, x.pitch, operand.copy_itemsize
        theirs = start + depth * strides.z, strides.y, strides.x, strides.channel
        target, source = (theirs, ours) if operand.is_written else (ours, theirs)
        operand.move(
            target[0], target[1], target[2], target[3], source[0], source[1], source[2], source[3],
            y.length, x.length, part.channels,
        )  # fmt: skip


@routine
def _job_routine(dtype: np.dtype, width: int, greatest: bool, gives_cells: bool, kernel: tuple[int, ...] | None) -> Job:
    """Without a `kernel`, the window's size is data."""
    size, reach_bytes, tap_type = dtype.itemsize, size_of(_Reach), INT32 if dtype.itemsize == 4 else INT64

    def numbered_taps(bounds: Sequence[Sequence[Value]]) -> Iterator[tuple[Value, Value]]:
        """With their byte offsets. A known kernel repeats the last cell for those that are missing, to no effect."""

        def along(axis: int) -> Iterator[Value]:
            first, last, pitch = bounds[axis]
            if kernel is None:
                return loop(first, last + 1, pitch)
            return (minimum(first + pitch * tap, last) if tap else first for tap in range(kernel[axis]))

        number = Register(constant(0, tap_type))
        for z in along(0):
            for y in along(1):
                for x in along(2):
                    yield splat(number.value, width), z + y + x
                    number.value += 1

    def select_vector(keys: Value, cells: Value, window: Value, bounds: Sequence[Sequence[Value]]) -> None:
        corner = bounds[0][0] + bounds[1][0] + bounds[2][0]
        best = Register(load(keys + corner, dtype, width))
        chosen = Register(constant(0, tap_type, width) if gives_cells else load(cells + corner, dtype, width))
        for number, offset in numbered_taps(bounds):
            key = load(keys + offset, dtype, width)
            wins = (key > best.value if greatest else key < best.value) | key.is_nan()
            best.value = select(wins, key, best.value)
            chosen.value = select(wins, number if gives_cells else load(cells + offset, dtype, width), chosen.value)
        if not gives_cells:
            return store(window, chosen.value)
        gradient = load(window, dtype, width)
        for number, offset in numbered_taps(bounds):
            total = load(cells + offset, dtype, width)
            store(cells + offset, select(chosen.value.equals(number), total + gradient, total))
        return None

    @unrolled
    def select_box(reaches: Value, keys: Value, cells: Value, windows: Value, pixel_bytes: Value) -> None:
        def windows_along(axis: int) -> Iterator[tuple[Value, tuple[Value, ...]]]:
            """The byte offset of each that has a cell, and its bounds."""
            reach = reaches + axis * reach_bytes
            stretch = reach + offset_of(_Reach, "windows")
            taps, tap_pitch = (word(reach + offset_of(_Reach, name)) for name in ("taps", "tap_pitch"))
            count, window_pitch = (word(stretch + offset_of(_Stretch, name)) for name in ("length", "pitch"))
            for window in loop(0, count):
                first, last = word(taps, 2 * window), word(taps, 2 * window + 1)
                with when(first <= last):
                    yield window * window_pitch, (first, last, tap_pitch)

        for z, depths in windows_along(0):
            for y, rows in windows_along(1):
                for x, columns in windows_along(2):
                    for lane in loop(0, pixel_bytes, width * size):
                        select_vector(keys + lane, cells + lane, windows + z + y + x + lane, (depths, rows, columns))

    def selection_job(plan: _Selection, context: Context, job: int) -> None:
        scratch, reaches, rest = context.scratch, context.scratch + plan.reaches, job
        halo_bytes = window_bytes = pixel_bytes = plan.block * size
        for axis in range(2, -1, -1):
            cut, reach = item(_Cut, plan.cuts, axis), item(_Reach, reaches, axis)
            boxes = quotient(cut.outputs + cut.box - 1, cut.box)
            _find_reach(cut, rest - quotient(rest, boxes) * boxes, halo_bytes, window_bytes, reach)
            reach.taps = scratch + cut.taps
            _list_taps(cut, reach)
            halo_bytes, window_bytes = halo_bytes * reach.halo.length, window_bytes * reach.windows.length
            rest = quotient(rest, boxes)
        part, blocks = record(_Part, scratch + plan.part), quotient(plan.channels + plan.block - 1, plan.block)
        part.image = quotient(rest, blocks)
        part.channel = (rest - part.image * blocks) * plan.block
        part.channels = min(plan.block, plan.channels - part.channel)
        z, y, x = item(_Reach, reaches, 0), item(_Reach, reaches, 1), item(_Reach, reaches, 2)
        keys, cells, windows = scratch + plan.keys.copy, scratch + plan.cells.copy, scratch + plan.windows.copy
        _transfer(context, plan.keys, part, z.halo, y.halo, x.halo)
        if gives_cells:
            _transfer(context, plan.windows, part, z.windows, y.windows, x.windows)
            clear(cells, halo_bytes)
            select_box(reaches, keys, cells, windows, pixel_bytes)
            _transfer(context, plan.cells, part, z.owned, y.owned, x.owned)
        else:
            _transfer(context, plan.cells, part, z.halo, y.halo, x.halo)
            clear(windows, window_bytes)
            select_box(reaches, keys, cells, windows, pixel_bytes)
            _transfer(context, plan.windows, part, z.windows, y.windows, x.windows)

    return selection_job
