"""How the kernel cuts a transpose, and lays out its weights and its scratch memory."""

from math import inf

from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels.depthwise_transpose.design import Design, count_bands, design, has_inner_periods
from convjit.backend.cpu.kernels.depthwise_transpose.job import Transpose, job_routine
from convjit.backend.cpu.kernels.depthwise_transpose.periods import Periods, Pitches, plan_parts, spare_pixels
from convjit.backend.cpu.kernels.depthwise_transpose.phases import plan_phases
from convjit.backend.cpu.kernels.depthwise_transpose.tile import KernelRow, row_routine
from convjit.backend.cpu.runtime.link import Pass
from convjit.backend.cpu.runtime.machine import LINE, pixel_pitch, skewed
from convjit.backend.cpu.runtime.memory import Tables
from convjit.backend.cpu.runtime.records import size_of
from convjit.backend.cpu.runtime.schedule import Step, place
from convjit.backend.cpu.tiling import reach
from convjit.backend.cpu.tiling.blocks import blocks_across_groups
from convjit.backend.cpu.tiling.boxes import Cut, Strides
from convjit.backend.cpu.tiling.jobs import Tiling, fit_box, is_distant, plan_jobs
from convjit.backend.cpu.transfer.finish import finish_routine, plan_finish
from convjit.backend.cpu.transfer.move import mover
from convjit.backend.cpu.transfer.pack import Dimension, bias_bytes, packing_of, plan_bias, plan_copy
from convjit.counts import ceil_div
from convjit.geometry import UNIT_AXIS
from convjit.problem import Problem


def _tiling(problem: Problem, chosen: Design) -> Tiling:
    size, channels, lanes = problem.sum_dtype.itemsize, problem.groups, chosen.lanes
    bands = count_bands(problem, lanes)
    pixels = tuning.L2_ROOM // 2 / (ceil_div(channels, bands) * size)
    tile = problem.axes[2].stride * lanes.periods * tuning.PERIOD_TILE_VECTORS
    units = 1, 1, min(tile, max(int(pixels), 1), problem.axes[2].size)
    cuts = [Cut.whole(UNIT_AXIS.over(axis.size), unit) for axis, unit in zip(problem.axes, units, strict=True)]
    blocks = blocks_across_groups(problem, lanes.channels)
    return plan_jobs(problem.batch, fit_box(cuts, pixels, inf, inf), blocks, chosen.cycles, pixels, 1, bands)


def _lay_out(chosen: Design, extents: list[int], channels: int, size: int) -> Strides:
    """A box of cells in the order of the lanes. `image` is its size."""
    (depth, rows, columns), lanes = extents, chosen.lanes
    cell = pixel_pitch(channels * size) if lanes.is_wide else lanes.channels * size
    volume = depth * rows * columns * cell
    nbytes, channel = (skewed(volume) * channels, skewed(volume)) if chosen.planar else (volume, size)
    return Strides(nbytes, rows * columns * cell, columns * cell, cell, channel)


def plan(problem: Problem) -> Pass:
    assert problem.w is not None
    chosen, result, tables = design(problem), reach.as_forward(problem), Tables()
    tiling, planar, lanes = _tiling(problem, chosen), chosen.planar, chosen.lanes
    size, (z, y, x) = problem.sum_dtype.itemsize, problem.axes

    # A vector of weights may begin before the first tap, and end after the last.
    weights, spacing = bias_bytes(result) + LINE, lanes.tap_spacing(x)
    packed = _lay_out(chosen, [z.kernel, y.kernel, x.kernel * spacing], problem.groups, size)
    pitches = packed.z, packed.y, packed.x * spacing, packed.channel
    dimensions = [*map(Dimension, problem.w.shape[:4], pitches, problem.w.strides[:4])]
    dimensions = dimensions[3:] + dimensions[:3] if planar else dimensions
    steps = [*plan_bias(result, tables), plan_copy(problem, problem.w, dimensions, tables, weights)]
    packing = packing_of(problem, steps, weights + packed.image + LINE, "depthwise-transpose", pitches)

    reached = [reach.reaching(axis, cut.extent) for axis, cut in zip(problem.axes, tiling.cuts, strict=True)]
    copied = _lay_out(chosen, reached, tiling.inputs_per_job, size)
    sums = _lay_out(chosen, [cut.extent for cut in tiling.cuts], tiling.outputs_per_job, size)
    source = copied if chosen.stage else Strides(*problem.y.strides)
    target = Strides(*result.y.strides) if chosen.in_place else sums
    tile_bytes = tuning.PERIOD_TILE_VECTORS * lanes.periods * x.stride * target.x
    ahead = max(tuning.PERIOD_BYTES_AHEAD, 2 * tile_bytes) if chosen.in_place and is_distant(problem) else 0
    data = Transpose(
        cuts=tiling.cuts,
        boxes=tiling.boxes,
        stacks=tiling.stacks,
        bands=tables.list(tiling.bands).address,
        z=plan_phases(z, source.z, packed.z, tables),
        y=plan_phases(y, source.y, packed.y, tables),
        x=Periods(
            reach=reach.Reach.along(x),
            parts=plan_parts(x, lanes, packed.x, tables),
            has_inner=has_inner_periods(problem, lanes),
            most_lag=(x.span - 1) // x.stride,
            spare=spare_pixels(lanes),
            pitches=Pitches(source.x, target.x, source.channel, packed.channel, target.channel, ahead),
        ),
        dy=place(problem.y),
        dy_strides=Strides(*problem.y.strides),
        stage=chosen.stage and mover(*chosen.stage),
        source_strides=source,
        weights=weights,
        sum_row=row_routine(problem.sum_dtype, lanes),
        in_place=chosen.in_place,
        finish_box=finish_routine(False),
        finish=plan_finish(result, planar, int(not chosen.in_place), tiling, tables),
        sum_strides=sums,
        kernel_rows=tables.scratch(z.overlap * y.overlap * size_of(KernelRow)),
        copy=tables.scratch(copied.image if chosen.stage else 0),
        sums=tables.scratch(0 if chosen.in_place else sums.image),
    )
    jobs = Step(job_routine(), tables.add(data), tiling.stacks * len(tiling.bands))
    return Pass(tables, [jobs], chosen.cycles, packing)
