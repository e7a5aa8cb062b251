"""A `Resample`: each row of the result is a blend of two rows of x."""

from typing import NamedTuple

import numpy as np

from convjit.backend.cpu import tuning
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.link import Pass
from convjit.backend.cpu.runtime.machine import lanes
from convjit.backend.cpu.runtime.memory import Tables, get, quotient
from convjit.backend.cpu.runtime.schedule import Context, Job, Place, Step, locate, place
from convjit.backend.cpu.simd import Value, convert, load, loop, multiply_add, splat, store, unrolled, when
from convjit.backend.cpu.tiling.jobs import streaming_jobs
from convjit.counts import ceil_div
from convjit.problem.host_passes import Resample


class _Operand(NamedTuple):
    start: Place
    set_stride: int
    row_stride: int
    line_stride: int


class _Resample(NamedTuple):
    x: _Operand
    y: _Operand
    sets: int
    rows: int
    lines: int
    columns: int
    jobs: int
    lows: int  # these three have an entry for each row of y: the two rows of x, and the second one's weight
    highs: int
    weights: int


def plan(resample: Resample) -> Pass:
    x, y, positions, tables = resample.x, resample.y, resample.positions, Tables()
    sets, rows, lines, columns = y.shape
    cycles = sets * rows * lines * ceil_div(columns, lanes(positions.dtype)) * 2 * tuning.STREAMED_VECTOR_CYCLES
    lows = np.minimum(positions.astype(np.int64), x.shape[1] - 1)
    data = _Resample(
        x=_Operand(place(x), *x.strides[:3]),
        y=_Operand(place(y), *y.strides[:3]),
        sets=sets,
        rows=rows,
        lines=lines,
        columns=columns,
        jobs=min(streaming_jobs(cycles), sets * rows),
        lows=tables.list(lows).address,
        highs=tables.list(np.minimum(lows + 1, x.shape[1] - 1)).address,
        weights=tables.keep(np.minimum(positions - lows, 1).astype(positions.dtype)),
    )
    return Pass(tables, [Step(_job_routine(y.dtype, positions.dtype), tables.add(data), data.jobs)], cycles)


@routine
def _job_routine(stored: np.dtype, dtype: np.dtype) -> Job:
    width, size, weight_size = lanes(dtype), stored.itemsize, dtype.itemsize

    @unrolled
    def blend_line(target: Value, low: Value, high: Value, weight_at: Value, columns: Value) -> None:
        weight, whole = splat(load(weight_at, dtype), width), columns // width * width

        def blend(column: Value, count: Value | None) -> None:
            first, second = (convert(load(line + column * size, stored, width, count), dtype) for line in (low, high))
            blended = multiply_add(second, weight, first * (weight.like(1) - weight))
            store(target + column * size, convert(blended, stored), count)

        for column in loop(0, whole, width):
            blend(column, None)
        with when(whole < columns):
            blend(whole, columns - whole)

    def resample_job(plan: _Resample, context: Context, job: int) -> None:
        x, y, total = plan.x, plan.y, plan.sets * plan.rows
        for number in range(quotient(job * total, plan.jobs), quotient((job + 1) * total, plan.jobs)):
            own_set = quotient(number, plan.rows)
            row, source = number - own_set * plan.rows, locate(context, x.start) + own_set * x.set_stride
            target = locate(context, y.start) + own_set * y.set_stride + row * y.row_stride
            low, high = source + get(plan.lows, row) * x.row_stride, source + get(plan.highs, row) * x.row_stride
            for line in range(plan.lines):
                offset, weight = line * x.line_stride, plan.weights + row * weight_size
                blend_line(target + line * y.line_stride, low + offset, high + offset, weight, plan.columns)

    return resample_job
