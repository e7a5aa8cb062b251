"""Whole networks on a real photograph: pretrained ResNet-18, and a small denoiser in training."""

import copy

import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from skimage import data
from torch import nn
from torch.nn import functional

import convjit
import convjit.torch as cj
from tests.checks import BOUNDS
from tests.peers.imagenet import CATS, cat
from tests.peers.resnet import ResNet18
from tests.peers.tensors import error, saved_bytes


@pytest.fixture(scope="module")
def resnet():
    model = ResNet18()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return model.eval()


@pytest.fixture(scope="module")
def photograph():
    return cat(224, slice(75, 375))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@torch.no_grad()
def test_every_convolution_of_resnet_agrees_with_pytorch(resnet, photograph, memory_format):
    model, seen = copy.deepcopy(resnet), []
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            layer.register_forward_pre_hook(lambda layer, inputs: seen.append((layer, inputs[0])))
    model(photograph)
    assert len(seen) == 20
    for layer, activations in seen:
        x = activations.contiguous(memory_format=memory_format)
        options = {"stride": layer.stride, "padding": layer.padding}
        exact = functional.conv2d(x.double(), layer.weight.double(), **options)
        options |= {"layout": "channels_first", "backend": "cpu"}
        for result in convjit.conv2d(x, layer.weight, **options), convjit.Conv(layer.weight, **options)(x):
            assert error(result, exact) < BOUNDS["high"], layer


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(
    ("dtype", "logits_bound", "gradient_bound"),
    # In float32, rounding switches the odd ReLU or maximum, which moves PyTorch's own gradients by 6e-3.
    [(torch.float64, BOUNDS["float64"], 10 * BOUNDS["float64"]), (torch.float32, BOUNDS["high"], 2e-2)],
    ids=["float64", "float32"],
)
def test_converted_resnet_gives_the_same_logits_and_gradients(
    resnet, photograph, memory_format, dtype, logits_bound, gradient_bound
):
    def run(model, x):
        logits = model(x.requires_grad_())
        loss = functional.cross_entropy(logits, torch.tensor([0]))
        return logits, torch.autograd.grad(loss, (x, *model.parameters()))

    converted = cj.convert(copy.deepcopy(resnet).to(dtype, memory_format=memory_format))
    assert sum(type(layer) is cj.Conv2d for layer in converted.modules()) == 20
    logits, gradients = run(converted, photograph.to(dtype, memory_format=memory_format, copy=True))
    exact_logits, exact_gradients = run(copy.deepcopy(resnet).double(), photograph.double())
    assert logits.argmax() in CATS
    assert error(logits, exact_logits) < logits_bound
    assert max(map(error, gradients, exact_gradients)) < gradient_bound


def denoiser():
    def stage(inputs, outputs):
        return nn.ReflectionPad2d(1), nn.Conv2d(inputs, outputs, 3)

    return nn.Sequential(*stage(1, 16), nn.ReLU(), *stage(16, 16), nn.ReLU(), *stage(16, 1))


def train(model, steps=60):
    """The loss at each step of learning to remove noise from patches of a photograph."""
    patches = (torch.from_numpy(data.camera()) / 255).unfold(0, 32, 32).unfold(1, 32, 32).reshape(-1, 1, 32, 32)
    optimiser, random, losses = torch.optim.SGD(model.parameters(), 0.05, 0.9), torch.Generator().manual_seed(0), []
    for _ in range(steps):
        clean = patches[torch.randint(len(patches), (8,), generator=random)]
        loss = functional.mse_loss(model(clean + 0.1 * torch.randn(clean.shape, generator=random)), clean)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses


def test_a_denoiser_follows_the_loss_curve_of_its_twin():
    twin, reflected = denoiser(), {"padding": "same", "padding_mode": "reflect"}
    fused = nn.Sequential(
        cj.Conv2d(1, 16, 3, activation="relu", **reflected),
        cj.Conv2d(16, 16, 3, activation="relu", **reflected),
        cj.Conv2d(16, 1, 3, **reflected),
    )
    fused.load_state_dict(dict(zip(fused.state_dict(), twin.state_dict().values(), strict=True)))
    converted = cj.convert(copy.deepcopy(twin))
    expected = train(twin)
    assert expected[-1] < expected[0] / 20
    assert train(fused) == pytest.approx(expected, rel=1e-3)
    assert train(converted) == pytest.approx(expected, rel=1e-3)


def test_a_converted_denoiser_saves_no_padded_copy():
    twin, x = denoiser(), torch.randn(4, 1, 32, 32)
    weights = twin[4].weight.nbytes + twin[7].weight.nbytes
    assert saved_bytes(cj.convert(twin), x) == (1 + 16 + 16) * x.nbytes + weights < saved_bytes(twin, x) / 2
