"""What the suite expects of each kernel. A new kernel needs a row here, and every test then finds it."""

from typing import NamedTuple

TRANSPOSES = ("conv_transpose", "conv_grad_input")
CONVOLUTIONS = ("conv", *TRANSPOSES)
FILTERS = ("filter", "separable_filter")
POOLS = ("max_pool", "min_pool", "avg_pool", "pad")
WEIGHT_GRADIENT = ("conv_grad_weight",)


class Expected(NamedTuple):
    takes: tuple[str, ...]  # the operations that it is tested on; it fails if it declines one of them altogether
    error: float  # relative L2, on normal float32 data: about twice the largest that has been measured
    fast_error: float = 0  # the same at precision="fast", if that is larger
    precisions: tuple[str, ...] = ("highest", "high", "fast")
    declines: tuple[str, ...] = ()  # floating types
    adds_residual: bool = True

    def bound(self, precision):
        return max(self.error, self.fast_error) if precision == "fast" else self.error


_CPU = {
    "direct": Expected(CONVOLUTIONS, 5e-7),
    "winograd": Expected(CONVOLUTIONS, 7e-7, precisions=("high", "fast")),
    "winograd-4": Expected(CONVOLUTIONS, 5e-5, precisions=("fast",), declines=("float64",)),
    "depthwise": Expected((*CONVOLUTIONS, "filter", *POOLS), 5e-7),
    "inner": Expected(CONVOLUTIONS, 5e-7),
    "shallow": Expected(CONVOLUTIONS, 3e-7),
    "matvec": Expected(CONVOLUTIONS, 1e-6, declines=("float16", "bfloat16")),
    "planar": Expected((*CONVOLUTIONS, "filter", "pad"), 5e-7),
    "stencil": Expected((*CONVOLUTIONS, "filter"), 5e-7, adds_residual=False),
    "separable": Expected((*FILTERS, "max_pool", "min_pool", "avg_pool"), 4e-7),
    "lengthwise": Expected(("conv", "filter"), 5e-7, adds_residual=False),
    "fft": Expected((*CONVOLUTIONS, "filter"), 1e-7, precisions=("high", "fast")),
    "omit": Expected((), 1e-6),  # test_missing.py has its cases
    "whole-fft": Expected(("filter",), 1e-7, precisions=("fast",)),
    "scatter": Expected(TRANSPOSES, 5e-7),
    "depthwise-transpose": Expected(TRANSPOSES, 5e-7),
    "copy": Expected(("pad",), 0),
    "direct-gradient": Expected(WEIGHT_GRADIENT, 5e-7),
    "winograd-gradient": Expected(WEIGHT_GRADIENT, 7e-7, precisions=("high", "fast")),
    "depthwise-gradient": Expected(WEIGHT_GRADIENT, 5e-7),
    "planar-gradient": Expected(WEIGHT_GRADIENT, 5e-7),
}

_TENSOR_CORES = Expected(CONVOLUTIONS, 1.6e-6, 6e-4, precisions=("high", "fast"), declines=("float64",))
_GPU = {
    "general": Expected((*CONVOLUTIONS, *FILTERS, *POOLS), 5e-7),
    "stencil": Expected((*CONVOLUTIONS, *FILTERS, *POOLS), 5e-7),
    "depthwise": Expected((*CONVOLUTIONS, *POOLS), 3e-7),
    "dense": Expected(CONVOLUTIONS, 5e-7),
    "small-dense": Expected(CONVOLUTIONS, 5e-7),
    "mma": _TENSOR_CORES,
    "wgmma": _TENSOR_CORES,
    "narrow-gradient": Expected(WEIGHT_GRADIENT, 4e-7),
    "dense-gradient": Expected(WEIGHT_GRADIENT, 4e-7),
}

KERNELS = {"cpu": _CPU, "cupy": _GPU, "numba-cuda": _GPU, "numpy": {"reference": Expected((), 1e-7)}}


def expected_of(target):
    """The row of the target's forced kernel."""
    assert target.kernel in KERNELS[target.backend], f"add {target.kernel!r} to tests/kernels.py"
    return KERNELS[target.backend][target.kernel]


def loosest_bound(backend, precision):
    """Of all the kernels that may be chosen."""
    return max(kernel.bound(precision) for kernel in KERNELS[backend].values() if precision in kernel.precisions)


def error_bound(target, precision):
    return expected_of(target).bound(precision) if target.kernel else loosest_bound(target.backend, precision)
