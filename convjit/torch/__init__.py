"""PyTorch layers, and gradients for tensors.

A call goes `layers -> rules -> calls -> dispatch`, and its backward pass `rules -> gradients -> rules`. Where PyTorch
has to see it, the operators in `composite` and `kernel` stand before and after `rules`. `convert` gives a
model's layers the classes in `layers`, `subclasses` and `stand_ins`.
"""

from convjit.torch import batching as batching  # these two register themselves
from convjit.torch import gradients as gradients
from convjit.torch.conversion import convert
from convjit.torch.freeze import freeze
from convjit.torch.layers import Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d

__all__ = ["Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d", "convert", "freeze"]
