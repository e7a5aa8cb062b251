"""The input, weight and output transforms, with channels in the lanes."""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from operator import add
from typing import NamedTuple, Protocol

import numpy as np

from convjit.backend.cpu.kernels.winograd.algebra import matrices
from convjit.backend.cpu.microkernels.dots import Dot
from convjit.backend.cpu.microkernels.epilogue import Ending, EndTypes, end_sums
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.machine import VECTOR_BYTES, lanes
from convjit.backend.cpu.runtime.memory import address
from convjit.backend.cpu.runtime.records import item, size_of
from convjit.backend.cpu.simd import (
    Register,
    Value,
    constant,
    convert,
    load,
    loop,
    minimum,
    multiply_add,
    select,
    shuffle,
    store,
    unrolled,
    word,
)
from convjit.backend.cpu.simd.value import fields_at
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
    """Says whether any output is not finite, unless it applies the `ending`."""

    def __call__(
        self, patches: int, count: int, source: int, pitch: int, outputs: int, ending: Ending, box_strides: Strides
    ) -> int: ...


def combine(coefficients: np.ndarray, values: Sequence[Value]) -> Value:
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
    columns = [[combine(row, column) for row in along[0]] for column in zip(*inner, strict=True)]
    return [value for row in zip(*columns, strict=True) for value in row]


@routine
def input_routine(dot: Dot, cell_dtype: np.dtype, patch: Index, taps: Index, stride: int) -> TransformInputs:
    along = [matrices(*sizes).input for sizes in zip(patch, taps, strict=True)]
    width, widening = lanes(dot.accumulator), dot.staged.itemsize // cell_dtype.itemsize
    step = width * cell_dtype.itemsize

    @unrolled
    def transform_patch(
        entry: Value, z_entries: Value, y_entries: Value, inputs: Value, nbytes: Value, target: Value, slots: Value
    ) -> None:
        for first in loop(0, nbytes, step):
            offset = minimum(first, nbytes - step)

            def read(cell: Index, start: Value = inputs + offset) -> Value:
                pixel = word(entry + z_entries * cell[0] + y_entries * cell[1], cell[2] * stride)
                return convert(load(pixel + start, cell_dtype, width), dot.accumulator)

            for point, value in enumerate(_transform(along, read)):
                store(target + offset * widening + word(slots, point), dot.rounded(value, dot.staged))

    def transform_inputs(
        patches: int, count: int, entry: int, z_entries: int, y_entries: int, inputs: int, nbytes: int,
        target: int, pitch: int, slots: int,
    ) -> None:  # fmt: skip
        for number in range(count):
            start = item(Patch, patches, number).entry + entry
            transform_patch(start, z_entries, y_entries, inputs, nbytes, target + number * pitch, slots)

    return transform_inputs


@routine
def weight_routine(dot: Dot, width: int, patch: Index, taps: Index) -> TransformWeights:
    """For rows of `width` weights, of which each bundle comes out interleaved."""
    along = [matrices(*sizes).weight for sizes in zip(patch, taps, strict=True)]
    dtype, count, bundle = dot.accumulator, lanes(dot.accumulator) // dot.bundle, dot.bundle
    row_bytes, interleaved = (
        width * dtype.itemsize,
        [row * count + lane for lane in range(count) for row in range(bundle)],
    )

    @unrolled
    def transform_vectors(
        source: Value, z: Value, y: Value, x: Value, nbytes: Value, target: Value, slots: Value
    ) -> None:
        for row in loop(0, nbytes // bundle, row_bytes):
            for offset in loop(0, row.like(row_bytes), VECTOR_BYTES // bundle):

                def read(tap: Index, start: Value = source + row * bundle + offset) -> Value:
                    first = start + z * tap[0] + y * tap[1] + x * tap[2]
                    return shuffle([load(first + n * row_bytes, dtype, count) for n in range(bundle)], interleaved)

                for point, value in enumerate(_transform(along, read)):
                    store(target + row + offset + word(slots, point), dot.rounded(value, dot.packed))

    def transform_weights(
        source: int, z_pitch: int, y_pitch: int, x_pitch: int, nbytes: int, target: int, slots: int
    ) -> None:
        transform_vectors(source, z_pitch, y_pitch, x_pitch, nbytes, target, slots)

    return transform_weights


@routine
def output_routine(
    dot: Dot, patch: Index, taps: Index, vectors: int, types: EndTypes | None, activation: str | None
) -> TransformOutputs:
    """With `types`, it applies the epilogue."""
    along, dtype = [matrices(*sizes).output for sizes in zip(patch, taps, strict=True)], dot.accumulator
    points, width, block_bytes = [matrix.shape[1] for matrix in along], lanes(dtype), vectors * VECTOR_BYTES

    def find_targets(patch_address: Value, strides: Sequence[Value]) -> list[Value]:
        """An output beyond the box goes where the first does, so they are written from the last."""
        _, first, *room = fields_at(Patch, patch_address)
        targets = []
        for output in product(*map(range, patch)):
            target = reduce(add, map(Value.__mul__, strides, output), first)
            for left, index in zip(room, output, strict=True):
                target = select(left > index, target, first) if index else target
            targets.append(target)
        return targets[::-1]

    def transformed(start: Value) -> list[Value]:
        def read(point: Index) -> Value:
            return load(start + int(np.ravel_multi_index(point, points)) * block_bytes, dtype, width)

        return _transform(along, read)[::-1]

    @unrolled
    def write_patch(source: Value, patch_address: Value, outputs: Value, _: Value, *strides: Value) -> Value:
        """Whether any output is not finite."""
        targets, poison = find_targets(patch_address, strides), Register(constant(0, dtype, width))
        for offset in loop(0, source.like(block_bytes), VECTOR_BYTES):
            values = transformed(source + offset)
            for target, value in zip(targets, values, strict=True):
                store(target + outputs + offset, value)
            poison.value = multiply_add(reduce(add, values), 0, poison.value)
        return poison.value.is_nan().any()

    @unrolled
    def finish_patch(source: Value, patch_address: Value, outputs: Value, ending: Value, *strides: Value) -> None:
        assert types
        targets, block = find_targets(patch_address, strides), fields_at(Ending, ending)
        for lane in loop(0, select(block.stop_lane > 0, block.stop_lane, source.like(vectors * width)), width):
            offset = lane * dtype.itemsize
            vector = block._replace(
                bias=select(block.bias > 0, block.bias + offset, block.bias),
                slopes=block.slopes + offset,
                first_lane=block.first_lane - lane,
                stop_lane=block.stop_lane - lane,
            )
            addresses = [target + outputs + lane * types.target.itemsize for target in targets]
            end_sums([[value] for value in transformed(source + offset)], addresses, vector, dot, types, activation)

    transform_patch = finish_patch if types else write_patch

    def transform_outputs(
        patches: int, count: int, source: int, pitch: int, outputs: int, ending: Ending, box_strides: Strides
    ) -> int:
        poisoned = 0
        for number in range(count):
            poisoned |= transform_patch(
                source + number * pitch, patches + number * PATCH_BYTES, outputs, address(ending),
                box_strides.z, box_strides.y, box_strides.x,
            )  # fmt: skip
        return poisoned

    return transform_outputs
