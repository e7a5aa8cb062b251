"""The reference and the front end against loops that follow the manual word for word, and share no code with them."""

import math
from functools import reduce

import numpy as np
import pytest

from tests.cases import OPERATIONS, TINY, for_cases
from tests.targets import REFERENCE

ACTIVATE = {
    None: lambda v: v,
    "relu": lambda v: max(v, 0.0),
    "relu6": lambda v: min(max(v, 0.0), 6.0),
    "leaky_relu": lambda v: max(v, 0.01 * v),
    "elu": lambda v: v if v > 0 else math.expm1(v),
    "gelu": lambda v: v * (1 + math.erf(v / math.sqrt(2))) / 2,
    "silu": lambda v: v * (1 + math.tanh(v / 2)) / 2,
    "sigmoid": lambda v: (1 + math.tanh(v / 2)) / 2,
    "tanh": math.tanh,
    "hardswish": lambda v: v * min(max(v / 6 + 0.5, 0.0), 1.0),
    "hardsigmoid": lambda v: min(max(v / 6 + 0.5, 0.0), 1.0),
}


def source(position, size, mode):
    """The index that a position reads, by bouncing off the ends; or the mode, if the cell is filled in."""
    while not 0 <= position < size:
        low, last = position < 0, size - 1
        match mode:
            case "replicate":
                position = 0 if low else last
            case "circular":
                position += size if low else -size
            case "symmetric":
                position = -1 - position if low else 2 * last + 1 - position
            case "reflect":
                position = 0 if size == 1 else -position if low else 2 * last - position
            case _:
                return mode
    return position


def axis_sources(size, kernel, stride, dilation, padding, mode, ceil_mode):
    """For each output and tap along one axis, the source; None is a cell that does not count."""
    span = (kernel - 1) * dilation + 1
    total = max((math.ceil(size / stride) - 1) * stride + span - size, 0)
    same = (total // 2, total - total // 2)
    named = {"VALID": (0, 0), "SAME": same, "SAME_UPPER": same, "SAME_LOWER": same[::-1]}
    named |= {"FULL": (span - 1, span - 1), "CAUSAL": (span - 1, 0)}
    before, after = (padding, padding) if isinstance(padding, int) else named.get(padding, padding)
    starts = list(range(-before, size + after - span + 1, stride))
    if ceil_mode and starts[-1] + span < size + after and starts[-1] + stride < size:
        starts.append(starts[-1] + stride)
    return [[source(p, size, mode) if p < size + after else None for p in range(s, s + span, dilation)] for s in starts]


def reads(size, kernel, a):
    """The output's size, and each (output, tap, cell), where a cell is an index, "zeros", "constant" or None."""
    ones = (1,) * len(size)
    rows = zip(
        size, kernel, a.get("stride", ones), a.get("dilation", ones), a["padding"], a["padding_mode"], strict=True
    )
    tables = [axis_sources(*row, a.get("ceil_mode")) for row in rows]
    outputs, triples = tuple(map(len, tables)), []
    for output in np.ndindex(outputs):
        for tap in np.ndindex(kernel):
            cell = tuple(table[o][k] for table, o, k in zip(tables, output, tap, strict=True))
            triples.append((output, tap, next((fill for fill in (None, "constant", "zeros") if fill in cell), cell)))
    return outputs, triples


def value(x, cell, a):
    """The (batch, channels) numbers in one cell of x, which is (*spatial, batch, channels)."""
    if isinstance(cell, tuple):
        return x[cell]
    return np.full(x.shape[-2:], a["padding_value"] if cell == "constant" else 0.0)


def by_loops(name, a):
    rank = len(a["padding"])
    x = a["dy" if name == "conv_grad_input" else "x"]
    last = a["layout"] == "channels_last" if "layout" in a else a["axes"][-1] < x.ndim - 1
    spatial = [x.ndim - rank - (last and x.ndim > rank) + axis for axis in range(rank)]

    def inward(array):  # to (*spatial, batch, channels)
        array = np.moveaxis(array, spatial, range(rank))
        return array.reshape(*array.shape[:rank], *(1, 1, *array.shape[rank:])[-2:])

    def outward(array):
        return np.moveaxis(
            array.reshape(array.shape[:rank] + array.shape[2 + 2 * rank - x.ndim :]), range(rank), spatial
        )

    def weights(w):  # a view as (*kernel, inputs of a group, outputs)
        return w[..., None, None] if w.ndim == rank else w if last else np.moveaxis(w, (1, 0), (-2, -1))

    def matrix(tap):  # a tap as (inputs, outputs), with a block for each group
        blocks = np.hsplit(tap, a["groups"])
        return np.block([[block * (row == g) for g, block in enumerate(blocks)] for row in range(a["groups"])])

    if name == "conv_grad_weight":
        result, x, dy = np.zeros(a["w_shape"]), inward(x), inward(a["dy"])
        dw, groups = weights(result), a["groups"]
        for output, tap, cell in reads(x.shape[:rank], dw.shape[:rank], a)[1]:
            pairs = zip(np.hsplit(value(x, cell, a), groups), np.hsplit(dy[output], groups), strict=True)
            dw[tap] += np.hstack([inputs.T @ gradients for inputs, gradients in pairs])
        return result
    cells = inward(x)
    size, (batch, channels) = cells.shape[:rank], cells.shape[rank:]
    if name in ("conv_grad_input", "conv_transpose"):
        w = weights(a["w"])
        size = a.get("output_size") or tuple(a["x_shape"][axis] for axis in spatial)
        y = np.zeros((*size, batch, w.shape[-2] * a["groups"]))
        for output, tap, cell in reads(size, w.shape[:rank], a)[1]:
            if isinstance(cell, tuple):
                y[cell] += cells[output] @ matrix(w[tap]).T
    elif name == "conv":
        w = weights(a["w"])
        outputs, triples = reads(size, w.shape[:rank], a)
        y = np.zeros((*outputs, batch, w.shape[-1]))
        for output, tap, cell in triples:
            y[output] += value(cells, cell, a) @ matrix(w[tap])
    else:
        if name == "separable_filter":
            kernel = reduce(np.multiply.outer, [a[f"k{axis}"] for axis in range(rank)])
        else:
            kernel = a.get("kernel", np.ones(a.get("window", (1,) * rank)))
        kernel = np.flip(kernel) if a.get("flip") else kernel
        outputs, triples = reads(size, kernel.shape, a)
        terms = {output: [] for output in np.ndindex(outputs)}
        for output, tap, cell in triples:
            terms[output] += [] if cell is None else [kernel[tap] * value(cells, cell, a)]
        pools = {"max_pool": (np.max, -np.inf), "min_pool": (np.min, np.inf), "avg_pool": (np.mean, np.nan)}
        combine, empty = pools.get(name, (np.sum, 0))
        y = np.empty((*outputs, batch, channels))
        for output, window in terms.items():
            y[output] = combine(window, axis=0) if window else empty
    y = outward(y + a.get("bias", 0)) + a.get("residual", 0)
    return np.vectorize(ACTIVATE[a.get("activation")], otypes=[float])(y)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("operation", OPERATIONS)
def test_reference_matches_plain_loops(operation, effort):
    paddings = (*TINY.paddings, 0, (0, 5), (4, -1), (-3, 4))

    @for_cases(REFERENCE, operation, 80 * effort, TINY, dtypes=("float64",), mixed_types=False, paddings=paddings)
    def _(case):
        arguments = case.arguments()
        expected = by_loops(operation, arguments)
        result = REFERENCE.run(case.function, **arguments)
        np.testing.assert_allclose(result, expected, rtol=1e-12, atol=1e-12, strict=True)
