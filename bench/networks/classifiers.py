"""Image classifiers."""

import math
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from bench.networks.blocks import Residual


class SameConv(nn.Conv2d):
    """TensorFlow's SAME padding, worked out at each call."""

    def forward(self, x: Tensor) -> Tensor:
        sides = []
        for size, kernel, stride in zip(x.shape[2:], self.kernel_size, self.stride, strict=True):
            total = max((math.ceil(size / stride) - 1) * stride + kernel - size, 0)
            sides = [total // 2, total - total // 2, *sides]
        return functional.conv2d(functional.pad(x, sides), self.weight, self.bias, self.stride, groups=self.groups)


def _normed(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1, same: bool = False) -> nn.Module:
    make = SameConv if same and stride > 1 else partial(nn.Conv2d, padding=kernel // 2)
    return nn.Sequential(make(inputs, outputs, kernel, stride, groups=groups, bias=False), nn.BatchNorm2d(outputs))


def _stem() -> list[nn.Module]:
    return [_normed(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]


def _head(channels: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(channels, 1000)]


def resnet50() -> nn.Module:
    layers, inputs, relu = _stem(), 64, partial(nn.ReLU, inplace=True)
    for width, depth in (64, 3), (128, 4), (256, 6), (512, 3):
        for block in range(depth):
            stride, outputs = 2 if block == 0 and width > 64 else 1, 4 * width
            body = _normed(inputs, width, 1), relu(), _normed(width, width, 3, stride), relu()
            shortcut = _normed(inputs, outputs, 1, stride) if block == 0 else None
            layers += [Residual(*body, _normed(width, outputs, 1), shortcut=shortcut), relu()]
            inputs = outputs
    return nn.Sequential(*layers, *_head(inputs))


class SqueezeExcite(nn.Module):
    def __init__(self, channels: int, squeezed: int) -> None:
        super().__init__()
        self.reduce, self.expand = nn.Conv2d(channels, squeezed, 1), nn.Conv2d(squeezed, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.expand(functional.silu(self.reduce(x.mean((2, 3), keepdim=True)))).sigmoid()


def _inverted(stages: list[tuple[int, ...]], activation: type[nn.Module], gated: bool, same: bool) -> nn.Module:
    """A stage is (expansion, channels, blocks, stride, kernel)."""
    activate = partial(activation, inplace=True)
    layers, inputs = [_normed(3, 32, 3, 2, same=same), activate()], 32
    for expansion, outputs, depth, first_stride, kernel in stages:
        for stride in [first_stride] + [1] * (depth - 1):
            wide = inputs * expansion
            body = [_normed(inputs, wide, 1), activate()] if expansion > 1 else []
            body += [_normed(wide, wide, kernel, stride, wide, same), activate()]
            body += [SqueezeExcite(wide, inputs // 4)] if gated else []
            body += [_normed(wide, outputs, 1)]
            layers.append((Residual if (stride, inputs) == (1, outputs) else nn.Sequential)(*body))
            inputs = outputs
    return nn.Sequential(*layers, _normed(inputs, 1280, 1), activate(), *_head(1280))


def mobilenet_v2() -> nn.Module:
    stages = [(16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    return _inverted([(6 if n else 1, *stage, 3) for n, stage in enumerate(stages)], nn.ReLU6, gated=False, same=True)


def efficientnet_b0() -> nn.Module:
    stages = [(16, 1, 1, 3), (24, 2, 2, 3), (40, 2, 2, 5), (80, 3, 2, 3), (112, 3, 1, 5), (192, 4, 2, 5)]
    stages += [(320, 1, 1, 3)]
    return _inverted([(6 if n else 1, *stage) for n, stage in enumerate(stages)], nn.SiLU, gated=True, same=False)


class ChannelNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class ConvNextBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.spatial = nn.Conv2d(channels, channels, 7, padding=3, groups=channels)
        wide = 4 * channels
        self.mix = nn.Sequential(
            nn.LayerNorm(channels, 1e-6), nn.Linear(channels, wide), nn.GELU(), nn.Linear(wide, channels)
        )
        self.scale = nn.Parameter(torch.rand(channels))

    def forward(self, x: Tensor) -> Tensor:
        return x + (self.scale * self.mix(self.spatial(x).permute(0, 2, 3, 1))).permute(0, 3, 1, 2)


def convnext_tiny() -> nn.Module:
    layers = [nn.Conv2d(3, 96, 4, 4), ChannelNorm(96, 1e-6)]
    for width, depth in (96, 3), (192, 3), (384, 9), (768, 3):
        layers += [ChannelNorm(width // 2, 1e-6), nn.Conv2d(width // 2, width, 2, 2)] if width > 96 else []
        layers += [ConvNextBlock(width) for _ in range(depth)]
    pool, *head = _head(768)
    return nn.Sequential(*layers, pool, ChannelNorm(768, 1e-6), *head)


def _preactivated(inputs: int, outputs: int, kernel: int) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
    return [nn.BatchNorm2d(inputs), nn.ReLU(inplace=True), convolution]


class DenseBlock(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        features = [x]
        for layer in self:
            features.append(layer(torch.cat(features, 1)))
        return torch.cat(features, 1)


def densenet121() -> nn.Module:
    layers, channels = _stem(), 64
    for depth in 6, 12, 24, 16:
        if depth > 6:
            layers += [*_preactivated(channels, channels // 2, 1), nn.AvgPool2d(2)]
            channels //= 2
        widths, channels = range(channels, channels + 32 * depth, 32), channels + 32 * depth
        layers.append(DenseBlock(nn.Sequential(*_preactivated(n, 128, 1), *_preactivated(128, 32, 3)) for n in widths))
    return nn.Sequential(*layers, nn.BatchNorm2d(channels), nn.ReLU(inplace=True), *_head(channels))
