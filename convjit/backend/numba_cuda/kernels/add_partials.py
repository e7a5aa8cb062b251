"""Adds a weight gradient's partial sums in a fixed order. Each weight's team of threads adds up as a tree."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda

from convjit.backend.numba_cuda.kernels import stage
from convjit.backend.numba_cuda.kernels.numbers import converter
from convjit.backend.numba_cuda.kernels.stage import weight_offset


def build(constants: dict[str, Any]) -> Callable[..., None]:
    cast, narrow, take = constants["Total"].type, converter(constants["Total"], constants["W"]), stage.taker(constants)

    def add_partials(a, _x, weights, _bias, _residual, _y, partials, _fill, _borders, _slopes):
        totals, thread = cuda.shared.array(0, cast), np.int64(cuda.threadIdx.x)
        lane, member = take(thread, a.lanes)
        weight, total = cuda.blockIdx.x * a.lanes.value + lane, cast(0)
        if weight < a.weights:
            for share in range(member, a.shares, a.team):
                total = cast(total + partials[share * a.weights + weight])
        totals[thread] = total
        half = a.team // 2
        while half > 0:
            cuda.syncthreads()
            if member < half:
                totals[thread] += totals[thread + half * a.lanes.value]
            half //= 2
        if member == 0 and weight < a.weights:
            output, rest = take(weight, a.outputs)
            own_input, rest = take(rest, a.inputs)
            group, rest = take(rest, a.groups)
            kw, rest = take(rest, a.filter_columns)
            kh, kd = take(rest, a.filter_rows)
            weights[weight_offset(a.problem.weight_strides, kd, kh, kw, group, own_input, output)] = narrow(
                totals[thread]
            )

    return add_partials
