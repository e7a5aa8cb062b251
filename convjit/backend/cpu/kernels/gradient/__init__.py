"""Weight gradients: a fixed number of partial sums over the boxes, added up in order at the end."""

from functools import partial

from convjit.backend import Kernel
from convjit.backend.cpu.kernels.gradient.forms import FORMS, cost, declines
from convjit.backend.cpu.kernels.gradient.sums import plan

KERNELS = [
    Kernel(f"{name}-gradient", partial(declines, name), partial(cost, form), partial(plan, form))
    for name, form in FORMS.items()
]
