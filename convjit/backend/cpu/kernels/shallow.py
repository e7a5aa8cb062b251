"""The shallow core: output channels in the lanes, for sums of so few terms that their weights stay in registers.

A direct tile would spend longer on finding its pixels than on their products.
"""

from functools import reduce
from itertools import product
from operator import add
from typing import NamedTuple, Protocol

import numpy as np

from convjit.backend import Kernel
from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels import direct
from convjit.backend.cpu.kernels.forward import Compute, Core, forward_cycles, plan_forward
from convjit.backend.cpu.microkernels.dots import Dot
from convjit.backend.cpu.microkernels.epilogue import EndTypes, Epilogue, can_finish, left_to_finish, plan_slopes
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.link import Pass
from convjit.backend.cpu.runtime.machine import REGISTERS, lanes
from convjit.backend.cpu.runtime.memory import Tables
from convjit.backend.cpu.runtime.records import WORD, item
from convjit.backend.cpu.runtime.schedule import Context
from convjit.backend.cpu.simd import (
    Register,
    Value,
    constant,
    convert,
    load,
    loop,
    maximum,
    splat,
    store,
    unrolled,
    when,
    word,
)
from convjit.backend.cpu.tiling.blocks import Band, Block, blocks_in_groups, fitting_lanes
from convjit.backend.cpu.tiling.boxes import Box, Cut, Entries
from convjit.backend.cpu.tiling.jobs import Tiling, bands_of_planes, fit_box, limit_by_halos, plan_jobs
from convjit.backend.cpu.transfer.pack import bias_bytes, packing_cycles
from convjit.backend.cpu.transfer.stage import Staging
from convjit.counts import ceil_div, round_up
from convjit.problem import Problem
from convjit.problem.activations import activation_name
from convjit.problem.dtypes import is_float


class _Tile(NamedTuple):
    """One pixel of one block."""

    dot: Dot
    types: EndTypes
    kernel_rows: int
    runs: int  # in each row
    inputs: int  # in each run
    widths: tuple[int, ...]  # of its vectors; the last is as narrow as will do, and steps back rather than overhang
    is_masked: bool  # it has fewer outputs than its one vector has lanes
    activation: str | None

    @property
    def terms(self) -> int:
        return self.kernel_rows * self.runs * ceil_div(self.inputs, self.dot.bundle)

    @property
    def chains(self) -> int:
        """Into which a sum is split, since a dot product is slow to give its result."""
        return 1 if self.dot.bundle == 1 else ceil_div(self.terms, tuning.LONGEST_DOT_CHAIN)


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
    input_size: int
    sum_size: int
    target_size: int
    blocks: int
    weights: int  # in shared memory
    block_bytes: int
    adds_bias: bool
    slopes: int


def declines(problem: Problem) -> str | None:
    if reason := direct.declines(problem):
        return reason
    tile, _ = _outline(problem)
    most = tuning.MOST_SHALLOW_TERMS if tile.dot.bundle == 1 else tuning.MOST_SHALLOW_BUNDLES
    return f"its sums have over {most * tile.dot.bundle} terms" if tile.terms > most else None


def _finishes(problem: Problem) -> bool:
    return can_finish(problem, converts=Dot.simple(problem, may_shift=True).bundle > 1) and problem.residual is None


def _outline(problem: Problem) -> tuple[_Tile, Staging]:
    """The tile has no vectors yet."""
    dot, columns, finishes = Dot.simple(problem, may_shift=True), problem.axes[2].kernel, _finishes(problem)
    staging = Staging(planar=False, dtype=dot.staged) if dot.bundle == 1 else direct.staging_for(problem, dot)
    merged, activation = direct.merged_taps(problem, staging), activation_name(problem.activation) if finishes else None
    window = problem.taps // columns, columns // merged, merged * problem.group_inputs
    return _Tile(dot, EndTypes.of(problem, finishes), *window, (), False, activation), staging


def _lay_out(problem: Problem, cycles: float) -> tuple[_Tile, Staging, list[Block], Tiling]:
    tile, staging = _outline(problem)
    dtype, outputs = tile.dot.accumulator, problem.group_outputs
    vectors = min((REGISTERS - 2) // (tile.terms + tile.chains + tile.dot.shifts), tuning.MOST_SHALLOW_VECTORS)
    widest = round_up(ceil_div(outputs, ceil_div(outputs, vectors * lanes(dtype))), lanes(dtype))
    blocks = blocks_in_groups(problem, widest)
    whole, rest = divmod(blocks[0].outputs - 1, lanes(dtype))
    last = fitting_lanes(rest + 1, dtype) if tile.dot.bundle == 1 else lanes(dtype)
    tile = tile._replace(widths=(*[lanes(dtype)] * whole, last), is_masked=outputs < last)
    pixel_bytes = problem.y.shape[4] * dtype.itemsize
    pixels = np.clip(tuning.L2_ROOM // pixel_bytes, *tuning.SHALLOW_JOB_PIXELS)
    copied_bytes = 0 if staging.reads_in_place(problem) else problem.x.shape[4] * staging.dtype.itemsize
    cells = tuning.L2_ROOM / (WORD + copied_bytes)
    # Blocks take turns on a row, each writing a part of every pixel.
    cached = max(tuning.L1_ROOM // pixel_bytes, tuning.LEAST_SHALLOW_COLUMNS)
    across = pixels if len(blocks) == 1 else cached
    cuts = fit_box([*map(Cut.along, problem.axes)], pixels, cells, widest=across, flat=True)
    pixels, bands = limit_by_halos(cuts, pixels, cells), bands_of_planes(problem, cycles)
    return tile, staging, blocks, plan_jobs(problem.batch, cuts, blocks, cycles, pixels, 1, bands)


def cost(problem: Problem) -> float:
    tile, staging, blocks, tiling = _lay_out(problem, 0)
    terms, vectors, x = tile.terms, len(tile.widths), tiling.cuts.x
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
    (z, y, _), width = tiling.cuts, sum(tile.widths)
    kernel_rows = [tiling.cuts.entry(kz, ky, 0) for kz, ky in product(range(z.window), range(y.window))]
    data = _Shallow(
        sum_row=_row_routine(tile),
        kernel_rows=tables.list(kernel_rows).address,
        entry_pitches=Entries.of(tiling.cuts),
        input_size=staging.dtype.itemsize,
        sum_size=tile.types.sum.itemsize,
        target_size=tile.types.target.itemsize,
        blocks=tables.list(blocks).address,
        weights=bias_bytes(problem),
        block_bytes=tile.terms * width * tile.dot.accumulator.itemsize,
        adds_bias=finishes and problem.bias is not None,
        slopes=plan_slopes(problem, lanes(tile.dot.accumulator), tables),
    )
    core = Core(_core_routine(), tables.add(data))
    packing = direct.plan_weights(problem, tile.dot, width, staging, blocks, tables)
    return plan_forward(
        left_to_finish(problem) if finishes else problem, staging, tiling, core, packing, tables, cycles
    )


@routine
def _row_routine(tile: _Tile) -> _SumRow:
    dot, types, size = tile.dot, tile.types, tile.dot.accumulator.itemsize
    terms = list(product(range(tile.kernel_rows), range(tile.runs), range(0, tile.inputs, dot.bundle)))
    chains = tile.chains

    def load_cells(address: Value, channel: int, width: int) -> Value:
        if dot.bundle == 1:
            return splat(load(address, dot.staged), width)
        return dot.load_cells(address, only_first=is_float(dot.staged) and channel + 1 == tile.inputs)

    @unrolled
    def sum_pixels(
        kernel_rows: Value, entries: Value, entry_pitch: Value, input_offset: Value, weights: Value,
        first_target: Value, target_pitch: Value, pixels: Value, outputs: Value, bias: Value, slopes: Value,
    ) -> None:  # fmt: skip
        rows, target = [word(kernel_rows, row) for row in range(tile.kernel_rows)], Register(first_target)
        firsts = [outputs.like(number * tile.widths[0]) for number in range(len(tile.widths) - 1)]
        firsts.append(maximum(outputs - tile.widths[-1], 0))
        vectors, count = list(zip(firsts, tile.widths, strict=True)), outputs if tile.is_masked else None
        factors = [
            [
                load(weights + (first + term * sum(tile.widths)) * size, dot.packed, width * dot.bundle)
                for term in range(len(terms))
            ]
            for first, width in vectors
        ]
        zeros = [constant(0, dot.accumulator, width) for width in tile.widths]
        origins = [*map(dot.origin, factors)] if dot.shifts else zeros
        for entry in loop(entries, entries + pixels * entry_pitch, entry_pitch):
            parts = [[origin, *[zero] * (chains - 1)] for origin, zero in zip(origins, zeros, strict=True)]
            for term, (row, run, channel) in enumerate(terms):
                address = word(entry + rows[row], run) + input_offset + channel * dot.staged.itemsize
                for part, column, width in zip(parts, factors, tile.widths, strict=True):
                    cells = load_cells(address, channel, width)
                    part[term % chains] = dot.add(cells, column[term], part[term % chains])
            sums = [Register(convert(reduce(add, part), types.sum)) for part in parts]
            with when(bias > 0):
                for total, (first, width) in zip(sums, vectors, strict=True):
                    total.value += load(bias + first * types.sum.itemsize, types.sum, width, count)
            for total, first in zip(sums, firsts, strict=True):
                result = Epilogue(bias, slopes + first * types.sum.itemsize).activated(tile.activation, total.value, 0)
                store(target.value + first * types.target.itemsize, dot.rounded(result, types.target), count)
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
        pitches, size = plan.entry_pitches, plan.target_size
        for box_number in range(count):
            box = item(Box, boxes, box_number)
            for z in range(box.z.length):
                for y in range(box.y.length):
                    entries = box.sources + z * pitches.z + y * pitches.y
                    target = box.target + z * box.strides.z + y * box.strides.y - band.channels.first_output * size
                    for number in range(band.first_block, band.stop_block):
                        block = item(Block, plan.blocks, number)
                        channel = block.first_output * plan.sum_size
                        inputs = block.first_input - band.channels.first_input
                        plan.sum_row(
                            plan.kernel_rows, entries, pitches.x, inputs * plan.input_size,
                            context.shared + plan.weights + number * plan.block_bytes,
                            target + block.first_output * size, box.strides.x, box.x.length, block.outputs,
                            context.shared + channel if plan.adds_bias else 0, plan.slopes + channel,
                        )  # fmt: skip

    return shallow


KERNEL = Kernel("shallow", declines, cost, plan)
