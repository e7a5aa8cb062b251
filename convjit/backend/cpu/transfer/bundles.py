"""Packs weights for a dot product, in which each lane holds a whole bundle of inputs.

A block is its runs in order, each filled up with zeros to whole bundles. A job copies a chunk of inputs into scratch
memory as plain rows, and interleaves them from there.
"""

from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple

import numpy as np

from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.link import Packing
from convjit.backend.cpu.runtime.machine import VECTOR_BYTES, lanes
from convjit.backend.cpu.runtime.memory import List, Tables, clear, get, quotient
from convjit.backend.cpu.runtime.schedule import Context, Job, Step
from convjit.backend.cpu.simd import Value, load, loop, store, unrolled
from convjit.backend.cpu.tiling.blocks import Block
from convjit.backend.cpu.transfer.pack import (
    Format,
    Transfer,
    bias_bytes,
    block_dimensions,
    block_offset,
    inputs_per_job,
    packing_of,
    plan_bias,
    plan_transfer,
    transfer,
)
from convjit.counts import ceil_div, round_up, starts
from convjit.problem import Problem
from convjit.problem.dtypes import INT32


class _Bundling(NamedTuple):
    blocks: int  # the offset of each in the raw weights
    chunks: List  # the first input of each
    raw_input_pitch: int
    copy: Transfer
    rows: int  # scratch
    clear_bytes: int
    row_pitch: int  # in scratch, along a run and between runs
    run_pitch: int
    runs: int
    bundles: int  # of a chunk, in each run
    start: int  # these two are in shared memory
    run_bytes: int


def plan_bundling(
    problem: Problem, blocks: Sequence[Block], width: int, dtype: np.dtype, merged: int, tables: Tables
) -> Packing:
    """The inputs of `merged` taps along x, one or all, make a run."""
    assert problem.w is not None
    (_, height, columns), inputs = (axis.kernel for axis in problem.axes), problem.group_inputs
    bundle, runs, row = INT32.itemsize // dtype.itemsize, problem.taps // merged, width * dtype.itemsize
    is_ragged, run_bytes = inputs % bundle > 0, round_up(merged * inputs, bundle) * row
    chunk = inputs if is_ragged or merged > 1 else round_up(inputs_per_job(problem), bundle)
    # With taps innermost, as PyTorch has them, whole squares of (input, tap) by output are transposed at once.
    row_pitch, run_pitch = (runs * row, row) if merged == 1 else (row, run_bytes)
    line, bundles = run_pitch * columns // merged, ceil_div(merged * chunk, bundle)
    strides = height * line, line, run_pitch if merged == 1 else inputs * row, row_pitch
    layout = Format(strides, width, runs * bundles * bundle * row)
    dimensions = block_dimensions(problem.w, blocks[0], layout, chunk, dtype.itemsize)
    if merged == 1:
        dimensions.insert(0, dimensions.pop(3))
    data = _Bundling(
        blocks=tables.list([block_offset(problem.w, block) for block in blocks]).address,
        chunks=tables.list(starts(inputs, chunk)),
        raw_input_pitch=problem.w.strides[4],
        copy=plan_transfer(problem.w, dimensions, dtype, dtype, tables),
        rows=tables.scratch(layout.nbytes),
        clear_bytes=layout.nbytes if is_ragged or blocks[0].outputs < width else 0,
        row_pitch=row_pitch,
        run_pitch=run_pitch,
        runs=runs,
        bundles=bundles,
        start=bias_bytes(problem),
        run_bytes=run_bytes,
    )
    jobs = Step(_bundle_routine(dtype, width), tables.add(data), len(blocks) * data.chunks.length)
    nbytes = data.start + len(blocks) * runs * data.run_bytes
    return packing_of(problem, [*plan_bias(problem, tables), jobs], nbytes, dtype, width, merged, blocks[0])


@routine
def _bundle_routine(dtype: np.dtype, width: int) -> Job:
    size, count = dtype.itemsize, lanes(INT32)
    bundle, row_bytes = INT32.itemsize // size, width * size

    @unrolled
    def interleave(source: Value, pitch: Value, target: Value, bundles: Value) -> None:
        for number in loop(0, bundles):
            for vector in range(width // count):
                rows = [source + (number * bundle + row) * pitch + vector * count * size for row in range(bundle)]
                parts = [load(row, dtype, count).cast("zext", INT32) << 8 * size * n for n, row in enumerate(rows)]
                store(target + number * bundle * row_bytes + vector * VECTOR_BYTES, reduce(or_, parts))

    def bundle_chunk(plan: _Bundling, context: Context, job: int) -> None:
        block, rows = quotient(job, plan.chunks.length), context.scratch + plan.rows
        first = get(plan.chunks.address, job - block * plan.chunks.length)
        clear(rows, plan.clear_bytes)
        transfer(plan.copy, context, get(plan.blocks, block) + first * plan.raw_input_pitch, rows)
        packed = context.shared + plan.start + block * plan.runs * plan.run_bytes + first * row_bytes
        for run in range(plan.runs):
            interleave(rows + run * plan.run_pitch, plan.row_pitch, packed + run * plan.run_bytes, plan.bundles)

    return bundle_chunk
