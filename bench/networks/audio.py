"""Networks on signals, under weight norm as they are published."""

from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.parametrizations import weight_norm

from bench.networks.blocks import Residual


def _centred(inputs: int, outputs: int, kernel: int, dilation: int = 1) -> nn.Module:
    return weight_norm(nn.Conv1d(inputs, outputs, kernel, padding=kernel // 2 * dilation, dilation=dilation))


class HifiGan(nn.Module):
    """The V1 generator, from a mel spectrogram to a waveform."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.last = _centred(80, 512, 7), _centred(32, 1, 7)
        self.ups, self.stages = nn.ModuleList(), nn.ModuleList()
        for width, rate in (256, 8), (128, 8), (64, 2), (32, 2):
            self.ups.append(weight_norm(nn.ConvTranspose1d(2 * width, width, 2 * rate, rate, rate // 2)))
            self.stages.append(nn.ModuleList(self._branch(width, kernel) for kernel in (3, 7, 11)))

    @staticmethod
    def _branch(width: int, kernel: int) -> nn.Module:
        def half(dilation: int) -> list[nn.Module]:
            return [nn.LeakyReLU(0.1), _centred(width, width, kernel, dilation)]

        return nn.Sequential(*(Residual(*half(dilation), *half(1)) for dilation in (1, 3, 5)))

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        for up, branches in zip(self.ups, self.stages, strict=True):
            x = up(functional.leaky_relu(x, 0.1))
            x = (branches[0](x) + branches[1](x) + branches[2](x)) / 3
        return self.last(functional.leaky_relu(x)).tanh()


class CausalConv(nn.Module):
    """Reflects in front, and behind as far as the last window needs."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1) -> None:
        super().__init__()
        self.conv = weight_norm(nn.Conv1d(inputs, outputs, kernel, stride))

    def forward(self, x: Tensor) -> Tensor:
        (kernel,), (stride,) = self.conv.kernel_size, self.conv.stride
        return self.conv(functional.pad(x, (kernel - stride, -x.shape[-1] % stride), "reflect"))


def seanet() -> nn.Module:
    """EnCodec's encoder, without its LSTM."""
    layers = [CausalConv(1, 32, 7)]
    for width, rate in (32, 2), (64, 4), (128, 5), (256, 8):
        body = nn.ELU(), CausalConv(width, width // 2, 3), nn.ELU(), CausalConv(width // 2, width, 1)
        layers += [Residual(*body, shortcut=CausalConv(width, width, 1)), nn.ELU()]
        layers += [CausalConv(width, 2 * width, 2 * rate, rate)]
    return nn.Sequential(*layers, nn.ELU(), CausalConv(512, 128, 7))
