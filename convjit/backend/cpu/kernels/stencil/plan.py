"""Which problems the stencil kernel takes, what it costs, and how it cuts them."""

from math import prod
from typing import NamedTuple

import numpy as np

from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels.stencil.job import Stencil, job_routine
from convjit.backend.cpu.kernels.stencil.terms import (
    AS_POINTS,
    COLUMN,
    CROSS,
    DROPPED,
    JOINED,
    POINT,
    ROW,
    SQUARE,
    Pattern,
    list_bytes,
    plan_listing,
)
from convjit.backend.cpu.kernels.stencil.tile import StencilTile
from convjit.backend.cpu.runtime.link import Pass
from convjit.backend.cpu.runtime.machine import lanes
from convjit.backend.cpu.runtime.memory import List, Tables
from convjit.backend.cpu.runtime.records import WORD, size_of
from convjit.backend.cpu.runtime.schedule import Step, place
from convjit.backend.cpu.tiling.blocks import Block
from convjit.backend.cpu.tiling.boxes import Box, Cut, Cuts, Strides
from convjit.backend.cpu.tiling.jobs import fit_box, is_distant, plan_jobs
from convjit.backend.cpu.transfer.gather import plan_border
from convjit.backend.cpu.transfer.pack import Dimension, packing_of, plan_copy
from convjit.counts import ceil_div, round_up
from convjit.geometry import CONSTANT, UNIT_AXIS, ZERO, Axis, border_table, source_index
from convjit.problem import Direction, Problem, Reduction
from convjit.problem.dtypes import is_float


class _Row(NamedTuple):
    """A row of cells. Interleaved channels that share one kernel are one row, with taps that much further apart."""

    channels: int
    cells: int
    inner: int
    inner_end: int

    @classmethod
    def of(cls, problem: Problem) -> "_Row":
        axis, channels = problem.axes[2], problem.groups if _is_interleaved(problem) else 1
        inner, inner_end = np.clip([axis.before, axis.before + axis.size - axis.span + 1], 0, axis.outputs) * channels
        if inner_end - inner < lanes(problem.sum_dtype):
            inner = inner_end = axis.outputs * channels
        return cls(channels, axis.outputs * channels, int(inner), int(inner_end))


def _has_one_kernel(problem: Problem) -> bool:
    return problem.groups == 1 or (problem.w is not None and problem.w.strides[3] == 0)


def _is_interleaved(problem: Problem) -> bool:
    cells = ((view.dtype.itemsize * problem.groups, view.dtype.itemsize, view) for view in (problem.x, problem.y))
    return _has_one_kernel(problem) and all(view.strides[3:] == (pixel, cell) for pixel, cell, view in cells)


def _fill_rows(problem: Problem) -> np.ndarray:
    """Those of `problem.fill` that the padding uses."""
    modes = {axis.mode for axis in problem.axes if axis.before > 0 or axis.end > axis.size}
    return problem.fill[[~marker for mode, marker in (("zeros", ZERO), ("constant", CONSTANT)) if mode in modes]]


def _drops_zeros(problem: Problem) -> bool:
    """Where zero taps must pass NaN on, dropping them needs a look at all of x first."""
    screens = problem.zero_taps >= tuning.SCREENING_TAPS and problem.axes[2].size <= tuning.STENCIL_BOX_CELLS
    return problem.skip_zeros or (screens and _has_one_kernel(problem) and all(np.isfinite(problem.padding_value)))


def _used_taps(problem: Problem) -> int:
    return max(problem.taps - problem.zero_taps, 1) if _drops_zeros(problem) else problem.taps


def _tile_rows(problem: Problem) -> int:
    return 1 if problem.axes[1] == UNIT_AXIS else tuning.STENCIL_ROWS


def _patterns(problem: Problem) -> tuple[Pattern, ...]:
    """Largest first. A pattern's taps must read neighbouring rows and cells."""
    _, y, x = problem.axes
    down, across = _tile_rows(problem) > 1 and y.dilation == 1, x.dilation == _Row.of(problem).channels == 1
    patterns = *[SQUARE, CROSS] * (down and across), *[COLUMN] * down, *[ROW] * (across and not down), POINT
    taps = _used_taps(problem)
    # Where few taps are left, the code for patterns that they rarely form would cost more than it saves.
    few = len(CROSS) <= taps < len(CROSS) + len(COLUMN) and CROSS in patterns
    return (CROSS, POINT) if few else patterns


def declines(problem: Problem) -> str | None:
    if problem.direction is not Direction.FORWARD:
        return "it computes forward passes"
    if problem.reduction is not Reduction.MULTIPLY or problem.w is None or problem.w.shape[4:] != (1, 1):
        return "it needs a whole kernel of weights, for each channel on its own"
    if problem.bias or problem.residual or problem.activation:
        return "it has no bias, residual or activation"
    if problem.skip_padding:
        return "it multiplies its padding"
    if any(axis.stride > 1 for axis in problem.axes):
        return "it has no stride"
    if not _is_interleaved(problem) and any(v.strides[3] != v.dtype.itemsize for v in (problem.x, problem.y)):
        return "the cells of a row are not adjacent"
    if (row := _Row.of(problem)).cells - row.inner_end + row.inner > tuning.MOST_STENCIL_SPAN:
        return "too many cells lie at the edges of its rows"
    if _used_taps(problem) > tuning.MOST_STENCIL_TAPS or (problem.skip_zeros and not _has_one_kernel(problem)):
        return f"it adds up at most {tuning.MOST_STENCIL_TAPS} taps"
    if prod(axis.span for axis in problem.axes[:2]) + problem.axes[2].span > tuning.MOST_STENCIL_SPAN:
        return "its window is spread too wide"
    fill = _fill_rows(problem)
    return None if fill.tobytes() == fill.ravel()[:1].tobytes() * fill.size else "it pads with a single value"


def cost(problem: Problem) -> float:
    row, rows, taps = _Row.of(problem), _tile_rows(problem), _used_taps(problem)
    per_tap = tuning.JOINED_TAP_CYCLES if len(_patterns(problem)) > 1 and taps > 1 else tuning.STENCIL_TAP_CYCLES
    converts = sum(view.dtype != problem.sum_dtype for view in (problem.x, problem.y))
    per_vector = taps * (per_tap + converts * tuning.STENCIL_CONVERT_CYCLES) + tuning.STENCIL_SUM_CYCLES
    per_edge = taps * (tuning.STENCIL_EDGE_CYCLES if rows > 1 else tuning.LONE_EDGE_CYCLES) + tuning.EDGE_SUM_CYCLES
    inner = row.inner_end - row.inner
    vectors, edges = ceil_div(inner, lanes(problem.sum_dtype)), round_up(row.cells - inner, 2)
    per_row = vectors * per_vector + edges * per_edge + tuning.STENCIL_ROW_CYCLES + taps * tuning.STENCIL_TERM_CYCLES
    planes, depth = problem.batch * problem.groups // row.channels, problem.axes[0].outputs
    listed = 0 if problem.reuses_weights else problem.taps * tuning.LISTED_TAP_CYCLES
    return planes * (depth * round_up(problem.axes[1].outputs, rows) * per_row + tuning.STENCIL_PLANE_CYCLES) + listed


def plan(problem: Problem) -> Pass:
    assert problem.w is not None
    tables, cycles, row, (z, y, x) = Tables(), cost(problem), _Row.of(problem), problem.axes
    fills_columns = bool((border_table(x)[1] < 0).any())
    types = problem.x.dtype, problem.sum_dtype, problem.y.dtype
    tile = StencilTile(*types, _tile_rows(problem), _patterns(problem), fills_columns)
    planes, size = problem.groups // row.channels, problem.sum_dtype.itemsize
    across = Cut.whole(UNIT_AXIS._replace(outputs=row.cells), lanes(tile.sum_dtype))
    cuts = Cut.whole(z), Cut.whole(y, tile.rows), across
    # A box goes down through its planes, so the few that one window covers must stay in the cache.
    plane_cells = tuning.L2_ROOM // ((z.span + 1) * tile.x_dtype.itemsize)
    _, y_cut, x_cut = fit_box([Cut.whole(UNIT_AXIS), *cuts[1:]], plane_cells, np.inf, tuning.STENCIL_BOX_CELLS)
    fitted = Cuts(cuts[0].limited(max(tuning.STENCIL_BOX_ROWS // y_cut.halo, z.span)), y_cut, x_cut)
    tiling = plan_jobs(problem.batch * planes, fitted, [Block(0, 1, 0, 1)], cycles, np.inf, 1)
    z_cut, y_cut, _ = tiling.cuts

    kernels, kernel_bytes = 1 if _has_one_kernel(problem) else planes, problem.taps * size
    lengths, pitches = (kernels, z.kernel, y.kernel, x.kernel), (problem.taps, y.kernel * x.kernel, x.kernel, 1)
    raw = (problem.w.strides[axis] for axis in (3, 0, 1, 2))
    dimensions = [Dimension(n, pitch * size, r) for n, pitch, r in zip(lengths, pitches, raw, strict=True)]
    terms, drops_zeros = round_up(kernels * kernel_bytes, WORD), _drops_zeros(problem)
    screens = drops_zeros and not problem.skip_zeros and is_float(problem.x.dtype)
    lists = [(terms, DROPPED if drops_zeros else JOINED)]
    lists += [(terms + list_bytes(problem, tile.patterns), AS_POINTS)] * screens
    listing = tile.patterns, (y_cut.halo * WORD * z.dilation, WORD * y.dilation, row.channels * x.dilation)
    steps = [plan_copy(problem, problem.w, dimensions, tables)]
    steps += [plan_listing(problem, *listing, *each, tables) for each in lists]

    fill = np.append(_fill_rows(problem), problem.fill[~ZERO])[:1]
    pads_rows = any((border_table(axis)[1] < 0).any() for axis in (z, y))
    is_deep = z.span > 1 and prod(problem.x.shape) * tile.x_dtype.itemsize > tuning.STENCIL_CACHED_BYTES
    data = Stencil(
        cuts=tiling.cuts,
        boxes=tiling.boxes,
        stacks=tiling.stacks,
        planes=planes,
        x=place(problem.x),
        x_strides=Strides(*problem.x.strides),
        y=place(problem.y),
        y_strides=Strides(*problem.y.strides),
        z_border=plan_border(z, 1, z_cut.halo, tables),
        y_border=plan_border(y, 1, y_cut.halo, tables),
        fill=tables.keep(fill.repeat(x.size * row.channels if pads_rows and tile.rows + z.span > 2 else 1)),
        before=x.before * row.channels,
        inner=row.inner,
        inner_end=row.inner_end,
        edges=_list_edges(x, row, tile, tables),
        kernel_bytes=kernel_bytes * (kernels > 1),
        terms=terms,
        all_terms=lists[-1][0] * screens,
        row_cells=x.size * row.channels,
        prefetches=y.size > 1 and (is_deep or is_distant(problem)),
        box=tables.scratch(size_of(Box)),
        rows=tables.scratch(z_cut.halo * y_cut.halo * WORD),
    )
    packing = packing_of(
        problem, steps, lists[-1][0] + list_bytes(problem, tile.patterns), "stencil", lists, listing, dimensions
    )
    return Pass(tables, [Step(job_routine(tile), tables.add(data), tiling.stacks)], cycles, packing)


def _list_edges(axis: Axis, row: _Row, tile: StencilTile, tables: Tables) -> List:
    edges = []
    for first, stop in (0, row.inner), (row.inner_end, row.cells):
        pixels, channels = np.divmod(np.arange(first, stop + (axis.span - 1) * row.channels), row.channels)
        index = source_index(axis, pixels - axis.before)
        offsets = tables.list(np.where(index < 0, -1, (index * row.channels + channels) * tile.x_dtype.itemsize))
        cells = np.arange(first, stop)
        edges.append(np.stack([cells, offsets.address + (cells - first) * WORD], 1))
    return tables.list(np.concatenate(edges))
