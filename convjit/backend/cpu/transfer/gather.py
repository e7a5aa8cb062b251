"""Reads the input through its border tables: this is where padding happens."""

from typing import Any, NamedTuple, Protocol

from convjit.backend.cpu.runtime.jit import helper, routine
from convjit.backend.cpu.runtime.memory import List, Tables, get, quotient
from convjit.backend.cpu.runtime.schedule import Context, Place, locate
from convjit.backend.cpu.tiling.boxes import Box, Strides
from convjit.backend.cpu.transfer.move import Mover
from convjit.geometry import Axis, border_table


class Border(NamedTuple):
    """An axis's `border_table`, and the spacing and most cells of a halo along it."""

    inside: int
    lead: int
    table: List
    spacing: int
    halo: int


class Gaps(NamedTuple):
    """Along an axis whose windows lie apart, only the first `read` of every `period` halo cells are copied."""

    period: int = 1
    read: int = 1


class Gather(Protocol):
    def __call__(
        self, source: Any, context: Context, box: Box, first_channel: int, channels: int, copy: int
    ) -> None: ...


class Source(NamedTuple):
    """The input as stage sees it."""

    start: Place
    strides: Strides
    z: Border
    y: Border
    x: Border
    z_gaps: Gaps
    y_gaps: Gaps  # `y.spacing` is from one period to the next
    fill: int
    fill_row: int
    item_size: int
    move_inside: Mover
    move_border: Mover
    move_fill: Mover
    copy: Strides  # of the halo's copy; `image` is from one box's to the next
    segments: List  # a copied row holds these runs of halo cells, given as position offsets
    segment_bytes: int
    gather: Gather  # unless the input is read in place
    least_lent_columns: int  # the rows of a planar box this wide that meets no border are read in place; or 0
    edges: int  # scratch


def plan_border(axis: Axis, spacing: int, halo: int, tables: Tables) -> Border:
    inside, table = border_table(axis)
    return Border(inside, axis.lead, tables.list(table), spacing, halo)


@helper
def new_rows(source: Source, context: Context, box: Box, channel: int) -> int:
    """Where the input rows start that earlier boxes have not read. Only a hint: it may lie outside the input."""
    strides, z, y = (
        source.strides,
        box.z.position + box.z.cells - box.z.length,
        box.y.position + box.y.cells - box.y.length,
    )
    offset = z * strides.z + y * strides.y + box.x.position * strides.x + channel * strides.channel
    return locate(context, source.start) + box.image * strides.image + offset


@helper
def look_up(border: Border, position: int) -> int:
    """The index that a position reads. A tile's overhang repeats the table's last entry, and is never stored."""
    if position < 0:
        return get(border.table.address, border.lead + position)
    if position < border.inside:
        return position
    return get(border.table.address, min(border.lead + position - border.inside, border.table.length - 1))


@helper
def next_run(border: Border, position: int, most: int) -> tuple[int, int, int]:
    """The index, its change from cell to cell, and the length of the longest even run of cells from `position`."""
    index, spacing = look_up(border, position), border.spacing
    if 0 <= position < border.inside:
        return index, spacing, min(most, quotient(border.inside - position + spacing - 1, spacing))
    change = look_up(border, position + spacing) - index if index >= 0 else 0
    length = 1
    while length < most and not 0 <= position + length * spacing < border.inside:
        following = look_up(border, position + length * spacing)
        if following != index + length * change or (following < 0) != (index < 0):
            break
        length += 1
    return index, change, length


@helper
def _copy_rows(source: Source, plane: int, start: int, copy: int, box: Box, fill: int, channels: int, y: int) -> None:
    """Rows of one plane, a period apart from `y` on, as few blocks as the border allows."""
    strides, copied, period = source.strides, source.copy, source.y_gaps.period
    position, left = box.y.position + y * source.y.spacing, box.y.cells - y
    if period > 1:
        position, left = box.y.position + quotient(y * source.y.spacing, period), quotient(left + period - 1, period)
    while left:
        row, row_change, rows = next_run(source.y, position, left)
        x = segment = 0
        while segment < source.segments.length:
            across = box.x.position + get(source.segments.address, segment) + x * source.x.spacing
            column, change, columns = next_run(source.x, across, box.x.cells - x)
            marker = min(plane, row, column)
            if marker < 0:
                move, row_pitch, column_pitch, channel_pitch = source.move_fill, 0, 0, source.item_size
                origin = fill + ~marker * source.fill_row
            else:
                move = source.move_inside if change == source.x.spacing else source.move_border
                row_pitch, column_pitch, channel_pitch = row_change * strides.y, change * strides.x, strides.channel
                origin = start + row * strides.y + column * strides.x
            target = copy + y * copied.y + x * copied.x + segment * source.segment_bytes
            move(
                target, period * copied.y, copied.x, copied.channel,
                origin, row_pitch, column_pitch, channel_pitch, rows, columns, channels,
            )  # fmt: skip
            x += columns
            if x == box.x.cells:
                x, segment = 0, segment + 1
        y, position, left = y + rows * period, position + rows * source.y.spacing, left - rows


@routine
def gather_routine() -> Gather:
    def gather(source: Source, context: Context, box: Box, first_channel: int, channels: int, copy: int) -> None:
        strides, fill = source.strides, source.fill + first_channel * source.item_size
        image = locate(context, source.start) + box.image * strides.image + first_channel * strides.channel
        for first in range(0, box.z.cells, source.z_gaps.period):
            for z in range(first, first + source.z_gaps.read):
                plane = look_up(source.z, box.z.position + z * source.z.spacing)
                for y in range(source.y_gaps.read):
                    _copy_rows(
                        source, plane, image + plane * strides.z, copy + z * source.copy.z, box, fill, channels, y
                    )

    return gather
