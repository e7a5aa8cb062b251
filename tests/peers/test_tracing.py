"""Whatever traces or transforms a call gets the right program, or an error."""

import numpy as np
import pytest
import torch
from torch import func, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import convjit
import convjit.torch as cj
from convjit import ndimage, signal

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")

# The reference back end compiles nothing, and what is tested here is the same for all.
FIRST = {"layout": "channels_first", "backend": "numpy"}
CONSTANT = {"padding": 1, "padding_mode": "constant", "padding_value": 2}
FILTER = {"axes": (2, 3), "backend": "numpy"}
SNAPSHOT = convjit.Conv(np.arange(36.0).reshape(2, 2, 3, 3), [1, 2], padding=1, **FIRST)


def into_out(x, w):
    out = x.new_ones(x.shape[0], 4, *x.shape[2:]) + w.sum()
    view = out.detach()[:, ::2]
    assert convjit.conv2d(x, w, padding=1, residual=view, out=view, **FIRST) is view
    return out


CALLS = {
    "conv": lambda x, w: convjit.conv2d(x, w, w[:, 0, 0, 0], residual=x, activation="tanh", **CONSTANT, **FIRST),
    "unfused": lambda x, w: convjit.conv2d(x[0], w, activation="gelu", stride=2, padding="SAME", **FIRST),
    "transpose": lambda x, w: convjit.conv_transpose2d(x, w, padding=1, padding_mode="reflect", **FIRST),
    "grad_weight": lambda x, w: convjit.conv_grad_weight(x, x * w[0, 0, 0, 0], (2, 2, 3, 3), **CONSTANT, **FIRST),
    "Conv": lambda x, w: SNAPSHOT(x * w.sum()),
    "max_pool": lambda x, w: convjit.max_pool2d(x * w.sum(), 2, **CONSTANT, **FIRST),
    "min_pool": lambda x, w: convjit.min_pool2d(x, 2, stride=1, **FIRST) * w.sum(),
    "avg_pool": lambda x, w: convjit.avg_pool2d(x * w.sum(), 2, **CONSTANT, **FIRST),
    "pad": lambda x, w: convjit.pad(x * w.sum(), [(1, 2), (0, 3)], padding_mode="symmetric", **FIRST),
    "filter": lambda x, w: convjit.filter2d(x, w[0, 0], flip=True, **CONSTANT, **FILTER),
    "separable": lambda x, w: convjit.separable_filter(x, [w[0, 0, 0], w[1, 1, 1, :2]], **CONSTANT, **FILTER),
    "ndimage": lambda x, w: ndimage.maximum_filter(ndimage.uniform_filter(x * w.sum(), 2, axes=(2, 3)), 2, axes=3),
    "lists": lambda x, w: convjit.separable_filter(x * w.sum(), [[1, 2, 1], np.array([0.5, -1])], **FILTER),
}
SIZED = {
    "output_size": lambda x, w: convjit.conv_transpose2d(
        x[:, :, ::2, ::2], w, stride=2, padding=1, output_size=x.size()[2:], **FIRST
    ),
    "x_shape": lambda x, w: convjit.conv_grad_input(x[:, :, ::2, ::2], w, x.shape, stride=2, padding=1, **FIRST),
    "window": lambda x, w: convjit.avg_pool2d(x, (x.shape[2], x.size(3) // 2), **FIRST) * w.sum(),
    "lengths": lambda x, w: convjit.separable_filter(x, [x[0, 0, 0], w[0, 0, 0]], **FILTER),
}
UP = cj.ConvTranspose2d(2, 2, 3, 2, 1, backend="numpy").requires_grad_(False)


class Wrapped(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, w):
        return self.function(x, w)


def compiled(function, *example):
    torch.compiler.reset()
    function = torch.compile(function, backend="aot_eager")
    function(*example)
    return function


TRACERS = {
    "functionalize": lambda function, *_: func.functionalize(function),
    "make_fx": lambda function, *example: make_fx(function)(*example),
    "make_fx, fake": lambda function, *example: make_fx(function, tracing_mode="fake")(*example),
    "make_fx, pre_dispatch": lambda function, *example: make_fx(function, pre_dispatch=True)(*example),
    "make_fx of functionalize": lambda function, *example: make_fx(func.functionalize(function))(*example),
    "jit.trace": lambda function, *example: torch.jit.trace(function, example),
    "export": lambda function, *example: torch.export.export(Wrapped(function), example).module(),
    "compile": compiled,
}


def operands(*size):
    return torch.randn(2, 2, *size or (5, 6), dtype=torch.float64), torch.randn(2, 2, 3, 3, dtype=torch.float64)


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_trace_follows_its_inputs(tracer):
    def everything(x, w):
        return tuple(function(x, w) for function in (*CALLS.values(), *SIZED.values(), into_out))

    others = operands()
    expected = everything(*others)
    assert_close(tuple(TRACERS[tracer](everything, *operands())(*others)), expected)


@pytest.mark.parametrize("tracer", sorted(TRACERS.keys() - {"make_fx, fake"}))
@pytest.mark.parametrize("trains", [False, True])
def test_a_call_that_has_run_before_is_still_traced(tracer, trains):
    layer = cj.Conv2d(2, 2, 3, backend="numpy", dtype=torch.float64).requires_grad_(False)

    def function(x, w):
        return layer(x), convjit.conv2d(x, w, **FIRST)

    example, others = ([tensor.requires_grad_(trains) for tensor in operands()] for _ in range(2))
    expected = function(*others)
    assert_close(tuple(TRACERS[tracer](function, *example)(*others)), expected)


@pytest.mark.parametrize("name", [*SIZED, "out", "layer"])
def test_jit_trace_follows_sizes(name):
    function = {**SIZED, "out": into_out, "layer": lambda x, _: UP(x[:, :, ::2, ::2], x.size())}[name]
    traced, others = torch.jit.trace(function, operands(5, 6)), operands(8, 9)
    assert_close(traced(*others), function(*others))


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_tensor_as_an_option_is_followed_or_refused(tracer):
    def function(x, w):
        return convjit.pad(x, 1, padding_mode="constant", padding_value=w[:, 0, 0, 0], **FIRST)

    others = operands()
    if tracer.startswith(("make_fx", "export")):
        with pytest.raises(RuntimeError, match=r"(?i)data.dependent|tracing tensor"):
            TRACERS[tracer](function, *operands())
    else:
        assert_close(TRACERS[tracer](function, *operands())(*others), function(*others))


@pytest.mark.parametrize("tracer", ["functionalize", "make_fx", "jit.trace", "export"])
@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x, w: convjit.Conv(w * 2, **FIRST)(x), "w cannot be read.*traced"),
        (lambda x, w: convjit.conv1d([*x[0, 0, 0]], w[0, 0, 0]), "x cannot be read.*traced"),
        (lambda x, w: ndimage.gaussian_filter(x, w.abs().max()), "argument cannot be read.*traced"),
        (lambda x, w: convjit.conv2d(x, w, out=np.empty((2, 2, 3, 4)), **FIRST), "out must be a tensor"),
        (lambda x, w: convjit.conv2d(x, w, out=x.new_empty(2, 2, 3, 5), **FIRST), "out has shape"),
    ],
    ids=["snapshot", "list of tensors", "sigma", "NumPy out", "wrong out"],
)
def test_what_a_trace_would_miss_is_refused(tracer, function, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        TRACERS[tracer](function, *operands())(*operands())


def test_jit_trace_is_refused_where_sizes_decide_the_program():
    for function in lambda x: signal.convolve(x, x), lambda x: signal.upfirdn([1, 2], x):
        with pytest.raises(TypeError, match="traced"):
            torch.jit.trace(function, torch.ones(5))


def test_a_compiled_function_may_work_on_numpy_arrays():
    def function(x, w):
        return convjit.filter2d(convjit.conv2d(x * 2, w, **FIRST), [[1, 2]], **FILTER) + 1

    traced, others = compiled(function, *map(np.asarray, operands())), [*map(np.asarray, operands())]
    assert_close(traced(*others), function(*others))


def test_symbolic_trace_takes_the_functions():
    for name in "transpose", "max_pool", "filter":
        example = operands()
        assert_close(torch.fx.symbolic_trace(CALLS[name])(*example), CALLS[name](*example))
    with pytest.raises(TypeError, match="option that depends on the input"):
        torch.fx.symbolic_trace(SIZED["x_shape"])


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("mapped", [(0, None), (None, 0), (3, 1)], ids=str)
def test_vmap_is_a_loop(name, mapped):
    def loss(x, w):
        return CALLS[name](x, w).sin().sum()

    samples = [operands() for _ in range(3)]
    samples = [
        [sample[n] if axis is not None else samples[0][n] for n, axis in enumerate(mapped)] for sample in samples
    ]
    stacks = [
        each[0] if axis is None else torch.stack(each, axis) for axis, *each in zip(mapped, *samples, strict=True)
    ]
    assert_close(func.vmap(CALLS[name], mapped)(*stacks), torch.stack([CALLS[name](*sample) for sample in samples]))
    gradients = zip(*(torch.autograd.functional.vjp(loss, (*sample,))[1] for sample in samples), strict=True)
    assert_close(func.vmap(func.grad(loss, (0, 1)), mapped)(*stacks), tuple(map(torch.stack, gradients)))


@pytest.mark.parametrize("name", CALLS)
def test_transforms_nest(name):
    (x, w), (dx, dw) = operands(), operands()

    def loss(t):
        return CALLS[name](x + t[0] * dx, w + t[1] * dw).sin().sum()

    t = torch.zeros(2, dtype=torch.float64)
    expected = torch.autograd.functional.hessian(loss, t)
    for outer in func.jacfwd, func.jacrev:
        for inner in func.jacfwd, func.jacrev:
            assert_close(outer(inner(loss))(t), expected)
    gradient = torch.autograd.functional.jacobian(loss, t)
    assert_close(func.functionalize(func.grad(loss))(t), gradient)
    assert_close(make_fx(func.grad(loss))(t + 1)(t), gradient)


def test_an_ensemble_of_converted_models_gives_pytorchs_per_sample_gradients():
    model = nn.Sequential(nn.ReflectionPad2d(1), nn.Conv2d(2, 4, 3), nn.Tanh(), nn.ConvTranspose2d(4, 2, 2, 2)).double()
    weights = {name: torch.stack([value, value * 2]).detach() for name, value in model.named_parameters()}
    x = operands()[0]

    def gradients(model):
        gradient = func.grad(lambda weights, x: func.functional_call(model, weights, x).square().sum())
        return func.vmap(func.vmap(gradient, (None, 0)), (0, None))(weights, x)

    assert_close(gradients(cj.convert(model)), gradients(model))


def test_a_transform_can_be_compiled():
    def function(x, w):
        return func.jvp(CALLS["conv"], (x, w), (x, w))[1], func.vmap(func.grad(lambda x: CALLS["unfused"](x, w).sum()))(
            x[:, None]
        )

    torch.compiler.reset()
    example = operands()
    assert_close(torch.compile(function, backend="aot_eager", fullgraph=True)(*example), function(*example))


def test_flops_are_counted_as_pytorchs_are():
    def count(function):
        with FlopCounterMode(display=False) as counter:
            function(*(tensor.requires_grad_() for tensor in operands())).sum().backward()
        return counter.get_total_flops()

    for name in "conv2d", "conv_transpose2d":
        ours, theirs = getattr(convjit, name), getattr(functional, name)
        assert count(lambda x, w: ours(x, w, stride=2, **FIRST)) == count(lambda x, w: theirs(x, w, stride=2))  # noqa: B023
