"""A forward pass, whatever its core: each job stages its boxes, runs the core on them, and finishes them."""

from collections.abc import Callable
from typing import NamedTuple

from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.memory import WORD, List, Tables, call, item, quotient, record, size_of
from convjit.backend.cpu.runtime.schedule import Phase, Program
from convjit.backend.cpu.tiling.blocks import Band
from convjit.backend.cpu.tiling.boxes import Box, Cuts, announce, find_box
from convjit.backend.cpu.tiling.jobs import Tiling
from convjit.backend.cpu.transfer.finish import Finish, address_of, finish_routine, plan_finish
from convjit.backend.cpu.transfer.gather import Source, new_rows
from convjit.backend.cpu.transfer.pack import Packing
from convjit.backend.cpu.transfer.stage import Staging, plan_source, stage_routine, table_entries
from convjit.problem import Problem

BOX_BYTES, BAND_BYTES = size_of(Box), size_of(Band)


class Core(NamedTuple):
    """`routine(data, run, scratch, boxes, count, band)` reads each box's `sources` and writes its `target`."""

    routine: int
    data: int


class _Pass(NamedTuple):
    cuts: Cuts
    boxes: int
    stacks: int
    bands: List
    stage: int
    source: int
    core: Core
    finish_box: int
    finish: int
    table_bytes: int
    box_list: int  # these four are scratch, with room for each box of a job
    tables: int
    copies: int
    sums: int


def plan_forward(
    problem: Problem,
    staging: Staging,
    tiling: Tiling,
    core: Core,
    packing: Packing,
    tables: Tables,
    cycles: float,
    short_by: int = 0,
) -> Program:
    """`short_by` is how many channels the core writes beyond the last of a block."""
    source = plan_source(problem, staging, tiling, tables)
    finish = plan_finish(problem, staging.planar, short_by, tiling, tables)
    boxes, table_bytes = tiling.boxes_per_job, table_entries(staging.planar, tiling) * WORD
    has_work = finish.epilogue or finish.result.move
    plan = _Pass(
        cuts=tiling.cuts,
        boxes=tiling.boxes,
        stacks=tiling.stacks,
        bands=tables.list(tiling.bands),
        stage=stage_routine(staging.planar),
        source=tables.add(source),
        core=core,
        finish_box=finish_routine(finish.averages) if has_work else 0,
        finish=tables.add(finish),
        table_bytes=table_bytes,
        box_list=tables.scratch(boxes * BOX_BYTES),
        tables=tables.scratch(boxes * table_bytes),
        copies=tables.scratch(boxes * source.copy.image if source.gather else 0),
        sums=tables.scratch(boxes * finish.sums.image if finish.result.move else 0),
    )
    jobs = Phase(_job_routine(staging.planar), tables.add(plan), tiling.stacks * len(tiling.bands))
    return Program(tables, [*packing.phases, jobs], cycles, jobs.jobs, packing.nbytes, packing.key)


@routine
def _job_routine(planar: bool) -> Callable[..., int]:
    def forward_job(at: int, run: int, scratch: int, job: int) -> int:
        plan = record(_Pass, at)
        source, finish, boxes = record(Source, plan.source), record(Finish, plan.finish), scratch + plan.box_list
        band_number = quotient(job, plan.stacks)
        stack, band = job - band_number * plan.stacks, plan.bands.address + band_number * BAND_BYTES
        channels, count = record(Band, band).channels, 0
        for number in range(quotient(stack * plan.boxes, plan.stacks), quotient((stack + 1) * plan.boxes, plan.stacks)):
            box = item(Box, boxes, count)
            if planar:
                find_box(plan.cuts, number + 1, box)
                announce(box.next_input, new_rows(source, run, box, channels.first_input), source.steps, box.x.cells)
            if not find_box(plan.cuts, number, box):
                continue
            result = address_of(finish.result, run, box, channels.first_output)
            if planar:
                announce(box.result, result, finish.result.box_steps, box.x.length)
            box.sources = scratch + plan.tables + count * plan.table_bytes
            box.in_place = box.x.length >= finish.least_columns
            if box.in_place:
                box.target, steps = result, finish.result.box_steps
            else:
                box.target, steps = scratch + plan.sums + count * finish.sums.image, finish.sums
            box.steps.z, box.steps.y, box.steps.x, box.steps.channel = steps.z, steps.y, steps.x, steps.channel
            copy = scratch + plan.copies + count * source.copy.image
            box_at = boxes + count * BOX_BYTES
            call(plan.stage, plan.source, run, box_at, channels.first_input, channels.inputs, copy, scratch)
            count += 1
        if count:
            call(plan.core.routine, plan.core.data, run, scratch, boxes, count, band)
        for number in range(count if plan.finish_box else 0):
            box_at = boxes + number * BOX_BYTES
            call(plan.finish_box, plan.finish, run, box_at, channels.first_output, channels.outputs, scratch)
        return 0

    return forward_job
