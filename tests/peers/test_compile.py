"""The operators under `opcheck`, `torch.compile`, `torch.export` and fake tensors."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import convjit
import convjit.torch as cj
from convjit.torch import autograd
from tests.peers.tensors import leaf, run_layer, with_gradients

FIRST = {"layout": "channels_first"}
STRIDED = {"stride": 2, "padding": "SAME", **FIRST}
CALLS = {  # functions of a batch of four-channel images, and the shapes of their other operands
    "conv": (lambda x, w: convjit.conv2d(x, w, padding_mode="reflect", **STRIDED), [(4, 4, 3, 3)]),
    "fused": (lambda x, w, b: convjit.conv2d(x, w, b, residual=x, activation="tanh", **FIRST), [(4, 4, 1, 1), (4,)]),
    "unfused": (lambda x, w: convjit.conv2d(x, w, groups=2, activation="gelu", **FIRST), [(4, 2, 2, 2)]),
    "transpose": (lambda x, w: convjit.conv_transpose2d(x, w, **STRIDED), [(4, 2, 3, 3)]),
    "grad_input": (lambda x, w: convjit.conv_grad_input(x, w, x.shape, padding=1, **FIRST), [(4, 4, 3, 3)]),
    "grad_weight": (lambda x: convjit.conv_grad_weight(x, x, (4, 4, 3, 3), padding=1, **FIRST), []),
    "max_pool": (lambda x: convjit.max_pool2d(x, 3, **STRIDED), []),
    "avg_pool": (lambda x: convjit.avg_pool2d(x, 3, **STRIDED), []),
    "pad": (lambda x: convjit.pad(x, [(1, 2), (0, 3)], padding_mode="symmetric", **FIRST), []),
    "filter": (lambda x, w: convjit.filter2d(x, w, axes=(2, 3), flip=True), [(3, 2)]),
}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def image(*shape, memory_format=torch.channels_last):
    return torch.randn(shape, dtype=torch.float64).contiguous(memory_format=memory_format).requires_grad_()


def network():
    return nn.Sequential(
        cj.Conv2d(4, 6, 3, stride=2, padding="same", padding_mode=("reflect", "circular"), activation="relu"),
        nn.GroupNorm(2, 6),
        cj.ConvTranspose2d(6, 3, 3, stride=2, padding=1, output_padding=1, activation="silu"),
    ).double()


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.kernels = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator is torch.ops.convjit.kernel.default:
            self.kernels.append([a.detach() if isinstance(a, torch.Tensor) else a for a in arguments])
        return operator(*arguments, **keywords or {})


@pytest.mark.parametrize("name", CALLS)
def test_opcheck(name, monkeypatch):
    function, shapes = CALLS[name]
    calls, operator = [], autograd.call
    monkeypatch.setattr(autograd, "call", lambda *arguments: calls.append(arguments) or operator(*arguments))
    with Recorder() as recorder:
        with_gradients(function, image(2, 4, 6, 7), *map(leaf, shapes))
    (arguments,) = calls
    leaves = [a.detach().requires_grad_() if isinstance(a, torch.Tensor) else a for a in arguments]
    assert {*torch.library.opcheck(operator, (*leaves,)).values()} == {"SUCCESS"}
    assert len(recorder.kernels) > 1
    for step in recorder.kernels:
        torch.library.opcheck(torch.ops.convjit.kernel.default, (*step,), test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize("name", CALLS)
def test_public_functions_compile_once_for_all_sizes(name):
    function, shapes = CALLS[name]
    compiled, others = torch.compile(function, backend="aot_eager", fullgraph=True), [*map(leaf, shapes)]
    for shape, stance in ((2, 4, 8, 10), "default"), ((3, 4, 12, 6), "fail_on_recompile"):
        x = image(*shape)
        torch._dynamo.maybe_mark_dynamic(x, [0, 2, 3])
        with torch.compiler.set_stance(stance):
            results, expected = with_gradients(compiled, x, *others), with_gradients(function, x, *others)
        assert_close(results, expected)
        assert results[0].stride() == expected[0].stride()


def test_a_network_compiles_with_inductor():
    model = network()
    compiled = torch.compile(model, fullgraph=True)
    x = image(2, 4, 9, 8)
    assert_close(run_layer(compiled, x), run_layer(model, x))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_a_network_compiles_once_with_dynamic_shapes(memory_format):
    model = network().to(memory_format=memory_format)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    compiled(image(2, 4, 9, 8, memory_format=memory_format))
    for shape in (3, 4, 14, 11), (5, 4, 7, 20):
        x = image(*shape, memory_format=memory_format)
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_close(run_layer(compiled, x), run_layer(model, x))


def test_changed_options_are_compiled_again():
    layer, x = cj.Conv2d(4, 4, 3, padding=1).double(), image(1, 4, 5, 5)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    before = compiled(x)
    layer.padding_mode = "circular"
    assert_close(compiled(x), layer(x))
    assert not torch.allclose(layer(x), before)


def test_options_may_be_arguments_of_a_compiled_function():
    def function(x, w, stride, value):
        return convjit.conv2d(x, w, stride=stride, padding=1, padding_mode="constant", padding_value=value, **FIRST)

    compiled, x, w = torch.compile(function, backend="aot_eager", fullgraph=True), image(1, 4, 6, 6), leaf(2, 4, 3, 3)
    for options in (1, 0.5), (2, 0.5), (3, 1.5):
        assert_close(compiled(x, w, *options), function(x, w, *options))


def test_a_compiled_function_may_use_out_and_conv():
    x, w = torch.randn(2, 6, 6, 4), torch.randn(3, 3, 4, 5)
    layer, out = convjit.Conv(w), torch.empty(2, 4, 4, 5)
    result = torch.compile(lambda x: convjit.conv2d(x * 2, w, out=out) - layer(x), backend="aot_eager", fullgraph=True)(
        x
    )
    assert_close(result, layer(x))
    assert_close(out, 2 * layer(x))


def test_export_and_trace_take_other_sizes():
    model, x = network(), image(2, 4, 9, 8).detach()
    sizes = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    exported = torch.export.export(model, (x,), dynamic_shapes=(sizes,)).module()
    other = image(3, 4, 12, 15)
    for copy in exported, torch.jit.trace(model, x), torch.fx.symbolic_trace(model):
        assert_close(with_gradients(copy, other), with_gradients(model, other))


@pytest.mark.parametrize("name", sorted(CALLS.keys() - {"unfused"}))  # whose last step is PyTorch's own
@pytest.mark.parametrize("shape", [(2, 4, 5, 6), (1, 4, 2, 2), (0, 4, 5, 6)], ids=str)
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_meta_tensors_get_the_real_shape_and_strides(name, shape, memory_format):
    function, shapes = CALLS[name]
    tensors = image(*shape, memory_format=memory_format), *map(leaf, shapes)
    real, meta = function(*tensors), function(*(tensor.detach().to("meta") for tensor in tensors))
    assert (meta.device.type, meta.shape, meta.stride(), meta.dtype) == ("meta", real.shape, real.stride(), real.dtype)
