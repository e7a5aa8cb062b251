"""Around the inner plan: cells into a plane of values and one of presence, and their two results into one."""

from typing import NamedTuple, Protocol

import numpy as np

from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.machine import VECTOR_BYTES, lanes
from convjit.backend.cpu.runtime.memory import List, Tables
from convjit.backend.cpu.runtime.records import item
from convjit.backend.cpu.runtime.schedule import Context, Job, Place, Step, locate, place
from convjit.backend.cpu.simd import (
    Register,
    Value,
    constant,
    convert,
    load,
    loop,
    select,
    splat,
    store,
    unrolled,
    when,
)
from convjit.problem import Problem, Reduction
from convjit.problem.dtypes import FLOAT64, is_float


class Split(Protocol):
    """`presence` holds the mask, if there is one. Returns whether any cell is missing."""

    def __call__(self, values: int, presence: int, cells: int) -> int: ...


class Merge(Protocol):
    """`kernel_sum` is the address of a float64. Without `any_missing`, `weights` is not read."""

    def __call__(self, results: int, weights: int, cells: int, kernel_sum: int, any_missing: int) -> None: ...


@routine
def split_routine(dtype: np.dtype, reduction: Reduction, nan: bool, masked: bool) -> Split:
    width = lanes(dtype)

    @unrolled
    def split_cells(values: Value, presence: Value, cells: Value) -> Value:
        identity, found = constant(reduction.identity(dtype), dtype, width), Register(cells.like(0))
        for first in loop(0, cells, width):
            offset, count = first * dtype.itemsize, cells - first
            value = load(values + offset, dtype, width, count)
            tests = [value.is_nan()] * nan + [~load(presence + offset, dtype, width, count).equals(0)] * masked
            missing = tests[0] | tests[-1]
            store(values + offset, select(missing, identity, value))
            store(presence + offset, select(missing, identity, identity.like(1)))
            found.value |= missing.any()
        return found.value

    def split(values: int, presence: int, cells: int) -> int:
        return split_cells(values, presence, cells)

    return split


@routine
def merge_routine(dtype: np.dtype, reduction: Reduction, marks_empty: bool) -> Merge:
    width = lanes(dtype)

    @unrolled
    def merge_cells(results: Value, weights: Value, cells: Value, kernel_sum: Value, any_missing: Value) -> None:
        nothing = constant(0, dtype, width)
        with when(~any_missing.equals(0)):
            scale = splat(convert(load(kernel_sum, FLOAT64), dtype), width) if reduction is Reduction.MULTIPLY else 1
            for offset in loop(0, cells * dtype.itemsize, VECTOR_BYTES):
                value, weight = load(results + offset, dtype, width), load(weights + offset, dtype, width)
                empty = weight.equals(reduction.identity(dtype))
                if marks_empty:
                    value = select(empty, 1, nothing)
                else:
                    value = value if reduction.selects else value / weight * scale
                    value = select(empty, np.nan if is_float(dtype) else 0, value)
                store(results + offset, value)
        if marks_empty:
            with when(any_missing.equals(0)):
                for offset in loop(0, cells * dtype.itemsize, VECTOR_BYTES):
                    store(results + offset, nothing)

    def merge(results: int, weights: int, cells: int, kernel_sum: int, any_missing: int) -> None:
        merge_cells(results, weights, cells, kernel_sum, any_missing)

    return merge


class _Taps(NamedTuple):
    """The kernel, or one of its factors."""

    start: Place
    depth: int
    rows: int
    columns: int
    z_pitch: int
    y_pitch: int
    x_pitch: int


def plan_kernel_sum(problem: Problem, tables: Tables) -> list[Step]:
    """The step that leaves the sum of the kernel's taps at the start of shared memory, as a float64."""
    views = [view for view in (problem.w, *problem.factors) if view]
    if problem.reduction is not Reduction.MULTIPLY:
        return []
    parts = [_Taps(place(view), *(*view.shape, 1, 1)[:3], *(*view.strides, 0, 0)[:3]) for view in views]
    return [Step(_kernel_sum_routine(views[0].dtype, problem.operand_dtype), tables.add(tables.list(parts)), 1)]


@routine
def _kernel_sum_routine(dtype: np.dtype, operand_dtype: np.dtype) -> Job:
    @unrolled
    def start(total: Value) -> None:
        store(total, constant(1, FLOAT64))

    @unrolled
    def multiply_by_sum(total: Value, taps: Value, *sizes: Value) -> None:
        depth, rows, columns, z_pitch, y_pitch, x_pitch = sizes
        part = Register(constant(0, FLOAT64))
        for z in loop(0, depth):
            for y in loop(0, rows):
                for x in loop(0, columns):
                    tap = load(taps + z * z_pitch + y * y_pitch + x * x_pitch, dtype)
                    part.value += convert(convert(tap, operand_dtype), FLOAT64)
        store(total, load(total, FLOAT64) * part.value)

    def kernel_sum(parts: List, context: Context, _job: int) -> None:
        start(context.shared)
        for number in range(parts.length):
            part = item(_Taps, parts.address, number)
            multiply_by_sum(
                context.shared, locate(context, part.start),
                part.depth, part.rows, part.columns, part.z_pitch, part.y_pitch, part.x_pitch,
            )  # fmt: skip

    return kernel_sum
