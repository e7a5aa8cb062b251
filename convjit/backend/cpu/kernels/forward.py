"""A forward pass, whatever its core: each job stages its boxes, runs the core on them, and finishes them."""

from typing import Any, NamedTuple, Protocol

from convjit.backend.cpu import tuning
from convjit.backend.cpu.microkernels.epilogue import left_to_finish
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.link import Packing, Pass
from convjit.backend.cpu.runtime.memory import List, Tables, quotient
from convjit.backend.cpu.runtime.records import NO_ROUTINE, WORD, item, record, size_of
from convjit.backend.cpu.runtime.schedule import Context, Job, Step
from convjit.backend.cpu.runtime.threads import useful_threads
from convjit.backend.cpu.tiling.blocks import Band
from convjit.backend.cpu.tiling.boxes import Box, Cuts, expect_rows, find_box
from convjit.backend.cpu.tiling.jobs import Tiling
from convjit.backend.cpu.transfer.costs import finish_cycles, stage_cycles
from convjit.backend.cpu.transfer.finish import Finish, FinishBox, finish_routine, first_output_of, plan_finish
from convjit.backend.cpu.transfer.gather import Source, new_rows
from convjit.backend.cpu.transfer.mend import Mend, Mending, mend_routine, plan_mending
from convjit.backend.cpu.transfer.stage import Stage, Staging, plan_source, stage_routine, table_entries
from convjit.problem import Problem


class Compute(Protocol):
    """Reads the `sources` of each of `count` boxes, and writes its `target`."""

    def __call__(self, data: Any, context: Context, boxes: int, count: int, band: Band, /) -> None: ...


class Core(NamedTuple):
    compute: Compute
    data: int


class _Forward(NamedTuple):
    cuts: Cuts
    boxes: int
    stacks: int
    bands: List
    by_stack: bool  # the order of the jobs; otherwise by band
    stage: Stage
    source: Source
    core: Core
    mend: Mend
    mending: int
    finish_box: FinishBox
    finish: Finish
    table_bytes: int
    box_list: int  # these four are scratch, with room for each box of a job
    tables: int
    copies: int
    sums: int


def forward_cycles(problem: Problem, staging: Staging, tiling: Tiling, spare_outputs: int, finishes: bool) -> float:
    """For all but the core, which may finish its sums itself."""
    bands, staging = len(tiling.bands), staging._replace(leaves_gaps=True)
    left, spare_outputs = (left_to_finish(problem), 0) if finishes else (problem, spare_outputs)
    finish = finish_cycles(left, staging.planar, spare_outputs, tiling.cuts.x, bands)
    return tiling.boxes * bands * tuning.BOX_CYCLES + stage_cycles(problem, staging, tiling.cuts, bands) + finish


def plan_forward(
    problem: Problem,
    staging: Staging,
    tiling: Tiling,
    core: Core,
    packing: Packing,
    tables: Tables,
    cycles: float,
    spare_outputs: int = 0,
) -> Pass:
    """`spare_outputs` is how many channels the core writes beyond the last of a block."""
    source = plan_source(problem, staging._replace(leaves_gaps=True), tiling, tables)
    finish = plan_finish(problem, staging.planar, spare_outputs, tiling, tables)
    boxes, table_bytes = tiling.boxes_per_job, table_entries(staging.planar, tiling) * WORD
    has_work = finish.epilogue or finish.result.move
    plan = _Forward(
        cuts=tiling.cuts,
        boxes=tiling.boxes,
        stacks=tiling.stacks,
        bands=tables.list(tiling.bands),
        by_stack=staging.planar and abs(problem.y.strides[4]) < abs(problem.y.strides[3]),  # bands share cache lines
        stage=stage_routine(problem, staging),
        source=source,
        core=core,
        mend=mend_routine(problem) if problem.skip_padding else NO_ROUTINE,
        mending=tables.add(plan_mending(problem, tiling.cuts)) if problem.skip_padding else 0,
        finish_box=finish_routine(finish.averages) if has_work else NO_ROUTINE,
        finish=finish,
        table_bytes=table_bytes,
        box_list=tables.scratch(boxes * size_of(Box)),
        tables=tables.scratch(boxes * table_bytes),
        copies=tables.scratch(boxes * source.copy.image if source.gather else 0),
        sums=tables.scratch(boxes * finish.sums.image if finish.least_columns else 0),
    )
    jobs = Step(_job_routine(staging.planar), tables.add(plan), tiling.stacks * len(tiling.bands))
    shares = min(len(tiling.bands), packing.steps[-1].jobs if packing.steps else 1)
    return Pass(tables, [jobs], cycles, packing._replace(is_read_whole=shares < useful_threads(cycles)))


@routine
def _job_routine(planar: bool) -> Job:
    def forward_job(plan: _Forward, context: Context, job: int) -> None:
        source, finish, scratch = plan.source, plan.finish, context.scratch
        if plan.by_stack:
            stack = quotient(job, plan.bands.length)
            band_number = job - stack * plan.bands.length
        else:
            band_number = quotient(job, plan.stacks)
            stack = job - band_number * plan.stacks
        band, boxes = item(Band, plan.bands.address, band_number), scratch + plan.box_list
        channels, count = band.channels, 0
        for number in range(quotient(stack * plan.boxes, plan.stacks), quotient((stack + 1) * plan.boxes, plan.stacks)):
            box = item(Box, boxes, count)
            if planar:
                find_box(plan.cuts, number + 1, box)
                expect_rows(
                    box.next_input, new_rows(source, context, box, channels.first_input), source.strides, box.x.cells
                )
            if not find_box(plan.cuts, number, box):
                continue
            result = first_output_of(finish.result, context, box, channels.first_output)
            if planar:
                expect_rows(box.result, result, finish.result.box_strides, box.x.length)
            box.sources = scratch + plan.tables + count * plan.table_bytes
            box.in_place = box.x.length >= finish.least_columns
            if box.in_place:
                box.target, box.strides = result, finish.result.box_strides
            else:
                box.target, box.strides = scratch + plan.sums + count * finish.sums.image, finish.sums
            copy = scratch + plan.copies + count * source.copy.image
            plan.stage(source, context, box, channels.first_input, channels.inputs, copy)
            count += 1
        if count:
            plan.core.compute(plan.core.data, context, boxes, count, band)
        for number in range(count if plan.mend else 0):
            mending = record(Mending, plan.mending)
            plan.mend(mending, context, item(Box, boxes, number), channels.first_output, channels.outputs)
        for number in range(count if plan.finish_box else 0):
            plan.finish_box(finish, context, item(Box, boxes, number), channels.first_output, channels.outputs)

    return forward_job
