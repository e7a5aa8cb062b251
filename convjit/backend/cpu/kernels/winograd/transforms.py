"""The input, weight and output transforms, with channels in the lanes."""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from operator import add
from typing import NamedTuple, Protocol

import numpy as np

from convjit.backend.cpu.kernels.winograd.algebra import matrices
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.machine import VECTOR_BYTES, lanes
from convjit.backend.cpu.runtime.records import item, size_of
from convjit.backend.cpu.simd import (
    Register,
    Value,
    constant,
    load,
    loop,
    minimum,
    multiply_add,
    select,
    store,
    unrolled,
    word,
)
from convjit.backend.cpu.tiling.boxes import Strides

Index = tuple[int, ...]


class Patch(NamedTuple):
    entry: int  # of its first cell, in the table of sources
    target: int
    depth: int  # these three are the outputs from its first to the end of the box
    rows: int
    columns: int


PATCH_BYTES = size_of(Patch)


class TransformInputs(Protocol):
    """`nbytes` of channels for `count` patches, from byte `inputs` of each cell. `slots` has each point's offset."""

    def __call__(
        self, patches: int, count: int, entry: int, z_entries: int, y_entries: int, inputs: int, nbytes: int,
        target: int, pitch: int, slots: int,
    ) -> None: ...  # fmt: skip


class TransformWeights(Protocol):
    def __call__(
        self, source: int, z_pitch: int, y_pitch: int, x_pitch: int, nbytes: int, target: int, slots: int
    ) -> None: ...


class TransformOutputs(Protocol):
    """Says whether any output is not finite. Those beyond a box go to `discard`."""

    def __call__(
        self, patches: int, count: int, source: int, pitch: int, outputs: int, discard: int, box_strides: Strides
    ) -> int: ...


def _combine(coefficients: np.ndarray, values: Sequence[Value]) -> Value:
    terms = sorted(((float(c), v) for c, v in zip(coefficients, values, strict=True) if c), key=lambda t: t[0] != 1)
    total = terms[0][1] if terms[0][0] == 1 else terms[0][1] * terms[0][0]
    for coefficient, value in terms[1:]:
        if abs(coefficient) == 1:
            total = total + value if coefficient > 0 else total - value
        else:
            total = multiply_add(value, coefficient, total)
    return total


def _transform(along: Sequence[np.ndarray], read: Callable[[Index], Value], outer: Index = ()) -> list[Value]:
    """Apply a matrix along each axis, innermost first, so that few values are alive at once. C order."""
    if not along:
        return [read(outer)]
    inner = [_transform(along[1:], read, (*outer, index)) for index in range(along[0].shape[1])]
    columns = [[_combine(row, column) for row in along[0]] for column in zip(*inner, strict=True)]
    return [value for row in zip(*columns, strict=True) for value in row]


@routine
def input_routine(dtype: np.dtype, patch: Index, taps: Index, stride: int) -> TransformInputs:
    along = [matrices(*sizes).input for sizes in zip(patch, taps, strict=True)]

    @unrolled
    def transform_patch(
        entry: Value, z_entries: Value, y_entries: Value, inputs: Value, nbytes: Value, target: Value, slots: Value
    ) -> None:
        for first in loop(0, nbytes, VECTOR_BYTES):
            offset = minimum(first, nbytes - VECTOR_BYTES)

            def read(cell: Index, start: Value = inputs + offset) -> Value:
                pixel = word(entry + z_entries * cell[0] + y_entries * cell[1], cell[2] * stride)
                return load(pixel + start, dtype, lanes(dtype))

            for point, value in enumerate(_transform(along, read)):
                store(target + offset + word(slots, point), value)

    def transform_inputs(
        patches: int, count: int, entry: int, z_entries: int, y_entries: int, inputs: int, nbytes: int,
        target: int, pitch: int, slots: int,
    ) -> None:  # fmt: skip
        for number in range(count):
            start = item(Patch, patches, number).entry + entry
            transform_patch(start, z_entries, y_entries, inputs, nbytes, target + number * pitch, slots)

    return transform_inputs


@routine
def weight_routine(dtype: np.dtype, patch: Index, taps: Index) -> TransformWeights:
    along = [matrices(*sizes).weight for sizes in zip(patch, taps, strict=True)]

    @unrolled
    def transform_vectors(
        source: Value, z: Value, y: Value, x: Value, nbytes: Value, target: Value, slots: Value
    ) -> None:
        for offset in loop(0, nbytes, VECTOR_BYTES):

            def read(tap: Index, start: Value = source + offset) -> Value:
                return load(start + z * tap[0] + y * tap[1] + x * tap[2], dtype, lanes(dtype))

            for point, value in enumerate(_transform(along, read)):
                store(target + offset + word(slots, point), value)

    def transform_weights(
        source: int, z_pitch: int, y_pitch: int, x_pitch: int, nbytes: int, target: int, slots: int
    ) -> None:
        transform_vectors(source, z_pitch, y_pitch, x_pitch, nbytes, target, slots)

    return transform_weights


@routine
def output_routine(dtype: np.dtype, patch: Index, taps: Index, vectors: int) -> TransformOutputs:
    along = [matrices(*sizes).output for sizes in zip(patch, taps, strict=True)]
    points, width, block_bytes = [matrix.shape[1] for matrix in along], lanes(dtype), vectors * VECTOR_BYTES

    @unrolled
    def transform_patch(source: Value, patch_address: Value, outputs: Value, discard: Value, *strides: Value) -> Value:
        """Whether any output is not finite."""
        room = [word(patch_address, Patch._fields.index(field)) for field in ("depth", "rows", "columns")]
        targets = []
        for output in product(*map(range, patch)):
            target = reduce(
                add, map(Value.__mul__, strides, output), word(patch_address, Patch._fields.index("target"))
            )
            for left, index in zip(room, output, strict=True):
                target = select(left > index, target, discard) if index else target
            targets.append(target + outputs)
        poison = Register(constant(0, dtype, width))
        for offset in loop(0, source.like(block_bytes), VECTOR_BYTES):

            def read(point: Index, start: Value = source + offset) -> Value:
                return load(start + int(np.ravel_multi_index(point, points)) * block_bytes, dtype, width)

            values = _transform(along, read)
            for target, value in zip(targets, values, strict=True):
                store(target + offset, value)
            poison.value = multiply_add(reduce(add, values), 0, poison.value)
        return poison.value.is_nan().any()

    def transform_outputs(
        patches: int, count: int, source: int, pitch: int, outputs: int, discard: int, box_strides: Strides
    ) -> int:
        poisoned = 0
        for number in range(count):
            patch_address = patches + number * PATCH_BYTES
            poisoned |= transform_patch(
                source + number * pitch, patch_address, outputs, discard, box_strides.z, box_strides.y, box_strides.x
            )
        return poisoned

    return transform_outputs
