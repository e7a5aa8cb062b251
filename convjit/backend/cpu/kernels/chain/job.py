"""A job takes one slab through all the layers, each a pass of its own whose result is in scratch memory."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate
from typing import NamedTuple

from convjit import backend
from convjit.backend.cpu.kernels.chain.slabs import cut, outer_axis, rows_read, slabs_of
from convjit.backend.cpu.runtime.jit import helper, routine
from convjit.backend.cpu.runtime.link import Packing, Pass
from convjit.backend.cpu.runtime.machine import LINE
from convjit.backend.cpu.runtime.memory import List, Tables, put, quotient, stack_bytes
from convjit.backend.cpu.runtime.records import WORD, Record, item, record, size_of
from convjit.backend.cpu.runtime.schedule import Context, Job, Place, Step, locate
from convjit.backend.cpu.simplify import simplify
from convjit.counts import round_up
from convjit.geometry import Axis
from convjit.problem import FIRST, OUT, RESIDUAL, View
from convjit.problem.host_passes import Chain


class _Rows(NamedTuple):
    """Where a slab of the first image starts."""

    start: Place = Place(0, 0)
    image_stride: int = 0
    in_scratch: bool = False


class _Link(NamedTuple):
    """One step of one layer."""

    step: Step
    weights: int  # in shared memory
    x: _Rows = _Rows()
    residual: _Rows = _Rows()
    y: _Rows = _Rows()


class _Slabs(NamedTuple):
    links: List  # as many for each slab, one slab after another
    slabs: int
    scratch: int  # for the layers


def plan(chain: Chain) -> Pass:
    problems, tables, number = chain.problems, Tables(), outer_axis(chain.problems[-1])
    slabs, kernels = slabs_of(problems, chain.slabs), {kernel.name: kernel for kernel in backend.load("cpu").KERNELS}

    def window(view: View, slot: int, rows: int) -> View:
        return view.take(0, 0, 1).take(1 + number, 0, rows)._replace(slot=slot, offset=0)

    def outside(view: View | None, rows: range) -> _Rows:
        return (
            _Rows(Place(view.slot, view.offset + rows.start * view.strides[1 + number]), view.strides[0])
            if view
            else _Rows()
        )

    @cache
    def plan_layer(index: int, axis: Axis) -> Pass:
        problem = problems[index]
        part = replace(
            problem,
            axes=(*problem.axes[:number], axis, *problem.axes[number + 1 :]),
            x=window(problem.x, FIRST, axis.size),
            y=window(problem.y, OUT, axis.outputs),
            residual=problem.residual and window(problem.residual, RESIDUAL, axis.outputs),
        )
        return kernels[chain.kernels[index]].plan(simplify(part))

    passes = [[plan_layer(n, cut(problems[n].axes[number], rows)) for n, rows in enumerate(slab)] for slab in slabs]
    between = [
        _Rows(Place(0, tables.scratch(window(problem.y, OUT, max(len(slab[n]) for slab in slabs)).end)), 0, True)
        for n, problem in enumerate(problems[:-1])
    ]
    packing, weights = _join_packings([each.packing for each in passes[0]], tables)
    links = []
    for slab, planned in zip(slabs, passes, strict=True):
        x, y = outside(problems[0].x, rows_read(problems[0].axes[number], slab[0])), outside(problems[-1].y, slab[-1])
        for n, (source, target) in enumerate(zip([x, *between], [*between, y], strict=True)):
            (step,) = planned[n].steps
            links.append(_Link(step, weights[n], source, outside(problems[n].residual, slab[n]), target))
    tables.hold(passes)
    scratch = tables.scratch(max(each.tables.scratch_bytes for planned in passes for each in planned))
    batch, data = problems[0].batch, tables.add(_Slabs(tables.list(links), len(slabs), scratch))
    cycles = batch * sum(each.cycles for planned in passes for each in planned)
    return Pass(tables, [Step(_slab_routine(), data, batch * len(slabs))], cycles, packing)


def _join_packings(packings: Sequence[Packing], tables: Tables) -> tuple[Packing, list[int]]:
    """One for all the layers, and where each layer's weights start."""
    *starts, nbytes = accumulate((round_up(packing.nbytes, LINE) for packing in packings), initial=0)
    links = [_Link(step, start) for packing, start in zip(packings, starts, strict=True) for step in packing.steps]
    keys = [packing.key for packing in packings if packing.steps]
    steps = [Step(_pack_routine(), *tables.list(links))] if links else []
    return Packing(steps, nbytes, repr((keys, starts)) if all(keys) else None), starts


@helper
def _run(link: _Link, context: Context, inner: Record) -> None:
    inner.shared, inner.deadline = context.shared + link.weights, 0
    for job in range(link.step.jobs):
        link.step.job(link.step.data, inner, job)


@helper
def _address(rows: _Rows, context: Context, image: int) -> int:
    return (
        context.scratch + rows.start.offset
        if rows.in_scratch
        else locate(context, rows.start) + image * rows.image_stride
    )


@routine
def _pack_routine() -> Job:
    new_context = stack_bytes(size_of(Context))

    def pack_layer(links: int, context: Context, job: int) -> None:
        inner = record(Context, new_context())
        inner.buffers, inner.scratch = context.buffers, context.scratch
        _run(item(_Link, links, job), context, inner)

    return pack_layer


@routine
def _slab_routine() -> Job:
    new_context, new_buffers = stack_bytes(size_of(Context)), stack_bytes((OUT + 1) * WORD)

    def slab_job(plan: _Slabs, context: Context, job: int) -> None:
        inner, image = record(Context, new_context()), quotient(job, plan.slabs)
        inner.buffers, inner.scratch = new_buffers(), context.scratch + plan.scratch
        layers = quotient(plan.links.length, plan.slabs)
        for layer in range(layers):
            link = item(_Link, plan.links.address, (job - image * plan.slabs) * layers + layer)
            put(inner.buffers, FIRST, _address(link.x, context, image))
            put(inner.buffers, RESIDUAL, _address(link.residual, context, image))
            put(inner.buffers, OUT, _address(link.y, context, image))
            _run(link, context, inner)

    return slab_job
