"""One thread an output, with no tile: for tiny calls, and for windows that fit no tile."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda

from convjit.backend.numba_cuda.kernels import reduce, stage
from convjit.backend.numba_cuda.kernels.finish import finisher
from convjit.backend.numba_cuda.kernels.stage import position, source, weight_offset


def build(constants: dict[str, Any]) -> Callable[..., None]:
    cast, separable, weighted = constants["Sum"].type, constants["SEPARABLE"], constants["WEIGHTED"]
    take, read_cell, factor = stage.taker(constants), stage.cell_reader(constants), stage.factor_reader(constants)
    rounded, add_term, finish = stage.rounder(constants, "W"), reduce.term_adder(constants), finisher(constants)
    start, carry, settle = reduce.long_sums(constants, 1)

    def general(a, x, weights, bias, residual, y, _scratch, fill, borders):
        p, sums, totals = a.problem, cuda.local.array(1, cast), cuda.local.array(1, np.float64)
        for item in range(cuda.grid(1), a.items, cuda.gridsize(1)):
            inner_channel, rest = take(item, a.inner_channels)
            w, rest = take(rest, a.columns)
            h, rest = take(rest, a.rows)
            d, rest = take(rest, a.depths)
            outer_channel, n = take(rest, a.outer_channels)
            output, group = take(inner_channel + outer_channel, a.outputs)
            start(sums, totals)
            terms = 0
            for kd in range(p.d.kernel):
                depth = source(p.d, borders, position(p.d, d, kd))
                for kh in range(p.h.kernel):
                    row = source(p.h, borders, position(p.h, h, kh))
                    for kw in range(p.w.kernel):
                        column = source(p.w, borders, position(p.w, w, kw))
                        for i in range(p.inputs):
                            weight = cast(1)
                            if separable:
                                weight = cast(
                                    factor(p.d, weights, kd) * factor(p.h, weights, kh) * factor(p.w, weights, kw)
                                )
                            elif weighted:
                                weight = rounded(weights[weight_offset(p.weight_steps, kd, kh, kw, group, i, output)])
                            cell = read_cell(p, x, fill, n, depth, row, column, group * p.inputs + i)
                            sums[0] = add_term(sums[0], cell, weight)
                            terms = carry(sums, totals, terms + 1)
            settle(sums, totals)
            finish(p, bias, residual, y, n, d, h, w, inner_channel + outer_channel, sums[0])

    return general
