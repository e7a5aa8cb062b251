"""The stencil kernel: a few taps over each plane on its own, read and written in place.

It has no stage or finish, so it suits time loops and small images. It lists the taps that are not zero when it packs
the weights, so the others cost nothing.
"""

from convjit.backend import Kernel
from convjit.backend.cpu.kernels.stencil.plan import cost, declines, plan

KERNEL = Kernel("stencil", declines, cost, plan)
