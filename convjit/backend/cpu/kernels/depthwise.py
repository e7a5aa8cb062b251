"""The depthwise core: one output channel in each lane, several groups to a vector, and the window sliding along x."""

from collections.abc import Callable
from itertools import product
from math import prod
from typing import NamedTuple

from convjit.backend import Kernel
from convjit.backend.cpu.kernels.forward import Core, plan_forward
from convjit.backend.cpu.microkernels.slide import Section, Slider, Term, plan_terms, slide_routine
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.machine import L1_BYTES, L2_BYTES, REGISTERS, VECTOR_BYTES, lanes
from convjit.backend.cpu.runtime.memory import WORD, List, Tables, call, item, record
from convjit.backend.cpu.runtime.schedule import Program, shared_memory, useful_threads
from convjit.backend.cpu.tiling.blocks import Band, Block, blocks_across_groups
from convjit.backend.cpu.tiling.boxes import Box, Cut, Entries
from convjit.backend.cpu.tiling.jobs import Tiling, deal, fit_box, within
from convjit.backend.cpu.transfer.finish import finish_cycles
from convjit.backend.cpu.transfer.pack import Format, bias_bytes, packing_cycles, plan_packing
from convjit.backend.cpu.transfer.stage import Staging
from convjit.counts import ceil_div, split_taps
from convjit.problem import Direction, Problem

_MOST_GROUP_INPUTS = 8
_MANY_TAPS = 100
_SHORT = 7 if REGISTERS > 16 else 4  # the positions of the short tile; the long one has twice as many
_MOST_TAPS = REGISTERS - 2 * _SHORT - 1


class _Depthwise(NamedTuple):
    slide_long: int
    slide_short: int
    long: int
    short: int
    edges: List
    item_size: int
    weights: int  # in shared memory
    block_bytes: int
    steps: Entries


def groups_fit_vectors(problem: Problem) -> str | None:
    """Why whole groups cannot fill a vector."""
    width = lanes(problem.sum_dtype)
    if width % problem.group_outputs:
        return f"a vector of {width} lanes does not hold a whole number of groups of {problem.group_outputs} outputs"
    if problem.group_inputs > min(problem.group_outputs, _MOST_GROUP_INPUTS):
        return f"a group has more inputs than outputs, or more than {_MOST_GROUP_INPUTS}"
    return None


def declines(problem: Problem) -> str | None:
    if problem.direction is not Direction.FORWARD:
        return "it computes forward passes"
    return "it needs a whole kernel of weights" if problem.factors else groups_fit_vectors(problem)


def _width(problem: Problem) -> int:
    """Narrower vectors, if that lets fewer channels than a whole one holds be used in place."""
    width = lanes(problem.sum_dtype)
    while width > max(problem.y.shape[4], 4):
        width //= 2
    return width


def _short_tile(problem: Problem) -> int:
    return 1 if Cut.along(problem.axes[2]).is_sparse else _SHORT


def _staging(problem: Problem) -> Staging:
    # Many taps repay a compact copy, whose vectors are aligned and spread over all cache sets.
    copies = problem.y.shape[4] < _width(problem) or (problem.taps > _MANY_TAPS and _short_tile(problem) > 1)
    return Staging(planar=False, dtype=problem.sum_dtype, always_copy=copies)


def cost(problem: Problem) -> float:
    channels, width = problem.y.shape[4], _width(problem)
    per_vector = problem.taps * problem.group_inputs * (0.55 if problem.group_outputs == 1 else 0.65) + 2
    per_vector *= 3 if _short_tile(problem) == 1 else 1
    edges = _staging(problem).cycles(problem, Cut.along(problem.axes[2]).cell_step)
    edges += finish_cycles(problem, False, max(width - channels, 0)) + 1
    return problem.pixels * (ceil_div(channels, width) * per_vector + edges) + packing_cycles(problem, problem.taps)


def _tile(problem: Problem, staging: Staging, blocks: list[Block], cycles: float) -> Tiling:
    cuts = [Cut.along(axis, unit) for axis, unit in zip(problem.axes, (1, 1, _short_tile(problem)), strict=True)]
    in_place, x = staging.reads_in_place(problem), problem.x
    if problem.taps > _MANY_TAPS and not in_place:
        band_blocks = 1
    elif abs(x.strides[4]) > abs(x.strides[3]):  # planes, taken few at a time unless they are small
        band_blocks = ceil_div(L1_BYTES, prod(x.shape[1:4]) * VECTOR_BYTES)
    else:
        band_blocks = 4096 // VECTOR_BYTES  # whole pixels, up to a page
    bands = ceil_div(len(blocks), band_blocks)
    cell_bytes = ceil_div(len(blocks), bands) * VECTOR_BYTES
    room = L2_BYTES if in_place else L2_BYTES // 2
    rows = 4 * (cuts[1].window - 1) + 1  # so that the halo adds about a quarter
    pixels = max(room / cell_bytes / prod(cut.cell_stride for cut in cuts), min(rows, 64) * 2 * cuts[2].unit)
    fitted = fit_box(cuts, pixels, 8 * room / cell_bytes, widest=max(pixels / rows, 8 * _SHORT))
    pixels = within(fitted, pixels, room / cell_bytes)
    return deal(problem.batch, fitted, blocks, useful_threads(cycles), pixels, 1, bands)


def plan(problem: Problem) -> Program:
    dtype, tables, cycles, staging = problem.sum_dtype, Tables(), cost(problem), _staging(problem)
    width, size = _width(problem), dtype.itemsize
    blocks, layout = blocks_across_groups(problem, width), Format.of(problem, width, order=(3, 0, 1, 2))
    tiling = _tile(problem, staging, blocks, cycles)
    z, y, x = tiling.cuts
    z_step, y_step, x_step, input_step = layout.steps
    short = x.unit
    long, stride = (1, 1) if short == 1 else (2 * short, x.cell_stride)
    pieces = split_taps(x.window, stride, _MOST_TAPS)
    rows, columns = y.halo, x.halo
    window = product(range(problem.group_inputs), range(z.window), range(y.window), pieces)
    terms = [
        (
            Section(taps, group_input),
            Term(
                entry=((kz * rows + ky) * columns + kx) * WORD,
                start=0,
                weights=kz * z_step + ky * y_step + kx * x_step + group_input * input_step,
            ),
        )
        for group_input, kz, ky, (kx, taps) in window
    ]
    group = problem.group_inputs, problem.group_outputs
    slider = Slider(dtype, problem.reduction, problem.skip_zeros, width, stride, positions=short, group=group)
    slider, edges = plan_terms(slider, terms, tables)
    data = _Depthwise(
        slide_long=slide_routine(slider._replace(positions=long)),
        slide_short=slide_routine(slider),
        long=long,
        short=short,
        edges=edges,
        item_size=size,
        weights=bias_bytes(problem),
        block_bytes=layout.nbytes,
        steps=Entries.of(tiling.cuts),
    )
    core, packing = Core(_core_routine(), tables.add(data)), plan_packing(problem, blocks, layout, tables)
    return plan_forward(problem, staging, tiling, core, packing, tables, cycles, width - blocks[0].outputs)


@routine
def _core_routine() -> Callable[..., int]:
    def depthwise(at: int, run: int, _scratch: int, boxes: int, count: int, band_at: int) -> int:
        plan, band = record(_Depthwise, at), record(Band, band_at)
        weights = shared_memory(run) + plan.weights + band.first_block * plan.block_bytes
        for number in range(count):
            box = item(Box, boxes, number)
            for z in range(box.z.length):
                for y in range(box.y.length):
                    for x in range(0, box.x.length, plan.long):
                        call(
                            plan.slide_long if box.x.length - x > plan.short else plan.slide_short,
                            plan.edges.address, plan.edges.length,
                            box.sources + z * plan.steps.z + y * plan.steps.y + x * plan.steps.x,
                            weights, plan.block_bytes,
                            box.target + z * box.steps.z + y * box.steps.y + x * box.steps.x, box.steps.x, 0,
                            box.x.length - x, band.channels.outputs * plan.item_size,
                            0, 0, 0, 0,  # nothing to prefetch
                        )  # fmt: skip
        return 0

    return depthwise


KERNEL = Kernel("depthwise", declines, cost, plan)
