"""The frozen module as its users meet it."""

import copy
import gc
import io
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.parametrizations import weight_norm

import convjit.torch as cj
from convjit import dispatch
from convjit.arrays import libraries
from convjit.problem.dtypes import parse_dtype
from tests.gpu.emulator import DRIVER, emulated_gpu
from tests.peers.frozen import Model, agree, chain, checked, steps


def _same(model, x, gain=1.0):
    """With TensorFlow's padding, and a course that depends on the size."""
    sides = [cells for size in x.shape[:1:-1] for cells in (size % 2, 1)]
    y = model.norm(model.first(functional.pad(x, sides))).relu()
    y = model.second(y) + y
    return (y if x.shape[-1] < 12 else functional.max_pool2d(y, 2)).softmax(1) * gain


@pytest.fixture
def model():
    second = weight_norm(nn.Conv2d(16, 16, 1))
    return Model(_same, first=nn.Conv2d(3, 16, 3, 2), norm=nn.BatchNorm2d(16), second=second)


@pytest.fixture
def x():
    return torch.randn(1, 3, 8, 8)


def test_other_sizes_layouts_and_arguments_work_from_any_thread(model, x):
    frozen = checked(model, x)
    inputs = [torch.randn(batch, 3, *size) for batch, size in [(1, (8, 8)), (3, (7, 10)), (2, (9, 13))]]
    inputs += [inputs[1].contiguous(memory_format=torch.channels_last), inputs[2][1:, :, 2:, ::2]]
    with ThreadPoolExecutor(4) as pool:
        assert len([*pool.map(lambda each: agree(frozen, model, each), inputs * 4)]) == 20
    assert agree(frozen, model, x, gain=3).sum() == pytest.approx(3 * frozen(x).sum())


def test_it_is_a_snapshot_without_gradients(model, x):
    frozen, before = cj.freeze(model, x), copy.deepcopy(model)
    assert all(parameter.requires_grad for parameter in model.parameters())
    for tensor in model.state_dict().values():
        tensor.zero_()
    first = agree(frozen.train(), before, x)
    assert not frozen(torch.randn(1, 3, 9, 9, requires_grad=True)).requires_grad
    assert not [*frozen.parameters()]
    frozen(2 * x)
    assert torch.equal(first, frozen(x))


def test_all_sizes_share_the_packed_weights(x):
    frozen = checked(chain(nn.Conv2d(3, 16, 1), nn.BatchNorm2d(16)), x)
    frozen(torch.randn(2, 3, 9, 9))
    assert len(frozen._constants._tensors) == 2
    assert len(frozen._constants._packs) == 1


def test_it_prints_what_is_fused_and_what_is_left(model, x):
    ours, left = steps(cj.freeze(model, x))
    assert ours == ["pad + conv2d + batch_norm + relu", "conv2d + add", "mul"]
    assert left == ["softmax"]


def test_it_pickles_without_its_packed_weights(model, x):
    frozen, file = checked(model, x), io.BytesIO()
    torch.save(frozen, file)
    file.seek(0)
    for twin in pickle.loads(pickle.dumps(frozen)), copy.deepcopy(frozen), torch.load(file, weights_only=False):
        assert torch.equal(twin(x), frozen(x))
    assert len(pickle.dumps(frozen)) == len(pickle.dumps(pickle.loads(pickle.dumps(frozen))))


def test_it_follows_a_change_of_type(model, x):
    agree(cj.freeze(model, x).double(), model.double(), x.double(), tolerance=1e-6)


def _mixed_types(model, x):
    y = model.norm(model.conv(functional.pad(x, (1, 1, 1, 1), "reflect"))).relu()
    return model.ours(model.norm_last(model.conv(functional.pad(y * model.scale + x, (2, 0, 0, 2), value=0.3))))


def _recurrent(model, x):
    return model.gru(model.conv(x).flatten(2).mT)[0]


def _partly_exempt(model, x):
    y = model.conv(x)
    with torch.autocast("cpu", enabled=False):
        return model.conv(y.float()).mT @ model.scale.expand(4, 2, 2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("function", [_mixed_types, _recurrent, _partly_exempt])
def test_it_follows_autocast(function, dtype):
    layers = {"conv": nn.Conv2d(4, 4, 3), "ours": cj.Conv2d(4, 4, 3), "gru": nn.GRU(4, 4)}
    norms = {"norm": nn.BatchNorm2d(4), "norm_last": nn.LayerNorm(6)}
    model, x = Model(function, **layers, **norms, scale=nn.Parameter(torch.rand(4, 1, 1))), torch.randn(2, 4, 6, 6)
    frozen = checked(model, x)
    with torch.autocast("cpu", dtype):
        agree(frozen, model, x, tolerance=4 * torch.finfo(dtype).eps)
    assert not {"to", "conv2d", "pad", "mul", "add"} & {*steps(frozen)[1]}
    assert not any(step == "pad" for step in steps(frozen)[0])
    agree(frozen, model, x)


def test_a_cast_rounds():
    model, x = Model(lambda _, x: (x - x.bfloat16().float(), ((x.double() + 1e9) - 1e9).float())), torch.randn(5, 7)
    frozen = cj.freeze(model, x)
    assert all(map(torch.equal, frozen(x), model(x)))
    assert steps(frozen)[1] == []


def test_it_can_be_part_of_a_model_that_is_traced(model, x):
    outer = chain(cj.freeze(model, x), nn.Tanh())
    checked(outer, x)
    agree(torch.compile(outer, backend="eager"), outer, x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_torchscript_model(x):
    traced = torch.jit.trace(chain(nn.Conv2d(3, 16, 1), nn.ReLU()), x)
    agree(cj.freeze(traced, x), traced, x[..., :5])


def test_precision_reaches_the_kernels(x):
    chosen, choose = [], dispatch.choose
    with patch.object(dispatch, "choose", lambda kernels, problem: chosen.append(problem) or choose(kernels, problem)):
        cj.freeze(chain(nn.Conv2d(3, 16, 1)), x, precision="Highest")
    assert {problem.precision for problem in chosen} == {"highest"}


def _remember(model, x):
    model.last = x if model.last is None else model.last + x
    return model.last


@dataclass
class Result:
    y: torch.Tensor


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda _, x: x if x.sum() > 0 else -x, r"depends on the input's values, in .*test_freeze.py, line \d+"),
        (lambda _, x: x[x > 0], "depends on the input's values"),
        (lambda _, x: torch.from_numpy(x.numpy()), "reads a tensor's memory"),
        (lambda _, x: Result(x), "returns a Result"),
        (_remember, "keeps state"),
        (lambda m, x: m.total.add_(x.sum()), "keeps state"),
        (lambda m, x: x * m.total.add_(1), "keeps state"),
    ],
)
def test_a_model_that_cannot_be_traced_is_told_why(x, function, message):
    with pytest.raises(ValueError, match=message):
        cj.freeze(Model(function, last=None, total=torch.zeros(())), x)


def test_bad_arguments_are_named(model, x):
    for arguments, options, error, message in [
        ((model.forward, x), {}, TypeError, "must be a torch.nn.Module"),
        ((model,), {}, TypeError, "needs the model's inputs"),
        ((model, x, object()), {}, TypeError, "not object"),
        ((model, x), {"precision": "low"}, ValueError, "precision='low'"),
    ]:
        with pytest.raises(error, match=message):
            cj.freeze(*arguments, **options)
    with pytest.raises(RuntimeError, match="channels"):
        cj.freeze(model, x)(x[:, :2])
    model.norm.train()
    with pytest.raises(ValueError, match="'norm' is in training mode"):
        cj.freeze(model, x)


def _as_cuda_tensor(array, stream=0):
    """The emulated GPU's memory is the host's, so a host tensor can stand for one of its own."""
    if not torch.is_tensor(array):
        return None
    strides = tuple(pitch * array.itemsize for pitch in array.stride())
    stream = libraries.Stream(libraries.CUPY, 0, stream)
    return libraries.DeviceArray((*array.shape,), strides, parse_dtype(array.dtype), array.data_ptr(), stream, array)


def _on_a_gpu(model, x):
    y = model.act(model.norm(model.first(functional.pad(x, (1, 0, 0, 1), "reflect"))))
    y = torch.cat([y, model.second(functional.instance_norm(y)) + y], 1)
    return functional.max_pool2d(y, 2).flatten(1)


def test_a_cuda_graph_owns_the_constants(x):
    model, stream = nn.Sequential(nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4)).eval(), 7
    with emulated_gpu(), patch.object(libraries, "view", partial(_as_cuda_tensor, stream=stream)):
        frozen = cj.freeze(model, x)
        constants = [*map(weakref.ref, frozen._constants._tensors.values())]
        DRIVER.begin_capture(stream)
        result = frozen(x)
        graph = DRIVER.end_capture(stream)
        del frozen
        gc.collect()
        assert [constant() is not None for constant in constants] == [True, True]
        x *= 2
        graph.launch()
    torch.testing.assert_close(result, model(x))


def test_cuda_tensors_run_on_the_gpu_step_by_step(x):
    layers = {"first": nn.Conv2d(3, 4, 2), "norm": nn.BatchNorm2d(4), "act": nn.PReLU(4), "second": nn.Conv2d(4, 4, 1)}
    model, backends, link = Model(_on_a_gpu, **layers), set(), dispatch.link
    with (
        emulated_gpu(),
        patch.object(libraries, "view", _as_cuda_tensor),
        patch.object(dispatch, "link", lambda passes, name: backends.add(name) or link(passes, name)),
    ):
        frozen = checked(model, x)
        agree(frozen, model, torch.randn(2, 3, 5, 6))
    assert backends == {"cupy"}
    assert steps(frozen) == (
        ["pad + conv2d + batch_norm + prelu", "conv2d + add", "cat", "max_pool2d"],
        ["instance_norm"],
    )
