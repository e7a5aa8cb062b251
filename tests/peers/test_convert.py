"""`convert` changes what runs, and nothing else."""

import pickle
import re
from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrize
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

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


class Depthwise(nn.Conv2d):
    def __init__(self, channels):
        super().__init__(channels, channels, 3, groups=channels)


class Same(nn.Conv2d):
    def forward(self, x):
        missing = [max(-size % self.stride[0] + 3 - self.stride[0], 0) for size in x.shape[:1:-1]]
        x = functional.pad(x, [side for total in missing for side in (total // 2, total - total // 2)])
        return functional.conv2d(x, self.weight, self.bias, self.stride, (0, 0), groups=self.groups)


class Standardised(nn.Conv2d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x, weight - weight.mean(), bias)


class Cropped(nn.ConvTranspose2d):
    def forward(self, x, margin=1):
        wide = torch.conv_transpose2d(input=x, weight=self.weight, stride=[2], padding=1, output_padding=(1, 0))
        return super().forward(x)[..., margin:, :].mean() + wide


def normalised(layer):
    return nn.utils.parametrizations.weight_norm(layer)


SUBCLASSED = {
    "constructor only": lambda: Depthwise(2),
    "own padding": lambda: Same(2, 3, 3, stride=2),
    "own weights": lambda: Standardised(2, 3, 2, padding="same", padding_mode="reflect"),
    "two transposes": lambda: Cropped(2, 3, 3, stride=2, output_padding=1),
    "weight_norm": lambda: normalised(nn.Conv2d(2, 3, 3)),
    "weight_norm of a subclass": lambda: normalised(Same(2, 3, 3, stride=2)),
    "weight_norm by a hook": lambda: nn.utils.weight_norm(nn.ConvTranspose2d(2, 3, 3)),
    "spectral_norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Conv2d(2, 3, 3)).eval(),
}


@pytest.mark.filterwarnings("error::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("name", SUBCLASSED)
def test_a_subclass_is_converted_and_keeps_its_meaning(name):
    layer = SUBCLASSED[name]()
    converted = convert_and_compare(nn.Sequential(nn.ReflectionPad2d(1), layer), 2, 2, 5, 6)
    assert isinstance(converted[1], cj.Conv2d | cj.ConvTranspose2d)
    assert isinstance(converted[1], parametrize.type_before_parametrizations(layer))
    x = leaf(1, 2, 6, 7)
    with FlopCounterMode(display=False) as counter:
        expected = converted(x)
    assert [*counter.get_flop_counts()["Global"]] == [torch.ops.convjit.kernel]
    torch.compiler.reset()
    copies = [cj.convert(converted), torch.compile(converted, backend="aot_eager", fullgraph=True)]
    if "norm" not in name:
        copies += [pickle.loads(pickle.dumps(converted)), torch.export.export(converted, (x,)).module()]
    for copy in copies:
        assert_close(copy(x), expected)


def test_a_spectral_norm_takes_one_step_at_each_call_and_none_when_it_is_converted():
    model = nn.utils.parametrizations.spectral_norm(nn.Conv1d(8, 8, 3))
    nn.init.normal_(model.parametrizations.weight.original)
    converted, x = cj.convert(deepcopy(model)), torch.randn(1, 8, 5)
    for _ in range(2):
        assert_close(converted.state_dict(), model.state_dict(), rtol=0, atol=0)
        assert_close(converted(x), model(x))


def test_a_parametrisation_can_be_removed_from_either_model():
    model, x = normalised(nn.Conv1d(2, 3, 3)), torch.randn(1, 2, 5)
    converted, expected = cj.convert(model), model(x)
    assert type(parametrize.remove_parametrizations(converted, "weight")) is cj.Conv1d
    assert_close([converted(x), model(x)], [expected] * 2)


def test_one_warning_names_all_that_is_left():
    patched, labelled = nn.Conv2d(2, 2, 1), nn.Conv2d(2, 2, 1)
    patched.forward, labelled.activation = torch.sin, "relu"
    scripted = torch.jit.script(nn.Conv2d(2, 2, 1))
    model = nn.ModuleDict(
        {
            "chain": nn.Sequential(nn.ZeroPad2d(1), patched, labelled, scripted),
            "complex": nn.Conv1d(2, 2, 1, dtype=torch.complex64),
            "lazy": nn.LazyConv2d(2, 3),
            "ours": cj.Conv2d(2, 2, 1),
        }
    )
    with pytest.warns(UserWarning, match="convert left") as caught:
        converted = cj.convert(model)
    (message,) = (str(warning.message) for warning in caught)
    assert re.findall(r"[:;] ([\w.]+) \(", message) == ["chain.1", "chain.2", "chain.3", "complex", "lazy"]
    assert all(cause in message for cause in ("forward", "activation", "TorchScript", "complex64", "run the model"))
    assert list(map(type, converted.modules())) == list(map(type, model.modules()))
    assert list(map(id, converted.parameters())) == list(map(id, model.parameters()))
    x = torch.randn(1, 2, 4, 4)
    assert_close(converted.chain(x), model.chain(x), rtol=0, atol=0)


def test_scripting_is_refused_by_name():
    with pytest.raises(NotImplementedError, match=r"torch\.jit\.script does not take"):
        torch.jit.script(cj.convert(nn.Sequential(nn.Conv1d(1, 1, 1))))


def test_a_changed_padding_is_read_as_pytorch_reads_it():
    layer = nn.Conv2d(2, 2, 3, padding=1, padding_mode="reflect")
    layer.padding = (2, 2)  # which PyTorch ignores unless the mode is zeros
    convert_and_compare(layer, 1, 2, 5, 5)


def test_only_modules_are_converted():
    with pytest.raises(TypeError, match=r"torch\.nn\.Module, not OrderedDict"):
        cj.convert(nn.Conv1d(1, 1, 1).state_dict())
