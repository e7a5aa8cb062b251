"""The "cupy" back end: CUDA C++ from kernels/, compiled by NVRTC and launched as a `RawKernel`."""

from typing import Any

from convjit import dispatch
from convjit.backend import Kernel, gpu
from convjit.backend.cupy import compiler, dense, depthwise, runtime, verdicts, wgmma
from convjit.backend.gpu import general, gradient, program, queueing, stencil
from convjit.backend.gpu.passes import lower
from convjit.backend.gpu.queueing import Linked as link
from convjit.problem import Problem, Selection

__all__ = ["KERNELS", "PLANNERS", "describe", "link", "lower"]

TENSOR_ENGINES = {"mma": dense.MMA, "wgmma": wgmma.WGMMA}
DESIGNERS: dict[str, program.Designer] = {
    "general": general.design,
    "stencil": stencil.design,
    "depthwise": depthwise.design,
    "dense": dense.FMA.design,
    "small-dense": dense.SMALL_FMA.design,
    **{name: engine.design for name, engine in TENSOR_ENGINES.items()},
    "narrow-gradient": gradient.design_narrow,
    "dense-gradient": gradient.design_dense,
}


def _plan_another(problem: Problem, tensor_cores: bool) -> Any:
    kernels = [kernel for kernel in KERNELS if tensor_cores or kernel.name not in TENSOR_ENGINES]
    return dispatch.choose(kernels, problem).plan(problem)


KERNELS: list[Kernel] = [
    verdicts.guarded(name, TENSOR_ENGINES[name], _plan_another)
    if name in TENSOR_ENGINES
    else queueing.kernel(name, designer, runtime.bind)
    for name, designer in DESIGNERS.items()
]
PLANNERS: dict[type, Any] = {Selection: queueing.kernel("general", general.design, runtime.bind).plan}


def describe() -> str:
    return gpu.describe("cupy", "cuda", check=_check_packages)


def _check_packages() -> None:
    import cupy

    cupy.cuda.runtime.getDeviceCount()  # fails if the driver is older than CuPy's CUDA
    compiler.version()
