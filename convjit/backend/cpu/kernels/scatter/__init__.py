"""A transpose in one pass: each pixel of dy times all the taps, added to the cells that those taps cover.

It multiplies no padding and has no phases, so it suits long strides, wide dilation, kernels larger than dy, and few
output channels.
"""

from convjit.backend import Kernel
from convjit.backend.cpu.kernels.scatter.design import cost
from convjit.backend.cpu.kernels.scatter.plan import plan
from convjit.backend.cpu.tiling.reach import declines

KERNEL = Kernel("scatter", declines, cost, plan)
