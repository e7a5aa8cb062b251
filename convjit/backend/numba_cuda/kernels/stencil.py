"""The tiled kernel. A block stages a patch's halo in shared memory, one plane a channel, mapping padding as it loads.

Each thread slides along a row with RUN pixels of OUTPUTS channels in registers, and the sums go back through shared
memory to be written in y's order. Numba loads one cell at a time, so a thread's cells lie a whole walk apart.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba import cuda

from convjit.backend.numba_cuda.kernels import reduce, stage
from convjit.backend.numba_cuda.kernels.finish import finisher
from convjit.backend.numba_cuda.kernels.numbers import inline
from convjit.backend.numba_cuda.kernels.snapshot import snapshot
from convjit.backend.numba_cuda.kernels.stage import position, source, weight_offset


def build(constants: dict[str, Any]) -> Callable[..., None]:
    cast, separable, weighted = constants["Sum"].type, constants["SEPARABLE"], constants["WEIGHTED"]
    run, outputs, pitch = constants["RUN"], constants["OUTPUTS"], constants["WEIGHT_PITCH"]
    filter_rows, stride = constants["FILTER_ROWS"], constants["COLUMN_STRIDE"]
    count, take = run * outputs, stage.taker(constants)
    start, carry, settle = reduce.long_sums(constants, count)
    stage_weights = _factor_stager(constants) if separable else _weight_stager(constants)
    stage_halo, finish_tile = _halo_stager(constants), _tile_finisher(constants)
    add_row, add_term = _row_adder(constants, carry), reduce.term_adder(constants)

    def stencil(a, x, weights, bias, residual, y, _scratch, fill, borders, slopes):
        p, shared = a.problem, cuda.shared.array(0, cast, alignment=16)
        output_tile, rest = take(np.int64(cuda.blockIdx.x), a.output_tiles)
        group_tile, rest = take(rest, a.group_tiles)
        column_tile, rest = take(rest, a.column_tiles)
        row_tile, rest = take(rest, a.row_tiles)
        d, n = take(rest, a.depths)
        corner = n, d, row_tile * a.rows.value, column_tile * a.runs.value * run
        first_group, first_output = group_tile * a.groups, output_tile * a.slots.value * outputs
        groups = min(a.groups, p.groups - first_group)

        near_group, rest = take(np.int64(cuda.threadIdx.x), a.near_groups)
        row, rest = take(rest, a.rows)
        own_run, rest = take(rest, a.runs)
        slot, far_group = take(rest, a.slots)
        group, column = near_group + far_group, own_run * run

        sums, totals = cuda.local.array(count, cast), cuda.local.array(count, cast)
        start(sums, totals)
        terms = 0
        for kd in range(p.d.kernel):
            for first_input in range(0, p.inputs, a.inputs.value):
                inputs = min(a.inputs.value, p.inputs - first_input)
                if weighted:
                    stage_weights(a, weights, shared, kd, first_group, first_input, first_output)
                stage_halo(
                    a, x, fill, borders, shared, corner, kd, first_group * p.inputs + first_input, groups * inputs
                )
                cuda.syncthreads()
                if separable:
                    along_row, row_totals = cuda.local.array(count, cast), cuda.local.array(count, cast)
                    for r in range(row, a.halo_rows.value, a.rows.value):
                        start(along_row, row_totals)
                        add_row(
                            along_row, row_totals, 0, shared, _at(a.halo, group, r, column * stride), a.weights_start
                        )
                        settle(along_row, row_totals)
                        for i in range(run):
                            shared[_cell(_at(a.between, group, r, column), i)] = along_row[i]
                    cuda.syncthreads()
                    for kh in range(filter_rows):
                        cells = _at(a.between, group, row * p.h.stride + kh * p.h.dilation, column)
                        for i in range(run):
                            sums[i] = add_term(sums[i], shared[_cell(cells, i)], shared[a.weights_start + pitch + kh])
                        terms = carry(sums, totals, terms, 1)
                else:
                    for i in range(inputs):
                        cells = _at(a.halo, group * inputs + i, row * p.h.stride, column * stride)
                        taps = a.weights_start + (group * a.slots.value + slot) * a.slot_pitch + i * filter_rows * pitch
                        for kh in range(filter_rows):
                            start_of_row = cells + kh * p.h.dilation * a.halo.pitch
                            terms = add_row(sums, totals, terms, shared, start_of_row, taps + kh * pitch)
                cuda.syncthreads()
        settle(sums, totals)

        for own in range(outputs):
            place = _at(a.result, (group * a.slots.value + slot) * outputs + own, row, column)
            for i in range(run):
                shared[_cell(place, i)] = sums[own * run + i]
        cuda.syncthreads()
        channels = groups * min(a.slots.value * outputs, p.outputs - first_output)
        first_channel = first_group * p.outputs + first_output
        finish_tile(a, x, weights, bias, residual, y, fill, borders, slopes, shared, corner, first_channel, channels)

    return stencil


@inline
def _at(planes, channel, row, column):
    return planes.start + channel * planes.plane + (channel & ~3) + row * planes.pitch + column


@inline
def _cell(quad, i):
    """Shows the compiler that a quad is aligned and its index not negative, so that it moves four cells at once."""
    return np.uint64((quad & 0xFFFFC) + i)


def _spotter(constants: dict[str, Any], columns: int, channels: int) -> Callable[..., Any]:
    """`spot(planes, item, i)` gives the channel, row and column of cell i of an item."""
    take = stage.taker(constants)

    @inline
    def spot(planes, item, i):
        first, rest = take(item, planes.inner)
        second, third = take(rest, planes.middle)
        if columns == 1:
            return np.int32(first + i * planes.inner.value), third, second
        return np.int32(third * channels + i % channels), second, np.int32(first + i // channels * planes.inner.value)

    return spot


def _halo_stager(constants: dict[str, Any]) -> Callable[..., None]:
    cast, lead, cells = constants["Sum"].type, constants["LEAD"], constants["X_COLUMNS"] * constants["X_CHANNELS"]
    spot, read_cell = _spotter(constants, constants["X_COLUMNS"], constants["X_CHANNELS"]), stage.cell_reader(constants)
    index = constants["Index"].type

    @inline
    def stage_halo(arguments, x, fill, borders, shared, corner, kd, first_channel, channels):
        a = snapshot(arguments)
        p, (n, d, h, w), held = a.problem, corner, cuda.local.array(cells, cast)
        depth, top, left = source(p.d, borders, position(p.d, d, kd)), position(p.h, h, 0), position(p.w, w, 0)
        item, planes = np.int64(cuda.threadIdx.x), a.halo
        while item < planes.items:  # a range with a step would start with a 64-bit division
            for i in range(cells):  # every load starts before the first is needed
                channel, row, column = spot(planes, item, i)
                row = source(p.h, borders, index(top + row))
                column = source(p.w, borders, index(left + max(column - lead, 0)))
                held[i] = read_cell(
                    p, x, fill, n, depth, row, column, index(first_channel + min(channel, channels - 1))
                )
            for i in range(cells):
                channel, row, column = spot(planes, item, i)
                shared[np.uint32(_at(planes, channel, row, column))] = held[i]
            item += cuda.blockDim.x

    return stage_halo


def _weight_stager(constants: dict[str, Any]) -> Callable[..., None]:
    rows, columns, outputs, pitch = (constants[n] for n in ("FILTER_ROWS", "FILTER_COLUMNS", "OUTPUTS", "WEIGHT_PITCH"))
    take, rounded = stage.taker(constants), stage.rounder(constants, "W")
    taps, taps_inner = rows * columns, constants["TAPS_INNER"]

    @inline
    def stage_weights(a, weights, shared, kd, first_group, first_input, first_output):
        p = a.problem
        item = np.int64(cuda.threadIdx.x)
        while item < taps * a.filters.value:
            rest, tap = (item // taps, item % taps) if taps_inner else take(item, a.filters)
            kh, kw, own = tap // columns, tap % columns, rest % outputs
            slot, rest = take(rest // outputs, a.slots)
            i, group = take(rest, a.inputs)
            output = first_output + slot * outputs + own
            if first_group + group < p.groups and first_input + i < p.inputs and output < p.outputs:
                at = weight_offset(p.weight_strides, kd, kh, kw, first_group + group, first_input + i, output)
                place = (group * a.slots.value + slot) * a.slot_pitch + (i * rows + kh) * pitch + kw * outputs + own
                shared[np.uint32(a.weights_start + place)] = rounded(weights[at])
            item += cuda.blockDim.x

    return stage_weights


def _factor_stager(constants: dict[str, Any]) -> Callable[..., None]:
    factor, pitch = stage.factor_reader(constants), constants["WEIGHT_PITCH"]

    @inline
    def stage_factors(a, weights, shared, kd, _group, _input, _output):
        p = a.problem
        for tap in range(cuda.threadIdx.x, p.w.kernel, cuda.blockDim.x):
            shared[a.weights_start + tap] = factor(p.w, weights, tap)
        for tap in range(cuda.threadIdx.x, p.h.kernel, cuda.blockDim.x):
            shared[a.weights_start + pitch + tap] = factor(p.d, weights, kd) * factor(p.h, weights, tap)

    return stage_factors


def _row_adder(constants: dict[str, Any], carry: Callable[..., int]) -> Callable[..., int]:
    """`add_row` adds a filter row, in unrolled segments, and returns what `carry` does."""
    run, outputs, lead, segment = (constants[name] for name in ("RUN", "OUTPUTS", "LEAD", "SEGMENT"))
    stride, dilation, columns = (constants[name] for name in ("COLUMN_STRIDE", "COLUMN_DILATION", "FILTER_COLUMNS"))
    add_term, weighted, one = reduce.term_adder(constants), constants["WEIGHTED"], constants["Sum"].type(1)
    whole = columns // segment * segment

    @inline
    def add_tap(number, operands):
        sums, shared, cells, taps = operands
        tap, own = number // outputs, number % outputs
        weight = shared[_cell(taps, number)] if weighted else one
        for i in range(run):
            cell = shared[_cell(cells, lead + i * stride + tap * dilation)]
            sums[own * run + i] = add_term(sums[own * run + i], cell, weight)

    add_segment, add_rest = _unrolled(add_tap, segment * outputs), _unrolled(add_tap, (columns - whole) * outputs)

    @inline
    def add_row(sums, totals, terms, shared, cells, taps):
        for first in range(0, whole, segment):
            add_segment(0, (sums, shared, cells + first * dilation, taps + first * outputs))
            terms = carry(sums, totals, terms, segment)
        add_rest(0, (sums, shared, cells + whole * dilation, taps + whole * outputs))
        return carry(sums, totals, terms, segment) if whole < columns else terms

    return add_row


@cache
def _unrolled(body: Callable[..., None], count: int) -> Callable[..., None]:
    """Calls `body(first + i, operands)` for each i under `count`. The compiler unrolls only short loops by itself."""
    if count <= 1:
        return body if count else inline(lambda _first, _operands: None)
    half = count // 2
    front, back = _unrolled(body, half), _unrolled(body, count - half)

    @inline
    def both(first, operands):
        front(first, operands)
        back(first + half, operands)

    return both


def _tile_finisher(constants: dict[str, Any]) -> Callable[..., None]:
    cells, finish = constants["Y_COLUMNS"] * constants["Y_CHANNELS"], finisher(constants)
    spot = _spotter(constants, constants["Y_COLUMNS"], constants["Y_CHANNELS"])
    index, mends, window_sum = constants["Index"].type, constants["SKIP_PADDING"], reduce.window_summer(constants)
    cast = constants["Sum"].type

    @inline
    def finish_tile(
        arguments, x, weights, bias, residual, y, fill, borders, slopes, shared, corner, first_channel, channels
    ):
        a = snapshot(arguments)
        p, (n, d, h, w) = a.problem, corner
        item = np.int64(cuda.threadIdx.x)
        while item < a.result.items:
            for i in range(cells):
                channel, row, column = spot(a.result, item, i)
                if index(h + row) < p.h.outputs and index(w + column) < p.w.outputs and channel < index(channels):
                    total = shared[np.uint32(_at(a.result, channel, row, column))]
                    if mends and total != total:  # perhaps from an infinite weight on the padding
                        group, output = divmod(first_channel + channel, p.outputs)
                        sums, totals = cuda.local.array(1, cast), cuda.local.array(1, cast)
                        total = window_sum(
                            p, x, weights, fill, borders, n, d, h + row, w + column, group, output, sums, totals
                        )
                    finish(p, bias, residual, slopes, y, n, d, h + row, w + column, first_channel + channel, total)
            item += cuda.blockDim.x

    return finish_tile
