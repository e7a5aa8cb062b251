"""`Moments`, in one pass over x and in float64.

A variance is summed about the first cell of its sum, so that a large mean does not cancel it.
"""

from collections.abc import Sequence
from functools import reduce
from math import prod
from operator import add
from typing import NamedTuple

import numpy as np

from convjit.backend.cpu import tuning
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.link import Pass
from convjit.backend.cpu.runtime.machine import REGISTERS, lanes
from convjit.backend.cpu.runtime.memory import Tables, clear, quotient
from convjit.backend.cpu.runtime.schedule import Context, Job, Place, Step, locate, place
from convjit.backend.cpu.simd import (
    Register,
    Value,
    constant,
    convert,
    load,
    loop,
    maximum,
    multiply_add,
    select,
    splat,
    store,
    unrolled,
)
from convjit.backend.cpu.simd.reductions import across_lanes
from convjit.backend.cpu.tiling.jobs import streaming_jobs
from convjit.counts import round_up
from convjit.problem.dtypes import FLOAT64, INT64
from convjit.problem.host_passes import Moments

_WIDTH, _SIZE = lanes(FLOAT64), FLOAT64.itemsize
_SHAPES = (REGISTERS // 8, 2, 1)  # the vectors of a tile of columns, in order of preference


class _Moments(NamedTuple):
    x: Place
    set_stride: int
    row_stride: int
    group_stride: int
    sets: int
    rows: int
    groups: int
    members: int
    y: Place
    to_scale: int  # from a mean in y
    epsilon: int  # its address
    shares: int  # of all the groups, for the jobs that write y
    parts: int  # of a set's rows, each with sums of its own in shared memory
    pitch: int  # from a part's sums to its sums of squares, and on to the next part


def plan(moments: Moments) -> Pass:
    x, tables, spreads = moments.x, Tables(), moments.epsilon is not None
    sets, rows, groups, members = x.shape
    columns = groups * members
    cycles = prod(x.shape) / _WIDTH * tuning.STREAMED_VECTOR_CYCLES
    jobs, vectors = streaming_jobs(cycles), min(_SHAPES, key=lambda count: round_up(columns, count * _WIDTH))
    # The parts do not depend on the thread count, so neither do the bits of the result.
    parts = max(min(tuning.MOMENT_PARTS // sets, rows // tuning.LEAST_MOMENT_ROWS), 1)
    data = _Moments(
        x=place(x),
        set_stride=x.strides[0],
        row_stride=x.strides[1],
        group_stride=x.strides[2],
        sets=sets,
        rows=rows,
        groups=groups,
        members=members,
        y=place(moments.y),
        to_scale=moments.y.strides[0],
        epsilon=tables.keep(np.array([moments.epsilon or 0.0])),
        shares=min(jobs, sets * groups),
        parts=parts,
        pitch=round_up(columns, vectors * _WIDTH) * _SIZE,
    )
    address, types = tables.add(data), (x.dtype, moments.y.dtype, spreads, moments.averages)
    if rows == 1:
        return Pass(tables, [Step(_groups_routine(*types), address, data.shares)], cycles)
    steps = [
        Step(_columns_routine(x.dtype, spreads, vectors, columns % (vectors * _WIDTH) > 0), address, sets * parts),
        Step(_combine_routine(*types, members > 1), address, sets),
    ]
    return Pass(tables, steps, cycles, shared_bytes=sets * parts * 2 * data.pitch)


def _read(address: Value, dtype: np.dtype, count: Value | None = None) -> Value:
    return convert(load(address, dtype, _WIDTH, count), FLOAT64)


def _zeros(count: int) -> list[Register]:
    return [Register(constant(0, FLOAT64, _WIDTH)) for _ in range(count)]


def _add_cells(total: Register, squares: Register, cells: Value, spreads: bool) -> None:
    total.value += cells
    if spreads:
        squares.value = multiply_add(cells, cells, squares.value)


def _total(registers: Sequence[Register]) -> Value:
    """The sum of all their lanes, in every lane."""
    return splat(across_lanes(reduce(add, (register.value for register in registers))), _WIDTH)


def _share(count: Value, averages: bool) -> Value:
    """What each of `count` terms weighs."""
    one = constant(1, FLOAT64, _WIDTH)
    return one / splat(convert(count, FLOAT64), _WIDTH) if averages else one


def _write(
    y: Value, to_scale: Value, dtype: np.dtype, count: Value, epsilon: Value, mean: Value, variance: Value | None
) -> None:
    store(y, convert(mean, dtype), count)
    if variance is not None:
        deviation = (maximum(variance, 0) + splat(load(epsilon, FLOAT64), _WIDTH)).apply("sqrt")
        store(y + to_scale, convert(deviation.like(1) / deviation, dtype), count)


@routine
def _groups_routine(dtype: np.dtype, result: np.dtype, spreads: bool, averages: bool) -> Job:
    """For a single row, where each group is summed along its members."""
    size, result_size, chains = dtype.itemsize, result.itemsize, 2

    @unrolled
    def sum_group(x: Value, members: Value, y: Value, to_scale: Value, epsilon: Value) -> None:
        totals, squares = _zeros(chains), _zeros(chains)
        origin = splat(convert(load(x, dtype), FLOAT64), _WIDTH) if spreads else constant(0, FLOAT64, _WIDTH)
        whole = members // (chains * _WIDTH) * (chains * _WIDTH)
        for member in loop(0, whole, chains * _WIDTH):
            for chain in range(chains):
                cells = _read(x + (member + chain * _WIDTH) * size, dtype)
                _add_cells(totals[chain], squares[chain], cells - origin, spreads)
        for member in loop(whole, members, _WIDTH):
            beyond = constant([*range(_WIDTH)], INT64, _WIDTH) >= splat(members - member, _WIDTH)
            cells = _read(x + member * size, dtype, members - member)
            _add_cells(totals[0], squares[0], select(beyond, 0, cells - origin), spreads)
        share = _share(members, averages)
        mean = _total(totals) * share
        variance = _total(squares) * share - mean * mean if spreads else None
        _write(y, to_scale, result, members.like(1), epsilon, origin + mean, variance)

    def groups_job(plan: _Moments, context: Context, job: int) -> None:
        x, y, count = locate(context, plan.x), locate(context, plan.y), plan.sets * plan.groups
        for number in range(quotient(job * count, plan.shares), quotient((job + 1) * count, plan.shares)):
            own_set = quotient(number, plan.groups)
            cells = x + own_set * plan.set_stride + (number - own_set * plan.groups) * plan.group_stride
            sum_group(cells, plan.members, y + number * result_size, plan.to_scale, plan.epsilon)

    return groups_job


@routine
def _columns_routine(dtype: np.dtype, spreads: bool, vectors: int, ragged: bool) -> Job:
    """Sums each column over one part of a set's rows."""
    size, tile, block_rows = dtype.itemsize, vectors * _WIDTH, tuning.MOMENT_BLOCK_ROWS

    @unrolled
    def sum_tile(
        first_row: Value, x: Value, rows: Value, stride: Value, columns: Value, sums: Value, pitch: Value
    ) -> None:
        def read(row: Value) -> list[Value]:
            return [
                _read(row + v * _WIDTH * size, dtype, columns - v * _WIDTH if ragged else None) for v in range(vectors)
            ]

        totals, squares, origins = _zeros(vectors), _zeros(vectors), read(first_row)
        for row in loop(0, rows):
            for total, square, origin, cells in zip(totals, squares, origins, read(x + row * stride), strict=True):
                _add_cells(total, square, cells - origin if spreads else cells, spreads)
        for start, registers in [(sums, totals), (sums + pitch, squares)][: 1 + spreads]:
            for vector, register in enumerate(registers):
                address = start + vector * _WIDTH * _SIZE
                store(address, load(address, FLOAT64, _WIDTH) + register.value)

    def columns_job(plan: _Moments, context: Context, job: int) -> None:
        own_set, sums, columns = (
            quotient(job, plan.parts),
            context.shared + job * 2 * plan.pitch,
            plan.groups * plan.members,
        )
        part, x = job - own_set * plan.parts, locate(context, plan.x) + own_set * plan.set_stride
        stop = quotient((part + 1) * plan.rows, plan.parts)
        clear(sums, 2 * plan.pitch)
        for row in range(quotient(part * plan.rows, plan.parts), stop, block_rows):
            for column in range(0, columns, tile):
                top = x + column * size
                sum_tile(
                    top, top + row * plan.row_stride, min(block_rows, stop - row), plan.row_stride,
                    columns - column, sums + column * _SIZE, plan.pitch,
                )  # fmt: skip

    return columns_job


@routine
def _combine_routine(dtype: np.dtype, result: np.dtype, spreads: bool, averages: bool, has_members: bool) -> Job:
    """Adds up a set's parts, and then the columns of each group."""
    size, result_size = dtype.itemsize, result.itemsize

    @unrolled
    def combine(x: Value, sums: Value, y: Value, to_scale: Value, epsilon: Value, *sizes: Value) -> None:
        rows, groups, members, parts, pitch = sizes
        share, columns = _share(rows, averages), groups * members
        for column in loop(0, columns, _WIDTH):
            total, squares = _zeros(2)
            for part in loop(sums + column * _SIZE, sums + parts * pitch * 2, pitch * 2):
                total.value += load(part, FLOAT64, _WIDTH)
                squares.value += load(part + pitch, FLOAT64, _WIDTH)
            mean, variance = total.value * share, None
            if spreads:
                mean, variance = (
                    mean + _read(x + column * size, dtype, columns - column),
                    squares.value * share - mean * mean,
                )
            if has_members:  # the first part's sums make way for the columns' own moments
                store(sums + column * _SIZE, mean)
                store(sums + pitch + column * _SIZE, variance or mean)
            else:
                _write(y + column * result_size, to_scale, result, columns - column, epsilon, mean, variance)
        for group in loop(0, groups) if has_members else ():
            first, share = sums + group * members * _SIZE, _share(members, averages)
            total, squares = _zeros(2)
            for address in loop(first, first + members * _SIZE, _SIZE):
                total.value += splat(load(address, FLOAT64), _WIDTH)
            mean = total.value * share
            for address in loop(first, first + members * _SIZE, _SIZE) if spreads else ():
                apart = splat(load(address, FLOAT64), _WIDTH) - mean
                squares.value += multiply_add(apart, apart, splat(load(address + pitch, FLOAT64), _WIDTH))
            variance = squares.value * share if spreads else None
            _write(y + group * result_size, to_scale, result, groups.like(1), epsilon, mean, variance)

    def combine_job(plan: _Moments, context: Context, job: int) -> None:
        x, set_bytes = locate(context, plan.x) + job * plan.set_stride, plan.groups * result_size
        combine(
            x, context.shared + job * plan.parts * 2 * plan.pitch, locate(context, plan.y) + job * set_bytes,
            plan.to_scale, plan.epsilon, plan.rows, plan.groups, plan.members, plan.parts, plan.pitch,
        )  # fmt: skip

    return combine_job
