"""A depthwise transpose in one pass: each cell of the result adds up the few taps that reach it, and is written once.

The lanes hold a cell's channels. Where those are few, or the result is planar, they hold neighbouring cells too.
"""

from convjit.backend import Kernel
from convjit.backend.cpu.kernels.depthwise_transpose.design import cost, declines
from convjit.backend.cpu.kernels.depthwise_transpose.plan import plan

KERNEL = Kernel("depthwise-transpose", declines, cost, plan)
