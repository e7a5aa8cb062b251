"""Converted pools and linear layers give PyTorch's results, in its memory formats, and leave to it what they cannot."""

import io
import pickle
from itertools import product

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import convjit.torch as cj
from convjit.torch import stand_ins
from convjit.torch.calls import TensorCall
from tests.peers.tensors import leaf, run_layer


@pytest.fixture
def calls(monkeypatch):
    """The operations that we compute, where tensors of any size are large enough."""
    names, compute = [], TensorCall.compute

    def noting(call, *operands):
        names.append(call.recipe.operation.name)
        return compute(call, *operands)

    for name in "LEAST_CELLS", "LEAST_PRODUCTS":
        monkeypatch.setattr(stand_ins, name, 1)
    monkeypatch.setattr(TensorCall, "compute", noting)
    return names


def compare(model, x):
    converted = cj.convert(model)
    ours, theirs = run_layer(converted, x), run_layer(model, x)
    assert_close(ours, theirs)
    assert ours[0].stride() == theirs[0].stride()
    return converted


def volume(rank, channels_last=False):
    x = leaf(2, 4, *(6, 9, 8)[-rank:])
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x


POOLS = {
    "Max": [{"kernel_size": 2}, {"kernel_size": 3, "stride": 2, "padding": 1, "dilation": 2, "ceil_mode": True}],
    "Avg": [
        {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True},
        {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True, "count_include_pad": False},
    ],
    "AdaptiveMax": [{"output_size": (2, 3, 4)}],
    "AdaptiveAvg": [{"output_size": (2, 3, 4)}],
}


@pytest.mark.parametrize(("rank", "channels_last"), [(1, False), *product((2, 3), (False, True))])
@pytest.mark.parametrize(("stem", "options"), [(stem, each) for stem in POOLS for each in POOLS[stem]], ids=str)
def test_a_pool_runs_our_kernels(calls, stem, options, rank, channels_last):
    options = {name: value[-rank:] if name == "output_size" else value for name, value in options.items()}
    compare(getattr(nn, f"{stem}Pool{rank}d")(**options), volume(rank, channels_last))
    assert calls[0] == f"{stem[-3:].lower()}_pool{rank}d"


@pytest.mark.parametrize("channels_last", [False, True])
def test_an_average_of_whole_planes(calls, channels_last):
    compare(nn.AvgPool2d((9, 8)), volume(2, channels_last))
    assert calls == ["avg_pool2d"]


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("pad", "pool"),
    [
        (nn.ZeroPad2d((0, 1, 0, 1)), nn.MaxPool2d(3, 2)),
        (nn.ConstantPad2d(1, -torch.inf), nn.MaxPool2d([2, 3])),
        (nn.ReflectionPad2d((2, 1, 0, 1)), nn.AvgPool2d(3, 2, count_include_pad=False)),
        (nn.CircularPad2d(1), nn.MaxPool2d(3, 1)),
    ],
    ids=str,
)
def test_a_padding_layer_is_folded_into_a_pool(calls, pad, pool, channels_last):
    assert type(compare(nn.Sequential(pad, pool), volume(2, channels_last))[0]) is nn.Identity
    assert calls


@pytest.mark.parametrize("pool", [nn.MaxPool2d(2, ceil_mode=True), nn.AvgPool2d(3, padding=1), nn.AdaptiveMaxPool2d(2)])
def test_a_padding_layer_stays_before_a_pool_that_would_read_it_otherwise(calls, pool):
    assert type(compare(nn.Sequential(nn.ReplicationPad2d((0, 2, 0, 1)), pool), volume(2))[0]) is nn.ReplicationPad2d


@pytest.mark.parametrize(
    ("layer", "x"),
    [
        (nn.AvgPool2d(2, divisor_override=3), volume(2)),
        (nn.AdaptiveAvgPool2d((2, None)), volume(2)),
        (nn.AdaptiveMaxPool2d(1), volume(2)),
        (nn.AdaptiveAvgPool1d(np.int64(2)), volume(1)),
        (nn.MaxPool2d(2), volume(2).transpose(2, 3)),
        (nn.MaxPool1d(2), volume(1, channels_last=True)),
        (nn.Linear(8, 3).double(), volume(2)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_we_cannot_match_is_pytorchs(calls, layer, x):
    compare(layer, x)
    assert not calls


def test_options_are_read_at_each_call_and_errors_are_pytorchs(calls):
    pool, x = cj.convert(nn.MaxPool2d(2)), volume(2)
    pool.kernel_size = pool.stride = 3
    assert_close(pool(x), nn.MaxPool2d(3)(x))
    pool.return_indices = True
    assert_close(pool(x), nn.MaxPool2d(3, return_indices=True)(x))
    for layer in (
        nn.MaxPool2d(2, padding=2),
        nn.AvgPool2d(20),
        nn.MaxPool2d(2, (1, 0)),
        nn.MaxPool1d(2),
        nn.Linear(7, 3),
    ):
        with pytest.raises(RuntimeError):
            cj.convert(layer)(x.float())


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("shape", [(20, 24), (2, 5, 3, 24)])
def test_a_linear_layer_is_a_convolution(calls, shape, bias):
    x = leaf(*shape[::-1], dtype=torch.float32).permute(*reversed(range(len(shape))))
    compare(nn.Sequential(nn.Linear(24, 19, bias), nn.ReLU(inplace=True)), x)
    assert calls[0] == "conv1d"


@pytest.mark.parametrize("rows", [2, 20])
def test_a_parametrisation_that_is_added_later_runs_once_a_call(calls, rows):
    plain, results = nn.Linear(24, 19), []
    for layer in cj.convert(plain), plain:
        parametrize.register_parametrization(layer, "weight", nn.Dropout())
        torch.manual_seed(0)
        results.append(layer(torch.ones(rows, 24)))
    assert_close(*results)


def test_a_checkpoint_is_repeated_in_a_batched_backward_pass(calls):
    model = nn.Sequential(nn.MaxPool2d(2), nn.Linear(4, 5), nn.Tanh())
    x, grads = leaf(2, 4, 9, 8, dtype=torch.float32), torch.randn(3, 2, 4, 4, 5)
    results = (checkpoint(each, x, use_reentrant=False) for each in (cj.convert(model), model))
    assert_close(*(torch.autograd.grad(y, x, grads, is_grads_batched=True) for y in results))
    assert calls[:2] == ["max_pool2d", "conv1d"]


def test_copies_tracers_and_transforms_give_the_same(calls):
    model = nn.Sequential(nn.ReflectionPad2d(1), nn.MaxPool2d(3, 2), nn.AvgPool2d(2, 1), nn.Linear(3, 5)).eval()
    converted, x = cj.convert(model), volume(2).detach().float()
    assert list(converted.state_dict()) == list(model.state_dict())
    torch.compiler.reset()
    copies = [
        pickle.loads(pickle.dumps(converted)),
        cj.convert(converted),
        torch.compile(converted, backend="aot_eager", fullgraph=True),
        torch.export.export(converted, (x,)).module(),
        torch.jit.trace(converted, x),
        torch.fx.symbolic_trace(converted),
        torch.vmap(converted),
        nn.Sequential(converted[:2], torch.jit.script(cj.convert(model[2:]))),
        cj.freeze(converted, x),
    ]
    assert_close([copy(x) for copy in copies], [model(x)] * len(copies))
    torch.onnx.export(converted, (x,), file := io.BytesIO(), input_names=["x"], dynamo=False)
    (exported,) = onnxruntime.InferenceSession(file.getvalue()).run(None, {"x": x.numpy()})
    assert_close(torch.from_numpy(exported), model(x))
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(converted(x), model(x))
    with pytest.raises(NotImplementedError, match=r"torch\.jit\.script does not take"):
        torch.jit.script(converted)
