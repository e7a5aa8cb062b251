"""The separable core: one planar sweep for each factor, through buffers that stay in the cache."""

from typing import NamedTuple

from convjit.backend import Kernel
from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels.forward import Compute, Core, plan_forward
from convjit.backend.cpu.microkernels.sweep import Sweep, plan_sweep, run_sweep, shape_for
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.link import Pass
from convjit.backend.cpu.runtime.machine import lanes, skewed
from convjit.backend.cpu.runtime.memory import List, Tables
from convjit.backend.cpu.runtime.records import WORD, item
from convjit.backend.cpu.runtime.schedule import Context
from convjit.backend.cpu.simd.sequence import put_sequence
from convjit.backend.cpu.tiling.blocks import Band, blocks_in_groups
from convjit.backend.cpu.tiling.boxes import Box, Cut
from convjit.backend.cpu.tiling.rows import Row, edge_cycles, tile_rows
from convjit.backend.cpu.transfer.pack import plan_vectors
from convjit.backend.cpu.transfer.stage import Staging, copy_strides
from convjit.geometry import UNIT_AXIS
from convjit.problem import Problem


class _Factor(NamedTuple):
    sweep: Sweep
    weights: int  # in shared memory
    keeps_halo: bool  # of rows, for the next factor
    buffer: int  # these two are scratch: its sums, unless it is the last, and their table of rows
    table: int


class _Separable(NamedTuple):
    factors: List
    item_size: int
    channel_entries: int
    halo_rows: int
    pitch: int
    earlier_segments: int  # bytes of a row before its last segment


def declines(problem: Problem) -> str | None:
    return None if problem.factors else "the kernel is not given as factors"


def cost(problem: Problem) -> float:
    vectors = problem.y.shape[4] / lanes(problem.sum_dtype)
    return problem.pixels * (
        vectors * sum(axis.kernel + tuning.VECTOR_CYCLES for axis in problem.axes) + edge_cycles(problem)
    )


def plan(problem: Problem) -> Pass:
    dtype, size, tables, cycles = problem.sum_dtype, problem.sum_dtype.itemsize, Tables(), cost(problem)
    shape = shape_for(problem)
    row = Row.along(problem.axes[2], shape.row_vectors * lanes(dtype))
    cuts = Cut.along(problem.axes[0]), Cut.along(problem.axes[1], shape.rows), row.cut
    tiling = tile_rows(problem, cuts, row, blocks_in_groups(problem, 1), cycles)
    (z, y, x), whole = tiling.cuts, Cut.along(UNIT_AXIS)
    staging = Staging(planar=True, dtype=dtype, segments=row.segments)
    segment_bytes = copy_strides(staging, tiling)[1]
    pitch, buffer_rows = skewed(len(row.segments) * segment_bytes), z.extent * y.halo
    sweeps = [
        (shape if shape.along_row else shape._replace(positions=1), z, whole, [0], (size, 0, 0, 0)),
        (shape, whole, y, [0], (0, size, 0, 0)),
        (shape, whole, whole, row.starts(x.halo, size), (0, 0, size, 0)),
    ]
    factors, vectors, nbytes = [], [], 0
    for number, (view, (tile, depth, rows, starts, strides)) in enumerate(zip(problem.factors, sweeps, strict=True)):
        if view is not None:
            first, last = not any(problem.factors[:number]), not any(problem.factors[number + 1 :])
            sweep = plan_sweep(problem, tile, depth, rows, y.halo, starts, strides, tables, first, last)
            scratch = tables.scratch(buffer_rows * pitch), tables.scratch(buffer_rows * WORD)
            factors.append(_Factor(sweep, nbytes, number == 0, *scratch))
            vectors.append((view, nbytes))
            nbytes += view.shape[0] * size
    earlier_segments = (len(row.segments) - 1) * segment_bytes
    data = _Separable(tables.list(factors), size, z.halo * y.halo * WORD, y.halo, pitch, earlier_segments)
    core, packing = Core(_core_routine(), tables.add(data)), plan_vectors(problem, vectors, nbytes, tables)
    return plan_forward(problem, staging, tiling, core, packing, tables, cycles)


@routine
def _core_routine() -> Compute:
    def separable(plan: _Separable, context: Context, boxes: int, count: int, band: Band) -> None:
        scratch, channels = context.scratch, band.channels.outputs
        for number in range(count * channels):
            box, channel = item(Box, boxes, number // channels), number % channels
            entries = box.sources + channel * plan.channel_entries
            for index in range(plan.factors.length):
                factor = item(_Factor, plan.factors.address, index)
                if index + 1 < plan.factors.length:
                    target, z_pitch, y_pitch = scratch + factor.buffer, plan.halo_rows * plan.pitch, plan.pitch
                    rows = box.y.cells if factor.keeps_halo else box.y.length
                    row_bytes = plan.earlier_segments + box.x.cells * plan.item_size
                    put_sequence(scratch + factor.table, box.z.length * plan.halo_rows, target, plan.pitch)
                else:
                    target, z_pitch, y_pitch = box.target + channel * box.strides.channel, box.strides.z, box.strides.y
                    rows, row_bytes = box.y.length, box.x.length * plan.item_size
                weights = context.shared + factor.weights
                run_sweep(
                    factor.sweep, box, channel, channel, entries, weights, target, z_pitch, y_pitch, rows, row_bytes
                )
                entries = scratch + factor.table

    return separable


KERNEL = Kernel("separable", declines, cost, plan)
