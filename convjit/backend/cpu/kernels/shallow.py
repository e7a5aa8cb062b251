"""The shallow core: output channels in the lanes, for sums of so few terms that their weights stay in registers.

A direct tile would spend longer on finding its pixels than on their products.
"""

from itertools import product
from typing import NamedTuple, Protocol

import numpy as np

from convjit.backend import Kernel
from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels import direct
from convjit.backend.cpu.kernels.forward import Compute, Core, forward_cycles, plan_forward
from convjit.backend.cpu.microkernels.epilogue import Epilogue, can_finish, left_to_finish, plan_slopes
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.link import Pass
from convjit.backend.cpu.runtime.machine import REGISTERS, VECTOR_BYTES, lanes
from convjit.backend.cpu.runtime.memory import Tables
from convjit.backend.cpu.runtime.records import WORD, item
from convjit.backend.cpu.runtime.schedule import Context
from convjit.backend.cpu.simd import (
    Register,
    Value,
    load,
    loop,
    maximum,
    multiply_add,
    splat,
    store,
    unrolled,
    when,
    word,
)
from convjit.backend.cpu.tiling.blocks import Band, Block, blocks_in_groups, fitting_lanes
from convjit.backend.cpu.tiling.boxes import Box, Cut, Entries
from convjit.backend.cpu.tiling.jobs import Tiling, fit_box, limit_by_halos, plan_jobs
from convjit.backend.cpu.transfer.pack import Format, bias_bytes, packing_cycles, plan_packing
from convjit.backend.cpu.transfer.stage import Staging
from convjit.counts import ceil_div, round_up
from convjit.problem import Problem
from convjit.problem.activations import activation_name


class _Tile(NamedTuple):
    """One pixel of one block."""

    dtype: np.dtype
    kernel_rows: int
    columns: int
    inputs: int
    widths: tuple[int, ...]  # of its vectors; the last is as narrow as will do, and steps back rather than overhang
    is_masked: bool  # it has fewer outputs than its one vector has lanes
    activation: str | None


class _SumRow(Protocol):
    """`kernel_rows` lists the bytes from a pixel's entry to that of each. `bias` may be 0."""

    def __call__(
        self, kernel_rows: int, entries: int, entry_pitch: int, input_offset: int, weights: int,
        target: int, target_pitch: int, pixels: int, outputs: int, bias: int, slopes: int, /,
    ) -> None: ...  # fmt: skip


class _Shallow(NamedTuple):
    sum_row: _SumRow
    kernel_rows: int
    entry_pitches: Entries
    item_size: int
    blocks: int
    weights: int  # in shared memory
    block_bytes: int
    adds_bias: bool
    slopes: int


def declines(problem: Problem) -> str | None:
    too_deep = problem.taps * problem.group_inputs > tuning.MOST_SHALLOW_TERMS
    return direct.declines(problem) or (f"its sums have over {tuning.MOST_SHALLOW_TERMS} terms" if too_deep else None)


def _finishes(problem: Problem) -> bool:
    return can_finish(problem) and problem.residual is None


def _lay_out(problem: Problem, cycles: float) -> tuple[_Tile, Staging, list[Block], Tiling]:
    dtype, outputs, columns = problem.sum_dtype, problem.group_outputs, problem.axes[2].kernel
    vectors = min((REGISTERS - 2) // (problem.taps * problem.group_inputs + 1), tuning.MOST_SHALLOW_VECTORS)
    widest = round_up(ceil_div(outputs, ceil_div(outputs, vectors * lanes(dtype))), lanes(dtype))
    activation = activation_name(problem.activation) if _finishes(problem) else None
    staging, blocks = Staging(planar=False, dtype=dtype), blocks_in_groups(problem, widest)
    whole, rest = divmod(blocks[0].outputs - 1, lanes(dtype))
    last = fitting_lanes(rest + 1, dtype)
    widths = *[lanes(dtype)] * whole, last
    tile = _Tile(dtype, problem.taps // columns, columns, problem.group_inputs, widths, outputs < last, activation)
    # Each block goes over a box's results, which should stay in the cache.
    pixels = np.clip(tuning.L2_ROOM // (problem.y.shape[4] * dtype.itemsize), *tuning.SHALLOW_JOB_PIXELS)
    cells = tuning.L2_ROOM / (WORD if staging.reads_in_place(problem) else problem.x.shape[4] * dtype.itemsize + WORD)
    cuts = fit_box([*map(Cut.along, problem.axes)], pixels, cells, widest=pixels, flat=True)
    return tile, staging, blocks, plan_jobs(problem.batch, cuts, blocks, cycles, limit_by_halos(cuts, pixels, cells), 1)


def cost(problem: Problem) -> float:
    tile, staging, blocks, tiling = _lay_out(problem, 0)
    terms, vectors, x = problem.taps * tile.inputs, len(tile.widths), tiling.cuts.x
    per_pixel = terms * (vectors * tuning.SHALLOW_PRODUCT_CYCLES + tuning.SHALLOW_TERM_CYCLES)
    per_pixel += vectors * tuning.SHALLOW_STORE_CYCLES + tuning.SHALLOW_PIXEL_CYCLES
    per_row = x.outputs * per_pixel + x.subgrids * x.strips * tuning.SHALLOW_ROW_CYCLES
    return (
        len(blocks) * problem.pixels / x.outputs * per_row
        + forward_cycles(problem, staging, tiling, 0, _finishes(problem))
        + packing_cycles(problem, problem.taps)
    )


def plan(problem: Problem) -> Pass:
    tables, cycles, finishes = Tables(), cost(problem), _finishes(problem)
    tile, staging, blocks, tiling = _lay_out(problem, cycles)
    (z, y, x), layout = tiling.cuts, Format.of(problem, sum(tile.widths))
    kernel_rows = [(kz * y.halo + ky) * x.halo * WORD for kz, ky in product(range(z.window), range(y.window))]
    data = _Shallow(
        sum_row=_row_routine(tile),
        kernel_rows=tables.list(kernel_rows).address,
        entry_pitches=Entries.of(tiling.cuts),
        item_size=tile.dtype.itemsize,
        blocks=tables.list(blocks).address,
        weights=bias_bytes(problem),
        block_bytes=layout.nbytes,
        adds_bias=finishes and problem.bias is not None,
        slopes=plan_slopes(problem, lanes(tile.dtype), tables),
    )
    core, packing = Core(_core_routine(), tables.add(data)), plan_packing(problem, blocks, layout, tables)
    return plan_forward(
        left_to_finish(problem) if finishes else problem, staging, tiling, core, packing, tables, cycles
    )


@routine
def _row_routine(tile: _Tile) -> _SumRow:
    dtype, size = tile.dtype, tile.dtype.itemsize
    terms = list(product(range(tile.kernel_rows), range(tile.columns), range(tile.inputs)))

    @unrolled
    def sum_pixels(
        kernel_rows: Value, entries: Value, entry_pitch: Value, input_offset: Value, weights: Value,
        first_target: Value, target_pitch: Value, pixels: Value, outputs: Value, bias: Value, slopes: Value,
    ) -> None:  # fmt: skip
        rows, target = [word(kernel_rows, row) for row in range(tile.kernel_rows)], Register(first_target)
        offsets = [number * VECTOR_BYTES for number in range(len(tile.widths) - 1)]
        offsets.append(maximum(outputs - tile.widths[-1], 0) * size)
        vectors, count = list(zip(offsets, tile.widths, strict=True)), outputs if tile.is_masked else None
        factors = [
            [load(weights + term * sum(tile.widths) * size + offset, dtype, width) for term in range(len(terms))]
            for offset, width in vectors
        ]
        for entry in loop(entries, entries + pixels * entry_pitch, entry_pitch):
            sums = [Register(column[0].like(0)) for column in factors]
            for term, (row, kx, channel) in enumerate(terms):
                cell = load(word(entry + rows[row], kx) + input_offset + channel * size, dtype)
                for total, column in zip(sums, factors, strict=True):
                    total.value = multiply_add(splat(cell, column[term].lanes or 1), column[term], total.value)
            with when(bias > 0):
                for total, (offset, width) in zip(sums, vectors, strict=True):
                    total.value += load(bias + offset, dtype, width, count)
            for total, offset in zip(sums, offsets, strict=True):
                result = Epilogue(bias, slopes + offset).activated(tile.activation, total.value, 0)
                store(target.value + offset, result, count)
            target.value += target_pitch

    def sum_row(
        kernel_rows: int, entries: int, entry_pitch: int, input_offset: int, weights: int,
        target: int, target_pitch: int, pixels: int, outputs: int, bias: int, slopes: int,
    ) -> None:  # fmt: skip
        sum_pixels(
            kernel_rows,
            entries,
            entry_pitch,
            input_offset,
            weights,
            target,
            target_pitch,
            pixels,
            outputs,
            bias,
            slopes,
        )

    return sum_row


@routine
def _core_routine() -> Compute:
    def shallow(plan: _Shallow, context: Context, boxes: int, count: int, band: Band) -> None:
        pitches, size = plan.entry_pitches, plan.item_size
        for box_number in range(count):
            box = item(Box, boxes, box_number)
            for z in range(box.z.length):
                for y in range(box.y.length):
                    entries = box.sources + z * pitches.z + y * pitches.y
                    target = box.target + z * box.strides.z + y * box.strides.y - band.channels.first_output * size
                    for number in range(band.first_block, band.stop_block):
                        block = item(Block, plan.blocks, number)
                        channel, inputs = block.first_output * size, block.first_input - band.channels.first_input
                        plan.sum_row(
                            plan.kernel_rows, entries, pitches.x, inputs * size,
                            context.shared + plan.weights + number * plan.block_bytes, target + channel, box.strides.x,
                            box.x.length, block.outputs,
                            context.shared + channel if plan.adds_bias else 0, plan.slopes + channel,
                        )  # fmt: skip

    return shallow


KERNEL = Kernel("shallow", declines, cost, plan)
