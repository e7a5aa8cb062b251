"""Weight gradients. A core sums a part of the gradient over some boxes, and `shares.py` adds those sums up in order."""

from convjit.backend.cpu.kernels.gradient import depthwise, direct, winograd

KERNELS = [*direct.KERNELS, winograd.KERNEL, depthwise.KERNEL]
