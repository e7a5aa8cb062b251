"""Filters and pools that leave out missing cells, with no array larger than a box.

Each job gathers a box's halo as two planes: the values, with the reduction's identity where one is missing, and 1 for
each that is present. An ordinary plan, of whichever kernel is cheapest, reduces both. The second result then says
which windows are empty, and what a sum must be divided by.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from operator import mul
from typing import NamedTuple, cast

import numpy as np

from convjit import dispatch
from convjit.backend import Kernel
from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels.omit.planes import Merge, Split, merge_routine, plan_kernel_sum, split_routine
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.link import Linked, Packing, Pass
from convjit.backend.cpu.runtime.machine import lanes
from convjit.backend.cpu.runtime.memory import List, Tables, quotient
from convjit.backend.cpu.runtime.nested import Nested, plan_nested, run_nested
from convjit.backend.cpu.runtime.records import NO_ROUTINE, WORD, item, record, size_of
from convjit.backend.cpu.runtime.schedule import Context, Job, Step, place
from convjit.backend.cpu.runtime.threads import useful_threads
from convjit.backend.cpu.tiling.blocks import Band, blocks_across_groups
from convjit.backend.cpu.tiling.boxes import Box, Cut, Cuts, Strides, find_box
from convjit.backend.cpu.tiling.jobs import Tiling
from convjit.backend.cpu.transfer.finish import Output, first_output_of
from convjit.backend.cpu.transfer.gather import Source
from convjit.backend.cpu.transfer.move import Side, mover
from convjit.backend.cpu.transfer.stage import Staging, plan_source
from convjit.geometry import make_axis
from convjit.problem import FIRST, OUT, Problem, Spec, View

_EXTRA = (0, 0, tuning.OMIT_ROW_CELLS)


class _Omit(NamedTuple):
    cuts: Cuts
    boxes: int
    bands: List
    source: Source
    mask: Source  # which gathers nothing if there is none
    split: Split
    inner: Nested
    merge: Merge
    result: Output
    first_plane: int  # 1 if only presence matters
    halo_cells: int
    box_cells: int
    reduced: Strides
    box: int  # the rest are scratch
    state: int
    values: int
    presence: int
    results: int
    weights: int


class _State(NamedTuple):
    """How far a job has come, in case it has to pause."""

    any_missing: int
    plane: int


def declines(problem: Problem) -> str | None:
    return None if problem.missing else "no cell can be missing"


def cost(problem: Problem) -> float:
    """Rough, since no other kernel competes."""
    taps = problem.taps if problem.w else sum(axis.kernel for axis in problem.axes)
    return problem.pixels * problem.groups / lanes(problem.sum_dtype) * (taps + tuning.OMIT_CYCLES_PER_VECTOR)


def plan(problem: Problem) -> Pass:
    assert problem.missing is not None
    (nan, mask, marks_empty), dtype, tables = problem.missing, problem.sum_dtype, Tables()
    tiling, y = _tile(problem), problem.y
    halo = _plane(FIRST, problem, tiling, [cut.halo for cut in tiling.cuts])
    reduced = _plane(OUT, problem, tiling, [cut.extent for cut in tiling.cuts])
    linked = cast(Linked, dispatch.link([_inner_problem(problem, tiling.cuts, halo, reduced)], "cpu"))
    inner = plan_nested(linked, tables)

    def source(view: View, fill: np.ndarray) -> Source:
        staging = Staging(False, dtype, always_copy=True, into=halo)
        planned = plan_source(replace(problem, x=view, padding_value=(0,)), staging, tiling, tables)
        return planned._replace(fill=tables.keep(fill))

    fill, mask_fill = problem.fill, np.zeros((3, problem.groups), np.uint8)
    fill[2], mask_fill[2] = np.nan if nan else 0, 1  # so that IGNORED cells are missing
    values = source(problem.x, fill)
    box_strides = Strides(*map(mul, y.strides, (1, *(cut.subgrids for cut in tiling.cuts), 1)))
    dense = Strides(*reduced.strides)
    move = mover(Side(y.dtype, box_strides[3:]), Side(dtype, dense[3:]), reduced.shape[4])
    halo_cells, box_cells = prod(halo.shape), prod(reduced.shape)
    data = _Omit(
        cuts=tiling.cuts,
        boxes=tiling.boxes,
        bands=tables.list(tiling.bands),
        source=values,
        mask=source(mask, mask_fill) if mask else values._replace(gather=NO_ROUTINE),
        split=split_routine(dtype, problem.reduction, nan, mask is not None),
        inner=inner,
        merge=merge_routine(dtype, problem.reduction, marks_empty),
        result=Output(place(y), Strides(*y.strides), box_strides, move),
        first_plane=int(marks_empty),
        halo_cells=halo_cells,
        box_cells=box_cells,
        reduced=dense,
        box=tables.scratch(size_of(Box)),
        state=tables.scratch(size_of(_State)),
        values=tables.scratch(halo_cells * dtype.itemsize),
        presence=tables.scratch(halo_cells * dtype.itemsize),
        results=tables.scratch(box_cells * dtype.itemsize),
        weights=tables.scratch(box_cells * dtype.itemsize),
    )
    jobs = tiling.boxes * len(tiling.bands)
    cycles = jobs * (2 * inner.plan.cycles + halo_cells / lanes(dtype) * tuning.OMIT_CYCLES_PER_VECTOR)
    kernel_sum = Packing(plan_kernel_sum(problem, tables), WORD)
    return Pass(tables, [Step(_job_routine(), tables.add(data), jobs)], cycles, kernel_sum)


def _tile(problem: Problem) -> Tiling:
    """Boxes all of one shape, whose halos fit the cache, unless they would then be mostly halo."""
    cuts = [Cut.along(axis) for axis in problem.axes]
    cells = tuning.OMIT_PLANE_BYTES // problem.sum_dtype.itemsize
    if _channels_last(problem):
        channels = min(problem.groups, lanes(problem.sum_dtype))
    else:
        channels = int(np.clip(cells // prod(cut.halo for cut in cuts), 1, problem.groups))
    least_boxes = useful_threads(cost(problem)) / (problem.batch * problem.groups / channels)
    while True:
        # Halving the axis that is the most windows long costs the fewest extra cells.
        lengths = [cut.extent * cut.cell_stride / (cut.window + extra) for cut, extra in zip(cuts, _EXTRA, strict=True)]
        axis, boxes = int(np.argmax(lengths)), prod(cut.subgrids * cut.strips for cut in cuts)
        halo = channels * prod(cut.halo for cut in cuts)
        must_shrink = halo > tuning.OMIT_MOST_PLANES * cells or boxes < least_boxes
        least = 2 if must_shrink else tuning.OMIT_WINDOWS_PER_BOX if halo > cells else np.inf
        if lengths[axis] < least or cuts[axis].extent == 1:
            break
        cuts[axis] = cuts[axis]._replace(strips=min(2 * cuts[axis].strips, cuts[axis].units))
    bands = [Band(block, 0, 0) for block in blocks_across_groups(problem, channels)]
    whole = Cuts(*(cut._replace(overhang=cut.extent) for cut in cuts))
    return Tiling(whole, problem.batch * boxes, problem.batch * boxes, bands)


def _channels_last(problem: Problem) -> bool:
    """Whether a box keeps its channels innermost, which takes a vector of them."""
    return problem.groups >= lanes(problem.sum_dtype) and abs(problem.x.strides[4]) <= abs(problem.x.strides[3])


def _plane(slot: int, problem: Problem, tiling: Tiling, size: Sequence[int]) -> View:
    order = (0, 1, 2, 3, 4) if _channels_last(problem) else (0, 4, 1, 2, 3)
    return View.of(slot, Spec.dense((1, *size, tiling.inputs_per_job), problem.sum_dtype, order), range(5))


def _inner_problem(problem: Problem, cuts: Cuts, halo: View, reduced: View) -> Problem:
    channels = halo.shape[4]
    return replace(
        problem,
        x=halo,
        y=reduced,
        axes=tuple(make_axis(cut.halo, cut.window, cut.cell_stride, 1, "VALID") for cut in cuts),
        groups=channels,
        w=problem.w and problem.w.take(3, 0, channels),
        padding_value=(0,),
        precision="high" if problem.precision == "fast" else problem.precision,  # an empty window's weight must be 0
        reuses_weights=False,
        missing=None,
        on_bools=False,
    )


@routine
def _job_routine() -> Job:
    def omit_job(plan: _Omit, context: Context, job: int) -> None:
        scratch, number = context.scratch, quotient(job, plan.bands.length)
        block = item(Band, plan.bands.address, job - number * plan.bands.length).channels
        box, values, presence = record(Box, scratch + plan.box), scratch + plan.values, scratch + plan.presence
        results, weights = scratch + plan.results, scratch + plan.weights
        state, resumes = record(_State, scratch + plan.state), context.resumes
        if not resumes:
            if not find_box(plan.cuts, number, box):
                return
            plan.source.gather(plan.source, context, box, block.first_input, block.inputs, values)
            if plan.mask.gather:
                plan.mask.gather(plan.mask, context, box, block.first_input, block.inputs, presence)
            state.any_missing, state.plane = plan.split(values, presence, plan.halo_cells), plan.first_plane
        while state.plane < (2 if state.any_missing else 1):
            cells, reduced = (presence, weights) if state.plane else (values, results)
            if not run_nested(plan.inner, context, cells, reduced, resumes):
                return
            state.plane, resumes = state.plane + 1, False
        plan.merge(results, weights, plan.box_cells, context.shared, state.any_missing)
        target = first_output_of(plan.result, context, box, block.first_output)
        wide, dense = plan.result.box_strides, plan.reduced
        for z in range(box.z.length):
            plan.result.move(
                target + z * wide.z, wide.y, wide.x, wide.channel,
                results + z * dense.z, dense.y, dense.x, dense.channel,
                box.y.length, box.x.length, block.outputs,
            )  # fmt: skip

    return omit_job


def counting_every_cell(kernel: Kernel) -> Kernel:
    """Any other kernel, which must leave missing cells to this one."""
    return kernel._replace(
        declines=lambda problem: "it cannot leave out missing cells" if problem.missing else kernel.declines(problem)
    )


KERNEL = Kernel("omit", declines, cost, plan)
