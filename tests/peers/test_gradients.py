"""Tensors get right gradients through every public function."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.nn import functional
from torch.testing import assert_close

import convjit
from tests.cases import ACTIVATIONS, OPERATIONS, for_cases
from tests.peers.tensors import MINIATURE, as_function, leaf, saved_bytes, with_gradients
from tests.targets import REFERENCE

FIRST = {"layout": "channels_first"}


@pytest.mark.parametrize("operation", OPERATIONS)
def test_first_and_second_derivatives_match_finite_differences(operation, effort):
    @for_cases(REFERENCE, operation, 60 * effort, MINIATURE)
    def check(case):
        function, tensors = as_function(case, backend="numpy")

        def finite(*operands):  # a pool's window may hold no cell
            return function(*operands).nan_to_num(0, 0, 0)

        assert gradcheck(finite, tensors, fast_mode=True, check_forward_ad=True)
        assert gradgradcheck(finite, tensors, fast_mode=True)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_the_cpu_gives_the_references_gradients(operation, effort):
    @for_cases(REFERENCE, operation, 12 * effort, MINIATURE)
    def check(case):
        (function, tensors), (reference, _) = as_function(case, backend="cpu"), as_function(case, backend="numpy")
        assert_close(with_gradients(function, *tensors), with_gradients(reference, *tensors), equal_nan=True)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_fused_activation_has_pytorchs_gradient(activation):
    def ours(x, w, bias, residual):
        return convjit.conv2d(x, w, bias, padding=1, residual=residual, activation=activation.upper(), **FIRST)

    def theirs(x, w, bias, residual):
        return getattr(functional, activation)(functional.conv2d(x, w, bias, padding=1) + residual)

    operands = leaf(2, 3, 6, 5), leaf(4, 3, 3, 3), leaf(4), leaf(2, 4, 6, 5)
    assert_close(with_gradients(ours, *operands), with_gradients(theirs, *operands))


@pytest.mark.parametrize("slopes", [[0.2], [0], [-0.5], [0.1, -1, 2, 0]], ids=str)
def test_any_slope_has_pytorchs_gradient_and_so_do_learned_ones(slopes):
    def ours(x, w, slopes=slopes):
        return convjit.conv2d(x, w, activation=("prelu", slopes), **FIRST)

    def theirs(x, w, slopes):
        return functional.prelu(functional.conv2d(x, w), slopes)

    operands = leaf(2, 3, 6, 5), leaf(4, 3, 3, 3), torch.tensor(slopes, dtype=torch.float64, requires_grad=True)
    expected = with_gradients(theirs, *operands)
    assert_close(with_gradients(ours, *operands[:2]), expected[:3])
    assert_close(with_gradients(ours, *operands), expected)
    assert_close(
        with_gradients(lambda slopes: ours(*(t.detach() for t in operands[:2]), slopes), operands[2]), expected[::3]
    )


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(
    "options",
    [
        {"stride": 3},
        {"stride": 2, "padding": 1},
        {"stride": 1, "padding": 1, "dilation": 2},
        {"stride": 2, "ceil_mode": True},
    ],
    ids=str,
)
def test_ties_in_a_max_pool_go_where_pytorch_sends_them(rank, options):
    x = torch.randint(3, (2, 3, *(6, 7, 8)[-rank:])).double().log().requires_grad_()  # -inf, 0 and log 2
    ours, theirs = getattr(convjit, f"max_pool{rank}d"), getattr(functional, f"max_pool{rank}d")
    assert_close(
        with_gradients(lambda x: ours(x, 3, **options, **FIRST), x),
        with_gradients(lambda x: theirs(x, 3, **options), x),
    )


def test_a_nan_takes_its_windows_gradient_and_an_infinite_gradient_does_not_spread():
    x = torch.tensor([1, torch.nan, 5, 3], requires_grad=True)
    convjit.max_pool1d(x, 2).backward(torch.tensor([1, torch.inf]))
    assert x.grad.tolist() == [0, 1, torch.inf, 0]


@pytest.mark.parametrize("counts_padding", [False, True])
@pytest.mark.parametrize("ceil_mode", [False, True])
def test_an_average_has_pytorchs_gradient(counts_padding, ceil_mode):
    options, x = {"stride": 2, "padding": 1, "ceil_mode": ceil_mode}, leaf(2, 3, 8, 7)
    mode = "zeros" if counts_padding else None
    assert_close(
        with_gradients(lambda x: convjit.avg_pool2d(x, 3, padding_mode=mode, **options, **FIRST), x),
        with_gradients(lambda x: functional.avg_pool2d(x, 3, count_include_pad=counts_padding, **options), x),
    )


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, w, b: convjit.conv3d(x, w, b, padding="SAME", padding_mode="wrap"), [(3, 4, 3), (2, 3, 2), ()]),
        (lambda x, w, b: convjit.conv_transpose3d(x, w, b, stride=2), [(2, 2, 3), (2, 3, 2), (1,)]),
        (lambda x, w, b: convjit.conv2d(x, w, b, stride=[1, 2, 1, 1]), [(2, 5, 4, 2), (2, 2, 2, 3), (3,)]),
        (lambda x: convjit.pad(x, [[0, 0], [1, 2], [3, 0], [0, 0]], padding_mode="EDGE"), [(1, 2, 3, 2)]),
        (lambda x: convjit.avg_pool2d(x, np.array([1, 2, 2, 1]), padding="same"), [(1, 3, 3, 2)]),
        (lambda x, k: convjit.filter2d(x, k, axes=(3, 0), flip=True), [(3, 2, 2, 4, 2), (2, 3)]),
        (lambda x, k: convjit.separable_filter(x, [[1, 2, 1], k[:, None]]), [(4, 5, 2), (2,)]),
        (lambda x: convjit.filter2d(x, [[0, 1], [2, 0]], dtype=np.float64), [(4, 5)]),
        (lambda w: convjit.conv1d(np.arange(5, dtype=np.uint8)[::-1], w), [(3,)]),
        (lambda x, r: convjit.Conv(np.eye(2), 1, padding="SAME", activation="tanh")(x, r), [(3, 3), (3, 3)]),
    ],
)
def test_other_spellings_and_kinds_of_operand(function, shapes):
    assert gradcheck(function, [*map(leaf, shapes)], fast_mode=True)


@pytest.mark.parametrize("real", [None, 0, 1])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, **options: convjit.conv1d(x, w, w[0, 0], residual=x, padding=1, **options),
        lambda x, w, **options: convjit.conv_transpose1d(x, w, w[0, 0], stride=2, **options),
        lambda x, w, **options: convjit.conv_grad_weight(x, w[None, :, 0], (4, 2, 2), padding=1, **options),
        lambda x, w, **options: convjit.separable_filter(x, [w[0, 0], w[:, 1, 1]], axes=(2, 1), **options),
        lambda x, w, **options: convjit.avg_pool1d(convjit.pad(x * w.sum(), [1], **options), 2, backend="numpy"),
    ],
    ids=["conv", "transpose", "grad_weight", "separable", "pad and average"],
)
def test_complex_operands_have_gradients(function, real):
    types = [torch.float64 if slot == real else torch.complex128 for slot in range(2)]
    operands = leaf(1, 4, 2, dtype=types[0]), leaf(3, 2, 2, dtype=types[1])
    function = partial(function, padding_mode="constant", padding_value=2, backend="numpy")
    assert gradcheck(function, operands, fast_mode=True, check_forward_ad=True)
    assert gradgradcheck(function, operands, fast_mode=True)


def test_each_operand_gets_a_gradient_of_its_own_type():
    x, w, bias = torch.randint(256, (5, 5, 2), dtype=torch.uint8), leaf(3, 3, 2, 4, dtype=torch.float32), leaf(4)
    _, w_grad, bias_grad = with_gradients(lambda w, bias: convjit.conv2d(x, w, bias), w, bias)
    _, *expected = with_gradients(lambda w, bias: convjit.conv2d(x.double(), w.double(), bias), w, bias)
    assert_close([w_grad, bias_grad], expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: convjit.conv2d(x, w, w[0, 0, 0]),
        lambda x, w: convjit.max_pool2d(x, 2) + w.sum(),
        lambda x, w: convjit.filter2d(x, w[..., 0, 0], axes=(1, 2)),
    ],
)
def test_an_empty_batch_has_zero_gradients(function):
    x, w = leaf(0, 4, 4, 2), leaf(3, 3, 2, 2)
    _, x_grad, w_grad = with_gradients(function, x, w)
    assert x_grad.shape == x.shape
    assert_close(w_grad, torch.zeros_like(w))


def test_gradients_lie_in_memory_as_their_operands_do():
    x, w = (leaf(*shape).to(memory_format=torch.channels_last) for shape in ((2, 4, 6, 6), (5, 4, 3, 3)))
    y = convjit.conv2d(x, w, padding=1, padding_mode="reflect", **FIRST)
    x_grad, w_grad = torch.autograd.grad(y.sum(), (x, w))
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert (x_grad.stride(), w_grad.stride()) == (x.stride(), w.stride())


def test_only_what_the_backward_pass_reads_is_saved():
    x, w = leaf(2, 8, 8, 4), leaf(3, 3, 4, 4)

    def convolve(x, w, activation=None):
        return convjit.conv2d(x, w, padding="SAME", padding_mode="reflect", activation=activation)

    assert saved_bytes(convolve, x, w) == x.nbytes + w.nbytes
    assert saved_bytes(convolve, x, w.detach()) == w.nbytes
    assert saved_bytes(convolve, x.detach(), w) == x.nbytes
    assert saved_bytes(lambda: convolve(convolve(x, w, "relu"), w)) == 2 * x.nbytes + w.nbytes
    assert saved_bytes(convjit.pad, x, 2) == saved_bytes(convjit.avg_pool2d, x, 2) == 0


@pytest.mark.parametrize("function", [lambda x: convjit.conv1d(x, [1, -1]), lambda x: convjit.max_pool1d(x, 2)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_result_may_be_changed_in_place(function, dtype):
    x = leaf(8, dtype=dtype)
    assert_close(with_gradients(lambda x: function(x).relu_(), x), with_gradients(lambda x: function(x).relu(), x))


def test_gradients_have_the_same_bits_at_any_thread_count():
    def layer(x, w, bias):
        y = convjit.conv2d(x, w, bias, padding="SAME", padding_mode="reflect", activation="relu")
        return convjit.avg_pool2d(convjit.max_pool2d(y, 3, stride=2), 3, stride=1)

    operands = [leaf(shape, dtype=torch.float32) for shape in ((2, 64, 64, 8), (3, 3, 8, 40), (40,))]
    threads, expected = torch.get_num_threads(), with_gradients(layer, *operands)
    torch.set_num_threads(threads + 1)
    try:
        assert_close(with_gradients(layer, *operands), expected, rtol=0, atol=0)
    finally:
        torch.set_num_threads(threads)


def test_a_gradient_that_cannot_be_given_is_an_error():
    x, w = leaf(5), leaf(3)
    with pytest.raises(ValueError, match="out cannot be used"):
        convjit.conv1d(x, w, out=torch.empty(3, dtype=x.dtype))
    with pytest.raises(ValueError, match="out cannot be used"):
        convjit.conv1d(x.detach(), w.detach(), out=leaf(3))
    with pytest.raises(TypeError, match="no gradient with nan_policy='omit'"):
        convjit.filter1d(x, [1, 2], nan_policy="omit")
    with pytest.raises(TypeError, match="no gradient with a footprint"):
        convjit.ndimage.maximum_filter(x, footprint=[1, 0, 1]).sum().backward()
    with pytest.raises(TypeError, match="uint8 cannot have a gradient"):
        convjit.filter1d(x, w, dtype="uint8")
    with pytest.raises(TypeError, match="padding_value cannot be given a gradient"):
        convjit.pad(x, [1], padding_mode="constant", padding_value=leaf(()))
    with forward_ad.dual_level(), pytest.raises(TypeError, match="padding_value cannot be given a gradient"):
        convjit.pad(x, [1], padding_mode="constant", padding_value=forward_ad.make_dual(x[0].detach(), x[0].detach()))


def test_out_works_without_gradients_and_autograd_notices_the_write():
    x, w = leaf(5), leaf(3)
    saved = leaf(3).exp()
    with torch.no_grad():
        assert convjit.conv1d(x, w, out=saved) is saved
    assert_close(saved, convjit.conv1d(x, w))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()


@pytest.mark.parametrize(
    "options",
    [
        {"stride": 0},
        {"stride": 1.5},
        {"padding": "SAEM"},
        {"padding": (1, 2, 3, 4)},
        {"padding_mode": "mirror"},
        {"padding_value": 1},
        {"groups": 3},
        {"activation": "swish"},
        {"strides": 2},
        {"backend": "tpu"},
        {"output_size": (99, 99)},
        {"output_size": (5.0, 5)},
        {"output_size": (True, 10**30)},
        {"layout": "NCHW"},
    ],
    ids=str,
)
def test_bad_input_gets_the_same_error_as_without_gradients(options):
    x, w = leaf(1, 5, 5, 2), leaf(3, 3, 2, 2)
    with pytest.raises((ValueError, TypeError)) as plain:
        convjit.conv_transpose2d(x.detach(), w.detach(), **options)
    with pytest.raises(plain.type) as recorded:
        convjit.conv_transpose2d(x, w, **options)
    as_lists = str.maketrans("()", "[]")
    assert str(recorded.value).translate(as_lists) == str(plain.value).translate(as_lists)
