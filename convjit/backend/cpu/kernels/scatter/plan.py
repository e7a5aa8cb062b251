"""How a scatter is cut into jobs, and lays out its scratch memory."""

from math import prod

from convjit.backend.cpu.kernels.scatter.design import Design, design, finishing, is_narrow, overhang_of, sums_in_place
from convjit.backend.cpu.kernels.scatter.job import Product, Scatter, job_routine
from convjit.backend.cpu.kernels.scatter.runs import ROW_BYTES, add_routine, plan_runs
from convjit.backend.cpu.kernels.scatter.weights import plan_weights
from convjit.backend.cpu.microkernels.epilogue import Ending
from convjit.backend.cpu.microkernels.product import InputRun, plan_panels, product_routine
from convjit.backend.cpu.runtime.link import Pass
from convjit.backend.cpu.runtime.machine import LINE, pixel_pitch
from convjit.backend.cpu.runtime.memory import Tables
from convjit.backend.cpu.runtime.records import WORD, size_of
from convjit.backend.cpu.runtime.schedule import Step, place
from convjit.backend.cpu.tiling.blocks import Block
from convjit.backend.cpu.tiling.boxes import Box, Strides
from convjit.backend.cpu.tiling.jobs import Tiling, plan_jobs
from convjit.backend.cpu.tiling.reach import Reach, overlaps, reaching
from convjit.backend.cpu.transfer.finish import finish_routine, plan_finish, scratch_side
from convjit.backend.cpu.transfer.move import Side, mover
from convjit.counts import ceil_div, round_up
from convjit.problem import Problem
from convjit.problem.dtypes import FLOAT32


def plan(problem: Problem) -> Pass:
    chosen, finish, tables = design(problem), finishing(problem), Tables()
    dy, dtype, inputs = problem.y, problem.sum_dtype, problem.group_outputs
    firsts = range(0, problem.x.shape[4], chosen.slab)
    slabs = [Block(first, chosen.slab, first // problem.group_inputs * inputs, inputs) for first in firsts]
    pixels, cycles = chosen.job_pixels, chosen.cycles
    if len(slabs) == problem.batch == 1 and problem.pixels <= chosen.batch and is_narrow(problem):
        cycles /= 2  # threads would each repeat about half of the work
    tiling = plan_jobs(problem.batch, chosen.cuts, slabs, cycles, pixels, pixels / 2, chosen.bands)
    packing, packed, late = plan_weights(problem, chosen, tables)
    overhang = overhang_of(problem, chosen.runs, tiling.cuts.x.strips)
    in_place = sums_in_place(problem, chosen.planar, overhang, len(tiling.bands))
    sums, margin = _lay_out_sums(tiling, chosen.planar, overhang, finish.sum_dtype.itemsize)
    sums = Strides(0, *problem.x.strides[1:]) if in_place else sums
    reached = [reaching(axis, cut.extent) for axis, cut in zip(problem.axes, tiling.cuts, strict=True)]
    boxes, (z, y, x) = tiling.boxes_per_job, map(Reach.along, problem.axes)
    rows = boxes * reached[0] * reached[1] + ceil_div(boxes * prod(reached), chosen.batch)
    data = Scatter(
        cuts=tiling.cuts,
        boxes=tiling.boxes,
        stacks=tiling.stacks,
        bands=tables.list(tiling.bands).address,
        slabs=tables.list(slabs).address,
        z=z,
        y=y,
        x=x,
        dy=place(dy),
        dy_strides=Strides(*dy.strides),
        stage=mover(scratch_side(dtype, chosen.pixel_lanes), Side(dy.dtype, (dy.strides[3], dy.strides[4]))),
        product=_plan_product(problem, chosen, tiling.inputs_per_job, tables),
        packed=packed,
        late=late,
        runs=plan_runs(problem, chosen, sums, tables),
        add_runs=add_routine(dtype, finish.sum_dtype, chosen.runs.lanes, chosen.runs.kind),
        finish_box=finish_routine(False),
        finish=plan_finish(finish, chosen.planar, int(not in_place), tiling, tables),
        planar=chosen.planar,
        in_place=in_place,
        sum_strides=sums,
        margin=margin,
        box_list=tables.scratch(boxes * size_of(Box)),
        sums=tables.scratch(boxes * sums.image),
        rows=tables.scratch(rows * ROW_BYTES),
    )
    jobs = Step(job_routine(), tables.add(data), tiling.stacks * len(tiling.bands))
    return Pass(tables, [jobs], cycles, packing)


def _plan_product(problem: Problem, chosen: Design, band_inputs: int, tables: Tables) -> Product:
    tile, inputs, size = chosen.tile, problem.group_outputs, problem.sum_dtype.itemsize
    row_bytes, chain = tile.width * size, overlaps(problem) if finishing(problem).sum_dtype == FLOAT32 else 0
    rows = tile.rows + (chosen.block if chosen.pixel_lanes else chosen.batch)
    pixel, channel = (size, row_bytes) if chosen.pixel_lanes else (pixel_pitch(band_inputs * size), size)
    return Product(
        multiply=product_routine(tile, False, None),
        ending=Ending(tables.scratch(tile.partial_bytes(rows))),
        panels=plan_panels(tile, [(0, [InputRun(0, 0, inputs)])], tables, chain),
        pixel_lanes=chosen.pixel_lanes,
        batch=chosen.batch,
        tile_rows=tile.rows,
        rows=rows,
        row_pitch=inputs * size if chosen.pixel_lanes else pixel,
        product_row_pitch=row_bytes,
        copy_pixel=pixel,
        copy_input=channel,
        product_pixel=size if chosen.pixel_lanes else row_bytes,
        copies=tables.scratch(band_inputs * channel if chosen.pixel_lanes else chosen.batch * pixel),
        row_list=tables.scratch(rows * WORD),
        entry_list=tables.scratch(rows * WORD),
        products=tables.scratch(rows * row_bytes),
        product_list=tables.scratch(rows * WORD),
    )


def _lay_out_sums(tiling: Tiling, planar: bool, overhang: int, size: int) -> tuple[Strides, int]:
    """Between rows lies a margin, which takes the ends of runs that lie only partly in a box."""
    (depth, height, width), channels = (cut.extent for cut in tiling.cuts), tiling.outputs_per_job
    cell = size if planar else channels * size
    margin = overhang * cell
    row = width * cell + margin
    volume = depth * height * row
    channel = round_up(volume, LINE) | LINE if planar and volume > 4 * LINE else volume if planar else size
    nbytes = round_up(margin, LINE) + round_up(channel * channels if planar else volume, LINE)
    return Strides(nbytes, height * row, row, cell, channel), round_up(margin, LINE)
