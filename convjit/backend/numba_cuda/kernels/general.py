"""One thread an output, with no tile: for tiny calls, windows that fit no tile, and transposes of many phases."""

from collections.abc import Callable
from typing import Any

from numba import cuda

from convjit.backend.numba_cuda.kernels import reduce, stage
from convjit.backend.numba_cuda.kernels.finish import finisher
from convjit.backend.numba_cuda.kernels.omit import omitter
from convjit.backend.numba_cuda.kernels.selection import selector
from convjit.backend.numba_cuda.kernels.transpose import transposed_summer


def build(constants: dict[str, Any]) -> Callable[..., None]:
    take, finish = stage.taker(constants), finisher(constants)
    window_sum = (transposed_summer if constants["TRANSPOSED"] else reduce.window_summer)(constants)
    cast, omits = constants["Sum"].type, constants["OMITS_NAN"] or constants["HAS_MASK"]
    without_missing, has_keys, selected = omitter(constants), constants["HAS_KEYS"], selector(constants)

    def general(a, x, weights, bias, residual, y, _scratch, fill, borders, slopes):
        p, sums, totals = a.problem, cuda.local.array(1, cast), cuda.local.array(1, cast)
        for item in range(cuda.grid(1), a.items, cuda.gridsize(1)):
            inner_channel, rest = take(item, a.inner_channels)
            w, rest = take(rest, a.columns)
            h, rest = take(rest, a.rows)
            d, rest = take(rest, a.depths)
            outer_channel, n = take(rest, a.outer_channels)
            output, group = take(inner_channel + outer_channel, a.outputs)
            if omits:
                result = without_missing(p, x, weights, residual, fill, borders, n, d, h, w, group)
                y[stage.offset(p.y_strides, n, d, h, w, group)] = result
                continue
            if has_keys:
                y[stage.offset(p.y_strides, n, d, h, w, group)] = selected(p, x, residual, n, d, h, w, group)
                continue
            total = window_sum(p, x, weights, fill, borders, n, d, h, w, group, output, sums, totals)
            finish(p, bias, residual, slopes, y, n, d, h, w, inner_channel + outer_channel, total)

    return general
