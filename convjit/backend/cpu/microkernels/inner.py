"""A register tile of inner products: input channels in the lanes, and a vector for each sum until its end."""

from itertools import product
from typing import NamedTuple, Protocol

import numpy as np

from convjit.backend.cpu import tuning
from convjit.backend.cpu.microkernels.dots import Dot
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.machine import LINE, REGISTERS, VECTOR_BYTES, lanes
from convjit.backend.cpu.runtime.memory import List
from convjit.backend.cpu.runtime.records import WORD, size_of
from convjit.backend.cpu.simd import (
    Register,
    Value,
    constant,
    convert,
    load,
    loop,
    minimum,
    prefetch,
    shuffle,
    store,
    unrolled,
    when,
    word,
)
from convjit.backend.cpu.simd.summation import Totals
from convjit.counts import covered
from convjit.problem.dtypes import longest_chain


class Tap(NamedTuple):
    entry: int  # bytes from a pixel's own entry in the table of sources
    weights: int


class Matrix(NamedTuple):
    """The weights of one block."""

    taps: List
    inputs: int  # under each tap
    outputs: int
    pitch: int  # between the channels that are not in the lanes
    ahead: int = 0  # bytes from the inputs under the last tap to those that are prefetched; or 0


class MultiplyInner(Protocol):
    """`entries` and `targets` are filled up to whole tiles. `inputs` and `outputs` are added to their addresses."""

    def __call__(
        self, matrix: Matrix, weights: int, entries: int, targets: int, pixels: int, inputs: int, outputs: int
    ) -> None: ...


class InnerTile(NamedTuple):
    pixels: int
    outputs: int

    @classmethod
    def fastest(cls, pixels: int, outputs: int, streams: bool) -> "InnerTile":
        """If it `streams` its weights from beyond the first-level cache, every load is slow."""
        shapes = product(tuning.INNER_PIXELS, range(1, min(outputs, tuning.MOST_INNER_OUTPUTS) + 1))
        tiles = [cls(*shape) for shape in shapes if shape[0] * shape[1] + min(shape) + 1 <= REGISTERS]

        def cycles_per_sum(tile: InnerTile) -> float:
            cycles = max(tile.cycles, streams * sum(tile) * tuning.STREAMED_LOAD_CYCLES)
            return cycles / tile.sums * covered(pixels, tile.pixels) * covered(outputs, tile.outputs)

        return min(tiles, key=cycles_per_sum)

    @property
    def sums(self) -> int:
        return self.pixels * self.outputs

    @property
    def cycles(self) -> float:
        """For one vector of inputs. A pixel's load may straddle two cache lines, and counts twice."""
        loads = 2 * self.pixels + self.outputs
        slots = max(self.sums, loads, tuning.SUMS_TO_HIDE_LATENCY) + loads / tuning.INSTRUCTIONS_PER_SLOT
        return slots / tuning.MULTIPLY_ADDS_PER_CYCLE


def _add_lanes(vectors: list[Value]) -> Value:
    """Lane n is the total of vector n. Each is added up in the same order, so its bits do not depend on its place."""
    width = vectors[0].lanes or 1
    numbers, half = [[number] for number in range(len(vectors))], width
    while half := half // 2:
        # The first of a pair keeps the low half of each of its sums' lanes, and the second the high half.
        kept = [lane + width * bool(lane & half) for lane in range(width)]
        swapped = [(lane ^ half) + width * bool(lane & half) for lane in range(width)]
        pairs = [(first, min(first + 1, len(vectors) - 1)) for first in range(0, len(vectors), 2)]
        vectors = [
            shuffle(both, kept) + shuffle(both, swapped) for both in ([vectors[a], vectors[b]] for a, b in pairs)
        ]
        numbers = [[number for two in zip(numbers[a], numbers[b], strict=True) for number in two] for a, b in pairs]
    return shuffle(vectors, [numbers[0].index(number) for number in range(max(numbers[0]) + 1)])


@routine
def inner_routine(dot: Dot, sum_dtype: np.dtype, tile: InnerTile, in_blocks: bool) -> MultiplyInner:
    dtype, tile_pixels = dot.accumulator, tile.pixels
    width, cells_per_vector = lanes(dtype), lanes(dot.staged)
    # A block ends once it is this long, so it is shorter than twice that. The rest of the chain is left to the lanes.
    block_bytes = longest_chain(dtype) // 3 * VECTOR_BYTES

    @unrolled
    def multiply_tile(
        first_tap: Value, taps: Value, inputs: Value, output_pitch: Value, weights: Value,
        entries: Value, targets: Value, input_offset: Value, output_offset: Value,
    ) -> None:  # fmt: skip
        cells = list(product(range(tile.pixels), range(tile.outputs)))
        sums = {cell: Register(constant(0, dtype, width)) for cell in cells}
        totals, added = Totals([*sums.values()], compensated=True), Register(inputs.like(0))
        whole = (inputs & -cells_per_vector) * dot.staged.itemsize

        def add(pixels: list[Value], rows: list[Value], offset: Value, count: Value | None = None) -> None:
            # The fewer of the two kinds of operand stay in registers.
            held, streamed = (rows, pixels) if tile.outputs <= tile.pixels else (pixels, rows)
            held_type, streamed_type = (dot.packed, dot.staged) if held is rows else (dot.staged, dot.packed)
            vectors = [load(start + offset, held_type, cells_per_vector, count) for start in held]
            for one, start in enumerate(streamed):
                factor = load(start + offset, streamed_type, cells_per_vector, count)
                for other, vector in enumerate(vectors):
                    total = sums[(one, other) if held is rows else (other, one)]
                    total.value = dot.add(factor, vector, total.value)

        def end_long_block(nbytes: Value | int) -> None:
            added.value += nbytes
            with when(added.value >= block_bytes):
                totals.carry()
                added.value = inputs.like(0)

        if in_blocks:
            totals.clear()
        for tap in loop(first_tap, first_tap + taps * size_of(Tap), size_of(Tap)):
            pixels = [word(word(entries, pixel) + word(tap, 0)) + input_offset for pixel in range(tile.pixels)]
            rows = [weights + word(tap, 1) + output_pitch * output for output in range(tile.outputs)]
            for start in loop(0, whole, block_bytes) if in_blocks else [inputs.like(0)]:
                stop = minimum(start + block_bytes, whole) if in_blocks else whole
                for offset in loop(start, stop, VECTOR_BYTES):
                    add(pixels, rows, offset)
                if in_blocks:
                    end_long_block(stop - start)
            with when(inputs & (cells_per_vector - 1) > 0):
                add(pixels, rows, whole, inputs & (cells_per_vector - 1))
                if in_blocks:
                    end_long_block(VECTOR_BYTES)
        if in_blocks:
            totals.settle()
        together = max(width // tile.outputs, 1)
        for first, output in product(range(0, tile.pixels, together), range(0, tile.outputs, width)):
            own_pixels, outputs = range(tile.pixels)[first:][:together], range(tile.outputs)[output:][:width]
            vector = _add_lanes([sums[cell].value for cell in product(own_pixels, outputs)])
            for number, pixel in enumerate(own_pixels):
                own = shuffle([vector], range(number * len(outputs), (number + 1) * len(outputs)))
                store(word(targets, pixel) + output_offset + output * sum_dtype.itemsize, convert(own, sum_dtype))

    @unrolled
    def fetch_inputs(last_tap: Value, entries: Value, start: Value, inputs: Value) -> None:
        pixels = [word(word(entries, pixel) + word(last_tap)) + start for pixel in range(tile.pixels)]
        for line in loop(0, inputs * dot.staged.itemsize, LINE):
            for pixel in pixels:
                prefetch(pixel + line)

    tap_bytes = size_of(Tap)

    def multiply(
        matrix: Matrix, weights: int, entries: int, targets: int, pixels: int, inputs: int, outputs: int
    ) -> None:
        last_tap = matrix.taps.address + (matrix.taps.length - 1) * tap_bytes
        for first in range(0, pixels * WORD, tile_pixels * WORD):
            if matrix.ahead:
                fetch_inputs(last_tap, entries + first, inputs + matrix.ahead, matrix.inputs)
            multiply_tile(
                matrix.taps.address, matrix.taps.length, matrix.inputs, matrix.pitch, weights,
                entries + first, targets + first, inputs, outputs,
            )  # fmt: skip

    return multiply
