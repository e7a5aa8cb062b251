"""Reads the input through its border tables: this is where padding happens."""

from collections.abc import Callable
from typing import NamedTuple

from convjit.backend.cpu.runtime.jit import helper, routine
from convjit.backend.cpu.runtime.memory import List, Tables, call, get, quotient, record
from convjit.backend.cpu.runtime.schedule import Place, locate
from convjit.backend.cpu.tiling.boxes import Box, Steps
from convjit.geometry import Axis, border_table


class Border(NamedTuple):
    """An axis's `border_table`, and the spacing and most cells of a halo along it."""

    inside: int
    lead: int
    table: List
    cell_step: int
    halo: int


class Source(NamedTuple):
    """The input as stage sees it."""

    start: Place
    steps: Steps
    z: Border
    y: Border
    x: Border
    fill: int
    fill_row: int
    item_size: int
    move_inside: int
    move_border: int
    move_fill: int
    copy: Steps  # of the halo's copy; `image` is from one box's to the next
    segments: List  # a copied row holds these runs of halo cells, given as position offsets
    segment_bytes: int
    readable: bool  # in place
    gather: int
    edges: int  # scratch


def plan_border(axis: Axis, cell_step: int, halo: int, tables: Tables) -> Border:
    inside, table = border_table(axis)
    return Border(inside, axis.lead, tables.list(table), cell_step, halo)


@helper
def new_rows(source: Source, run: int, box: Box, channel: int) -> int:
    """Where the input rows start that earlier boxes have not read. Only a hint: it may lie outside the input."""
    steps, z, y = source.steps, box.z.position + box.z.cells - box.z.length, box.y.position + box.y.cells - box.y.length
    offset = z * steps.z + y * steps.y + box.x.position * steps.x + channel * steps.channel
    return locate(run, source.start) + box.image * steps.image + offset


@helper
def look_up(border: Border, position: int) -> int:
    """The index that a position reads. A tile's overhang repeats the table's last entry, and is never stored."""
    if position < 0:
        return get(border.table.address, border.lead + position)
    if position < border.inside:
        return position
    return get(border.table.address, min(border.lead + position - border.inside, border.table.length - 1))


@helper
def _next_run(border: Border, position: int, most: int) -> tuple[int, int, int]:
    """The index, its change from cell to cell, and the length of the longest even run of cells from `position`."""
    index, step = look_up(border, position), border.cell_step
    if 0 <= position < border.inside:
        return index, step, min(most, quotient(border.inside - position + step - 1, step))
    change = look_up(border, position + step) - index if index >= 0 else 0
    length = 1
    while length < most and not 0 <= position + length * step < border.inside:
        following = look_up(border, position + length * step)
        if following != index + length * change or (following < 0) != (index < 0):
            break
        length += 1
    return index, change, length


@routine
def gather_routine() -> Callable[..., int]:
    def gather(source_at: int, run: int, box_at: int, first_channel: int, channels: int, copy: int) -> int:
        """Copy a box's halo, as few blocks as its border allows."""
        source, box = record(Source, source_at), record(Box, box_at)
        steps, to = source.steps, source.copy
        image = locate(run, source.start) + box.image * steps.image + first_channel * steps.channel
        for z in range(box.z.cells):
            plane = look_up(source.z, box.z.position + z * source.z.cell_step)
            y = 0
            while y < box.y.cells:
                row, row_change, rows = _next_run(source.y, box.y.position + y * source.y.cell_step, box.y.cells - y)
                x = segment = 0
                while segment < source.segments.length:
                    position = box.x.position + get(source.segments.address, segment) + x * source.x.cell_step
                    column, change, columns = _next_run(source.x, position, box.x.cells - x)
                    marker = min(plane, row, column)
                    if marker < 0:
                        move, row_step, step, channel_step = source.move_fill, 0, 0, source.item_size
                        start = source.fill + ~marker * source.fill_row + first_channel * source.item_size
                    else:
                        move = source.move_inside if change == source.x.cell_step else source.move_border
                        row_step, step, channel_step = row_change * steps.y, change * steps.x, steps.channel
                        start = image + plane * steps.z + row * steps.y + column * steps.x
                    target = copy + z * to.z + y * to.y + x * to.x + segment * source.segment_bytes
                    call(
                        move,
                        target,
                        to.y,
                        to.x,
                        to.channel,
                        start,
                        row_step,
                        step,
                        channel_step,
                        rows,
                        columns,
                        channels,
                    )
                    x += columns
                    if x == box.x.cells:
                        x, segment = 0, segment + 1
                y += rows
        return 0

    return gather
