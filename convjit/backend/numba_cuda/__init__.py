"""The "numba-cuda" back end: kernels in Python, on the same launch geometry as the "cupy" kernels of those names."""

from functools import partial
from importlib import import_module
from typing import Any

from convjit.backend import gpu
from convjit.backend.gpu import general, gradient, program, queueing, stencil
from convjit.backend.gpu.passes import lower
from convjit.backend.gpu.queueing import Linked as link
from convjit.backend.numba_cuda import runtime
from convjit.problem import Selection

__all__ = ["KERNELS", "PLANNERS", "describe", "link", "lower"]

DESIGNERS: dict[str, program.Designer] = {
    "general": general.design,
    "stencil": partial(stencil.design, most_shared_bytes=48 * 1024),  # Numba does not ask the driver for more
    "narrow-gradient": gradient.design_narrow,
}
KERNELS = [queueing.kernel(name, designer, runtime.bind) for name, designer in DESIGNERS.items()]
PLANNERS: dict[type, Any] = {Selection: queueing.kernel("general", general.design, runtime.bind).plan}


def describe() -> str:
    return gpu.describe("numba-cuda", "numba-cuda", check=_check_packages)


def _check_packages() -> None:
    import_module("numba_cuda")  # the distribution that provides numba.cuda
    import_module("numba.cuda.np.arrayobj")  # under NumPy 2.5 this fails, and otherwise only at the first compilation
    import_module("numba.cuda.cudadrv.nvvm").NVVM()
