"""A job's outputs as one list, so that a tile of pixels may span rows and boxes.

The list goes region by region. Outputs whose taps lie on the padding alike are then neighbours, and a tile of them can
skip those taps.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from convjit.backend.cpu import tuning
from convjit.backend.cpu.runtime.jit import helper
from convjit.backend.cpu.runtime.memory import List, Tables, get, quotient
from convjit.backend.cpu.runtime.records import WORD, item
from convjit.backend.cpu.simd.sequence import put_sequence
from convjit.backend.cpu.tiling.boxes import Box, Entries, Strip
from convjit.backend.cpu.tiling.jobs import Tiling
from convjit.counts import ceil_div
from convjit.geometry import Axis


class Stretch(NamedTuple):
    """Outputs along one axis, of which a box has every `subgrids`-th."""

    first: int
    stop: int
    subgrids: int


class Region(NamedTuple):
    y: Stretch
    x: Stretch


class PixelList(NamedTuple):
    tile_rows: int
    entry_pitches: Entries
    regions: List
    entries: int  # these two are scratch
    targets: int

    @classmethod
    def of(cls, tiling: Tiling, tile_rows: int, tables: Tables, axes: Sequence[Axis] = ()) -> "PixelList":
        """Without the problem's `axes`, there is one region."""
        nbytes, cuts = (tiling.pixels_per_job + tile_rows) * WORD, tiling.cuts[1:]
        edges = map(_edges, axes[1:]) if axes else ([0, cut.outputs] for cut in cuts)
        rows, columns = (
            [Stretch(*ends, cut.subgrids) for ends in pairwise(along)] for along, cut in zip(edges, cuts, strict=True)
        )
        # They go back and forth, so that a tile that spans two regions still has padding in common.
        regions = [Region(y, x) for number, y in enumerate(rows) for x in columns[:: -1 if number % 2 else 1]]
        lists = tables.scratch(nbytes), tables.scratch(nbytes)
        return cls(tile_rows, Entries.of(tiling.cuts), tables.list(regions), *lists)


def outputs_off_padding(axis: Axis, tap: int) -> range:
    """Those for which the tap does not lie on zero padding."""
    if axis.mode != "zeros":
        return range(axis.outputs)
    first, stop = (ceil_div(edge + axis.before - tap * axis.dilation, axis.stride) for edge in (0, axis.size))
    return range(axis.outputs)[max(first, 0) : max(stop, 0)]


def _edges(axis: Axis) -> list[int]:
    taps = range(axis.kernel if axis.kernel <= tuning.MOST_REGION_TAPS else 0)
    reaches = [outputs_off_padding(axis, tap) for tap in taps]
    return sorted({0, axis.outputs, *(edge for reach in reaches for edge in (reach.start, reach.stop))})


@helper
def _outputs_before(strip: Strip, output: int, subgrids: int) -> int:
    ahead = max(output - strip.first, 0)
    return min(ahead if subgrids == 1 else quotient(ahead + subgrids - 1, subgrids), strip.length)


@helper
def _list_region(plan: PixelList, region: Region, box: Box, entries: int, targets: int) -> int:
    pitches, strides, rows, columns, pixels = plan.entry_pitches, box.strides, region.y, region.x, 0
    x = _outputs_before(box.x, columns.first, columns.subgrids)
    length = _outputs_before(box.x, columns.stop, columns.subgrids) - x
    first, stop = _outputs_before(box.y, rows.first, rows.subgrids), _outputs_before(box.y, rows.stop, rows.subgrids)
    for z in range(box.z.length if length else 0):
        for y in range(first, stop):
            entry = box.sources + z * pitches.z + y * pitches.y + x * pitches.x
            target = box.target + z * strides.z + y * strides.y + x * strides.x
            put_sequence(entries + pixels * WORD, length, entry, pitches.x)
            put_sequence(targets + pixels * WORD, length, target, strides.x)
            pixels += length
    return pixels


@helper
def list_pixels(plan: PixelList, scratch: int, boxes: int, count: int) -> int:
    """List the table entry and the target of each output of the boxes, repeat the last to fill a tile, and count."""
    entries, targets, pixels = scratch + plan.entries, scratch + plan.targets, 0
    for index in range(plan.regions.length):
        for number in range(count):
            region, box = item(Region, plan.regions.address, index), item(Box, boxes, number)
            pixels += _list_region(plan, region, box, entries + pixels * WORD, targets + pixels * WORD)
    put_sequence(entries + pixels * WORD, plan.tile_rows, get(entries, pixels - 1), 0)
    put_sequence(targets + pixels * WORD, plan.tile_rows, get(targets, pixels - 1), 0)
    return pixels
