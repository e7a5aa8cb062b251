"""The "cupy" back end."""

from convjit.backend import Kernel, gpu
from convjit.lowering import lower

__all__ = ["KERNELS", "describe", "lower"]

KERNELS: list[Kernel] = []


def describe() -> str:
    return gpu.describe("cupy", "cupy", "cuda")
