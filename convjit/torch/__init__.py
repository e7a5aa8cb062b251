"""PyTorch layers, and gradients for tensors.

A call goes `layers -> autograd -> kernel -> dispatch`, and its backward pass `autograd -> gradients -> kernel`.
"""

from convjit.torch.conversion import convert
from convjit.torch.layers import Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d

__all__ = ["Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d", "convert"]
