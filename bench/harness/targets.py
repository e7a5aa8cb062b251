"""The contests, and the speed that each should reach as a multiple of its best peer's."""

from collections.abc import Mapping
from typing import NamedTuple


class Contest(NamedTuple):
    title: str
    mean: float | None = None  # geometric, over all rows
    worst: float | None = None
    families: Mapping[str, float] = {}  # geometric means


# The share of each target that the rows of a shapes file are held to. A user's own shapes have no target.
SHARES = {"": 1.0, "workloads": 1.0, "other": 0.9, "unseen": 0.9}

_CPU = {"dense": 1.4, "border": 1.8, "depthwise": 1.5, "image": 2.5, "double": 4, "small": 1.5, "rank": 3}
_GPU = {"dense": 3.0, "border": 1.5, "depthwise": 1.5, "image": 4, "double": 1.5, "small": 1}

# Each of these is run as `conv2d(x, w)` and as `Conv(w)(x)`.
_FORWARD = {
    "cpu": Contest("default precision", 2.0, 0.95, _CPU),
    "channels-first": Contest("channels first", 1.5),
    "avx2": Contest("AVX2 alone", 1.7),
    "cupy": Contest("cupy", 4.0, 0.9, _GPU),
    "numba-cuda": Contest("numba-cuda"),
    "cupy highest": Contest('cupy, "highest"'),
    "cupy fast": Contest('cupy, "fast" against TF32', 2.5, 0.9, {"dense": 1.1}),
    "cupy float16": Contest("cupy, float16", 2.5, 0.9, {"dense": 1.1}),
    "cupy bfloat16": Contest("cupy, bfloat16", 2.5, 0.9, {"dense": 1.1}),
}

# These are run in both layouts. PyTorch's 8-bit result has a quarter of the bytes of ours, or an eighth with a bias.
_NARROW = {
    ("bfloat16", "conv2d"): Contest("`conv2d(x, w)`", 1.15, 0.9),
    ("bfloat16", "Conv"): Contest("`Conv(w)(x)`", 1.15, 0.9),
    ("bfloat16", "fast"): Contest('"fast"', 1.6, 0.9),
    ("8-bit", "Conv"): Contest("`Conv(w)(x)`", 1.05, 0.85),
    ("8-bit", "bias"): Contest("with an int32 bias"),
}

CONTESTS = {
    **{
        f"{name} {call}": contest._replace(title=f"{contest.title}: {spelling}")
        for name, contest in _FORWARD.items()
        for call, spelling in (("conv2d", "`conv2d(x, w)`"), ("Conv", "`Conv(w)(x)`"))
    },
    **{
        f"{kind} {layout} {call}": contest._replace(title=f"{kind}, {layout.replace('_', ' ')}: {contest.title}")
        for layout in ("channels_last", "channels_first")
        for (kind, call), contest in _NARROW.items()
    },
    "cpu highest Conv": Contest('`Conv(w)(x)`: "highest"'),
    "cpu fast Conv": Contest('`Conv(w)(x)`: "fast"', families={"dense": 2.0}),
    "odd shape": Contest("odd dense shapes, against PyTorch", worst=0.9),
    "large kernel": Contest("large kernels and long filters", 2.0, 0.9),
    "fft": Contest('large kernels and long filters, "fast"', 2.0, 0.9),
    "transpose": Contest("transposed convolution"),
    "odd transpose": Contest("transposes with long strides or large kernels", 2.0, 0.9),
    "types": Contest("16-bit floats and integers, against our direct float32", worst=0.5),
    "cores": Contest("two cores against one", worst=1.8),
    "pool": Contest("pooling", 1.2, 0.9),
    "pad": Contest("`pad`", 1.2, 0.9),
    "integer filter": Contest("`filter2d` on integers", 1.5, 0.9),
    "ndimage filter": Contest("`filter1d` and `filter3d`"),
    "separable opencv": Contest("`separable_filter`: against OpenCV", 1.5),
    "separable scipy": Contest("`separable_filter`: against SciPy", 5.0),
    "windows": Contest("pools and separable filters at any window", 2.0, 0.9),
    "sweep": Contest("random jobs of every kind", worst=0.8),
    "ndimage": Contest("`ndimage` against SciPy", 15, 2),
    "signal": Contest("`signal` against SciPy", 3, 1),
    "scipy small": Contest("`ndimage` and `signal` on small inputs", worst=1),
    "holes convolve": Contest("filling holes: against astropy's `convolve`", 15),
    "holes convolve_fft": Contest("filling holes: against astropy's `convolve_fft`", 1),
    "cpu backward": Contest("forward plus backward: channels last", 2.2, 1.0),
    "channels-first backward": Contest("forward plus backward: channels first", 2.2, 1.0),
    "cpu step": Contest("whole networks: a training step against PyTorch", 1.4, 1.0),
    "pool backward": Contest("pools and `pad`, forward plus backward", 1.2, 0.9),
    "freeze engines": Contest("whole networks: `freeze` against the best engine", 1.3, 0.95),
    "freeze torch": Contest("whole networks: `freeze` against PyTorch", 2.5, 1.2),
    "convert torch": Contest("whole networks: `convert` against PyTorch", 1.3, 0.95),
    "freeze bfloat16": Contest("whole networks in bfloat16 or under autocast: `freeze`", 1.0, 1.0),
    "convert bfloat16": Contest("whole networks in bfloat16 or under autocast: `convert`", 1.0, 1.0),
    "time loop": Contest("time loops with `prepare`: against a hand-written Numba loop", 1.0, 1.0),
    "zero taps": Contest("a star of 25 taps in a 9x9x9 kernel: against 25 adjacent taps", worst=0.7),
    "small layer": Contest("small converted layers against `torch.nn`", 1.0, 0.9),
    "dask": Contest("Zarr to Zarr, against dask-image", 3.0),
    "numba-cuda direct": Contest("numba-cuda against cupy's direct kernels", 0.5),
    "cupy copy": Contest("pooling and `pad` against a copy of the same bytes", 0.7),
    "cuda backward": Contest("forward plus backward, GPU", 2.0),
    "cuda step": Contest("training step, GPU", 2.0),
}
