"""Where neither a window nor a channel's weights are negative, Winograd's rounding must not make the output so.

Each chunk of a block's weights has a row of floors: 0 for an output with no negative weight, and -inf for the others.
An output under its floor is raised to it, unless its own window has a negative cell.
"""

from typing import NamedTuple, Protocol

import numpy as np

from convjit.backend.cpu.kernels.direct import Direct
from convjit.backend.cpu.microkernels.product import Panel, Span
from convjit.backend.cpu.runtime.jit import helper, routine
from convjit.backend.cpu.runtime.machine import VECTOR_BYTES, lanes
from convjit.backend.cpu.runtime.memory import get, stack_bytes
from convjit.backend.cpu.runtime.records import item, record, size_of
from convjit.backend.cpu.runtime.schedule import Context
from convjit.backend.cpu.simd import Register, Value, constant, load, loop, maximum, minimum, store, unrolled
from convjit.backend.cpu.tiling.blocks import Band, Block
from convjit.backend.cpu.tiling.pixels import list_pixels

_SPAN_BYTES = size_of(Span)


class Floors(NamedTuple):
    start: int  # in a packed block
    chunks: int


class RaiseToFloors(Protocol):
    def __call__(
        self,
        direct: Direct,
        floors: Floors,
        context: Context,
        boxes: int,
        count: int,
        band: Band,
        number: int,
        packed: int,
    ) -> None: ...


@routine
def floor_routine(dtype: np.dtype, vectors: int) -> RaiseToFloors:
    width, size, row_bytes = lanes(dtype), dtype.itemsize, vectors * VECTOR_BYTES
    new_row = stack_bytes(row_bytes)

    def vectors_of(address: Value, outputs: Value) -> list[Value]:
        return [load(address + v * VECTOR_BYTES, dtype, width, outputs - v * width) for v in range(vectors)]

    @unrolled
    def join_chunks(rows: Value, chunks: Value, floors: Value) -> Value:
        """Whether any output has a floor."""
        found = rows.like(0)
        for offset in range(0, row_bytes, VECTOR_BYTES):
            floor = Register(constant(0, dtype, width))
            for chunk in loop(0, chunks):
                floor.value = minimum(floor.value, load(rows + chunk * row_bytes + offset, dtype, width))
            store(floors + offset, floor.value)
            found |= floor.value.equals(0).any()
        return found

    @unrolled
    def is_under(target: Value, floors: Value, outputs: Value) -> Value:
        under = target.like(0)
        for value, floor in zip(vectors_of(target, outputs), vectors_of(floors, outputs), strict=True):
            under |= (value < floor).any()
        return under

    @unrolled
    def lift(target: Value, floors: Value, outputs: Value) -> None:
        for v, (value, floor) in enumerate(zip(vectors_of(target, outputs), vectors_of(floors, outputs), strict=True)):
            store(target + v * VECTOR_BYTES, maximum(value, floor), outputs - v * width)

    @unrolled
    def has_negative(cells: Value, nbytes: Value) -> Value:
        found = Register(cells.like(0))
        for offset in loop(0, nbytes, VECTOR_BYTES):
            found.value |= (load(cells + offset, dtype, width, (nbytes - offset) // size) < 0).any()
        return found.value

    @helper
    def window_has_negative(direct: Direct, entry: int, first_input: int) -> int:
        panels = direct.panels
        stop = item(Panel, panels.address, panels.length - 1).stop_span
        for address in range(record(Panel, panels.address).first_span, stop, _SPAN_BYTES):
            span = record(Span, address)
            if has_negative(get(entry + span.entry, 0) + span.start + first_input * size, span.nbytes):
                return 1
        return 0

    def raise_to_floors(
        direct: Direct, floors: Floors, context: Context, boxes: int, count: int, band: Band, number: int, packed: int
    ) -> None:
        row, scratch, block = new_row(), context.scratch, item(Block, direct.blocks, number)
        if not join_chunks(packed + floors.start, floors.chunks, row):
            return
        first_input = block.first_input - band.channels.first_input
        for pixel in range(list_pixels(direct.pixels, scratch, boxes, count)):
            target = (
                get(scratch + direct.pixels.targets, pixel) + (block.first_output - band.channels.first_output) * size
            )
            entry = get(scratch + direct.pixels.entries, pixel)
            if is_under(target, row, block.outputs) and not window_has_negative(direct, entry, first_input):
                lift(target, row, block.outputs)

    return raise_to_floors
