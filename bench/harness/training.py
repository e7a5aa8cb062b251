"""Races of forward plus backward passes, on any device. Ours are checked against PyTorch's gradients."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import partial

import numpy as np
import torch
from torch import nn

import convjit.torch
from bench.harness.race import Clock, Contender, Expected, Outcome, duel
from bench.harness.workloads import Workload, random, standard, to_first, to_oihw
from bench.peers import pytorch
from tests.peers.resnet import ResNet18
from tests.peers.tensors import saved_bytes

ROWS = standard("dense", "border", "depthwise")

Gradients = Callable[[], Sequence[torch.Tensor]]


class _Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


def style_network() -> nn.Module:
    """The usual network for fast style transfer: down twice, five residual blocks, and up twice."""

    def convolve(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> list[nn.Module]:
        return [nn.ReflectionPad2d(kernel // 2), nn.Conv2d(inputs, outputs, kernel, stride, bias=False)]

    def stage(inputs: int, outputs: int, *window: int) -> list[nn.Module]:
        return [*convolve(inputs, outputs, *window), nn.InstanceNorm2d(outputs, affine=True), nn.ReLU()]

    return nn.Sequential(
        *(*stage(3, 32, 9), *stage(32, 64, 3, 2), *stage(64, 128, 3, 2)),
        *(_Residual(*stage(128, 128), *stage(128, 128)[:-1]) for _ in range(5)),
        *(nn.Upsample(scale_factor=2), *stage(128, 64), nn.Upsample(scale_factor=2), *stage(64, 32)),
        *convolve(32, 3, 9),
    )


MODELS = {"resnet18": ResNet18, "style": style_network}


def race_layer(row: Workload, device: str, clock: Clock) -> Outcome:
    """The gradients of x and w."""
    (x, w), dy = row.data(), random(row.shapes[2], seed=2)

    def gradients(convolve: Callable, channels_last: bool) -> Gradients:
        arrays = to_first(x), to_oihw(w), to_first(dy)
        *inputs, upstream = (pytorch.tensor(array, channels_last, device=device) for array in arrays)
        inputs = [tensor.requires_grad_() for tensor in inputs]
        return lambda: torch.autograd.grad(convolve(*inputs), inputs, upstream)

    ours = gradients(partial(convjit.conv2d, layout="channels_first", **row.options), True)
    peers = {name: gradients(pytorch.convolution(row), last) for name, last in pytorch.layouts(row).items()}
    return _duel(f"{device} backward", ours, peers, clock, tolerance=1e-3)


def race_step(name: str, device: str, clock: Clock, batch: int) -> Outcome:
    """A step of gradient descent, in which we convert the model's convolutions and PyTorch does the rest."""
    model, images = _model_and_images(name, batch)

    def step(convert: Callable, channels_last: bool) -> Gradients:
        memory_format = torch.channels_last if channels_last else torch.contiguous_format
        twin = convert(deepcopy(model).to(device, memory_format=memory_format))
        x, parameters = images.to(device, memory_format=memory_format), list(twin.parameters())
        optimizer = torch.optim.SGD(parameters, lr=0)  # all the work, but every step gives the same gradients

        def run() -> Sequence[torch.Tensor]:
            optimizer.zero_grad()
            twin(x).square().mean().backward()
            optimizer.step()
            return parameters[0].grad, parameters[-1].grad

        return run

    peers = {"torch": step(lambda twin: twin, False), "torch-nhwc": step(lambda twin: twin, True)}
    # Rounding moves a few activations across the corner of a ReLU, which changes the first layer's gradient.
    return _duel(f"{device} step", step(convjit.torch.convert, True), peers, clock, tolerance=2e-2)


def saved_megabytes(name: str, batch: int) -> tuple[float, float]:
    """What we and PyTorch keep for the backward pass, parameters included."""
    model, images = _model_and_images(name, batch)
    return saved_bytes(convjit.torch.convert(model), images) / 2**20, saved_bytes(model, images) / 2**20


def _model_and_images(name: str, batch: int) -> tuple[nn.Module, torch.Tensor]:
    torch.manual_seed(0)
    return MODELS[name](), torch.randn(batch, 3, 224, 224)


def _duel(contest: str, ours: Gradients, peers: Mapping[str, Gradients], clock: Clock, tolerance: float) -> Outcome:
    reference = peers["torch"]()
    norms = [gradient.norm() for gradient in reference]

    def read(gradients: Sequence[torch.Tensor]) -> np.ndarray:
        """End to end, and scaled so that each counts alike."""
        return torch.cat([(part / norm).ravel() for part, norm in zip(gradients, norms, strict=True)]).cpu().numpy()

    rivals = {name: Contender(run, read) for name, run in peers.items()}
    return duel(
        contest, Contender(ours, read), rivals, Expected(..., read(reference)), tolerance=tolerance, clock=clock
    )
