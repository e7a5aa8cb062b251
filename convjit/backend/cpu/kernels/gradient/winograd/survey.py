"""What the promises need to know about a box: whether dy is masked there, and which channels have negative cells."""

from functools import reduce
from typing import Protocol

import numpy as np

from convjit.backend.cpu.kernels.gradient.operands import Operand
from convjit.backend.cpu.runtime.jit import helper, routine
from convjit.backend.cpu.runtime.machine import VECTOR_BYTES, lanes
from convjit.backend.cpu.runtime.memory import List, get, stack_bytes
from convjit.backend.cpu.runtime.schedule import Context, locate
from convjit.backend.cpu.simd import Register, Value, convert, load, loop, minimum, splat, store, unrolled
from convjit.backend.cpu.tiling.blocks import Block
from convjit.backend.cpu.tiling.boxes import Box, Cut, Strip
from convjit.problem.dtypes import INT64


class IsMasked(Protocol):
    """Whether a pixel of dy, in the box or beside it, is zero in all of these outputs."""

    def __call__(self, dy: Operand, context: Context, box: Box, channels: Block) -> int: ...


class LowerLows(Protocol):
    """`lows` has a row of channels for each tap. They start at zero, and fall if the tap meets a negative cell.

    `taps` has the offset of each in the box's cells.
    """

    def __call__(self, operand: Operand, box: Box, channels: int, taps: List, lows: int, pitch: int) -> None: ...


@helper
def _with_neighbours(cut: Cut, strip: Strip) -> tuple[int, int]:
    first = strip.first - cut.subgrids if strip.first >= cut.subgrids else strip.first
    return first, min(strip.first + strip.length * cut.subgrids + 1, cut.outputs)


@routine
def mask_routine(types: tuple[np.dtype, ...]) -> IsMasked:
    """A cell of dy goes through these types."""

    @unrolled
    def is_zero(cell: Value) -> Value:
        return reduce(convert, types, load(cell, types[0])).equals(0).cast("zext", INT64)

    def is_masked(dy: Operand, context: Context, box: Box, channels: Block) -> int:
        strides, cuts = dy.source.strides, dy.cuts
        image = locate(context, dy.source.start) + box.image * strides.image + channels.first_output * strides.channel
        (top, bottom), (left, right) = _with_neighbours(cuts.y, box.y), _with_neighbours(cuts.x, box.x)
        for z in range(box.z.length):
            y = top
            while y < bottom:
                row, x = image + (box.z.first + z * cuts.z.subgrids) * strides.z + y * strides.y, left
                while x < right:
                    channel = 0
                    while is_zero(row + x * strides.x + channel * strides.channel):
                        channel += 1
                        if channel == channels.outputs:
                            return 1
                    x += cuts.x.subgrids
                y += cuts.y.subgrids
        return 0

    return is_masked


@routine
def lows_routine(dtype: np.dtype) -> LowerLows:
    width, size = lanes(dtype), dtype.itemsize

    @unrolled
    def lower(low: Value, start: Value, *extents: Value) -> None:
        """Over a count and a pitch along each axis."""
        depth, z_pitch, rows, y_pitch, columns, x_pitch = extents
        lowest = Register(load(low, dtype, width))
        for z in loop(0, depth):
            for y in loop(0, rows):
                row = start + z * z_pitch + y * y_pitch
                for cell in loop(row, row + columns * x_pitch, x_pitch):
                    lowest.value = minimum(lowest.value, load(cell, dtype, width))
        store(low, lowest.value)

    @unrolled
    def may_fall(low: Value, bound: Value, count: Value) -> Value:
        """Whether a channel that has had no negative cell has a negative bound."""
        return (load(low, dtype, width).equals(0) & (load(bound, dtype, width, count) < 0)).any()

    @unrolled
    def fill(bound: Value, number: Value) -> None:
        store(bound, splat(number.cast("sitofp", dtype), width))

    new_bound = stack_bytes(VECTOR_BYTES)

    def lower_lows(operand: Operand, box: Box, channels: int, taps: List, lows: int, pitch: int) -> None:
        cells, bound = operand.cells, new_bound()
        for channel in range(0, channels, width):
            # One look at the whole halo spares the taps their own, in channels that are never negative.
            start, has_looked = box.target + channel * size, taps.length == 1
            fill(bound, -1)
            for tap in range(taps.length):
                low = lows + tap * pitch + channel * size
                if not has_looked and may_fall(low, bound, channels - channel):
                    fill(bound, 0)
                    lower(bound, start, box.z.cells, cells.z, box.y.cells, cells.y, box.x.cells, cells.x)
                    has_looked = True
                if may_fall(low, bound, channels - channel):
                    lower(
                        low, start + get(taps.address, tap),
                        box.z.length, operand.z_pitch, box.y.length, operand.y_pitch, box.x.length, operand.x_pitch,
                    )  # fmt: skip

    return lower_lows
