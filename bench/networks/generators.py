"""Networks from images to images, and from volumes to volumes."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn

from bench.networks.blocks import Residual


def cyclegan() -> nn.Module:
    """The generator of nine blocks."""

    def normed(layer: nn.Module) -> list[nn.Module]:
        return [layer, nn.InstanceNorm2d(layer.out_channels), nn.ReLU(inplace=True)]

    def reflected(inputs: int, outputs: int, kernel: int) -> list[nn.Module]:
        return [nn.ReflectionPad2d(kernel // 2), *normed(nn.Conv2d(inputs, outputs, kernel))]

    layers = reflected(3, 64, 7)
    for width in 64, 128:
        layers += normed(nn.Conv2d(width, 2 * width, 3, 2, 1))
    layers += [Residual(*reflected(256, 256, 3), *reflected(256, 256, 3)[:-1]) for _ in range(9)]
    for width in 128, 64:
        layers += normed(nn.ConvTranspose2d(2 * width, width, 3, 2, 1, output_padding=1))
    return nn.Sequential(*layers, *reflected(64, 3, 7)[:2], nn.Tanh())


class UNet(nn.Module):
    def __init__(self, rank: int, widths: list[int], classes: int, finish: Callable[[int], list[nn.Module]]) -> None:
        """`widths` start with the input's channels, and `finish` gives the layers that follow a convolution."""
        super().__init__()
        conv, transpose, pool = (getattr(nn, f"{name}{rank}d") for name in ("Conv", "ConvTranspose", "MaxPool"))

        def twice(inputs: int, outputs: int) -> nn.Module:
            first, second = (conv(width, outputs, 3, padding=1) for width in (inputs, outputs))
            return nn.Sequential(first, *finish(outputs), second, *finish(outputs))

        self.encoders = nn.ModuleList(twice(*pair) for pair in pairwise(widths))
        self.ups = nn.ModuleList(transpose(*pair, 2, 2) for pair in pairwise(widths[:0:-1]))
        self.decoders = nn.ModuleList(twice(2 * width, width) for width in widths[-2:0:-1])
        self.pool, self.head = pool(2), conv(widths[1], classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = [self.encoders[0](x)]
        for encoder in self.encoders[1:]:
            skips.append(encoder(self.pool(skips[-1])))
        x = skips.pop()
        for up, decoder in zip(self.ups, self.decoders, strict=True):
            x = decoder(torch.cat([skips.pop(), up(x)], 1))
        return self.head(x)


def unet() -> nn.Module:
    return UNet(2, [3, 64, 128, 256, 512, 1024], 2, lambda width: [nn.BatchNorm2d(width), nn.ReLU(inplace=True)])


def unet3d() -> nn.Module:
    """With nnU-Net's norm and activation."""
    return UNet(
        3, [1, 16, 32, 64, 128], 3, lambda width: [nn.InstanceNorm3d(width, affine=True), nn.LeakyReLU(inplace=True)]
    )
