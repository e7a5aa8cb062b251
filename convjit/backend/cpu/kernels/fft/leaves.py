"""The transform's last two levels, and the product of the spectra.

A leaf is a square of points. It is split along the points, transposed, and split again with a block in each lane.
"""

from collections.abc import Iterator
from functools import partial
from math import sqrt
from typing import Any, NamedTuple

import numpy as np

from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels.fft.arithmetic import OFFSET
from convjit.backend.cpu.kernels.fft.floats import LANES
from convjit.backend.cpu.kernels.fft.points import (
    POINT_BYTES,
    TWIDDLE_BYTES,
    Points,
    join,
    load_twiddle,
    number_of,
    split,
)
from convjit.backend.cpu.kernels.fft.roots import roots
from convjit.backend.cpu.runtime.machine import LINE
from convjit.backend.cpu.simd import Register, Value, constant, loop, prefetch, select, splat, stack_memory, when
from convjit.backend.cpu.simd.reductions import across_lanes
from convjit.problem.dtypes import FLOAT64


class Leaves(NamedTuple):
    """Consecutive ones."""

    points: Points  # of the first
    spectrum: Value  # or 0
    rows: Value  # of twiddles
    number: Value

    def each(self) -> Iterator[tuple[Points, Points, Value]]:
        """A leaf's points, the kernel's, and its twiddles."""
        points = self.points
        for leaf in loop(0, self.number):
            own, taps = (start + leaf * (LANES * points.pitch) for start in (points.first, self.spectrum))
            row = self.rows + leaf * (2 * (LANES - 1) * points.words * TWIDDLE_BYTES)
            yield points._replace(first=own), points._replace(first=taps), row


def _lane_root(power: int, points: Points) -> Any:
    """What takes a leaf's second twiddles to those of each lane's block."""
    parts = roots(power * np.arange(LANES), LANES**2)[:, : points.words].copy().view(float).T
    return number_of([constant(part.tolist(), FLOAT64, LANES) for part in parts], points.offset)


def _prefetch(taps: Points, number: Value | int) -> None:
    """One point of a later leaf."""
    for line in range(0, taps.words * POINT_BYTES, LINE):
        prefetch(taps.first + taps.pitch * (number + tuning.FFT_LEAVES_AHEAD * LANES) + line)


def transform_plain(leaves: Leaves) -> None:
    """The steps are too short to overlap, unless each goes through all the leaves."""
    multiplies = leaves.spectrum > 0
    for points, _, row in leaves.each():
        points.store(split(points.load, partial(load_twiddle, row, 1), LANES))
    for points, _, _ in leaves.each():
        points.transpose()
    for points, taps, row in leaves.each():
        twiddles = {n: load_twiddle(row, 1, LANES - 1 + n).times(_lane_root(n, points)) for n in range(1, LANES)}
        spectrum = dict(split(points.load, twiddles.__getitem__, LANES))
        with when(~multiplies):
            points.store(spectrum.items())
        with when(multiplies):
            for number in range(LANES):
                _prefetch(taps, number)
            products = [spectrum[number].times(taps.load(number).conjugate()) for number in range(LANES)]
            points.store(join(products.__getitem__, twiddles.__getitem__, LANES))
    with when(multiplies):
        for points, _, _ in leaves.each():
            points.transpose()
        for points, _, row in leaves.each():
            points.store(join(points.load, partial(load_twiddle, row, 1), LANES))


def transform_doubled(leaves: Leaves, back: Value) -> None:
    """Both levels share their code, since so much of it would miss the processor's cache of decoded instructions."""
    pitch, there, multiplies = 2 * POINT_BYTES, leaves.points.offset, leaves.spectrum > 0
    side, both, room = leaves.number.like(LANES), leaves.number.like(2), stack_memory(3 * LANES * pitch)

    def table(number: Value | int) -> Points:
        """Of each level's twiddles, and then of the lanes' roots."""
        return leaves.points._replace(first=room + number * (LANES * pitch))

    table(2).store((power, _lane_root(power, leaves.points)) for power in range(1, LANES))
    for points, taps, row in leaves.each():
        for power in loop(1, side):
            table(0).store([(power, load_twiddle(row, 2, power))])
            table(1).store([(power, load_twiddle(row, 2, power + (LANES - 1)).times(table(2).load(power)))])
        for level in loop(0, both):
            block = points._replace(offset=select(level > 0, there * sqrt(LANES), there))
            block.store(split(block.load, table(level).load, LANES))
            with when(level < 1):
                points.transpose()
        # The grid for the whole way back would be far coarser than a leaf needs, and leave large low parts.
        sizes = Register(there.like(0.0))
        for number in loop(0, side):
            points.store([(number, point := points.load(number).normalized())])
            with when(multiplies):
                sizes.value += point.size() * taps.load(number).size()
        with when(multiplies):
            block = points._replace(offset=splat(across_lanes(sizes.value), LANES) * OFFSET)
            for number in loop(0, side):
                _prefetch(taps, number)
                block.store([(number, block.load(number).times(taps.load(number).conjugate()))])
            for level in loop(0, both):
                block.store(join(block.load, table(level ^ 1).load, LANES, select(level > 0, back, block.offset)))
                with when(level < 1):
                    points.transpose()
