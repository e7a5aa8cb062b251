"""The box of pixels that a tile takes, and the tables that lay its halo out."""

from collections.abc import Callable, Sequence
from math import gcd, prod
from typing import Any, NamedTuple

import numpy as np

from convjit.backend.gpu.arguments import along_channels
from convjit.counts import ceil_div, round_up
from convjit.geometry import Axis
from convjit.problem import Problem

LINE = 8  # rows of a tile that wgmma reads from adjacent cells


class Box(NamedTuple):
    """Integers; or arrays of them, for many boxes at once."""

    n: Any
    d: Any
    h: Any
    w: Any


class Halo(NamedTuple):
    cells: np.ndarray  # each cell's image, and its position from the box's first window
    pixels: np.ndarray  # each row of the tile's image and output, from the box's corner
    pixel_cells: np.ndarray  # the cell that each row reads under the first tap
    tap_cells: np.ndarray  # how many cells further on each tap reads


def box_count(box: Box, problem: Problem) -> Any:
    return prod(1.0 * ceil_div(total, size) for total, size in zip(problem.y.shape[:4], box, strict=True))


def cell_count(box: Box, problem: Problem) -> Any:
    return prod(map(_positions, problem.axes, box[1:]), start=1.0 * box.n)


def wasted_cells(box: Box, problem: Problem) -> Any:
    """What memory delivers beyond the ends of a planar halo's rows."""
    return 0 if along_channels(problem.x) else 8 * cell_count(box, problem) / _positions(problem.axes[2], box.w)


def is_lines(box: Box) -> Any:
    """Whether `lay_out_lines` takes it: its rows are one line each, or it is one row."""
    return (box.d == 1) & ((box.w <= LINE) | (box.n * box.h == 1))


def line_pitch(box: Box, problem: Problem) -> Any:
    """The cells from one line to the next."""
    return np.where(box.n * box.h == 1, LINE, _positions(problem.axes[2], box.w))


def best_box(problem: Problem, pixels: int, cost: Callable[[Box], np.ndarray], line: int = 1) -> Box:
    """The cheapest box of at most `pixels`, where its rows take up whole lines."""
    d, h, w = np.meshgrid(*(_even_sizes(axis.outputs, pixels) for axis in problem.axes), indexing="ij")
    n = np.minimum(pixels // (d * h * round_up(w, line)), batch := problem.batch)
    n, d, h, w = (size[n > 0] for size in (n, d, h, w))
    n = ceil_div(batch, ceil_div(batch, np.r_[n, ceil_div(3 * n, 4), ceil_div(n, 2), np.ones_like(n)]))
    boxes = Box(n, *(np.tile(size, 4) for size in (d, h, w)))
    best = np.argmin(cost(boxes))
    return Box(*(int(size[best]) for size in boxes))


def lay_out(box: Box, problem: Problem, rows: int) -> Halo:
    """The tables for a tile of `rows` rows. Those that the box leaves over get an image past the batch's end."""
    positions, taps = zip(*map(_along, problem.axes, box[1:]), strict=True)
    cells = _grid([np.arange(box.n), *positions])
    strides = np.cumprod([1, *map(len, positions[::-1])])[::-1]
    pixels = _grid([np.arange(size) for size in box])
    pixel_cells = pixels @ strides
    # Eight rows are read together, and are fastest from eight different banks, so take one from each bank in turn.
    banks = pixel_cells % 8
    by_bank = np.argsort(banks, kind="stable")
    rounds = np.arange(len(banks)) - np.searchsorted(banks[by_bank], banks[by_bank])
    order = by_bank[np.argsort(rounds, kind="stable")]
    spare = rows - len(pixels)
    return Halo(
        cells,
        np.r_[pixels[order], np.tile([problem.batch, 0, 0, 0], (spare, 1))],
        np.pad(pixel_cells[order], (0, spare), "edge"),
        _grid(taps) @ strides[1:],
    )


def lay_out_lines(box: Box, problem: Problem, rows: int) -> Halo:
    """The same with evenly spaced lines. Cells lie as (d, h, n, w), so the images' rows follow on without a gap."""
    (depths, heights, widths), taps = zip(*map(_along, problem.axes, box[1:]), strict=True)
    cells = _grid([depths, heights, np.arange(box.n), widths])[:, [2, 0, 1, 3]]
    line, column = np.divmod(np.arange(rows), LINE)
    h, n = np.divmod(line, box.n)
    h, w = (h, column) if box.n * box.h > 1 else (0 * h, np.arange(rows))
    pixels = np.stack([np.where((h < box.h) & (w < box.w), n, problem.batch), 0 * h, h, w], axis=1)
    strides = np.cumprod([box.n * len(widths), len(heights)])[::-1]
    return Halo(cells, pixels, line * line_pitch(box, problem) + column, _grid(taps) @ np.r_[strides, 1])


def _positions(axis: Axis, outputs: Any) -> Any:
    """How many different positions that many adjacent outputs read."""
    common = gcd(axis.stride, axis.dilation)
    phases = min(axis.kernel, axis.stride // common)
    return phases * outputs + (axis.kernel - phases) * np.minimum(axis.dilation // common, outputs)


def _along(axis: Axis, outputs: int) -> tuple[np.ndarray, np.ndarray]:
    """The positions read, in an order where tap k of output o reads entry `taps[k] + o`; and `taps`."""
    offsets = np.arange(axis.kernel) * axis.dilation
    read = np.unique(np.add.outer(offsets, np.arange(outputs) * axis.stride))
    order = np.argsort(read % axis.stride, kind="stable")
    return read[order], np.argsort(order)[np.searchsorted(read, offsets)]


def _even_sizes(total: int, most: int) -> np.ndarray:
    """The sizes up to `most` that no smaller one matches in the number of tiles over `total`, thinned out."""
    limits = np.r_[1:17, 20:65:4, 96:513:32]
    return np.unique(ceil_div(total, ceil_div(total, limits[limits <= most])))


def _grid(ranges: Sequence[np.ndarray]) -> np.ndarray:
    return np.stack(np.meshgrid(*ranges, indexing="ij"), axis=-1).reshape(-1, len(ranges))
