"""Pooling and `pad` against PyTorch and NumPy, all given the same memory layout."""

from functools import partial, reduce
from math import prod

import numpy as np
import pytest
from torch.nn import functional

from bench.harness import pooling
from bench.harness.arrays import NUMPY_MODES, channels_first, random, to_first, to_last
from bench.harness.race import Contender, duel
from bench.peers import pytorch


def with_pytorch(row, x):
    if row.family == "pad":
        return partial(pytorch.padder(row.pads, row.mode), x)
    if row.rank > 1:
        return partial(getattr(functional, row.family), x, row.kernel, row.stride, row.padding)
    if x.is_contiguous():
        return partial(getattr(functional, row.family), x[:, :, 0], row.kernel, row.stride, row.padding)
    pool = getattr(functional, row.family.replace("1d", "2d"))
    return partial(pool, x, (1, *row.kernel), row.stride, (0, row.padding))


def with_numpy(row, x, first_axis):
    """Pools combine one strided view for each tap."""
    pads = [(0, 0)] * x.ndim
    pads[first_axis : first_axis + row.rank] = row.pads
    if row.family == "pad":
        return partial(np.pad, x, pads, NUMPY_MODES[row.mode])
    spans = [outputs * row.stride for outputs in row.shapes[2][1:-1]]
    views = [
        (*[slice(None)] * first_axis, *(slice(at, at + span, row.stride) for at, span in zip(tap, spans, strict=True)))
        for tap in np.ndindex(row.kernel)
    ]
    combine, fill = (np.maximum, -np.inf) if row.family.startswith("max") else (np.add, 0)

    def pool():
        padded = np.pad(x, pads, constant_values=fill) if row.padding else x
        first, second, *rest = (padded[view] for view in views)
        y = reduce(lambda y, tap: combine(y, tap, out=y), rest, combine(first, second))
        return np.divide(y, prod(row.kernel), out=y) if combine is np.add else y

    return pool


@pytest.mark.parametrize("layout", ["channels_last", "channels_first"])
@pytest.mark.parametrize("row", pooling.ROWS, ids=str)
def test_pool_or_pad(record, row, layout):
    x, last = random(row.shapes[0]), layout == "channels_last"
    data, read = (x, np.asarray) if last else (channels_first(x), to_last)
    tensor = pytorch.tensor(to_first(x), last)
    peers = {
        "torch": Contender(with_pytorch(row, tensor), lambda y: to_last(y).reshape(row.shapes[2])),
        "numpy": Contender(with_numpy(row, data, 1 if last else 2), read),
    }
    ours = Contender(pooling.function(row, data, layout=layout), read)
    measure = partial(duel, "pad" if row.family == "pad" else "pool", ours, peers, pooling.expected(row, x))
    record(measure, f"{row.family} {row.name}", family=layout)
