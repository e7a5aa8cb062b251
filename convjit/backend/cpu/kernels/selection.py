"""A `Selection`. A job takes a box of windows, with an axis that has no window in the vector lanes.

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
from convjit.backend.cpu.runtime.memory import Tables, address, clear, put, quotient
from convjit.backend.cpu.runtime.records import NO_ROUTINE, WORD, Record, item, offset_of, record, size_of
from convjit.backend.cpu.runtime.schedule import Context, Job, Place, Step, locate, place
from convjit.backend.cpu.simd import (
    Register,
    Value,
    constant,
    load,
    loop,
    minimum,
    prefetch,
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

_Bounds = Sequence[Sequence[Value]]  # along each axis, a window's first cell, its last, and the dilation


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
    taps: int  # scratch: the first and last cell of each window, in the halo


class _Stretch(NamedTuple):
    first: int
    length: int


class _Reach(NamedTuple):
    """What a job touches along one axis."""

    halo: _Stretch
    windows: _Stretch
    owned: _Stretch
    dilation: int
    taps: int


class _Part(NamedTuple):
    """A job's share of the axes with no window."""

    image: int
    channel: int
    channels: int


class _Box(NamedTuple):
    """Where a job finds an operand's cells, whose channels are adjacent."""

    start: int
    z: int  # these three are pitches
    y: int
    x: int


class _Operand(NamedTuple):
    start: Place
    strides: Strides
    is_written: bool
    move: Mover  # none if it is read in place
    copy: int  # scratch
    copy_itemsize: int
    copy_pitch: int
    box: int  # scratch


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
        ours, theirs = Side(dtype, (pixel, dtype.itemsize)), Side(view.dtype, (view.strides[3], view.strides[4]))
        in_place = not is_written and view.dtype == dtype and view.strides[4] == dtype.itemsize and not channels % width
        move = NO_ROUTINE if in_place else mover(theirs, ours) if is_written else mover(ours, theirs)
        copy, box = tables.scratch(0 if in_place else nbytes), tables.scratch(size_of(_Box))
        return _Operand(place(view), Strides(*view.strides), is_written, move, copy, dtype.itemsize, pixel, box)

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
def _find_reach(cut: _Cut, number: int, reach: Record) -> None:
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
        put(reach.taps, 2 * window, first - reach.halo.first)
        put(reach.taps, 2 * window + 1, last - reach.halo.first)


@helper
def _corner(context: Context, operand: _Operand, part: _Part, z: _Stretch, y: _Stretch, x: _Stretch) -> int:
    strides = operand.strides
    start = locate(context, operand.start) + part.image * strides.image + part.channel * strides.channel
    return start + z.first * strides.z + y.first * strides.y + x.first * strides.x


@helper
def _move(context: Context, operand: _Operand, part: _Part, z: _Stretch, y: _Stretch, x: _Stretch) -> None:
    """Between an operand and its box."""
    strides, box = operand.strides, record(_Box, context.scratch + operand.box)
    for depth in range(z.length if y.length * x.length else 0):
        ours = box.start + depth * box.z, box.y, box.x, operand.copy_itemsize
        theirs = _corner(context, operand, part, z, y, x) + depth * strides.z, strides.y, strides.x, strides.channel
        target, source = (theirs, ours) if operand.is_written else (ours, theirs)
        operand.move(
            target[0], target[1], target[2], target[3], source[0], source[1], source[2], source[3],
            y.length, x.length, part.channels,
        )  # fmt: skip


@helper
def _open_box(context: Context, operand: _Operand, part: _Part, z: _Stretch, y: _Stretch, x: _Stretch) -> int:
    """An input's cells, or zeros for the result."""
    strides, box = operand.strides, record(_Box, context.scratch + operand.box)
    if not operand.move:
        box.start, box.z, box.y, box.x = _corner(context, operand, part, z, y, x), strides.z, strides.y, strides.x
        return address(box)
    box.start, box.x, box.y = context.scratch + operand.copy, operand.copy_pitch, operand.copy_pitch * x.length
    box.z = box.y * y.length
    if operand.is_written:
        clear(box.start, box.z * z.length)
    else:
        _move(context, operand, part, z, y, x)
    return address(box)


def _offset(indices: Sequence[Value], pitches: Sequence[Value]) -> Value:
    z, y, x = (index * pitch for index, pitch in zip(indices, pitches, strict=True))
    return z + y + x


@routine
def _job_routine(dtype: np.dtype, width: int, greatest: bool, gives_cells: bool, kernel: tuple[int, ...] | None) -> Job:
    """Without a `kernel`, the window's size is data."""
    size, reach_bytes, tap_type = dtype.itemsize, size_of(_Reach), INT32 if dtype.itemsize == 4 else INT64

    def numbered_taps(bounds: _Bounds, pitches: Sequence[Value]) -> Iterator[tuple[Value, Value]]:
        """With their byte offsets. A known kernel repeats the last cell for those that are missing, to no effect."""

        def along(axis: int) -> Iterator[Value]:
            first, last, dilation = bounds[axis]
            if kernel is None:
                return loop(first, last + 1, dilation)
            return (minimum(first + dilation * tap, last) if tap else first for tap in range(kernel[axis]))

        number = Register(constant(0, tap_type))
        for z in along(0):
            for y in along(1):
                for x in along(2):
                    yield splat(number.value, width), _offset((z, y, x), pitches)
                    number.value += 1

    def choose(keys: Value, pitches: Sequence[Value], bounds: _Bounds) -> Value:
        """In each lane, the number of the tap."""
        best = Register(load(keys + _offset([first for first, *_ in bounds], pitches), dtype, width))
        chosen = Register(constant(0, tap_type, width))
        for number, offset in numbered_taps(bounds, pitches):
            key = load(keys + offset, dtype, width)
            prefetch(keys + offset + tuning.SELECTION_PREFETCH_BYTES)
            wins = (key > best.value if greatest else key < best.value) | key.is_nan()
            best.value, chosen.value = select(wins, key, best.value), select(wins, number, chosen.value)
        return chosen.value

    def hand_over(chosen: Value, window: Value, cells: Value, pitches: Sequence[Value], bounds: _Bounds) -> None:
        value = Register(load(window, dtype, width))
        prefetch(window + tuning.SELECTION_PREFETCH_BYTES)
        for number, offset in numbered_taps(bounds, pitches):
            cell = load(cells + offset, dtype, width)
            if gives_cells:
                store(cells + offset, cell + select(chosen.equals(number), value.value, cell.like(0)))
            else:
                value.value = select(chosen.equals(number), cell, value.value)
        if not gives_cells:
            store(window, value.value)

    @unrolled
    def select_box(reaches: Value, key_box: Value, cell_box: Value, window_box: Value, channels: Value) -> None:
        def windows_along(axis: int) -> Iterator[tuple[Value, tuple[Value, ...]]]:
            """Those that have a cell, with their bounds."""
            reach = reaches + axis * reach_bytes
            taps, dilation = (word(reach + offset_of(_Reach, name)) for name in ("taps", "dilation"))
            for window in loop(0, word(reach + offset_of(_Reach, "windows") + offset_of(_Stretch, "length"))):
                first, last = word(taps, 2 * window), word(taps, 2 * window + 1)
                with when(first <= last):
                    yield window, (first, last, dilation)

        (keys, *key_pitches), (cells, *cell_pitches), (windows, *window_pitches) = (
            [word(box, field) for field in range(len(_Box._fields))] for box in (key_box, cell_box, window_box)
        )
        for z, depths in windows_along(0):
            for y, rows in windows_along(1):
                for x, columns in windows_along(2):
                    window, bounds = windows + _offset((z, y, x), window_pitches), (depths, rows, columns)
                    for lane in loop(0, channels * size, width * size):
                        chosen = choose(keys + lane, key_pitches, bounds)
                        hand_over(chosen, window + lane, cells + lane, cell_pitches, bounds)

    def selection_job(plan: _Selection, context: Context, job: int) -> None:
        reaches, part, rest = context.scratch + plan.reaches, record(_Part, context.scratch + plan.part), job
        for axis in range(2, -1, -1):
            cut, reach = item(_Cut, plan.cuts, axis), item(_Reach, reaches, axis)
            boxes = quotient(cut.outputs + cut.box - 1, cut.box)
            _find_reach(cut, rest - quotient(rest, boxes) * boxes, reach)
            reach.dilation, reach.taps, rest = cut.dilation, context.scratch + cut.taps, quotient(rest, boxes)
            _list_taps(cut, reach)
        blocks = quotient(plan.channels + plan.block - 1, plan.block)
        part.image = quotient(rest, blocks)
        part.channel = (rest - part.image * blocks) * plan.block
        part.channels = min(plan.block, plan.channels - part.channel)
        z, y, x = item(_Reach, reaches, 0), item(_Reach, reaches, 1), item(_Reach, reaches, 2)
        keys = _open_box(context, plan.keys, part, z.halo, y.halo, x.halo)
        cells = record(_Box, _open_box(context, plan.cells, part, z.halo, y.halo, x.halo))
        windows = _open_box(context, plan.windows, part, z.windows, y.windows, x.windows)
        select_box(reaches, keys, address(cells), windows, part.channels)
        if gives_cells:
            cells.start += (z.owned.first - z.halo.first) * cells.z + (y.owned.first - y.halo.first) * cells.y
            cells.start += (x.owned.first - x.halo.first) * cells.x
            _move(context, plan.cells, part, z.owned, y.owned, x.owned)
        else:
            _move(context, plan.windows, part, z.windows, y.windows, x.windows)

    return selection_job
