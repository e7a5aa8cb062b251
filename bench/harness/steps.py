"""Races of whole steps of gradient descent, on any device, in which we convert the model and PyTorch does the rest."""

import timeit
from collections.abc import Callable, Sequence
from copy import deepcopy

import torch
from torch import nn

import convjit.torch
from bench.harness.race import Clock, Outcome
from bench.harness.training import Gradients, duel_gradients
from bench.networks import Network
from bench.networks.blocks import Residual
from tests.peers.resnet import ResNet18
from tests.peers.tensors import saved_bytes

# A heap grows for several steps before it fits them, and its new pages would cost more than the two sides differ.
HEAP_BYTES = 3 << 30


def style_network() -> nn.Module:
    """The usual network for fast style transfer: down twice, five residual blocks, and up twice."""

    def convolve(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> list[nn.Module]:
        return [nn.ReflectionPad2d(kernel // 2), nn.Conv2d(inputs, outputs, kernel, stride, bias=False)]

    def stage(inputs: int, outputs: int, *window: int) -> list[nn.Module]:
        return [*convolve(inputs, outputs, *window), nn.InstanceNorm2d(outputs, affine=True), nn.ReLU()]

    return nn.Sequential(
        *(*stage(3, 32, 9), *stage(32, 64, 3, 2), *stage(64, 128, 3, 2)),
        *(Residual(*stage(128, 128), *stage(128, 128)[:-1]) for _ in range(5)),
        *(nn.Upsample(scale_factor=2), *stage(128, 64), nn.Upsample(scale_factor=2), *stage(64, 32)),
        *convolve(32, 3, 9),
    )


MODELS = {"resnet18": Network(ResNet18, (3, 224, 224)), "style": Network(style_network, (3, 224, 224))}


def race_step(network: Network, device: str, clock: Clock, batch: int) -> Outcome:
    """Each side has its best memory format."""
    model, inputs = network.model().train(), network.input(batch)
    formats = {"torch": torch.contiguous_format}
    if inputs.ndim > 3:
        formats["torch-nhwc"] = torch.channels_last if inputs.ndim == 4 else torch.channels_last_3d
    torch.ones(HEAP_BYTES, dtype=torch.uint8)  # `keep_freed_memory` keeps its pages

    def step(convert: Callable, memory_format: torch.memory_format, samples: int = batch) -> Gradients:
        twin = convert(deepcopy(model).to(device, memory_format=memory_format))
        x, parameters = inputs[:samples].to(device, memory_format=memory_format), list(twin.parameters())
        optimizer = torch.optim.SGD(parameters, lr=0)  # all the work, but every step gives the same gradients

        def run() -> Sequence[torch.Tensor]:
            torch.default_generator.manual_seed(0)  # for dropout
            optimizer.zero_grad()
            twin(x).square().mean().backward()
            optimizer.step()
            return next(each.grad for each in parameters if each.ndim > 1), parameters[-1].grad

        return run

    def seconds(memory_format: torch.memory_format) -> float:
        return min(timeit.repeat(step(convjit.torch.convert, memory_format, 2), number=1, repeat=2))

    best = min(formats.values(), key=seconds) if device == "cpu" and len(formats) > 1 else [*formats.values()][-1]
    peers = {name: step(lambda twin: twin, memory_format) for name, memory_format in formats.items()}
    # Rounding moves a few activations across the corner of a ReLU, which changes the first layer's gradient.
    return duel_gradients(f"{device} step", step(convjit.torch.convert, best), peers, clock, tolerance=2e-2)


def saved_megabytes(network: Network, batch: int) -> tuple[float, float]:
    """What we and PyTorch keep for the backward pass, parameters included."""
    model, x = network.model().train(), network.input(batch)
    return saved_bytes(convjit.torch.convert(model), x) / 2**20, saved_bytes(model, x) / 2**20
