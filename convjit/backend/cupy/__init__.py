"""The "cupy" back end: CUDA C++ from kernels/, compiled by NVRTC and launched as a `RawKernel`."""

import os
from functools import partial

from convjit.backend import Kernel, gpu
from convjit.backend.cupy import compiler, dense, depthwise, engines, runtime
from convjit.backend.gpu import general, gradient, program, stencil
from convjit.backend.gpu.passes import lower
from convjit.backend.sequence import link

__all__ = ["KERNELS", "describe", "link", "lower"]

# These have never run on a GPU. Once `nox -s gpu` has passed on one, make the default below "1".
UNPROVEN = ("mma", "wgmma")
TENSOR_CORES = os.environ.get("CONVJIT_TENSOR_CORES", "0") == "1"

DESIGNERS: dict[str, program.Designer] = {
    "general": general.design,
    "stencil": stencil.design,
    "depthwise": depthwise.design,
    "dense": partial(dense.design, engines.fma),
    "small-dense": partial(dense.design, engines.small_fma),
    "mma": partial(dense.design, engines.mma),
    "wgmma": partial(dense.design, engines.wgmma),
    "narrow-gradient": gradient.design_narrow,
    "dense-gradient": gradient.design_dense,
}


def _kernel(name: str, designer: program.Designer) -> Kernel:
    kernel = program.kernel(name, designer, runtime.bind)
    if name not in UNPROVEN:
        return kernel
    off = "it has never run on a GPU; CONVJIT_TENSOR_CORES=1 turns it on"
    return kernel._replace(declines=lambda problem: kernel.declines(problem) if TENSOR_CORES else off)


KERNELS = [_kernel(name, designer) for name, designer in DESIGNERS.items()]


def describe() -> str:
    return gpu.describe("cupy", "cuda", check=_check_packages)


def _check_packages() -> None:
    import cupy

    cupy.cuda.runtime.getDeviceCount()  # fails if the driver is older than CuPy's CUDA
    compiler.version()
