"""The backward passes of pools and `pad` against PyTorch's, both given the same memory layout."""

from functools import partial

import pytest
import torch
from torch.nn import functional

from bench.harness import pooling
from bench.harness.arrays import random
from bench.harness.race import Contender, Expected, duel
from bench.peers import pytorch


@pytest.mark.parametrize("layout", ["channels_last", "channels_first"])
@pytest.mark.parametrize("row", [row for row in pooling.ROWS if row.name.startswith("large")], ids=str)
def test_forward_and_backward(record, row, layout):
    record(partial(_race, row, layout == "channels_last"), f"{row.family} {row.name}", family=layout)


def _race(row, channels_last):
    x, dy = (_tensor(random(row.shapes[number], seed=number), channels_last) for number in (0, 2))
    x.requires_grad_()
    ours = pooling.function(row, x, layout="channels_first")
    if row.family == "pad":
        theirs = partial(pytorch.padder(row.pads, row.mode), x)
    else:
        theirs = partial(getattr(functional, row.family), x, row.kernel, row.stride, row.padding)

    def gradient(function):
        return torch.autograd.grad(function(), x, dy)[0]

    peers = {"torch": Contender(partial(gradient, theirs))}
    return duel("pool backward", Contender(partial(gradient, ours)), peers, Expected(..., gradient(theirs).numpy()))


def _tensor(array, channels_last):
    tensor = torch.from_numpy(array).movedim(-1, 1)
    return tensor if channels_last else tensor.contiguous()
