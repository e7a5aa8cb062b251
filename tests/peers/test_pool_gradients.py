"""A max or min pool's derivatives choose the cells that PyTorch's do, on every back end."""

from functools import partial

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import convjit
from tests.cases import for_cases
from tests.peers.tensors import MINIATURE, as_function
from tests.targets import REFERENCE, TARGETS

VALUES = torch.tensor([-torch.inf, 0, 0, 1, 1, 2, 2, 2, torch.inf, torch.nan])


def tied(*shape, dtype=torch.float32, channels_last=False):
    x = VALUES[torch.randint(len(VALUES), shape)].to(dtype)
    return (x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x).requires_grad_()


def derivatives(function, x):
    """The result, the gradient, and the gradient's own, which is a tangent. Whole numbers make all sums exact."""
    result, generator = function(x), torch.Generator().manual_seed(1)
    upstream, tangent = (torch.randint(-9, 9, each.shape, generator=generator).to(x.dtype) for each in (result, x))
    (gradient,) = torch.autograd.grad(result, x, upstream.requires_grad_(), create_graph=True)
    return result, gradient, *torch.autograd.grad(gradient, upstream, tangent)


def compare(x, window, backend="cpu", **options):
    rank, ours = x.ndim - 2, {"layout": "channels_first", "backend": backend, **options}
    theirs = partial(getattr(functional, f"max_pool{rank}d"), kernel_size=window, **options)
    for name, sign in ("max", 1), ("min", -1):
        pool = partial(getattr(convjit, f"{name}_pool{rank}d"), window=window, **ours)
        expected = derivatives(lambda x, sign=sign: sign * theirs(sign * x.contiguous()), x)
        assert_close(derivatives(pool, x), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("shape", "window", "options"),
    [
        ((2, 70, 41, 37), 3, {"stride": 2, "padding": 1}),
        ((3, 5, 90, 301), 2, {}),
        ((1, 17, 9, 20, 45), 3, {"stride": (1, 2, 4), "padding": 1, "dilation": (2, 1, 1), "ceil_mode": True}),
        ((1, 1, 150, 170), (9, 12), {"stride": (1, 2), "padding": 4}),
        ((2, 3, 5000), 7, {"stride": 3, "dilation": 2}),
    ],
    ids=str,
)
def test_ties_and_nan_across_many_boxes(shape, window, options, channels_last):
    compare(tied(*shape, channels_last=channels_last), window, **options)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_every_float_type(dtype):
    compare(tied(2, 19, 8, 9, dtype=dtype, channels_last=True), 3, stride=2, padding=1)


@pytest.mark.parametrize("target", [t for t in TARGETS if t.kernel is None and t.backend != "cpu"], ids=str)
def test_every_back_end(target):
    with target.active():
        compare(tied(1, 3, 3, 5, 4), (2, 3, 2), target.backend, stride=(1, 2, 3), padding=1, dilation=(2, 1, 1))


@pytest.mark.parametrize("operation", ["max_pool", "min_pool"])
def test_the_cpu_chooses_as_the_reference_does_under_any_padding(operation, effort):
    @for_cases(REFERENCE, operation, 25 * effort, MINIATURE)
    def check(case):
        (function, (x,)), (reference, _) = as_function(case, backend="cpu"), as_function(case, backend="numpy")
        x = tied(*x.shape, dtype=x.dtype)
        assert_close(derivatives(function, x), derivatives(reference, x), equal_nan=True)


def test_mapped_gradients():
    x = tied(4, 2, 3, 6, 7).detach().nan_to_num(5, 9, -9)

    def slopes(pool):
        return torch.vmap(torch.func.grad(lambda x: pool(x, 3, stride=2).square().sum()))(x)

    def jacobian(pool):
        return torch.func.jacrev(lambda x: pool(x, 2))(x[0])

    for transform in slopes, jacobian:
        assert_close(transform(partial(convjit.max_pool2d, layout="channels_first")), transform(functional.max_pool2d))


@pytest.mark.parametrize("mode", [None, "reflect"])
@pytest.mark.parametrize("pool", [convjit.max_pool1d, convjit.avg_pool1d])
def test_a_window_that_holds_only_cropped_cells_gives_them_nothing(pool, mode):
    x = torch.ones(2, requires_grad=True)
    pool(x, 2, stride=7, padding=(1, -3), padding_mode=mode, ceil_mode=True).backward(torch.ones(1))
    assert x.grad.tolist() == [0, 0]
