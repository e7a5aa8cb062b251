"""Pads rows in scratch memory with copies of their own pixels."""

from functools import partial
from typing import Protocol

import numpy as np

from convjit.backend.cpu.microkernels.folds.common import cover
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.machine import VECTOR_BYTES
from convjit.backend.cpu.simd import Value, load, loop, select, shuffle, splat, store, unrolled, when


class Padder(Protocol):
    """The source moves on by `change` pixels, which is -1, 0 or 1, for each one of the target."""

    def __call__(
        self, target: int, source: int, change: int, pixels: int, channels: int, rows: int, pitch: int
    ) -> None: ...


@routine
def border_routine(size: int, planar: bool) -> Padder:
    """For elements of `size` bytes. It may read a vector on either side of its source."""
    dtype, width = np.dtype(f"u{size}"), VECTOR_BYTES // size

    def copy_pixels(target: Value, source: Value, change: Value, first: Value, _: int, count: Value | None) -> None:
        start = source + first * change * size
        backwards = shuffle([load(start - (width - 1) * size, dtype, width)], range(width)[::-1])
        others = select(change.equals(0), splat(load(start, dtype), width), load(start, dtype, width))
        store(target + first * size, select(change < 0, backwards, others), count)

    def copy_channels(target: Value, source: Value, first: Value, _: int, count: Value | None) -> None:
        store(target + first * size, load(source + first * size, dtype, width), count)

    @unrolled
    def copy_rows(
        target: Value, source: Value, change: Value, pixels: Value, channels: Value, rows: Value, pitch: Value
    ) -> None:
        if planar:
            with when(pixels.equals(1)):
                for row in loop(0, rows * pitch, pitch):
                    store(target + row, load(source + row, dtype))
            with when(pixels > 1):
                for row in loop(0, rows * pitch, pitch):
                    cover(pixels, width, 1, partial(copy_pixels, target + row, source + row, change))
        else:
            for pixel in loop(0, pixels * channels * size, channels * size):
                for row in loop(0, rows * pitch, pitch):
                    cover(
                        channels, width, 1, partial(copy_channels, target + row + pixel, source + row + pixel * change)
                    )

    def border(target: int, source: int, change: int, pixels: int, channels: int, rows: int, pitch: int) -> None:
        copy_rows(target, source, change, pixels, channels, rows, pitch)

    return border
