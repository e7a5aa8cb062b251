"""Ten convolutional networks in plain `torch.nn`, spelled as their authors spell them, with random weights."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from bench.networks import audio, classifiers, generators


class Network(NamedTuple):
    make: Callable[[], nn.Module]
    shape: tuple[int, ...]  # of one input, without the batch

    def model(self) -> nn.Module:
        """In evaluation mode, with the statistics of a real batch, so that values keep their scale at any depth."""
        torch.manual_seed(0)
        model = self.make()
        for module in model.modules():
            if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d):
                module.momentum = None
                nn.init.uniform_(module.weight, 0.3, 0.7)
                nn.init.normal_(module.bias, 0.2, 0.2)
        with torch.no_grad():
            model(self.input(2))
        return model.eval()

    def input(self, batch: int) -> Tensor:
        return torch.randn(batch, *self.shape, generator=torch.Generator().manual_seed(batch))


NETWORKS = {
    "resnet50": Network(classifiers.resnet50, (3, 224, 224)),
    "mobilenet_v2": Network(classifiers.mobilenet_v2, (3, 224, 224)),
    "efficientnet_b0": Network(classifiers.efficientnet_b0, (3, 224, 224)),
    "cyclegan": Network(generators.cyclegan, (3, 128, 128)),
    "unet": Network(generators.unet, (3, 128, 128)),
    "hifigan": Network(audio.HifiGan, (80, 32)),
    "convnext_tiny": Network(classifiers.convnext_tiny, (3, 224, 224)),
    "densenet121": Network(classifiers.densenet121, (3, 224, 224)),
    "unet3d": Network(generators.unet3d, (1, 32, 48, 48)),
    "seanet": Network(audio.seanet, (1, 24000)),
}
