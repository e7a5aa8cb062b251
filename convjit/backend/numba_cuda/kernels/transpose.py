"""One cell of a transpose, from the pixels that reach it. Here x is dy, and the axes are the forward convolution's."""

from collections.abc import Callable
from typing import Any

from convjit.backend.numba_cuda.kernels import reduce, stage
from convjit.backend.numba_cuda.kernels.numbers import inline
from convjit.backend.numba_cuda.kernels.stage import weight_offset


def transposed_summer(constants: dict[str, Any]) -> Callable[..., Any]:
    """`transposed_sum` takes the arguments of `window_sum`."""
    read_cell, rounded, add_term = (
        stage.cell_reader(constants),
        stage.rounder(constants, "W"),
        reduce.term_adder(constants),
    )
    start, carry, settle = reduce.long_sums(constants, 1)

    @inline
    def transposed_sum(p, x, weights, fill, _borders, n, d, h, w, group, output, sums, totals):
        terms = 0
        start(sums, totals)
        for depth in range(first_reaching(p.d, d), stop_reaching(p.d, d)):
            for row in range(first_reaching(p.h, h), stop_reaching(p.h, h)):
                for column in range(first_reaching(p.w, w), stop_reaching(p.w, w)):
                    kd, kh, kw = _tap(p.d, d, depth), _tap(p.h, h, row), _tap(p.w, w, column)
                    for i in range(p.inputs if min(kd, kh, kw) >= 0 else 0):
                        weight = rounded(weights[weight_offset(p.weight_strides, kd, kh, kw, group, i, output)])
                        cell = read_cell(p, x, fill, n, depth, row, column, group * p.inputs + i)
                        sums[0] = add_term(sums[0], cell, weight)
                        terms = carry(sums, totals, terms, 1)
        settle(sums, totals)
        return sums[0]

    return transposed_sum


@inline
def first_reaching(axis, cell):
    return max((cell + axis.before - (axis.kernel - 1) * axis.dilation - 1) // axis.stride + 1, 0)


@inline
def stop_reaching(axis, cell):
    return min((cell + axis.before) // axis.stride + 1, axis.outputs)


@inline
def _tap(axis, cell, pixel):
    """That of the pixel which lies on the cell, or -1."""
    distance = cell + axis.before - pixel * axis.stride
    return distance // axis.dilation if distance % axis.dilation == 0 else -1
