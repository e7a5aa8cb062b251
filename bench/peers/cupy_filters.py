"""cupyx's filters, direct and by FFT."""

from functools import partial

import cupy
import numpy as np
from cupyx.scipy import ndimage, signal

from bench.harness.arrays import NUMPY_MODES
from bench.harness.race import Contender, Run
from bench.harness.workloads import Workload

_MODES = {
    "zeros": "constant",
    "reflect": "mirror",
    "symmetric": "reflect",
    "replicate": "nearest",
    "circular": "grid-wrap",
}


def convolutions(row: Workload, x: np.ndarray, w: np.ndarray) -> dict[str, Contender]:
    """For a row that `is_filter`."""
    pads = [(0, 0), *row.pads, (0, 0)]
    kept = [axis for axis, size in enumerate(x.shape) if size > 1]  # unit axes would cost them index arithmetic
    kernel = w[None, ..., 0, :1].reshape([(1, *row.kernel, 1)[axis] for axis in kept])
    data, pads = cupy.asarray(x.squeeze()), [pads[axis] for axis in kept]
    origin = [before - taps // 2 for (before, _), taps in zip(pads, kernel.shape, strict=True)]
    flipped = cupy.asarray(np.flip(kernel).copy())
    axes = [axis for axis, taps in enumerate(kernel.shape) if taps > 1]

    def pad_and_transform() -> cupy.ndarray:
        return signal.fftconvolve(cupy.pad(data, pads, NUMPY_MODES[row.mode]), flipped, "valid", axes)

    direct = partial(ndimage.correlate, data, cupy.asarray(kernel.copy()), mode=_MODES[row.mode], origin=origin)
    runs: dict[str, Run] = {"cupyx": direct, "cupyx-fft": pad_and_transform}
    return {name: Contender(run, lambda y: y.get().reshape(x.shape)) for name, run in runs.items()}
