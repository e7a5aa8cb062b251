"""The planar core: pixels of a row in the lanes, and the window sliding along y. It suits few channels."""

from typing import NamedTuple

from convjit.backend import Kernel
from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels.forward import Compute, Core, plan_forward
from convjit.backend.cpu.microkernels.sweep import Sweep, plan_sweep, run_sweep, shape_for
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.link import Pass
from convjit.backend.cpu.runtime.machine import lanes
from convjit.backend.cpu.runtime.memory import Tables
from convjit.backend.cpu.runtime.records import WORD, item
from convjit.backend.cpu.runtime.schedule import Context
from convjit.backend.cpu.tiling.blocks import Band, Block, blocks_in_groups
from convjit.backend.cpu.tiling.boxes import Box, Cut
from convjit.backend.cpu.tiling.rows import Row, edge_cycles, tile_rows
from convjit.backend.cpu.transfer.pack import Format, bias_bytes, packing_cycles, plan_packing
from convjit.backend.cpu.transfer.stage import Staging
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


def cost(problem: Problem) -> float:
    shape = shape_for(problem)
    vectors = problem.y.shape[4] / lanes(problem.sum_dtype)
    # Rows are often short where channels are many, and then much of a tile is idle. The real width is left out of this,
    # so that a new image size does not bring in another kernel.
    idle = 1 + min(problem.groups / tuning.GROUPS_THAT_IDLE, 1)
    idle += min(problem.group_inputs * problem.group_outputs / tuning.CHANNEL_PAIRS_THAT_IDLE, 2)
    if problem.axes[2].outputs <= tuning.SPARSE_STRIDE < problem.axes[2].kernel:  # a window over nearly the whole row
        idle *= lanes(problem.sum_dtype) / problem.axes[2].outputs
    per_vector = (shape.cycles * problem.taps * problem.group_inputs + tuning.VECTOR_CYCLES) * idle
    return problem.pixels * (
        vectors * per_vector + edge_cycles(problem)
    ) + tuning.PLANAR_PACKING_SLOWDOWN * packing_cycles(problem, problem.taps)


def plan(problem: Problem) -> Pass:
    dtype, tables, cycles = problem.sum_dtype, Tables(), cost(problem)
    shape = shape_for(problem)
    row = Row.along(problem.axes[2], shape.row_vectors * lanes(dtype))
    blocks, layout = blocks_in_groups(problem, shape.outputs), Format.of(problem, shape.outputs, order=(3, 0, 2, 1))
    cuts = Cut.along(problem.axes[0]), Cut.along(problem.axes[1], shape.rows), row.cut
    tiling = tile_rows(problem, cuts, row, blocks, cycles)
    z, y, x = tiling.cuts
    data = _Planar(
        sweep=plan_sweep(problem, shape, z, y, y.halo, row.starts(x.halo, dtype.itemsize), layout.strides, tables),
        item_size=dtype.itemsize,
        blocks=tables.list(blocks).address,
        weights=bias_bytes(problem),
        block_bytes=layout.nbytes,
        channel_entries=z.halo * y.halo * WORD,
    )
    staging = Staging(planar=True, dtype=dtype, segments=row.segments)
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
