"""Adding up a window."""

from collections.abc import Callable
from typing import Any

from convjit.backend.numba_cuda.kernels import stage
from convjit.backend.numba_cuda.kernels.numbers import inline
from convjit.backend.numba_cuda.kernels.stage import position, source
from convjit.problem import Reduction


def empty_sum(constants: dict[str, Any]) -> Any:
    return constants["Sum"].type(Reduction(constants["REDUCTION"].name).identity(constants["Sum"]))


def term_adder(constants: dict[str, Any]) -> Callable[..., Any]:
    """`add_term(total, cell, weight)` gives the new total."""
    cast = constants["Sum"].type
    adders = {
        "multiply": lambda total, cell, weight: cast(total + cell * weight),
        "average": lambda total, cell, _: total + cell,
        "maximum": lambda total, cell, _: cell if cell > total or cell != cell else total,
        "minimum": lambda total, cell, _: cell if cell < total or cell != cell else total,
    }
    add_term = inline(adders[constants["REDUCTION"].name])
    if constants["SKIP_ZEROS"]:
        return inline(lambda total, cell, weight: add_term(total, cell, weight) if weight != 0 else total)
    return add_term


def long_sums(constants: dict[str, Any], count: int) -> tuple[Callable[..., Any], ...]:
    """`start`, `carry` and `settle`, for that many sums and their totals.

    Sums move into the totals after each block of terms. What that rounds off starts the next block, as in Kahan's sum.
    """
    long, longest, empty = constants["LONG_SUM"], constants["LONGEST_BLOCK"], empty_sum(constants)

    @inline
    def start(sums, totals):
        for i in range(count):
            sums[i] = empty
            if long:
                totals[i] = 0

    @inline
    def carry(sums, totals, terms, added):
        """Returns the terms in each sum, after `added` more. It leaves room for as many again."""
        if not long or terms + 2 * added <= longest:
            return terms + added
        for i in range(count):
            total = totals[i] + sums[i]
            lost = totals[i] - total + sums[i]
            totals[i], sums[i] = total, lost if lost - lost == empty else empty
        return 0

    @inline
    def settle(sums, totals):
        if long:
            for i in range(count):
                sums[i] += totals[i]

    return start, carry, settle


def window_summer(constants: dict[str, Any]) -> Callable[..., Any]:
    """`window_sum` gives one output's sum, straight from global memory. `sums` and `totals` hold one cell each."""
    read_cell, weight_of = stage.cell_reader(constants), stage.weight_reader(constants)
    add_term, skips_padding = term_adder(constants), constants["SKIP_PADDING"]
    start, carry, settle = long_sums(constants, 1)

    @inline
    def window_sum(p, x, weights, fill, borders, n, d, h, w, group, output, sums, totals):
        terms = 0
        start(sums, totals)
        for kd in range(p.d.kernel):
            depth = source(p.d, borders, position(p.d, d, kd))
            for kh in range(p.h.kernel):
                row = source(p.h, borders, position(p.h, h, kh))
                for kw in range(p.w.kernel):
                    column = source(p.w, borders, position(p.w, w, kw))
                    if skips_padding and min(depth, row, column) < 0:
                        continue
                    for i in range(p.inputs):
                        weight = weight_of(p, weights, kd, kh, kw, group, i, output)
                        cell = read_cell(p, x, fill, n, depth, row, column, group * p.inputs + i)
                        sums[0] = add_term(sums[0], cell, weight)
                        if skips_padding and sums[0] != sums[0]:
                            return sums[0]
                        terms = carry(sums, totals, terms, 1)
        settle(sums, totals)
        return sums[0]

    return window_sum
