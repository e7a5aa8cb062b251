"""A `Formula`: one pass over memory, with the whole expression in registers."""

from collections.abc import Callable
from functools import cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from convjit.backend.cpu import tuning
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.link import Pass
from convjit.backend.cpu.runtime.machine import VECTOR_BYTES, lanes
from convjit.backend.cpu.runtime.memory import Tables, put, quotient
from convjit.backend.cpu.runtime.records import WORD, item
from convjit.backend.cpu.runtime.schedule import Context, Job, Place, Step, locate, place
from convjit.backend.cpu.simd import Register, Value, convert, load, loop, splat, store, unrolled, when, word
from convjit.backend.cpu.simd.activations import ACTIVATIONS, leaky
from convjit.backend.cpu.simd.reductions import join
from convjit.backend.cpu.tiling.jobs import streaming_jobs
from convjit.counts import ceil_div, round_up
from convjit.problem import Reduction
from convjit.problem.host_passes import Formula

_FUNCTIONS: dict[Any, Callable[..., Value]] = {
    **ACTIVATIONS,
    "copy": ACTIVATIONS[None],
    "leaky_relu": leaky,
    "add": Value.__add__,
    "subtract": Value.__sub__,
    "multiply": Value.__mul__,
    "divide": Value.__truediv__,
    "maximum": lambda a, b: join(Reduction.MAXIMUM, a, b),
    "minimum": lambda a, b: join(Reduction.MINIMUM, a, b),
}


class _Operand(NamedTuple):
    start: Place
    volume: int  # these four are strides
    plane: int
    row: int
    column: int


class _Formula(NamedTuple):
    """Jobs take equal shares of all the rows, which are cut into `pieces` where they are few."""

    operands: int  # the result is the last
    planes: int
    rows: int
    columns: int
    all_rows: int
    shares: int
    pieces: int
    piece_columns: int
    cursors: int  # scratch: the address and row stride of each operand


def plan(formula: Formula) -> Pass:
    *outer, columns = formula.y.shape
    tables, all_rows, width = Tables(), prod(outer), lanes(formula.sum_dtype)
    cycles = all_rows * ceil_div(columns, width) * (len(formula.operands) + 1) * tuning.STREAMED_VECTOR_CYCLES
    jobs = streaming_jobs(cycles)
    shares = min(jobs, all_rows)
    piece_columns = round_up(ceil_div(columns, ceil_div(jobs, shares)), VECTOR_BYTES)
    data = _Formula(
        operands=tables.list([_Operand(place(view), *view.strides) for view in formula.views]).address,
        planes=outer[1],
        rows=outer[2],
        columns=columns,
        all_rows=all_rows,
        shares=shares,
        pieces=ceil_div(columns, piece_columns),
        piece_columns=piece_columns,
        cursors=tables.scratch(2 * WORD * len(formula.views)),
    )
    operands = tuple((view.dtype, view.strides[3] != 0) for view in formula.operands)
    job = _job_routine(formula.expression, operands, formula.y.dtype, formula.sum_dtype)
    return Pass(tables, [Step(job, tables.add(data), shares * data.pieces)], cycles)


@routine
def _job_routine(
    expression: Any, operands: tuple[tuple[np.dtype, bool], ...], result: np.dtype, dtype: np.dtype
) -> Job:
    """Each operand has a type, and either varies along a row or does not."""
    width, count = lanes(dtype), len(operands) + 1

    @unrolled
    def compute_rows(cursors: Value, rows: Value, columns: Value) -> None:
        starts = [Register(word(cursors, 2 * number)) for number in range(count)]
        strides = [word(cursors, 2 * number + 1) for number in range(count)]

        def compute(column: Value, some: Value | None, fixed: dict[int, Value]) -> None:
            @cache
            def evaluate(part: Any) -> Value:
                if isinstance(part, tuple):
                    return _FUNCTIONS[part[0]](*map(evaluate, part[1:]))
                kind = operands[part][0]
                return fixed.get(part) or convert(
                    load(starts[part].value + column * kind.itemsize, kind, width, some), dtype
                )

            store(starts[-1].value + column * result.itemsize, convert(evaluate(expression), result), some)

        whole = columns // width * width
        for _ in loop(0, rows):
            fixed = {
                number: splat(convert(load(starts[number].value, kind), dtype), width)
                for number, (kind, varies) in enumerate(operands)
                if not varies
            }
            for column in loop(0, whole, width):
                compute(column, None, fixed)
            with when(whole < columns):
                compute(whole, columns - whole, fixed)
            for start, stride in zip(starts, strides, strict=True):
                start.value += stride

    def formula_job(plan: _Formula, context: Context, job: int) -> None:
        share, cursors = quotient(job, plan.pieces), context.scratch + plan.cursors
        column = (job - share * plan.pieces) * plan.piece_columns
        first, stop = quotient(share * plan.all_rows, plan.shares), quotient((share + 1) * plan.all_rows, plan.shares)
        while first < stop:
            volume, planes = quotient(first, plan.rows * plan.planes), quotient(first, plan.rows)
            plane, row = planes - volume * plan.planes, first - planes * plan.rows
            for number in range(count):
                operand = item(_Operand, plan.operands, number)
                offset = volume * operand.volume + plane * operand.plane + row * operand.row + column * operand.column
                put(cursors, 2 * number, locate(context, operand.start) + offset)
                put(cursors, 2 * number + 1, operand.row)
            rows = min(stop - first, plan.rows - row)
            compute_rows(cursors, rows, min(plan.piece_columns, plan.columns - column))
            first += rows

    return formula_job
