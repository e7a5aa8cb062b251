"""Overlap-save FFT for large kernels on single channels, under `precision="fast"`."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import cache, reduce
from itertools import product, starmap
from math import log2, prod
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from convjit.backend import Kernel, Packs, Runner
from convjit.backend.cpu.kernels import planar
from convjit.backend.cpu.runtime import threads
from convjit.counts import ceil_div
from convjit.geometry import Axis, source_index
from convjit.problem import Problem
from convjit.problem.dtypes import FLOAT32, is_float
from convjit.reference import resolve

_CELLS_PER_JOB = 1 << 17
_CYCLES_PER_BUTTERFLY = 1.5  # for each cell and each doubling of the length, there and back


def declines(problem: Problem) -> str | None:
    if reason := planar.declines(problem):
        return reason
    if problem.precision != "fast":
        return f"precision={problem.precision!r} rules it out"
    if problem.w is None or problem.w.shape[4:] != (1, 1):
        return "it filters each channel on its own"
    if problem.sum_dtype != FLOAT32 or not is_float(problem.y.dtype):
        return "it is only for float32 sums with a floating result"
    if any(axis.stride > 1 or axis.dilation > 1 for axis in problem.axes):
        return "it has no stride or dilation"
    return "it has no bias, residual or activation" if problem.bias or problem.residual or problem.activation else None


def _length(axis: Axis) -> int:
    """The transform length, a power of two or three quarters of one, that makes the least work along an axis."""
    lengths = [n for power in range(28) for n in (1 << power, 3 << power) if axis.kernel <= n < 8 * axis.kernel - 6]
    return min(lengths, key=lambda n: ceil_div(axis.outputs, n - axis.kernel + 1) * n * (log2(n) + 8))


def cost(problem: Problem) -> float:
    lengths = list(map(_length, problem.axes))
    tiles = prod(ceil_div(a.outputs, n - a.kernel + 1) for a, n in zip(problem.axes, lengths, strict=True))
    cells = (problem.batch * tiles + 1) * prod(lengths)
    return problem.groups * (cells * (log2(prod(lengths)) + 8) * _CYCLES_PER_BUTTERFLY + 500_000)


def plan(problem: Problem) -> Runner:
    axes, fill = problem.axes, problem.fill
    lengths = list(map(_length, axes))
    hops = [n - axis.kernel + 1 for axis, n in zip(axes, lengths, strict=True)]
    # Tiles side by side along x are transformed together, which short 1-D ones need.
    extents = [*hops[:2], hops[2] * max(min(_CELLS_PER_JOB // prod(lengths), ceil_div(axes[2].outputs, hops[2])), 1)]
    halo = tuple(extent + axis.kernel - 1 for extent, axis in zip(extents, axes, strict=True))
    corners = [range(0, axis.outputs, extent) for axis, extent in zip(axes, extents, strict=True)]
    transformed = [axis for axis, n in zip((0, 1, 3), lengths, strict=True) if n > 1 or axis == 3]
    sizes = [n for n in lengths[:2] if n > 1] + lengths[2:]
    direct: Callable[[], Runner] = cache(lambda: planar.plan(problem))

    def gather(image: np.ndarray, channel: int, corner: Sequence[int]) -> np.ndarray:
        starts = [at - axis.before for at, axis in zip(corner, axes, strict=True)]
        cells = image[*(slice(max(start, 0), max(start + n, 0)) for start, n in zip(starts, halo, strict=True))]
        if cells.shape == halo:
            return cells.astype(FLOAT32, copy=False)
        # Along each axis: the cells before the input, in it, and after it. Only borders are looked up cell by cell.
        edges = [np.clip([0, -at, a.size - at, n], 0, n) for at, a, n in zip(starts, axes, halo, strict=True)]
        tile = np.empty(halo, FLOAT32)
        for sides in product(range(3), repeat=3):
            ends = [along[side : side + 2] for along, side in zip(edges, sides, strict=True)]
            if (part := tile[*starmap(slice, ends)]).size:
                positions = [np.arange(*pair + start) for pair, start in zip(ends, starts, strict=True)]
                part[...] = cells if sides == (1, 1, 1) else look_up(image, channel, positions)
        return tile

    def look_up(image: np.ndarray, channel: int, positions: Sequence[np.ndarray]) -> np.ndarray:
        index = np.ix_(*map(source_index, axes, positions))
        marker = reduce(np.minimum, index)
        return np.where(marker < 0, fill[~marker.clip(None, -1), channel], image[tuple(i.clip(0) for i in index)])

    def run(operands: Sequence[Any], _packs: Packs | None) -> None:
        assert problem.w is not None
        x, y, w = (resolve(view, operands) for view in (problem.x, problem.y, problem.w))

        @np.errstate(all="ignore")
        def filter_tiles(job: tuple[int, ...]) -> bool:
            image, *corner = job
            tiles = sliding_window_view(gather(x[image, ..., channel], channel, corner), lengths[2], 2)[
                :, :, :: hops[2]
            ]
            # With its default norm, NumPy transforms float32 in float64.
            spectra = np.fft.rfftn(tiles, sizes, transformed, "ortho")
            spectra *= spectrum
            sums = np.fft.irfftn(spectra, sizes, transformed, "ortho")[: hops[0], : hops[1], :, : hops[2]]
            target = y[image, ..., channel][tuple(slice(at, at + n) for at, n in zip(corner, extents, strict=True))]
            target[...] = sums.reshape(extents)[tuple(map(slice, target.shape))]
            return bool(np.isfinite(sums).all())

        def take_jobs(_thread: int) -> None:
            try:
                finished.extend(map(filter_tiles, jobs))
            finally:
                deque(jobs, maxlen=0)  # after Ctrl-C, leave the other threads nothing to do

        for channel in range(problem.groups):
            with np.errstate(all="ignore"):
                kernel = w[:, :, None, :, channel, 0, 0].astype(problem.operand_dtype).astype(FLOAT32)
                spectrum = np.fft.rfftn(kernel, sizes, transformed, "ortho").conj() * prod(sizes) ** 0.5
            jobs, total = product(range(problem.batch), *corners), problem.batch * prod(map(len, corners))
            finished: list[bool] = []
            threads.in_python(take_jobs, min(threads.available(), total))
            if sum(finished) < total:
                # One NaN would spread over its whole tile.
                return direct()(operands, None)
        return None

    return run


KERNEL = Kernel("fft", declines, cost, plan)
