"""Converted layers so small that the call decides their speed, against `torch.nn`."""

from copy import deepcopy
from functools import partial

import pytest
import torch
from torch import nn

import convjit.torch
from bench.harness.race import Contender, Expected, duel
from bench.peers import THREADS

torch.set_num_threads(THREADS)

LAYERS = {
    "3x3": (partial(nn.Conv2d, 3, 4, 3), (1, 3, 8, 8)),
    "padded 3x3": (partial(nn.Conv2d, 1, 1, 3, padding=1), (1, 1, 5, 5)),
    "gate": (partial(nn.Conv2d, 8, 32, 1), (1, 8, 1, 1)),
    "signal": (partial(nn.Conv1d, 4, 4, 3), (1, 4, 16)),
    "transpose": (partial(nn.ConvTranspose2d, 3, 4, 3, 2), (1, 3, 4, 4)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_small_layer(record, name):
    record(partial(_race, *LAYERS[name]), name)


@torch.no_grad()
def _race(make, shape):
    torch.manual_seed(0)
    layer, x = make(), torch.randn(shape)
    expected = Expected(..., deepcopy(layer).double()(x.double()).numpy())
    ours, theirs = (Contender(partial(each, x)) for each in (convjit.torch.convert(layer), layer))
    return duel("small layer", ours, {"torch": theirs}, expected)
