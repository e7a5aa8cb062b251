"""One output of a filter or pool that leaves out missing cells. The mask comes in the residual's place."""

from collections.abc import Callable
from typing import Any

import numpy as np

from convjit.backend.numba_cuda.kernels import reduce, stage
from convjit.backend.numba_cuda.kernels.numbers import converter, inline
from convjit.backend.numba_cuda.kernels.stage import offset, position, source
from convjit.geometry import IGNORED
from convjit.problem.dtypes import FLOAT64


def omitter(constants: dict[str, Any]) -> Callable[..., Any]:
    omits_nan, has_mask, marks_empty = (constants[name] for name in ("OMITS_NAN", "HAS_MASK", "MARKS_EMPTY"))
    selects, weighted, skips_zeros = (constants[name] for name in ("SELECTS", "WEIGHTED", "SKIP_ZEROS"))
    read_cell, weight_of = stage.cell_reader(constants), stage.weight_reader(constants)
    identity, add_term = reduce.empty_sum(constants), reduce.term_adder(constants)
    narrow, narrow_selected = (converter(dtype, constants["Y"]) for dtype in (FLOAT64, constants["Sum"]))

    @inline
    def without_missing(p, x, weights, mask, fill, borders, n, d, h, w, channel):
        selected, total, counted, whole = identity, 0.0, 0.0, 0.0
        for kd in range(p.d.kernel):
            depth = source(p.d, borders, position(p.d, d, kd))
            for kh in range(p.h.kernel):
                row = source(p.h, borders, position(p.h, h, kh))
                for kw in range(p.w.kernel):
                    column = source(p.w, borders, position(p.w, w, kw))
                    weight, marker = weight_of(p, weights, kd, kh, kw, channel, 0, 0), min(depth, row, column)
                    cell = read_cell(p, x, fill, n, depth, row, column, channel)
                    whole += np.float64(weight)
                    if (skips_zeros and weight == 0) or marker == IGNORED or (omits_nan and cell != cell):
                        continue
                    if has_mask and marker >= 0 and mask[offset(p.residual_strides, n, depth, row, column, channel)]:
                        continue
                    counted += np.float64(weight)
                    if selects:
                        selected = add_term(selected, cell, weight)
                    else:
                        total += np.float64(cell) * np.float64(weight)
        if marks_empty:
            return narrow(1.0 if counted == 0 else 0.0)
        if counted == 0:
            return narrow(np.nan)
        return narrow_selected(selected) if selects else narrow(total / counted * (whole if weighted else 1.0))

    return without_missing
