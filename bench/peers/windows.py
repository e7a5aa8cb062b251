"""Each library's way to do a pool or a filter, where it has one that would end in reasonable time."""

from collections.abc import Callable
from functools import partial
from math import prod

import numpy as np
import scipy.signal
import torch
from scipy import ndimage
from torch.nn import functional

from bench.harness.arrays import NUMPY_MODES
from bench.harness.race import Contender
from bench.harness.windows import POOLS, Windows
from bench.peers import pytorch
from bench.peers.opencv import cv2

_MOST_TERMS = 1e9  # for a peer that visits every cell of every window
_MOST_OPENCV_CHANNELS = 128
_DEPTHS = {"uint8": cv2.CV_8U, "uint16": cv2.CV_16U, "int16": cv2.CV_16S, "float32": cv2.CV_32F, "float64": cv2.CV_64F}


def contenders(job: Windows, x: np.ndarray) -> dict[str, Contender]:
    ways = {"opencv": _opencv, "scipy": _ndimage, "scipy-fft": _overlap_add, "torch": _pytorch, "numpy": _numpy}
    return {name: contender for name, way in ways.items() if (contender := way(job, x))}


def _thinned(job: Windows, y: np.ndarray) -> np.ndarray:
    """The job's outputs, out of a result with one centred on each cell."""
    index = [slice(None)] * y.ndim
    for axis, span, outputs in zip(job.axes, job.spans, job.outputs, strict=True):
        first = 0 if job.mode else span // 2
        index[axis] = slice(first, first + outputs * job.stride, job.stride)
    return y[(*index,)]


def _spread(job: Windows, taps: np.ndarray) -> np.ndarray:
    """With zeros in the gaps that dilation leaves."""
    spread = np.zeros([(count - 1) * job.dilation + 1 for count in taps.shape], taps.dtype)
    spread[(slice(None, None, job.dilation),) * taps.ndim] = taps
    return spread


def _opencv(job: Windows, x: np.ndarray) -> Contender | None:
    planar = job.layout == "channels_first"
    if job.rank == 3 or job.is_global or (job.channels > _MOST_OPENCV_CHANNELS and not planar):
        return None
    if job.operation in POOLS and (job.dilation > 1 or job.stride > 4 or prod(job.size) * max(job.kernel) > 4e9):
        return None
    border = {"borderType": cv2.BORDER_CONSTANT if job.mode == "zeros" else cv2.BORDER_REFLECT_101}
    depth, plane, window = _DEPTHS[job.result_dtype], (1, *job.size)[-2:], (1, *job.kernel)[-2:]
    if job.operation == "avg_pool":
        apply = partial(cv2.boxFilter, ddepth=depth, ksize=window[::-1], **border)
    elif job.operation in POOLS:
        apply = partial(
            cv2.dilate if job.operation == "max_pool" else cv2.erode, kernel=np.ones(window, "u1"), **border
        )
    elif job.operation == "filter":
        apply = partial(cv2.filter2D, ddepth=depth, kernel=np.atleast_2d(_spread(job, job.weights)), **border)
    elif job.operation == "sobel" and job.rank == 2:
        apply = partial(cv2.Sobel, ddepth=depth, dx=1, dy=0, **border)
    else:
        down, across = (np.ones(1, job.weights.dtype), *(_spread(job, factor) for factor in job.factors))[-2:]
        apply = partial(cv2.sepFilter2D, ddepth=depth, kernelX=across, kernelY=down, **border)
    images = list(x.reshape(-1, *plane) if planar or job.channels == 1 else x.reshape(-1, *plane, job.channels))
    run = partial(apply, images[0]) if len(images) == 1 else lambda: [apply(image) for image in images]
    return Contender(run, lambda y: _thinned(job, np.reshape(y, x.shape)))


def _ndimage(job: Windows, x: np.ndarray) -> Contender | None:
    options = {"mode": "constant" if job.mode == "zeros" else "mirror"}
    if job.operation in POOLS:
        if job.dilation > 1 or job.is_global:
            return None
        name, options["cval"] = {
            "max_pool": ("maximum", x.min()), "min_pool": ("minimum", x.max()), "avg_pool": ("uniform", 0)
        }[job.operation]  # fmt: skip
        run = partial(
            getattr(ndimage, f"{name}_filter"), x, job.kernel, output=job.result_dtype, axes=job.axes, **options
        )
    elif job.operation == "filter" and job.rank > 1:
        if job.terms * job.stride**job.rank > _MOST_TERMS / 4:
            return None
        run = partial(ndimage.correlate, x, _spread(job, job.weights), axes=job.axes, **options)
    elif x.size * sum(job.spans) > _MOST_TERMS:
        return None
    else:
        factors = [_spread(job, taps) for taps in ([job.weights] if job.operation == "filter" else job.factors)]

        def run() -> np.ndarray:
            y = x
            for axis, taps in zip(job.axes, factors, strict=True):
                y = ndimage.correlate1d(y, taps, axis, job.result_dtype, **options)
            return y

    # It truncates whole numbers after each axis.
    return Contender(run, partial(_thinned, job), job.tolerance * job.rank)


def _overlap_add(job: Windows, x: np.ndarray) -> Contender | None:
    if job.operation != "filter" or prod(job.kernel) < 100:
        return None
    others = [axis for axis in range(x.ndim) if axis not in job.axes]
    flipped, pads = np.expand_dims(np.flip(_spread(job, job.weights)), others), np.zeros((x.ndim, 2), int)
    pads[list(job.axes)] = job.pads
    index = tuple(slice(None, None, job.stride if axis in job.axes else 1) for axis in range(x.ndim))

    def run() -> np.ndarray:
        padded = np.pad(x, pads, NUMPY_MODES[job.mode]) if job.mode else x
        return scipy.signal.oaconvolve(padded, flipped, "valid", job.axes)

    return Contender(run, lambda y: y[index])


def _pytorch(job: Windows, x: np.ndarray) -> Contender | None:
    last = job.layout == "channels_last"
    if x.dtype.kind != "f" or job.terms > _MOST_TERMS or job.mode == "reflect" or job.operation == "min_pool":
        return None
    tensor = torch.from_numpy(x).movedim(-1, 1) if last else torch.from_numpy(x)
    # A signal becomes an image of one row, since only those can be channels-last.
    tensor, lead = (tensor[:, :, None], (1,)) if job.rank == 1 else (tensor, ())
    kernel, rank, padding = (*lead, *job.kernel), max(job.rank, 2), (*[0] * len(lead), *(pads[0] for pads in job.pads))
    run: Callable[[], torch.Tensor]
    if job.operation in POOLS and job.is_global:
        reduce = tensor.amax if job.operation == "max_pool" else tensor.mean
        run = partial(reduce, tuple(range(2, rank + 2)), keepdim=True)
    elif job.operation in POOLS:
        if job.dilation > 1 and (job.mode or job.operation == "avg_pool"):
            return None
        dilation = [job.dilation] * (job.operation == "max_pool")
        run = partial(getattr(functional, f"{job.operation}{rank}d"), tensor, kernel, job.stride, padding, *dilation)
    else:
        weights = np.broadcast_to(job.weights, (job.channels, 1, *job.kernel)).copy()
        options = job.stride, padding, job.dilation, job.channels
        run = partial(getattr(functional, f"conv{rank}d"), tensor, pytorch.tensor(weights, last), None, *options)

    def read(y: torch.Tensor) -> np.ndarray:
        y = y[:, :, 0] if job.rank == 1 else y
        return (y.movedim(1, -1) if last else y).numpy()

    return Contender(run, read)


def _numpy(job: Windows, x: np.ndarray) -> Contender | None:
    """A view of all the windows, reduced."""
    if job.operation not in POOLS or job.mode or job.terms > _MOST_TERMS / 10:
        return None
    every = tuple(slice(None, None, job.stride if axis in job.axes else 1) for axis in range(x.ndim))
    taps = (slice(None, None, job.dilation),) * job.rank
    windows = np.lib.stride_tricks.sliding_window_view(x, job.spans, job.axes)[every + taps]
    return Contender(partial(POOLS[job.operation], windows, tuple(range(-job.rank, 0))))
