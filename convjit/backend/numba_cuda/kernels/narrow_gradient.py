"""Partial sums of a weight gradient.

A thread holds TAPS adjacent taps of a filter row, for one input and OUTPUTS outputs, and visits every `shares`-th run
of RUN pixels.
"""

from collections.abc import Callable
from typing import Any

from numba import cuda

from convjit.backend.numba_cuda.kernels import reduce, stage
from convjit.backend.numba_cuda.kernels.snapshot import snapshot
from convjit.backend.numba_cuda.kernels.stage import offset, position, source


def build(constants: dict[str, Any]) -> Callable[..., None]:
    run, taps, outputs, stride, dilation = (
        constants[n] for n in ("RUN", "TAPS", "OUTPUTS", "COLUMN_STRIDE", "COLUMN_DILATION")
    )
    cast, count, width = constants["Sum"].type, taps * outputs, (run - 1) * stride + (taps - 1) * dilation + 1
    take, read_cell, rounded = stage.taker(constants), stage.cell_reader(constants), stage.rounder(constants, "Y")
    add_term, (start, carry, settle) = reduce.term_adder(constants), reduce.long_sums(constants, count)

    def narrow_gradient(arguments, x, _weights, _bias, _residual, dy, partials, fill, borders, _slopes):
        a = snapshot(arguments)
        p, item = a.problem, cuda.grid(1)
        if item >= a.items:
            return
        near_share, rest = take(item, a.near_shares)
        output_tile, rest = take(rest, a.output_tiles)
        own_input, rest = take(rest, a.inputs)
        group, rest = take(rest, a.groups)
        segment, rest = take(rest, a.segments)
        kh, rest = take(rest, a.filter_rows)
        kd, far_share = take(rest, a.filter_depths)
        share, channel, first_output = near_share + far_share, group * p.inputs + own_input, output_tile * outputs

        sums, totals = cuda.local.array(count, cast), cuda.local.array(count, cast)
        window = cuda.local.array(width, cast)
        start(sums, totals)
        terms = 0
        for number in range(share, a.all_runs, a.shares):
            own_run, rest = take(number, a.runs)
            h, rest = take(rest, a.rows)
            d, n = take(rest, a.depths)
            depth, row = source(p.d, borders, position(p.d, d, kd)), source(p.h, borders, position(p.h, h, kh))
            left = position(p.w, own_run * run, segment * taps)
            for i in range(width):
                window[i] = read_cell(p, x, fill, n, depth, row, source(p.w, borders, left + i), channel)
            for i in range(run):
                if own_run * run + i < p.w.outputs:
                    for own in range(outputs):
                        output = group * p.outputs + min(first_output + own, p.outputs - 1)
                        gradient = rounded(dy[offset(p.y_strides, n, d, h, own_run * run + i, output)])
                        for tap in range(taps):
                            cell = window[i * stride + tap * dilation]
                            sums[tap * outputs + own] = add_term(sums[tap * outputs + own], cell, gradient)
            terms = carry(sums, totals, terms, run)
        settle(sums, totals)

        for i in range(count):
            kw, output = segment * taps + i // outputs, first_output + i % outputs
            if kw < p.w.kernel and output < p.outputs:
                tap = (kd * p.h.kernel + kh) * p.w.kernel + kw
                partials[share * a.weights + (tap * p.groups * p.inputs + channel) * p.outputs + output] = sums[i]

    return narrow_gradient
