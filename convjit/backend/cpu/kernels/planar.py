"""The planar core: pixels of a row in the lanes, and the window sliding along y. It suits few channels."""

from math import inf
from typing import NamedTuple

from convjit.backend import Kernel
from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels.forward import Compute, Core, forward_cycles, plan_forward
from convjit.backend.cpu.microkernels.sweep import Sweep, SweepTile, plan_sweep, run_sweep, shape_for
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.link import Pass
from convjit.backend.cpu.runtime.machine import lanes
from convjit.backend.cpu.runtime.memory import Tables
from convjit.backend.cpu.runtime.records import WORD, item
from convjit.backend.cpu.runtime.schedule import Context, place
from convjit.backend.cpu.tiling.blocks import Band, Block, blocks_in_groups
from convjit.backend.cpu.tiling.boxes import Box, Cut
from convjit.backend.cpu.tiling.jobs import Tiling
from convjit.backend.cpu.tiling.rows import Row, tile_rows
from convjit.backend.cpu.transfer.pack import Format, bias_bytes, plan_packing
from convjit.backend.cpu.transfer.stage import Staging
from convjit.counts import ceil_div, covered
from convjit.problem import Direction, Problem


class _Planar(NamedTuple):
    sweep: Sweep
    item_size: int
    blocks: int
    weights: int  # in shared memory
    block_bytes: int
    channel_entries: int


def declines(problem: Problem) -> str | None:
    if problem.direction is not Direction.FORWARD:
        return "it computes forward passes"
    is_separable = problem.w is None and (problem.taps > 1 or problem.factors)
    return "it needs a whole kernel of weights" if is_separable else None


def _staging(problem: Problem, row: Row) -> Staging:
    x, is_unstrided = problem.x, all(axis.stride == 1 for axis in problem.axes) and len(row.segments) == 1
    as_it_is = x.dtype == problem.sum_dtype and x.strides[3] == x.dtype.itemsize and place(x) != place(problem.y)
    return Staging(planar=True, dtype=problem.sum_dtype, segments=row.segments, lends_rows=as_it_is and is_unstrided)


def _lay_out(problem: Problem, shape: SweepTile, cycles: float) -> tuple[Row, Staging, list[Block], Tiling]:
    row = Row.along(problem.axes[2], shape.row_vectors * lanes(problem.sum_dtype))
    cuts = Cut.along(problem.axes[0]), Cut.along(problem.axes[1], shape.rows), row.cut
    staging, blocks = _staging(problem, row), blocks_in_groups(problem, shape.outputs)
    return row, staging, blocks, tile_rows(problem, cuts, row, blocks, cycles, staging.lends_rows)


def cost(problem: Problem) -> float:
    """A long window with few outputs would leave most lanes empty, and take long even to price."""
    x = problem.axes[2]
    return inf if x.kernel > tuning.LONGEST_NARROW_ROW and x.outputs < lanes(problem.sum_dtype) else _cycles(problem)


def _cycles(problem: Problem) -> float:
    shape, terms = shape_for(problem)
    row, staging, blocks, tiling = _lay_out(problem, shape, 0)
    (_, y, x), taps = tiling.cuts, problem.taps * problem.group_inputs
    slides = len(blocks) * problem.batch * problem.axes[0].outputs * y.subgrids * y.units
    # A row ends in one more whole tile, or in narrow ones, which wait for their few sums.
    whole, rest = divmod(x.outputs, x.unit)
    narrow = ceil_div(rest, lanes(problem.sum_dtype))
    # A short signal is cut for the threads, which leaves its last tile no room to step back.
    steps_back = whole > (2 if shape.along_row and slides == 1 else 0) and 2 * rest > x.unit and x.extent > x.unit
    whole, narrow = (whole + 1, 0) if steps_back else (whole, narrow)
    sums = shape.rows * shape.outputs
    products = taps * sums * shape.cycles / covered(problem.group_outputs, shape.outputs)
    per_vector = products * (tuning.SIGNAL_PRODUCT_CYCLES if shape.along_row else tuning.SWEEP_PRODUCT_CYCLES)
    rows = problem.group_inputs * problem.axes[0].kernel * ((shape.rows - 1) * y.cell_stride + y.window)
    if rows * len(row.segments) * (x.unit + x.window) * problem.sum_dtype.itemsize > tuning.L1_ROOM:
        per_vector += terms * shape.rows * tuning.SWEEP_SPILLED_CYCLES
    per_narrow = taps * max(sums / tuning.SUMS_TO_HIDE_LATENCY, 1) * tuning.NARROW_TAP_CYCLES
    per_slide = whole * (shape.row_vectors * per_vector + terms * tuning.SWEEP_TERM_CYCLES)
    per_slide += narrow * (per_narrow + terms * sums * tuning.NARROW_TERM_CYCLES)
    per_slide += (whole * shape.row_vectors + narrow) * sums * tuning.SWEEP_SUM_CYCLES
    packed_cells = 0 if problem.reuses_weights or problem.w is None else taps * problem.y.shape[4]
    return (
        slides * (per_slide + x.strips * tuning.SWEEP_CYCLES)
        + forward_cycles(problem, staging, tiling, 0, False)
        + packed_cells * tuning.PACKED_CELL_CYCLES
        + (terms + len(blocks)) * tuning.LISTED_TERM_CYCLES
    )


def plan(problem: Problem) -> Pass:
    dtype, tables, cycles = problem.sum_dtype, Tables(), _cycles(problem)
    shape, _ = shape_for(problem)
    row, staging, blocks, tiling = _lay_out(problem, shape, cycles)
    layout = Format.of(problem, shape.outputs, order=(3, 0, 2, 1))
    z, y, x = tiling.cuts
    data = _Planar(
        sweep=plan_sweep(problem, shape, tiling.cuts, row.starts(x.halo, dtype.itemsize), layout.strides, tables),
        item_size=dtype.itemsize,
        blocks=tables.list(blocks).address,
        weights=bias_bytes(problem),
        block_bytes=layout.nbytes,
        channel_entries=z.halo * y.halo * WORD,
    )
    core, packing = Core(_core_routine(), tables.add(data)), plan_packing(problem, blocks, layout, tables)
    return plan_forward(problem, staging, tiling, core, packing, tables, cycles)


@routine
def _core_routine() -> Compute:
    def planar(plan: _Planar, context: Context, boxes: int, count: int, band: Band) -> None:
        for box_number in range(count):
            box = item(Box, boxes, box_number)
            for number in range(band.first_block, band.stop_block):
                block, strides = item(Block, plan.blocks, number), box.strides
                first_input = block.first_input - band.channels.first_input
                first_output = block.first_output - band.channels.first_output
                run_sweep(
                    plan.sweep, box, first_input, first_output, box.sources + first_input * plan.channel_entries,
                    context.shared + plan.weights + number * plan.block_bytes,
                    box.target + first_output * strides.channel, strides.z, strides.y,
                    box.y.length, box.x.length * plan.item_size,
                )  # fmt: skip

    return planar


KERNEL = Kernel("planar", declines, cost, plan)
