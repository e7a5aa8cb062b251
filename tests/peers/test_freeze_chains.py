"""Layers that `freeze` takes through the cache together, a slab at a time."""

from unittest.mock import patch

import pytest
import torch
from torch import nn

import convjit.torch as cj
from convjit import dispatch
from convjit.backend.cpu import tuning
from convjit.problem.host_passes import Chain
from tests.peers.frozen import Model, agree


def _block(model, x):
    y = model.project(model.middle(model.expand(x).relu()))
    return y + x if y.shape == x.shape else y


def depthwise(rank, kernel, **options):
    return getattr(nn, f"Conv{rank}d")(32, 32, kernel, groups=32, **options)


@pytest.mark.parametrize(
    ("size", "middle"),
    [
        ((23, 9), depthwise(2, 3, padding=1)),
        ((22, 9), depthwise(2, 3, padding=1, stride=2, padding_mode="reflect")),
        ((23, 9), depthwise(2, 3, padding=2, dilation=2, padding_mode="replicate")),
        ((23, 9), nn.Sequential(nn.ConstantPad2d((0, 1, 0, 1), 3), depthwise(2, 3, stride=2))),
        ((301,), nn.Sequential(nn.ZeroPad1d((2, 0)), depthwise(1, 3))),
        ((21, 3, 4), depthwise(3, 3, padding=1)),
    ],
    ids=["zeros", "reflect", "dilated", "uneven", "causal", "volume"],
)
def test_a_chain_gives_the_bits_of_its_layers(size, middle):
    conv, x = getattr(nn, f"Conv{len(size)}d"), torch.randn(3, 16, *size).movedim(1, -1).contiguous().movedim(-1, 1)
    model, linked, link = (
        Model(_block, expand=conv(16, 32, 1), middle=middle, project=conv(32, 16, 1)),
        [],
        dispatch.link,
    )
    with patch.object(tuning, "LONGEST_CHAIN", 1):
        apart = cj.freeze(model, x)
    with (
        patch.multiple(tuning, CHAIN_BYTES=16_000, BARRIER_CYCLES=10**9),
        patch.object(dispatch, "link", lambda passes, name: linked.extend(passes) or link(passes, name)),
    ):
        chained = cj.freeze(model, x)
    assert [(type(each), each.slabs > 2) for each in linked] == [(Chain, True)]
    assert torch.equal(agree(chained, model, x), apart(x))
