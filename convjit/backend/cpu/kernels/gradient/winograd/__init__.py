"""The Winograd weight gradient: the adjoint of F(2,3), along y and x.

Two outputs of a piece of three taps take four products rather than six. But those mix cells that only the next output
gives to the last tap, and the previous one to the first. So an output with no neighbour is not paired: it is *single*,
and takes its plain products. No tap's gradient then depends on a cell that it does not weigh, even through rounding.
"""

from convjit.backend import Kernel
from convjit.backend.cpu.kernels.gradient.winograd.core import plan
from convjit.backend.cpu.kernels.gradient.winograd.design import cost, declines

KERNEL = Kernel("winograd-gradient", declines, cost, plan)
