"""Overlap-save FFT, for large kernels. `docs/precision.md` explains how it keeps the promises of a direct sum."""

from convjit.backend import Kernel
from convjit.backend.cpu.kernels.fft.planning import cost, declines, plan

KERNEL = Kernel("fft", declines, cost, plan)
