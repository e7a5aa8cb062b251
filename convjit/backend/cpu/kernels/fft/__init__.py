"""Convolution by FFT, for large kernels. `docs/precision.md` explains how it keeps the promises of a direct sum."""

from convjit.backend.cpu.kernels.fft import tiled, whole

KERNELS = [tiled.KERNEL, whole.KERNEL]
