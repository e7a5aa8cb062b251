"""Layers that `freeze` takes through the cache together, a slab or a microbatch at a time."""

from unittest.mock import patch

import pytest
import torch
from torch import nn

import convjit.torch as cj
from convjit import dispatch
from convjit.backend.cpu import tuning
from convjit.problem.host_passes import Aim, Chain
from tests.peers.frozen import Model, agree, chain


def freeze_and_list(model, x, **constants):
    """The frozen model and its passes, under other tuning."""
    linked, link = [], dispatch.link
    with (
        patch.multiple(tuning, **constants),
        patch.object(dispatch, "link", lambda passes, name: linked.extend(passes) or link(passes, name)),
    ):
        return cj.freeze(model, x), linked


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
    model = Model(_block, expand=conv(16, 32, 1), middle=middle, project=conv(32, 16, 1))
    apart, _ = freeze_and_list(model, x, LONGEST_CHAIN=1)
    chained, linked = freeze_and_list(model, x, CHAIN_BYTES=16_000, BARRIER_CYCLES=10**9)
    assert [(type(each), each.slabs > 2) for each in linked] == [(Chain, True)]
    assert torch.equal(agree(chained, model, x), apart(x))


def _gated(model, x):
    y = model.conv(x)
    return y * model.gate(y.mean((2, 3))).sigmoid()[..., None, None] + x


def _joined(model, x):
    y = model.conv(x).relu()
    return model.last(model.norm(torch.cat([y, x, y], 1)).relu()), y


def _across_the_batch(model, x):
    y = model.conv(x)
    return model.last(model.last(y - y.mean(0, keepdim=True) + y[:1]) + torch.cat([y[3:], y[:3]]))


def _batch_innermost(model, x):
    y = model.conv(x.transpose(0, 2)).relu().transpose(0, 2)
    return model.last(model.last(y).tanh() * y)


def reflecting(inputs=8):
    return nn.Conv2d(inputs, 8, 3, padding=1, padding_mode="reflect")


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    "model",
    [
        chain(reflecting(), nn.InstanceNorm2d(8), nn.ELU(), nn.ConvTranspose2d(8, 4, 4, 2, 1), nn.MaxPool2d(3)),
        chain(
            reflecting(), nn.GroupNorm(2, 8), nn.Upsample(scale_factor=2), reflecting(), nn.Upsample(7, mode="bilinear")
        ),
        chain(reflecting(), nn.LayerNorm(10), nn.Linear(10, 5), nn.GELU(), nn.Flatten(), nn.Linear(240, 3)),
        Model(_gated, conv=reflecting(), gate=nn.Linear(8, 8)),
        Model(_joined, conv=reflecting(), norm=nn.BatchNorm2d(24), last=reflecting(24)),
        Model(_across_the_batch, conv=reflecting(), last=reflecting()),
        Model(_batch_innermost, conv=reflecting(), last=reflecting()),
    ],
    ids=["norm", "resized", "linear", "gated", "joined", "across the batch", "batch innermost"],
)
def test_a_batch_goes_through_in_microbatches(model, memory_format):
    x = torch.randn(6, 8, 6, 10).contiguous(memory_format=memory_format)
    # With a negative cost, every pass that can be cut is.
    frozen, linked = freeze_and_list(model, x, MICROBATCH_BYTES=0, MICROBATCH_CYCLES=-(10**9))
    assert sum(isinstance(each, Aim) for each in linked) > 1
    agree(frozen, model, torch.randn_like(x))
