"""The Winograd core: fewer multiplications, by working on patches of outputs.

Long and strided filters are sums of pieces of a few taps. Pieces that meet at the same interpolation point share
one matrix product, so there is one output transform whatever the filter.
"""

from functools import partial

from convjit.backend import Kernel
from convjit.backend.cpu.kernels.winograd.core import plan
from convjit.backend.cpu.kernels.winograd.design import cost, declines

KERNELS = [
    Kernel(name, partial(declines, size), partial(cost, size), partial(plan, size))
    for name, size in (("winograd", 2), ("winograd-4", 4))
]
