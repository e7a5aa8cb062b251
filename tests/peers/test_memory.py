"""Tensors are left as they were, results can grow, and both lie in memory as `torch.nn`'s do."""

import random

import dask.array as da
import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import convjit
import convjit.torch as cj

FIRST = {"layout": "channels_first"}
CALLS = {
    "conv": lambda x, w, r: convjit.conv2d(x, w, w[:, 0, 0, 0], padding=1, residual=r, **FIRST),
    "out": lambda x, w, r: convjit.conv2d(x.detach(), w.detach(), padding=1, out=r.detach(), **FIRST),
    "Conv": lambda x, w, r: convjit.Conv(w, w[:, 0, 0, 0], padding=1, **FIRST)(x, r),
    "layer": lambda x, w, r: torch.func.functional_call(cj.Conv2d(2, 2, 3, padding=1), {"weight": w}, (x, r)),
    "separable": lambda x, w, _: convjit.separable_filter(x, [w[0, 0, 0], w[0, 0, 1]], axes=(2, 3)),
    "list of tensors": lambda x, w, _: convjit.filter1d(x, [*w.detach()[0, 0, 0]], axes=3),
    "pool": lambda x, *_: convjit.max_pool2d(x, 2, backend="numpy", **FIRST),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(("dtype", "trains"), [(torch.float32, False), (torch.float32, True), (torch.bfloat16, False)])
def test_no_storage_is_pinned(name, dtype, trains):
    shapes = (1, 2, 5, 5), (2, 2, 3, 3), (1, 2, 5, 5)
    tensors = [torch.randn(shape, dtype=dtype, requires_grad=trains) for shape in shapes]
    result = CALLS[name](*tensors)
    if result.requires_grad:
        result.sum().backward()
    for tensor in result, *tensors, *(tensor.grad for tensor in tensors if tensor.grad is not None):
        values = tensor.detach().flatten().clone()
        assert_close(tensor.detach().resize_(10_000)[: len(values)], values, rtol=0, atol=0)


def test_what_outlives_a_call_does_not_point_into_a_tensor():
    x, w = np.arange(5.0), torch.tensor([1.0, 10], dtype=torch.float64)
    conv, step, lazy = convjit.Conv(w), convjit.prepare(convjit.conv1d, x, w), convjit.conv1d(da.from_array(x), w)
    w.zero_().resize_(100_000)
    out = np.empty(4)
    step(x, out)
    assert conv(x).tolist() == out.tolist() == lazy.compute().tolist() == [10, 21, 32, 43]


def test_a_tensor_whose_storage_was_freed_is_refused():
    layer, x = cj.Conv1d(1, 1, 3), torch.ones(1, 1, 5)
    layer(x)
    layer.weight.untyped_storage().resize_(0)
    for call in lambda: layer(x), lambda: convjit.Conv(layer.weight):
        with pytest.raises(TypeError, match="storage has been freed"):
            call()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_sharded_model_trains():
    from torch import distributed
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    model, x = nn.Sequential(nn.Conv2d(2, 4, 3), nn.Conv2d(4, 2, 3)), torch.randn(1, 2, 7, 7)
    expected = torch.autograd.grad(model(x).sum(), [*model.parameters()])
    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        sharded, mesh = cj.convert(model), distributed.init_device_mesh("cpu", (1,))
        for module in *sharded, sharded:
            fully_shard(module, mesh=mesh)
        for _ in range(2):
            sharded(x).sum().backward()
        assert_close([parameter.grad.to_local() / 2 for parameter in sharded.parameters()], [*expected])
    finally:
        distributed.destroy_process_group()


def arranged(draw, shape, dtype):
    """Contiguous, channels-last or permuted, and perhaps cropped."""
    axes = range(len(shape))
    order = draw.choice([[*axes], [0, *axes[2:], 1], [0, *axes[2:], 1], draw.sample(axes, len(axes))])
    margin = draw.random() < 0.2
    whole = torch.zeros([shape[axis] + margin for axis in order], dtype=dtype).permute([*map(order.index, axes)])
    return whole[tuple(map(slice, shape))]


def random_model(draw, rank):
    groups, inputs, outputs = draw.choice([(1, 1, 3), (1, 3, 1), (1, 3, 4), (3, 1, 1), (2, 2, 3)])
    sizes = groups * inputs, groups * outputs, draw.choice([1, 2, 3, 5])
    options = {"groups": groups, "dilation": draw.choice([1, 1, 2]), "stride": draw.choice([1, 1, 2])}
    kind = draw.choice(["own", "own", "folded", "transposed"])
    if kind == "folded":
        pad = getattr(nn, f"{draw.choice(['Zero', 'Reflection', 'Replication', 'Circular'])}Pad{rank}d")
        return nn.Sequential(
            pad([draw.choice([1, 2]) for _ in range(2 * rank)]), getattr(nn, f"Conv{rank}d")(*sizes, **options)
        )
    if kind == "transposed":
        extra = draw.randrange(max(options["stride"], options["dilation"]))
        return nn.Sequential(getattr(nn, f"ConvTranspose{rank}d")(*sizes, output_padding=extra, **options))
    padding = draw.choice([0, 1, "same" if options["stride"] == 1 else 2])
    mode = draw.choice(["zeros", "zeros", "reflect", "replicate", "circular"])
    return nn.Sequential(getattr(nn, f"Conv{rank}d")(*sizes, padding=padding, padding_mode=mode, **options))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_results_and_gradients_have_pytorchs_strides(rank, effort):
    draw = random.Random(rank)
    for _ in range(int(60 * effort)):
        dtype = draw.choice([torch.float32, torch.float32, torch.float64])
        model = random_model(draw, rank).to(dtype)
        layer = model[-1]
        if draw.random() < 0.3:
            layer.weight = nn.Parameter(torch.zeros_like(arranged(draw, layer.weight.shape, dtype)))
        converted = cj.convert(model)
        converted[-1].backend = "numpy"
        shape = [*draw.choice([[], [1], [1], [2]]), layer.in_channels, *[10] * rank]
        x, strides = arranged(draw, shape, dtype).requires_grad_(), []
        for each in converted, model:
            y = each(x)
            gradients = torch.autograd.grad(y, (x, layer.weight), torch.zeros(y.shape, dtype=dtype))
            moves = [[step for step, n in zip(g.stride(), g.shape, strict=True) if n > 1] for g in gradients]
            strides.append((y.stride(), moves))
        assert strides[0] == strides[1], (model, dtype, x.shape, x.stride(), layer.weight.stride())


@pytest.mark.parametrize("w_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("x_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(("kernel", "groups"), [(3, 4), (1, 1), ((1, 3), 4)], ids=str)
def test_a_weights_gradient_has_the_weights_strides(kernel, groups, x_format, w_format):
    layer = cj.Conv2d(4, 4, kernel, groups=groups, backend="numpy").to(memory_format=w_format)
    x = torch.randn(2, 4, 5, 5).to(memory_format=x_format)
    for y in layer(x), convjit.conv2d(x, layer.weight, groups=groups, backend="numpy", **FIRST):
        assert torch.autograd.grad(y.sum(), layer.weight)[0].stride() == layer.weight.stride()
