"""The matvec core: one pixel at a time, against weights that are read where they lie.

Packing takes longer than the sums of a few pixels, as in a classifier's last layer. The lanes hold outputs, so
those must be adjacent in the weights.
"""

import numpy as np

from convjit.backend import Kernel
from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels import direct
from convjit.backend.cpu.kernels.inner import Products, list_taps, plan_products
from convjit.backend.cpu.microkernels.inner import Matrix, MultiplyInner
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.link import Pass
from convjit.backend.cpu.runtime.machine import VECTOR_BYTES, lanes
from convjit.backend.cpu.runtime.memory import Tables, get
from convjit.backend.cpu.runtime.records import WORD
from convjit.backend.cpu.runtime.threads import useful_threads
from convjit.backend.cpu.simd import (
    Register,
    Value,
    constant,
    load,
    loop,
    minimum,
    multiply_add,
    prefetch,
    splat,
    store,
    unrolled,
    word,
)
from convjit.backend.cpu.simd.summation import Totals
from convjit.backend.cpu.tiling.blocks import blocks_in_groups
from convjit.backend.cpu.tiling.boxes import Cut
from convjit.backend.cpu.tiling.jobs import fit_box, plan_jobs
from convjit.backend.cpu.transfer.costs import finish_cycles, stage_cycles
from convjit.backend.cpu.transfer.stage import Staging
from convjit.counts import ceil_div
from convjit.problem import Problem
from convjit.problem.dtypes import longest_chain


def declines(problem: Problem) -> str | None:
    if reason := direct.declines(problem):
        return reason
    assert problem.w is not None
    w = problem.w
    if not w.dtype == problem.operand_dtype == problem.sum_dtype or w.dtype.kind != "f":
        return "it reads weights in place, so they must be floats of the sums' type"
    return None if w.strides[5] == w.dtype.itemsize else "it needs weights whose outputs are adjacent"


def _tile(problem: Problem) -> tuple[int, int]:
    """The vectors of sums, and the outputs that those hold."""
    width = lanes(problem.sum_dtype)
    vectors = min(ceil_div(problem.group_outputs, width), tuning.MATVEC_VECTORS)
    return vectors, vectors * width


def cost(problem: Problem) -> float:
    return _cycles(problem) if problem.pixels <= tuning.MOST_MATVEC_PIXELS else np.inf


def _cycles(problem: Problem) -> float:
    vectors, outputs = _tile(problem)
    blocks = problem.groups * ceil_div(problem.group_outputs, outputs)
    steps = problem.taps * problem.group_inputs
    first_read = blocks * steps * vectors * VECTOR_BYTES * tuning.MATVEC_BYTE_CYCLES
    ends = vectors * (problem.taps + 1) * tuning.MATVEC_END_CYCLES
    sums = blocks * (steps * max(vectors, tuning.MATVEC_VECTORS / 2) * tuning.MATVEC_CYCLES + ends)
    edges = stage_cycles(problem, Staging(False, problem.sum_dtype), [*map(Cut.along, problem.axes)])
    edges += finish_cycles(problem, False, 0)
    return first_read + (problem.pixels - 1) * sums + blocks * ends + edges


def plan(problem: Problem) -> Pass:
    assert problem.w is not None
    w, tables, (vectors, outputs) = problem.w, Tables(), _tile(problem)
    blocks, cycles = blocks_in_groups(problem, outputs), _cycles(problem)
    pixels = tuning.MOST_MATVEC_PIXELS
    cuts = fit_box([*map(Cut.along, problem.axes)], pixels, tuning.L2_ROOM / WORD, widest=pixels)
    # Threads share out the weights, and each reads a block once for all pixels.
    tiling = plan_jobs(problem.batch, cuts, blocks, cycles, pixels, pixels, min(useful_threads(cycles), len(blocks)))
    matrix = Matrix(list_taps(w, tiling.cuts, 1, tables), problem.group_inputs, blocks[0].outputs, w.strides[4])
    products = Products(_multiply_routine(problem.sum_dtype, vectors), matrix, 1, w)
    return plan_products(problem, products, Staging(False, problem.sum_dtype), blocks, tiling, tables, cycles)


@routine
def _multiply_routine(dtype: np.dtype, vectors: int) -> MultiplyInner:
    width, size = lanes(dtype), dtype.itemsize
    run = longest_chain(dtype) // 2  # the other half of the chain is left to the carries

    @unrolled
    def sum_taps(
        taps: Value, count: Value, inputs: Value, outputs: Value, pitch: Value,
        weights: Value, entries: Value, input_offset: Value, target: Value,
    ) -> None:  # fmt: skip
        sums = [Register(constant(0, dtype, width)) for _ in range(vectors)]
        totals = Totals(sums, compensated=True)
        last_lanes = {vectors - 1: outputs - (vectors - 1) * width}
        totals.clear()
        for tap in loop(0, count):
            cells, rows = word(entries + word(taps, 2 * tap)) + input_offset, weights + word(taps, 2 * tap + 1)
            for start in loop(0, inputs, run):
                for first in loop(start, minimum(start + run, inputs)):
                    cell = splat(load(cells + first * size, dtype), width)
                    for number, total in enumerate(sums):
                        at = rows + first * pitch + number * VECTOR_BYTES
                        prefetch(at + pitch * tuning.MATVEC_ROWS_AHEAD)  # the hardware does not follow so long a pitch
                        total.value = multiply_add(cell, load(at, dtype, width, last_lanes.get(number)), total.value)
                totals.carry()
        totals.settle()
        for number, total in enumerate(sums):
            store(target + number * VECTOR_BYTES, total.value, last_lanes.get(number))

    def multiply(
        matrix: Matrix, weights: int, entries: int, targets: int, pixels: int, inputs: int, outputs: int
    ) -> None:
        for pixel in range(pixels):
            sum_taps(
                matrix.taps.address, matrix.taps.length, matrix.inputs, matrix.outputs, matrix.pitch,
                weights, get(entries, pixel), inputs, get(targets, pixel) + outputs,
            )  # fmt: skip

    return multiply


KERNEL = Kernel("matvec", declines, cost, plan)
