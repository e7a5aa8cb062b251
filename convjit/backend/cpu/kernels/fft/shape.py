"""Chooses the tile, and prices it. The choice never depends on the thread count, since under "fast" the bits do."""

from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels.fft.bounds import error_bound
from convjit.backend.cpu.kernels.fft.floats import LANES
from convjit.backend.cpu.kernels.fft.transform import LENGTHS
from convjit.backend.cpu.runtime.machine import FUSES_MULTIPLY_ADD
from convjit.backend.cpu.tiling.boxes import Cut, Cuts
from convjit.counts import ceil_div, round_up
from convjit.geometry import Axis

_STRIPS = np.unique(np.geomspace(1, 2**40, 256).astype(np.int64))  # every count up to 12, and then a tenth apart


class Task(NamedTuple):
    """All that decides the tile."""

    axes: tuple[Axis, ...]
    inputs: int  # channels under a kernel
    jobs: int  # for each tile's place
    outputs: float  # channels in a job
    kernels: int
    digits: int  # the bits that outputs are rounded to, or 0 if there are no doubts
    is_scattered: bool  # whether the cells of an input row lie apart


class Shape(NamedTuple):
    cycles: float
    length: int  # of the transform
    cuts: Cuts
    cells: tuple[int, ...]  # that are staged along each axis
    words: int = 1  # of each number


def correlation_cycles(length: Any, words: Any = 1) -> Any:
    """To spread a sequence, and transform it there and back."""
    tables = tuning.FFT_CYCLES_PER_CELL, tuning.DOUBLED_FFT_CYCLES_PER_CELL
    plain, doubled = (np.interp(np.log2(length), [*table], [*table.values()]) for table in tables)
    odd_levels = np.searchsorted([3, 9], length // (length & -length), "right")
    return length * np.where(words == 1, plain, doubled) * (1 + tuning.ODD_RADIX_SHARE * odd_levels)


def finer_cycles(length: Any) -> Any:
    """For a correlation in doubled numbers, for which the kernel is not prepared."""
    return (1 + tuning.KERNEL_CORRELATIONS) * correlation_cycles(length, 2)


def sum_cycles(axes: tuple[Axis, ...], inputs: int) -> int:
    """For the careful sum of one output. Starting a row costs about as much as a vector."""
    vectors = inputs * axes[0].kernel * axes[1].kernel * (ceil_div(axes[2].kernel, LANES) + 1)
    return (vectors + LANES) * tuning.CAREFUL_VECTOR_CYCLES


def _whole_cells(axis: Axis, axes: tuple[Axis, ...]) -> int:
    """For an axis in one strip. The zeros before the next row's first cell can serve as those after a row's last."""
    cut = Cut.along(axis)
    if axis.mode != "zeros" or cut.spacing > 1 or any(other.mode == "constant" for other in axes):
        return cut.halo
    return min(cut.halo, max(cut.halo - cut.window + 1, axis.kernel, axis.before + axis.size, cut.halo - axis.lead))


def _strip_counts(cut: Cut) -> np.ndarray:
    """Those worth trying."""
    if cut.window == 1:
        return np.array([cut.units])
    most = min(ceil_div(tuning.FFT_STRIPS_PER_WINDOW * cut.units * cut.cell_stride, cut.window), cut.units)
    return np.r_[_STRIPS[: np.searchsorted(_STRIPS, most, "right")][-tuning.FFT_STRIP_CHOICES :], cut.units]


def whole_shape(axes: tuple[Axis, ...], inputs: int) -> Shape:
    """A single tile."""
    depth, height, width = cells = tuple(_whole_cells(axis, axes) for axis in axes)
    length = int(LENGTHS[np.searchsorted(LENGTHS, inputs * depth * height * round_up(width, LANES))])
    cycles = tuning.WHOLE_FFT_CORRELATIONS * correlation_cycles(length) + tuning.WHOLE_FFT_CYCLES
    return Shape(float(cycles), length, Cuts(*map(Cut.along, axes)), cells)


@lru_cache(maxsize=64)
def choose_shape(task: Task) -> Shape:
    cuts, whole = [Cut.along(axis) for axis in task.axes], [_whole_cells(axis, task.axes) for axis in task.axes]

    def cells(axis: int, strips: Any) -> Any:
        cut = cuts[axis]
        return np.where(strips == 1, whole[axis], (ceil_div(cut.units, strips) - 1) * cut.cell_stride + cut.window)

    # For each length and each way to cut z and y, the strips along x are as wide as fit.
    least = task.inputs * cuts[0].window * cuts[1].window * round_up(cuts[2].window, LANES)
    lengths = LENGTHS[int(np.searchsorted(LENGTHS, least)) :][: tuning.FFT_LENGTH_CHOICES]
    ways = np.array(tuning.FFT_WORDS[task.digits] if FUSES_MULTIPLY_ADD else [1])
    words, length, z, y = np.ix_(ways, lengths, *map(_strip_counts, cuts[:2]))
    rows = task.inputs * cells(0, z) * cells(1, y)
    pitch = length // rows // LANES * LANES
    extent = np.maximum(pitch - cuts[2].window, 0) // cuts[2].cell_stride + 1
    x = np.where(pitch >= whole[2], 1, ceil_div(cuts[2].units, extent))
    places = float(prod(cut.subgrids for cut in cuts)) * z * y * x
    cycles = np.where(pitch >= cuts[2].window, _cycles(task, words, length, rows, places), np.inf)
    best = np.unravel_index(cycles.argmin(), cycles.shape)
    way, chosen, *strips = (int(np.broadcast_to(each, cycles.shape)[best]) for each in (words, length, z, y, x))
    fitted = Cuts(*(cut._replace(strips=count) for cut, count in zip(cuts, strips, strict=True)))
    return Shape(float(cycles[best]), chosen, fitted, tuple(int(cells(*each)) for each in enumerate(strips)), way)


def _cycles(task: Task, words: np.ndarray, length: np.ndarray, rows: np.ndarray, places: np.ndarray) -> np.ndarray:
    outputs, correlation = prod(axis.outputs for axis in task.axes) / places, correlation_cycles(length, words)
    # Noise leaves the most doubts of any usual data, and the error bound grows with the norm of a tile.
    read = outputs * Cut.along(task.axes[2]).cell_stride
    error = np.vectorize(error_bound)(length, words) * np.sqrt(length)
    sums = read * tuning.FFT_DOUBTS_PER_ULP * error * 2.0**task.digits * sum_cycles(task.axes, task.inputs)
    remedies = np.minimum(sums / tuning.QUICK_SUMS_PER_CAREFUL, finer_cycles(length)) if task.digits else 0
    moves = (tuning.FFT_SCATTERED_MOVE_CYCLES if task.is_scattered else tuning.FFT_MOVE_CYCLES) * (length + outputs)
    job = task.outputs * (correlation + remedies + moves + tuning.FFT_ROW_CYCLES * rows + tuning.FFT_TILE_CYCLES)
    jobs, kernel = task.jobs * places, tuning.KERNEL_CORRELATIONS * correlation
    work = jobs * job + task.kernels * kernel
    # An odd job leaves a thread idle, and so does the start of an odd kernel. That is priced a little under work.
    idle = tuning.IDLE_SHARE * (jobs % 2 * job + task.kernels % 2 * kernel * tuning.SERIAL_KERNEL_SHARE)
    return work + np.minimum(idle, np.maximum(work - tuning.CYCLES_PER_THREAD, 0))
