"""Which transposes the kernel takes, what it costs, and how it cuts them."""

from math import inf, prod
from typing import NamedTuple

from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels.depthwise_transpose.job import Transpose, job_routine
from convjit.backend.cpu.kernels.depthwise_transpose.phases import list_phases, plan_phases
from convjit.backend.cpu.kernels.depthwise_transpose.tile import Comb, KernelRow, Pitches, row_routine
from convjit.backend.cpu.runtime.link import Pass
from convjit.backend.cpu.runtime.machine import pixel_pitch
from convjit.backend.cpu.runtime.memory import Tables
from convjit.backend.cpu.runtime.records import size_of
from convjit.backend.cpu.runtime.schedule import Step, place
from convjit.backend.cpu.tiling import reach
from convjit.backend.cpu.tiling.blocks import Block, fitting_lanes
from convjit.backend.cpu.tiling.boxes import Cut, Strides
from convjit.backend.cpu.tiling.jobs import Tiling, fit_box, plan_jobs
from convjit.backend.cpu.transfer.costs import finish_cycles, move_cycles
from convjit.backend.cpu.transfer.finish import finish_routine, plan_finish, scratch_side, writes_in_place
from convjit.backend.cpu.transfer.move import Side, mover
from convjit.backend.cpu.transfer.pack import Dimension, bias_bytes, packing_cycles, packing_of, plan_bias, plan_copy
from convjit.counts import ceil_div
from convjit.geometry import UNIT_AXIS
from convjit.problem import Problem
from convjit.problem.dtypes import longest_chain


class _Design(NamedTuple):
    cycles: float
    planar: bool
    width: int  # lanes


def declines(problem: Problem) -> str | None:
    if reason := reach.declines(problem):
        return reason
    if problem.group_inputs > 1 or problem.group_outputs > 1:
        return "it takes each channel on its own"
    if max(axis.stride for axis in problem.axes) > tuning.LONGEST_LISTED_STRIDE:
        return "it would list too many phases"
    return "its sums are too long" if reach.overlaps(problem) > longest_chain(problem.sum_dtype) else None


def cost(problem: Problem) -> float:
    return _cheapest(problem).cycles


def _cheapest(problem: Problem) -> _Design:
    return min(_design(problem, planar) for planar in (False, True) if not planar or problem.axes[2].dilation == 1)


def _staged_sides(problem: Problem, planar: bool) -> tuple[Side, Side] | None:
    """Those of the move that copies dy, unless it is read in place."""
    dy = problem.y
    in_place = dy.dtype == problem.sum_dtype and (planar or dy.strides[4] == dy.dtype.itemsize)
    return (
        None if in_place else (scratch_side(problem.sum_dtype, False), Side(dy.dtype, (dy.strides[3], dy.strides[4])))
    )


def _design(problem: Problem, planar: bool) -> _Design:
    x, channels, result = problem.axes[2], problem.groups, reach.as_forward(problem)
    filled, planes = (list_phases(x, True)[:, 1].tolist(), channels) if planar else ([channels] * x.stride, 1)
    width = fitting_lanes(max(filled), problem.sum_dtype)
    rows, vectors = planes * result.pixels / x.size, sum(ceil_div(each, width) for each in filled)
    kernel_rows = prod(axis.kernel * axis.outputs / axis.size for axis in problem.axes[:2])
    taps = kernel_rows * x.kernel * x.outputs / x.size
    # Each phase has cells with fewer taps at both ends of a row, which mostly get a tile each.
    cells = x.size / x.stride
    tiles = min(cells / tuning.COMB_TILE_CELLS + 2 * x.overlap - 1, cells)
    per_vector = cells * (taps * tuning.COMB_TAP_CYCLES + tuning.COMB_CELL_CYCLES)
    per_vector += tiles * (taps + kernel_rows + 1) * tuning.COMB_LOOP_CYCLES
    per_row = vectors * per_vector + len(filled) * tiles * tuning.COMB_TILE_CYCLES + tuning.COMB_ROW_CYCLES
    sides = _staged_sides(problem, planar)
    staging = move_cycles(*sides, None, x.outputs, channels) * problem.pixels / x.outputs if sides else 0
    cycles = rows * per_row + staging + finish_cycles(result, planar, 0) + packing_cycles(problem, problem.taps)
    return _Design(cycles, planar, width)


def _tiling(problem: Problem, design: _Design) -> Tiling:
    result, size, channels = problem.x, problem.sum_dtype.itemsize, problem.groups
    step = 1 if design.planar else design.width
    blocks = [
        Block(first, min(step, channels - first), first, min(step, channels - first))
        for first in range(0, channels, step)
    ]
    if abs(result.strides[4]) > abs(result.strides[3]):  # planes, taken few at a time unless they are small
        band = max(tuning.SMALL_PLANE_BYTES // (prod(result.shape[1:4]) * size), step)
    else:
        band = tuning.BAND_BYTES // size
    bands = ceil_div(channels, band)
    cell_bytes, unit = ceil_div(channels, bands) * size, problem.axes[2].stride * tuning.COMB_TILE_CELLS
    pixels = tuning.L2_ROOM // 2 / cell_bytes
    units = 1, 1, min(unit, max(int(pixels), 1), problem.axes[2].size)
    cuts = [Cut.whole(UNIT_AXIS.over(axis.size), unit) for axis, unit in zip(problem.axes, units, strict=True)]
    fitted = fit_box(cuts, pixels, inf, inf)
    return plan_jobs(problem.batch, fitted, blocks, design.cycles, pixels, 1, bands)


def plan(problem: Problem) -> Pass:
    assert problem.w is not None
    design, result, tables = _cheapest(problem), reach.as_forward(problem), Tables()
    tiling, sides, planar = _tiling(problem, design), _staged_sides(problem, design.planar), design.planar
    dtype, size, (_, y, x) = problem.sum_dtype, problem.sum_dtype.itemsize, problem.axes

    tap = size if planar else pixel_pitch(problem.groups * size)
    pitches = y.kernel * x.kernel * tap, x.kernel * tap, tap, problem.taps * size if planar else size
    dimensions = [*map(Dimension, problem.w.shape[:4], pitches, problem.w.strides[:4])]
    dimensions = dimensions[3:] + dimensions[:3] if planar else dimensions
    steps = [*plan_bias(result, tables), plan_copy(problem, problem.w, dimensions, tables, bias_bytes(result))]
    nbytes = bias_bytes(result) + problem.taps * tap * (problem.groups if planar else 1)

    depth, rows, columns = (reach.reaching(a, cut.extent) for a, cut in zip(problem.axes, tiling.cuts, strict=True))
    pixel = pixel_pitch(tiling.inputs_per_job * size)
    copied = Strides(depth * rows * columns * pixel, rows * columns * pixel, columns * pixel, pixel, size)
    source = copied if sides else Strides(*problem.y.strides)
    along_z, along_y, along_x = (
        plan_phases(axis, joins, source_pitch, weight_pitch, tables)
        for axis, joins, source_pitch, weight_pitch in zip(
            problem.axes, (False, False, planar), source[1:4], pitches[:3], strict=True
        )
    )
    finish, in_place = plan_finish(result, planar, 0, tiling, tables), writes_in_place(result, planar, 0)
    target = finish.result.box_strides if in_place else finish.sums
    # A row is written a phase at a time, which the hardware does not follow.
    ahead = target.y if in_place and result.pixels * problem.groups * size > tuning.CACHED_RESULT_BYTES else 0
    data = Transpose(
        cuts=tiling.cuts,
        boxes=tiling.boxes,
        stacks=tiling.stacks,
        bands=tables.list(tiling.bands).address,
        z=along_z,
        y=along_y,
        x=along_x,
        dy=place(problem.y),
        dy_strides=Strides(*problem.y.strides),
        stage=sides and mover(*sides),
        source_strides=source,
        weights=bias_bytes(result),
        channel_weights=pitches[3],
        item_size=size,
        planar=planar,
        sum_row=row_routine(dtype, design.width, planar),
        pitches=Pitches(x.stride * target.x, source.x, along_x.source_step, along_x.weight_step, ahead),
        in_place=in_place,
        finish_box=finish_routine(False),
        finish=finish,
        combs=tables.scratch(min(3 * along_x.phases.length + 2 * x.kernel, tiling.cuts.x.extent) * size_of(Comb)),
        kernel_rows=tables.scratch(prod(axis.overlap for axis in problem.axes[:2]) * size_of(KernelRow)),
        copy=tables.scratch(copied.image if sides else 0),
        sums=tables.scratch(0 if in_place else finish.sums.image),
    )
    jobs = Step(job_routine(), tables.add(data), tiling.stacks * len(tiling.bands))
    return Pass(tables, [jobs], design.cycles, packing_of(problem, steps, nbytes, "depthwise-transpose", pitches))
