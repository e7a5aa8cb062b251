"""Tensors and JAX arrays go in, and the same kind comes out."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import convjit
from tests.cases import FLOATS, INTEGERS
from tests.checks import assert_same

CALLS = {
    "conv": lambda x, w: convjit.conv2d(x, w, padding="SAME", padding_mode="reflect"),
    "Conv": lambda x, w: convjit.Conv(w, stride=2)(x),
    "max_pool": lambda x, _: convjit.max_pool2d(x, 2),
    "pad": lambda x, _: convjit.pad(x, 1, padding_mode="wrap"),
    "separable_filter": lambda x, w: convjit.separable_filter(x, [w[0, 0, 0], w[:, 1, 1, 1]], axes=(1, 2)),
}


def operands(dtype):
    random = np.random.default_rng(0)
    return [random.integers(0, 5, shape).astype(dtype) for shape in ((2, 6, 7, 3), (3, 3, 3, 4))]


def to_tensor(array):
    return torch.tensor(array.astype(np.float64)).to(getattr(torch, array.dtype.name))


def from_tensor(tensor):
    assert type(tensor) is torch.Tensor
    return tensor.double().numpy().astype(str(tensor.dtype).removeprefix("torch."))


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
@pytest.mark.parametrize("name", CALLS)
def test_tensors_of_every_type(name, dtype):
    arrays = operands(dtype)
    assert_same(from_tensor(CALLS[name](*map(to_tensor, arrays))), CALLS[name](*arrays))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "uint8"])
@pytest.mark.parametrize("name", CALLS)
def test_jax_arrays(name, dtype):
    arrays = operands(dtype)
    result = CALLS[name](*map(jnp.asarray, arrays))
    assert isinstance(result, jax.Array)
    assert_same(np.asarray(result), CALLS[name](*arrays))


def test_the_result_is_of_the_kind_of_x():
    x, w = operands("float32")
    kinds = {np.ndarray: np.asarray, torch.Tensor: torch.tensor, jax.Array: jnp.asarray}
    for kind, make in kinds.items():
        for other in (*kinds.values(), np.ndarray.tolist):
            result = convjit.conv2d(make(x), other(w))
            assert isinstance(result, kind)
            assert_same(np.asarray(result), convjit.conv2d(x, w))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, 1:, ::2],
        lambda x: x.transpose(1, 2),
        lambda x: x[:1, :, :1].expand(3, -1, 5, -1),
        lambda x: torch.complex(x, x).conj().imag,
        lambda x: torch.nn.Parameter(x, requires_grad=False),
    ],
    ids=["crop", "transposed", "expanded", "lazily negated", "parameter"],
)
def test_views_of_tensors(view):
    x, w = map(torch.tensor, operands("float32"))
    assert torch.equal(convjit.conv2d(view(x), w), convjit.conv2d(torch.tensor(view(x).tolist()), w))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_out_may_be_a_view_of_a_tensor_or_the_residual(dtype):
    x, w = map(to_tensor, operands(dtype))
    expected = convjit.conv2d(x, w)
    whole = torch.ones(2, 4, 5, 8, dtype=x.dtype)
    out = whole[..., ::2]
    assert convjit.conv2d(x, w, residual=out, out=out) is out
    torch.testing.assert_close(whole, torch.stack([expected + 1, torch.ones_like(expected)], -1).flatten(3))
    with pytest.raises(ValueError, match="out overlaps x"):
        convjit.conv2d(x, w[..., :3], padding="SAME", out=x)


@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda x: x.to(torch.uint64), "uint64"),
        (lambda x: x.to(torch.float8_e4m3fn), "(?i)float8"),
        (lambda x: x.to_sparse(), "(?i)sparse"),
    ],
)
def test_unsupported_tensors_are_refused(make, cause, needs_gradient):
    with pytest.raises(TypeError, match=cause):
        convjit.conv1d(make(torch.ones(5)), torch.ones(3, requires_grad=needs_gradient))


def test_jax_cannot_trace_or_be_written_to():
    x = jnp.ones(5)
    with pytest.raises(TypeError, match="out must be"):
        convjit.conv1d(x, [1], out=jnp.ones(5))
    with pytest.raises(TypeError, match=r"x is traced by JAX.*pure_callback"):
        jax.grad(lambda x: convjit.conv1d(x, [1, 1]).sum())(x)


def test_jax_does_not_narrow_an_exact_result():
    assert convjit.conv1d(jnp.array([1, 2]), jnp.array([2, 2])).tolist() == [6]
    with pytest.raises(TypeError, match="jax_enable_x64"):
        convjit.conv1d(jnp.array([2**30] * 3), jnp.array([2, 2]))


@pytest.mark.parametrize("dtype", ["float64", "int64"])
def test_jax_gives_the_type_asked_for_or_an_error(dtype):
    with pytest.raises(TypeError, match="jax_enable_x64"):
        convjit.filter1d(jnp.ones(3), [1], dtype=dtype)
    with pytest.raises(TypeError, match="jax_enable_x64"):
        convjit.filter1d(jnp.array([2**24 + 1]), [1.0])
    with jax.enable_x64():
        assert convjit.filter1d(jnp.ones(3, "float32"), [1], dtype=dtype).dtype == dtype
