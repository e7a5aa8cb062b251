"""A stencil's job: list the rows of a box's halo, and take tiles across each few rows of the box."""

from typing import NamedTuple

from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels.stencil.tile import Edge, StencilTile, edge_tile, inner_tile
from convjit.backend.cpu.runtime.jit import helper, routine
from convjit.backend.cpu.runtime.machine import LINE, lanes
from convjit.backend.cpu.runtime.memory import List, put, quotient
from convjit.backend.cpu.runtime.records import WORD, item, record
from convjit.backend.cpu.runtime.schedule import Context, Job, Place, locate
from convjit.backend.cpu.simd import (
    Register,
    Value,
    constant,
    convert,
    load,
    loop,
    multiply_add,
    prefetch,
    select,
    splat,
    store,
    unrolled,
    word,
)
from convjit.backend.cpu.tiling.boxes import Box, Cuts, Strides, find_box
from convjit.backend.cpu.transfer.gather import Border, look_up
from convjit.problem.dtypes import INT64


class Stencil(NamedTuple):
    """A row's cells from `inner` to `inner_end` have their whole window inside it."""

    cuts: Cuts
    boxes: int
    stacks: int
    planes: int  # of each image
    x: Place
    x_strides: Strides
    y: Place
    y_strides: Strides
    z_border: Border
    y_border: Border
    fill: int  # a row of it
    before: int
    inner: int
    inner_end: int
    edges: List  # the other cells, in order
    kernel_bytes: int  # from one plane's weights to the next
    terms: int  # in shared memory, as is the next
    all_terms: int  # for a box that has a NaN or inf, which zero taps must pass on; or 0
    row_cells: int
    prefetches: bool
    box: int  # these two are scratch
    rows: int


@unrolled
def _list_plane(
    entries: Value, indices: Value, count: Value, start: Value, pitch: Value, marker: Value, fill: Value
) -> None:
    width = lanes(INT64)
    for row in loop(0, count, width):
        index = load(indices + row * WORD, INT64, width)
        inside = splat(start, width) + index * splat(pitch, width)
        store(entries + row * WORD, select((index | splat(marker, width)) < 0, splat(fill, width), inside), count - row)


@helper
def _list_rows(plan: Stencil, box: Box, plane: int, rows: int) -> None:
    """The first plane's rows are looked up, and the other planes' follow from them."""
    for y in range(box.y.cells):
        put(rows, y, look_up(plan.y_border, box.y.position + y))
    for z in range(box.z.cells - 1, -1, -1):
        depth = look_up(plan.z_border, box.z.position + z)
        start, entries = plane + depth * plan.x_strides.z, rows + z * plan.y_border.halo * WORD
        _list_plane(entries, rows, box.y.cells, start, plan.x_strides.y, min(depth, 0), plan.fill)


@helper
def _edges_before(plan: Stencil, cell: int) -> int:
    return min(cell, plan.inner) + max(cell - plan.inner_end, 0)


@routine
def job_routine(tile: StencilTile) -> Job:
    width, y_size, tile_rows = lanes(tile.sum_dtype), tile.y_dtype.itemsize, tile.rows
    vectors = tuning.STENCIL_SUMS // max(tile.rows, 2)
    wide, pair, single, edge = inner_tile(tile, vectors), inner_tile(tile, 2), inner_tile(tile, 1), edge_tile(tile)

    x_size = tile.x_dtype.itemsize

    @unrolled
    def prefetch_rows(inputs: Value, input_pitch: Value, results: Value, result_pitch: Value) -> None:
        for row in range(tile_rows):
            for line in range(0, vectors * width * x_size, LINE):
                prefetch(inputs + input_pitch * row + line)
            for line in range(0, vectors * width * y_size, LINE):
                prefetch(results + result_pitch * row + line, to_write=True)

    @unrolled
    def has_non_finite(entries: Value, count: Value, cells: Value) -> Value:
        poison = Register(constant(0, tile.sum_dtype, width))
        for number in loop(0, count):
            for cell in loop(0, cells, width):
                vector = load(word(entries, number) + cell * x_size, tile.x_dtype, width, cells - cell)
                poison.value += multiply_add(convert(vector, tile.sum_dtype), 0, 0)
        return poison.value.is_nan().any()

    def stencil(plan: Stencil, context: Context, stack: int) -> None:
        box, rows = record(Box, context.scratch + plan.box), context.scratch + plan.rows
        edges = plan.edges.address
        plane_entries, pitch, before, fill = plan.y_border.halo * WORD, plan.y_strides.y, plan.before, plan.fill
        # In a time loop, each step then starts where the last one ended, on rows that are still in the cache.
        backwards = locate(context, plan.x) > locate(context, plan.y)
        first_box, stop_box = quotient(stack * plan.boxes, plan.stacks), quotient((stack + 1) * plan.boxes, plan.stacks)
        ahead = -tile_rows if backwards else tile_rows
        for number in range(first_box, stop_box):
            find_box(plan.cuts, first_box + stop_box - 1 - number if backwards else number, box)
            image = quotient(box.image, plan.planes)
            plane = box.image - image * plan.planes
            source = locate(context, plan.x) + image * plan.x_strides.image + plane * plan.x_strides.channel
            result = locate(context, plan.y) + image * plan.y_strides.image + plane * plan.y_strides.channel
            _list_rows(plan, box, source, rows)
            terms, weights = context.shared + plan.terms, context.shared + plane * plan.kernel_bytes
            for z in range(box.z.cells if plan.all_terms else 0):
                if has_non_finite(rows + z * plane_entries, box.y.cells, plan.row_cells):
                    terms = context.shared + plan.all_terms
            first, stop = box.x.first, box.x.first + box.x.length
            inner, inner_end, last_vector = max(first, plan.inner), min(stop, plan.inner_end), plan.inner_end - width
            first_edge, stop_edge = _edges_before(plan, first), _edges_before(plan, stop)
            last_y = quotient(box.y.length - 1, tile_rows) * tile_rows
            for depth in range(box.z.length):
                z = box.z.length - 1 - depth if backwards else depth
                for row in range(0, box.y.length, tile_rows):
                    y = last_y - row if backwards else row
                    new_z = box.z.position + z + (0 if backwards else plan.cuts.z.window - 1)
                    new_y = box.y.position + y + ahead + (0 if backwards else plan.cuts.y.window - 1)
                    coming = source + new_z * plan.x_strides.z + new_y * plan.x_strides.y
                    entries, last = rows + z * plane_entries + y * WORD, box.y.length - y - 1
                    target = result + (box.z.first + z) * plan.y_strides.z + (box.y.first + y) * pitch
                    cell = inner
                    # Near the end, a tile steps back if that does less work than narrower ones would.
                    while inner_end - cell > (vectors - 1) * width and inner_end - plan.inner >= vectors * width:
                        cell = min(cell, inner_end - vectors * width)
                        if plan.prefetches:
                            prefetch_rows(
                                coming + cell * x_size, plan.x_strides.y, target + ahead * pitch + cell * y_size, pitch
                            )
                        wide(terms, weights, entries, cell - before, cell, target, pitch, last)
                        cell += vectors * width
                    while inner_end - cell > width and inner_end - plan.inner >= 2 * width:
                        cell = min(cell, inner_end - 2 * width)
                        pair(terms, weights, entries, cell - before, cell, target, pitch, last)
                        cell += 2 * width
                    while cell < inner_end:
                        cell = min(cell, last_vector)
                        single(terms, weights, entries, cell - before, cell, target, pitch, last)
                        cell += width
                    for index in range(first_edge, stop_edge, 2):
                        one, other = item(Edge, edges, index), item(Edge, edges, min(index + 1, stop_edge - 1))
                        edge(terms, weights, entries, one, other, fill, target, pitch, last)

    return stencil
