"""The layers against their `torch.nn` twins."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.autograd.functional import jacobian
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import convjit
import convjit.torch as cj
from tests.peers.tensors import leaf, run_layer, with_gradients

FORWARD = [
    {},
    {"stride": 2, "padding": 1, "bias": False},
    {"padding": "same", "dilation": 2, "groups": 2},
    {"padding": "valid", "groups": 2},
    *({"padding": 2, "stride": 2, "padding_mode": mode} for mode in ("reflect", "replicate", "circular")),
    {"padding": "same", "padding_mode": "reflect"},
]
TRANSPOSED = [
    {},
    {"stride": 2, "padding": 1, "output_padding": 1},
    {"stride": 3, "output_padding": 2, "groups": 2, "bias": False},
    {"dilation": 3, "padding": 2, "output_padding": 2},
    {"stride": 2, "padding": 4},
]
TWINS = [
    pytest.param(f"{stem}{rank}d", rank, options, id=f"{stem}{rank}d{options}")
    for stem, choices in (("Conv", FORWARD), ("ConvTranspose", TRANSPOSED))
    for rank in (1, 2, 3)
    for options in choices
]


def twins(name, *arguments, **options):
    ours, theirs = getattr(cj, name)(*arguments, **options), getattr(nn, name)(*arguments, **options)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


@pytest.mark.parametrize(("name", "rank", "options"), TWINS)
def test_a_layer_matches_its_twin(name, rank, options):
    ours, theirs = twins(name, 4, 6, (2, 3, 4)[-rank:], dtype=torch.float64, **options)
    assert isinstance(ours, type(theirs))
    assert repr(ours) == repr(theirs)
    for batch in (2,), ():
        x = leaf(*batch, 4, *(5, 6, 7)[-rank:])
        assert_close(run_layer(ours, x), run_layer(theirs, x))


@pytest.mark.parametrize("name", ["Conv2d", "ConvTranspose2d"])
def test_positional_arguments_and_initial_values_are_pytorchs(name):
    arguments = (4, 6, 3, 2, 1, 2, 2, False) if name == "Conv2d" else (4, 6, 3, 2, 1, 1, 2, True, 3)
    layers = []
    for module in cj, nn:
        torch.manual_seed(3)
        layers.append(getattr(module, name)(*arguments))
    assert repr(layers[0]) == repr(layers[1])
    assert_close(layers[0].state_dict(), layers[1].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("size", [(10, 11), [9, 12], torch.Size([2, 99, 10, 12])], ids=str)
def test_output_size_overrides_output_padding(size):
    ours, theirs = twins("ConvTranspose2d", 3, 2, 3, stride=2, padding=1, output_padding=1, dtype=torch.float64)
    x = leaf(2, 3, 5, 6)
    assert_close(run_layer(ours, x, size), run_layer(theirs, x, size))


@pytest.mark.parametrize(
    ("padding", "options"),
    [
        ("SAME", {"stride": 2}),
        ([(0, 2), (3, 1)], {"padding_mode": "symmetric"}),
        (("causal", 1), {"padding_mode": ("replicate", "circular"), "activation": "relu6"}),
        (1, {"padding_mode": "constant", "padding_value": [1, 2, 3], "activation": "gelu"}),
    ],
    ids=str,
)
def test_what_pytorch_lacks(padding, options):
    layer, x = cj.Conv2d(3, 4, 3, padding=padding, dtype=torch.float64, **options), leaf(2, 3, 6, 7)
    sides = convjit.resolve_padding((6, 7), 3, padding=padding, stride=layer.stride)
    fill = {name: value for name, value in options.items() if name.startswith("padding")}
    activation = getattr(functional, options.get("activation", ""), nn.Identity())

    def padded_first(x, weight, bias):
        padded = convjit.pad(x, sides, layout="NCHW", **fill)
        return activation(functional.conv2d(padded, weight, bias, layer.stride))

    assert_close(run_layer(layer, x), with_gradients(padded_first, x, *layer.parameters()))


def test_a_prelu_layer_learns_its_slopes():
    layer, x = cj.Conv1d(3, 4, 3, activation="PReLU", dtype=torch.float64), leaf(3, 9)

    def theirs(x, weight, bias, slopes):
        return functional.prelu(functional.conv1d(x[None], weight, bias), slopes)[0]

    assert layer.slopes.tolist() == [0.25] * 4
    assert_close(run_layer(layer, x), with_gradients(theirs, x, *layer.parameters()))


def test_a_residual_is_added_before_the_activation():
    layer, x = cj.Conv1d(3, 3, 3, padding=(2, 0), activation="relu", dtype=torch.float64), leaf(2, 3, 9)
    expected = functional.conv1d(functional.pad(x, (2, 0)), layer.weight, layer.bias).add(x).relu()
    assert_close(layer(x, residual=x), expected)


@pytest.mark.parametrize(
    ("options", "size"), [({"padding": "same"}, 10), ({"padding": "valid", "output_padding": 1}, 12)], ids=str
)
def test_a_transpose_is_the_adjoint_of_the_layer_with_its_options(options, size):
    shared = {"stride": 2, "bias": False, "padding_mode": "reflect", "dtype": torch.float64}
    forward, transpose = (
        cj.Conv1d(2, 3, 3, padding=options["padding"], **shared),
        cj.ConvTranspose1d(3, 2, 3, **shared, **options),
    )
    transpose.weight = forward.weight
    x, y = leaf(2, size), leaf(3, 5)
    assert_close((forward(x) * y).sum(), (x * transpose(y)).sum())


@pytest.mark.parametrize("name", ["Conv2d", "ConvTranspose2d"])
@pytest.mark.parametrize("channels", [1, 4])
@pytest.mark.parametrize("kernel", [1, 3])
@pytest.mark.parametrize("w_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("x_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_the_result_has_pytorchs_memory_format(name, channels, kernel, w_format, x_format):
    ours, theirs = (layer.to(memory_format=w_format) for layer in twins(name, channels, 6, kernel))
    x = torch.randn(2, channels, 5, 7).to(memory_format=x_format)
    assert_close(ours(x), theirs(x), check_stride=True)


@pytest.mark.parametrize(
    ("name", "view"),
    [
        ("Conv1d", lambda: torch.randn(2, 7, 4).transpose(1, 2)),
        ("Conv2d", lambda: torch.randn(6, 7, 4).permute(2, 0, 1)),
        ("Conv2d", lambda: torch.randn(2, 6, 7, 4).permute(0, 3, 1, 2)[..., 1:, :-1]),
        ("Conv2d", lambda: torch.randn(2, 6, 7, 4).transpose(1, 3)),
        ("Conv2d", lambda: torch.randn(2, 1, 6, 7).expand(-1, 4, -1, -1)),
        ("Conv3d", lambda: torch.randn(2, 5, 6, 7, 4).movedim(4, 1)),
    ],
)
def test_a_views_result_has_pytorchs_strides(name, view):
    (ours, theirs), x = twins(name, 4, 6, 3), view()
    assert_close(ours(x), theirs(x), check_stride=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["Conv2d", "ConvTranspose2d"])
def test_autocast(name, dtype):
    layer, x = getattr(cj, name)(4, 6, 3, padding=1), leaf(2, 4, 6, 6, dtype=torch.float32)
    exact = run_layer(layer, x)
    with torch.autocast("cpu", dtype):
        result, *gradients = run_layer(layer, x)
        assert layer.double()(x.double()).dtype == torch.float64
        assert convjit.conv1d(x.detach().flatten(), [1, 2]).dtype == dtype
    assert [tensor.dtype for tensor in (result, *gradients)] == [dtype, *[torch.float32] * 3]
    for rounded, expected in zip((result, *gradients), exact, strict=True):
        assert (rounded - expected).norm() < 2 * torch.finfo(dtype).eps * expected.norm()


def test_copies_and_pickles_work_on_their_own():
    layer = cj.Conv2d(3, 4, 3, padding=[(0, 1), 2], padding_mode="constant", padding_value=2, activation="tanh")
    x, file = torch.randn(1, 3, 5, 5), io.BytesIO()
    torch.save(layer, file)
    file.seek(0)
    copies = copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), torch.load(file, weights_only=False)
    expected = layer(x)
    nn.init.zeros_(layer.weight)
    for other in copies:
        assert repr(other) == repr(layer)
        assert_close(other(x), expected, rtol=0, atol=0)


def test_changes_to_weights_and_options_take_effect():
    layers, x = twins("Conv2d", 3, 4, 3, padding=1), torch.randn(1, 3, 8, 8)
    for layer in layers:
        layer(x)
        layer.weight.data.mul_(2)
        layer.stride, layer.padding_mode = (2, 1), "circular"
    assert_close(layers[0](x), layers[1](x))


def test_pytorchs_own_tools_work():
    layer = nn.utils.parametrizations.weight_norm(cj.Conv2d(3, 4, 3, activation="relu", dtype=torch.float64))
    x = leaf(2, 3, 5, 5)
    expected = with_gradients(layer, x)
    assert_close(with_gradients(lambda x: checkpoint(layer, x, use_reentrant=False), x), expected)
    assert_close(jacobian(layer, x, vectorize=True), jacobian(layer, x))
    with torch.inference_mode():
        assert_close(layer(x), expected[0])
    assert cj.Conv2d(3, 4, 3, device="meta")(x.to("meta")).shape == expected[0].shape


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("Conv2d", {"kernel_size": 0}, ValueError, "kernel_size must be at least 1"),
        ("Conv2d", {"kernel_size": (3, 3, 3)}, ValueError, "kernel_size"),
        ("Conv2d", {"in_channels": 2.0}, TypeError, "in_channels takes whole numbers"),
        ("Conv2d", {"groups": 3}, ValueError, "divisible by groups"),
        ("Conv2d", {"padding": (1, 2, 3, 4)}, ValueError, "ambiguous"),
        ("Conv2d", {"padding_mode": "mirror"}, ValueError, "'reflect' here"),
        ("Conv2d", {"padding_value": 1}, ValueError, "needs padding_mode='constant'"),
        ("Conv2d", {"activation": nn.ReLU()}, TypeError, "activation must be one of"),
        ("Conv2d", {"activations": "relu"}, TypeError, "Did you mean 'activation'"),
        ("Conv2d", {"backend": "tpu"}, ValueError, "backend='tpu'"),
        ("Conv1d", {"padding": "causal", "padding_mode": "reflect"}, ValueError, "future"),
        ("ConvTranspose2d", {"stride": 2, "output_padding": 2}, ValueError, "output_padding=2"),
        ("ConvTranspose2d", {"stride": 2, "output_padding": -1}, ValueError, "output_padding must be at least 0"),
        ("ConvTranspose2d", {"stride": 2, "output_padding": 1, "padding": "same"}, ValueError, "output_size"),
    ],
)
def test_bad_arguments_are_refused_when_the_layer_is_made(name, options, error, message):
    with pytest.raises(error, match=message):
        getattr(cj, name)(**{"in_channels": 2, "out_channels": 4, "kernel_size": 3} | options)


def test_bad_input_is_explained():
    layer = cj.Conv2d(3, 4, 3)
    with pytest.raises(ValueError, match="has 5 channels"):
        layer(torch.zeros(1, 5, 8, 8))
    with pytest.raises(TypeError, match="must be a tensor, not ndarray"):
        layer(torch.zeros(1, 3, 8, 8).numpy())
    with pytest.raises(TypeError, match="uint64"):
        layer(torch.zeros(1, 3, 8, 8, dtype=torch.uint64))
