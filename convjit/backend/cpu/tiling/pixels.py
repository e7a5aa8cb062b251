"""A job's outputs as one list, so that a tile of pixels may span rows and boxes."""

from typing import NamedTuple

from convjit.backend.cpu.runtime.jit import helper
from convjit.backend.cpu.runtime.memory import Tables, get
from convjit.backend.cpu.runtime.records import WORD, item
from convjit.backend.cpu.simd.sequence import put_sequence
from convjit.backend.cpu.tiling.boxes import Box, Entries
from convjit.backend.cpu.tiling.jobs import Tiling


class PixelList(NamedTuple):
    tile_rows: int
    entry_pitches: Entries
    entries: int  # these two are scratch
    targets: int

    @classmethod
    def of(cls, tiling: Tiling, tile_rows: int, tables: Tables) -> "PixelList":
        nbytes = (tiling.pixels_per_job + tile_rows) * WORD
        return cls(tile_rows, Entries.of(tiling.cuts), tables.scratch(nbytes), tables.scratch(nbytes))


@helper
def list_pixels(plan: PixelList, scratch: int, boxes: int, count: int) -> int:
    """List the table entry and the target of each output of the boxes, repeat the last to fill a tile, and count."""
    entries, targets, pixels = scratch + plan.entries, scratch + plan.targets, 0
    for number in range(count):
        box = item(Box, boxes, number)
        for z in range(box.z.length):
            for y in range(box.y.length):
                entry = box.sources + z * plan.entry_pitches.z + y * plan.entry_pitches.y
                target = box.target + z * box.strides.z + y * box.strides.y
                put_sequence(entries + pixels * WORD, box.x.length, entry, plan.entry_pitches.x)
                put_sequence(targets + pixels * WORD, box.x.length, target, box.strides.x)
                pixels += box.x.length
    put_sequence(entries + pixels * WORD, plan.tile_rows, get(entries, pixels - 1), 0)
    put_sequence(targets + pixels * WORD, plan.tile_rows, get(targets, pixels - 1), 0)
    return pixels
