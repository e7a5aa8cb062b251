"""From rows of x and dy to the factors of the products, and from the slots' sums to the taps."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from convjit.backend.cpu.kernels.winograd.transforms import combine
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.machine import VECTOR_BYTES, lanes
from convjit.backend.cpu.runtime.memory import List, address
from convjit.backend.cpu.runtime.records import WORD, item, size_of
from convjit.backend.cpu.simd import (
    Register,
    Value,
    constant,
    either,
    load,
    loop,
    maximum,
    multiply_add,
    select,
    splat,
    store,
    unrolled,
    when,
    word,
)

Sums = tuple[tuple[float, ...], ...]  # the coefficients of each


class Mix(NamedTuple):
    """A row of a copy, plus or minus another. They are given in bytes from the row of the first output."""

    row: int
    other: int
    sign: int  # of the other, or 0
    is_paired: bool


class Pairing(NamedTuple):
    """The outputs of a box along an axis: those from `start` to `stop` are in pairs, and the others are single."""

    start: int
    stop: int
    length: int


class Factors(NamedTuple):
    """Each sum of cells has a region, with a row of channels for each pair or single. The singles' come last."""

    start: int  # scratch
    pitch: int
    region_bytes: int
    channel_bytes: int
    cell_pitch: int  # in the copy


class TransformRow(Protocol):
    """`pairs` and `singles` are where the row's first go, in the first region."""

    def __call__(self, factors: Factors, mix: Mix, row: int, pairing: Pairing, pairs: int, singles: int) -> None: ...


class Addend(NamedTuple):
    """A slot's part in a tap."""

    slot: int  # in bytes
    weight: int  # as bits


class Tap(NamedTuple):
    first_addend: int
    stop_addend: int
    target: int


class Gathering(NamedTuple):
    taps: List
    inputs: int
    input_pitch: int  # of the targets


class GatherTaps(Protocol):
    """For one block. Says whether any result is not finite. If it `repairs`, it replaces only those that were not.

    A result is raised to zero where its cell of `x_lows`, which go by tap and input, and its cell of `dy_lows` are.
    """

    def __call__(
        self, plan: Gathering, slots: int, x_lows: int, low_pitch: int, dy_lows: int, outputs: int, sums: int,
        repairs: bool,
    ) -> int: ...  # fmt: skip


def mix_of(coefficients: Sequence[float], start: int, pitch: int, is_paired: bool) -> Mix:
    """F(2,3) never needs more than two rows, nor a first one negated."""
    (_, row), *others = sorted((-value, start + index * pitch) for index, value in enumerate(coefficients) if value)
    return Mix(row, others[0][1], -int(others[0][0]), is_paired) if others else Mix(row, row, 0, is_paired)


def bits(number: float, dtype: np.dtype) -> int:
    return int(np.array([number, 0], dtype).view(np.int64)[0])


@routine
def row_routine(dtype: np.dtype, of_pair: Sums, of_single: Sums) -> TransformRow:
    width = lanes(dtype)

    def transformer(sums: Sums, outputs: int, first_region: int) -> Callable[..., None]:
        @unrolled
        def transform(factors: Value, mix: Value, row: Value, count: Value, target: Value) -> None:
            _, pitch, region_bytes, channel_bytes, cell_pitch = (word(factors, n) for n in range(len(Factors._fields)))
            sign = splat(word(mix, 2).cast("sitofp", dtype), width)
            rows = row + word(mix, 0), row + word(mix, 1)

            def transform_cells(mixes: bool) -> None:
                for number in loop(0, count):
                    first, second = (each + number * outputs * cell_pitch for each in rows)
                    start = target + number * pitch + region_bytes * first_region
                    for offset in loop(0, channel_bytes, VECTOR_BYTES):
                        cells = [load(first + offset + cell_pitch * cell, dtype, width) for cell in range(len(sums[0]))]
                        for cell, value in enumerate(cells if mixes else ()):
                            other = load(second + offset + cell_pitch * cell, dtype, width)
                            cells[cell] = multiply_add(other, sign, value)
                        for region, coefficients in enumerate(sums):
                            store(start + offset + region_bytes * region, combine(np.array(coefficients), cells))

            with either(word(mix, 2).equals(0)) as (plain, mixed):
                with plain:
                    transform_cells(False)
                with mixed:
                    transform_cells(True)

        return transform

    transform_pairs, transform_singles = transformer(of_pair, 2, 0), transformer(of_single, 1, len(of_pair))

    def transform_row(factors: Factors, mix: Mix, row: int, pairing: Pairing, pairs: int, singles: int) -> None:
        step = factors.cell_pitch
        transform_pairs(
            address(factors), address(mix), row + pairing.start * step, (pairing.stop - pairing.start) >> 1, pairs
        )
        for side in range(2):
            first, stop = (pairing.stop, pairing.length) if side else (0, pairing.start)
            transform_singles(address(factors), address(mix), row + first * step, stop - first, singles)
            singles += (stop - first) * factors.pitch

    return transform_row


@routine
def gather_routine(dtype: np.dtype, vectors: int) -> GatherTaps:
    width, size, offsets = lanes(dtype), dtype.itemsize, range(0, vectors * VECTOR_BYTES, VECTOR_BYTES)
    row_bytes = vectors * VECTOR_BYTES

    def is_finite(value: Value) -> Value:
        return value.apply("fabs") < float("inf")

    @unrolled
    def gather_tap(
        first: Value, stop: Value, slots: Value, x_low: Value, dy_lows: Value, outputs: Value, target: Value,
        repairs: Value,
    ) -> Value:  # fmt: skip
        totals = [Register(constant(0, dtype, width)) for _ in offsets]
        for addend in loop(first, stop, size_of(Addend)):
            weight, row = splat(load(addend + WORD, dtype), width), slots + word(addend)
            for offset, total in zip(offsets, totals, strict=True):
                total.value = multiply_add(load(row + offset, dtype, width), weight, total.value)
        with when(load(x_low, dtype).equals(0)):
            for offset, total in zip(offsets, totals, strict=True):
                is_raised = load(dy_lows + offset, dtype, width).equals(0) & is_finite(total.value)
                total.value = select(is_raised, maximum(total.value, 0), total.value)
        with when(repairs > 0):
            for offset, total in zip(offsets, totals, strict=True):
                old = load(target + offset, dtype, width)
                total.value = select(is_finite(old), old, total.value)
        flaws, limit = target.like(0), splat(outputs.cast("sitofp", dtype), width)
        for offset, total in zip(offsets, totals, strict=True):
            store(target + offset, total.value)
            # Lanes beyond the outputs hold anything.
            lanes_used = constant([*range(offset // size, offset // size + width)], dtype, width) < limit
            flaws |= (~is_finite(total.value) & lanes_used).any()
        return flaws

    def gather_taps(
        plan: Gathering, slots: int, x_lows: int, low_pitch: int, dy_lows: int, outputs: int, sums: int,
        repairs: bool,
    ) -> int:  # fmt: skip
        flaws = 0
        for number in range(plan.inputs):
            for index in range(plan.taps.length):
                tap = item(Tap, plan.taps.address, index)
                flaws |= gather_tap(
                    tap.first_addend, tap.stop_addend, slots + number * row_bytes,
                    x_lows + index * low_pitch + number * size, dy_lows, outputs,
                    sums + tap.target + number * plan.input_pitch, repairs,
                )  # fmt: skip
        return flaws

    return gather_taps
