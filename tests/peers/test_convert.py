"""`convert` changes what runs, and nothing else."""

import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import convjit.torch as cj
from tests.peers.tensors import leaf, run_layer


def convert_and_compare(model, *shape):
    """The converted model, once it has been seen to agree with the original, which must not change."""
    model = model.double()
    text, x = repr(model), leaf(*shape)
    converted = cj.convert(model)
    assert repr(model) == text
    assert list(converted.state_dict()) == list(model.state_dict())
    assert list(map(id, converted.parameters())) == list(map(id, model.parameters()))
    assert_close(run_layer(converted, x), run_layer(model, x))
    return converted


def test_nested_layers_are_converted_and_state_is_shared():
    inner = nn.Sequential(nn.Conv2d(4, 4, 4, padding="same", padding_mode="circular"), nn.BatchNorm2d(4))
    model = nn.Sequential(nn.Conv2d(3, 4, 3), inner, nn.ConvTranspose2d(4, 2, 3, 2, 1, 1)).eval()
    converted = convert_and_compare(model, 2, 3, 7, 8)
    assert [type(converted.get_submodule(name)) for name in ("0", "1.0", "2")] == [
        cj.Conv2d,
        cj.Conv2d,
        cj.ConvTranspose2d,
    ]
    assert converted[1][1].running_mean is inner[1].running_mean
    assert not any(module.training for module in converted.modules())
    assert repr(pickle.loads(pickle.dumps(converted))) == repr(cj.convert(converted)) == repr(converted)


def test_a_single_layer_is_a_model():
    assert type(convert_and_compare(nn.Conv3d(2, 2, 2), 1, 2, 3, 3, 3)) is cj.Conv3d


@pytest.mark.parametrize(
    ("pad", "layer"),
    [
        (nn.ReflectionPad2d((1, 2, 3, 0)), nn.Conv2d(2, 3, 3, stride=2)),
        (nn.ReplicationPad2d(2), nn.Conv2d(2, 3, 3, padding="valid")),
        (nn.CircularPad1d((2, 1)), nn.Conv1d(2, 3, 3, padding_mode="reflect")),
        (nn.ConstantPad3d((1, 0, 0, 1, 2, 1), -1.5), nn.Conv3d(2, 3, 3)),
        (nn.ConstantPad1d((2, 0), 0), nn.Conv1d(2, 3, 3, padding=1)),
        (nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(2, 3, 3, padding=(1, 2))),
    ],
    ids=str,
)
def test_a_padding_layer_is_folded(pad, layer):
    converted = convert_and_compare(nn.Sequential(pad, layer), 2, 2, *(5, 6, 7)[: len(layer.kernel_size)])
    assert type(converted[0]) is nn.Identity


def hooked(module):
    module.register_forward_pre_hook(lambda _module, inputs: inputs[0] + 1)
    return module


class Shifted(nn.ReflectionPad2d):
    def forward(self, x):
        return super().forward(x) + 1


@pytest.mark.parametrize(
    ("pad", "layer"),
    [
        (nn.ReflectionPad2d(1), nn.Conv2d(2, 3, 3, padding=1)),
        (nn.ReflectionPad2d(1), nn.Conv2d(2, 3, 3, padding=1, padding_mode="reflect")),
        (nn.ZeroPad2d(1), nn.Conv2d(2, 3, 3, padding="same")),
        (nn.ZeroPad2d((-1, 1, 0, 0)), nn.Conv2d(2, 3, 3, padding=1)),
        (nn.ZeroPad1d(1), nn.Conv2d(2, 3, 3)),
        (nn.ZeroPad2d(1), nn.ConvTranspose2d(2, 3, 3)),
        (Shifted(1), nn.Conv2d(2, 3, 3)),
        (hooked(nn.ZeroPad2d(1)), nn.Conv2d(2, 3, 3)),
        (nn.ZeroPad2d(1), hooked(nn.Conv2d(2, 3, 3))),
    ],
    ids=str,
)
def test_a_padding_layer_stays_if_folding_would_change_anything(pad, layer):
    converted = convert_and_compare(nn.Sequential(pad, layer), 2, 2, 5, 6)
    assert type(converted[0]) is type(pad)
    assert type(converted[1]).__module__ == "convjit.torch.layers"


def test_shared_modules_stay_shared_and_right():
    pad, twice = nn.ReflectionPad2d(1), nn.Conv2d(2, 2, 3)
    converted = convert_and_compare(nn.Sequential(pad, twice, twice, pad, nn.Conv2d(2, 2, 3)), 1, 2, 7, 7)
    assert converted[1] is converted[2]
    assert [type(converted[number]) for number in (0, 3)] == [nn.ReflectionPad2d, nn.Identity]


def test_a_sequential_with_its_own_forward_is_not_folded():
    class Reversed(nn.Sequential):
        def forward(self, x):
            return self[0](self[1](x))

    convert_and_compare(Reversed(nn.ReflectionPad2d(1), nn.Conv2d(2, 2, 3)), 1, 2, 6, 6)


def test_what_cannot_be_reproduced_is_left_alone():
    class Standardised(nn.Conv2d):
        def forward(self, x):
            return self._conv_forward(x, self.weight - self.weight.mean(), self.bias)

    patched, labelled = nn.Conv2d(2, 2, 1), nn.Conv2d(2, 2, 1)
    patched.forward, labelled.activation = torch.sin, "relu"
    patched.requires_grad_(False)
    model = nn.Sequential(
        nn.ZeroPad2d(1), Standardised(2, 2, 3), patched, labelled, torch.jit.script(nn.Conv2d(2, 2, 1))
    )
    converted, x = cj.convert(model), torch.randn(1, 2, 4, 4)
    assert list(map(type, converted)) == list(map(type, model))
    assert list(map(id, converted.parameters())) == list(map(id, model.parameters()))
    assert_close(converted(x), model(x), rtol=0, atol=0)
    for layer in nn.Conv1d(2, 2, 1, dtype=torch.complex64), nn.LazyConv2d(2, 3):
        assert type(cj.convert(layer)) is type(layer)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("normalise", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_normalised_weights_are_still_trained(normalise):
    convert_and_compare(nn.Sequential(nn.ReflectionPad1d(1), normalise(nn.Conv1d(2, 3, 3))), 1, 2, 6)


def test_a_changed_padding_is_read_as_pytorch_reads_it():
    layer = nn.Conv2d(2, 2, 3, padding=1, padding_mode="reflect")
    layer.padding = (2, 2)  # which PyTorch ignores unless the mode is zeros
    convert_and_compare(layer, 1, 2, 5, 5)


def test_only_modules_are_converted():
    with pytest.raises(TypeError, match=r"torch\.nn\.Module, not OrderedDict"):
        cj.convert(nn.Conv1d(1, 1, 1).state_dict())
