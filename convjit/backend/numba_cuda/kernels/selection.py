"""One cell of a `Selection`."""

import math
from collections.abc import Callable
from typing import Any

from convjit.backend.numba_cuda.kernels.numbers import converter, inline
from convjit.backend.numba_cuda.kernels.stage import offset, position
from convjit.backend.numba_cuda.kernels.transpose import first_reaching, stop_reaching


def selector(constants: dict[str, Any]) -> Callable[..., Any]:
    widen, widen_key = (converter(constants[name], constants["Sum"]) for name in ("X", "Residual"))
    narrow, zero = converter(constants["Sum"], constants["Y"]), constants["Sum"].type(0)
    greatest = constants["REDUCTION"].name == "maximum"

    @inline
    def extreme_of(p, keys, n, d, h, w, channel):
        """Where a window has its first extreme key, or its last NaN. The column is negative if it has no cell."""
        best, chosen_depth, chosen_row, chosen_column = zero, 0, 0, -1
        for kd in range(p.d.kernel):
            for kh in range(p.h.kernel):
                for kw in range(p.w.kernel):
                    depth, row, column = position(p.d, d, kd), position(p.h, h, kh), position(p.w, w, kw)
                    if 0 <= depth < p.d.counted_to and 0 <= row < p.h.counted_to and 0 <= column < p.w.counted_to:
                        key = widen_key(keys[offset(p.residual_strides, n, depth, row, column, channel)])
                        if chosen_column < 0 or math.isnan(key) or (key > best if greatest else key < best):
                            best, chosen_depth, chosen_row, chosen_column = key, depth, row, column
        return chosen_depth, chosen_row, chosen_column

    @inline
    def from_extreme(p, x, keys, n, d, h, w, channel):
        depth, row, column = extreme_of(p, keys, n, d, h, w, channel)
        return narrow(zero if column < 0 else widen(x[offset(p.x_strides, n, depth, row, column, channel)]))

    @inline
    def to_extreme(p, dy, keys, n, depth, row, column, channel):
        total = zero
        for d in range(first_reaching(p.d, depth), stop_reaching(p.d, depth)):
            for h in range(first_reaching(p.h, row), stop_reaching(p.h, row)):
                for w in range(first_reaching(p.w, column), stop_reaching(p.w, column)):
                    chosen_depth, chosen_row, chosen_column = extreme_of(p, keys, n, d, h, w, channel)
                    if chosen_depth == depth and chosen_row == row and chosen_column == column:
                        total += widen(dy[offset(p.x_strides, n, d, h, w, channel)])
        return narrow(total)

    return to_extreme if constants["TRANSPOSED"] else from_extreme
