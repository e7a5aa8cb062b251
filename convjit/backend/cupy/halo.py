"""The box of pixels that a block of the dense kernel takes, and the tables that lay its halo out."""

from collections.abc import Callable, Sequence
from math import gcd
from typing import NamedTuple

import numpy as np

from convjit.counts import ceil_div
from convjit.geometry import Axis


class Box(NamedTuple):
    n: int
    d: int
    h: int
    w: int


class Halo(NamedTuple):
    cells: np.ndarray  # each cell's image, and its position from the box's first window
    pixels: np.ndarray  # each row of the tile's image and output, from the box's corner
    pixel_cells: np.ndarray  # the cell that each row reads under the first tap
    tap_cells: np.ndarray  # how many cells further on each tap reads


def cell_count(axis: Axis, outputs: np.ndarray | int) -> np.ndarray:
    """How many different positions that many adjacent outputs read."""
    common = gcd(axis.stride, axis.dilation)
    phases = min(axis.kernel, axis.stride // common)
    return phases * outputs + (axis.kernel - phases) * np.minimum(axis.dilation // common, outputs)


def best_box(batch: int, axes: Sequence[Axis], pixels: int, cost: Callable[..., np.ndarray]) -> Box:
    """The cheapest box of at most `pixels`. `cost` is given the number of boxes, and the cells and rows of a halo."""
    sizes = np.meshgrid(*(_even_sizes(axis.outputs, pixels) for axis in axes), indexing="ij")
    d, h, w = (size[np.prod(sizes, axis=0) <= pixels] for size in sizes)
    n = np.minimum(pixels // (d * h * w), batch)
    n = ceil_div(batch, ceil_div(batch, np.r_[n, ceil_div(3 * n, 4), ceil_div(n, 2), np.ones_like(n)]))
    d, h, w = (np.tile(size, 4) for size in (d, h, w))
    rows = n * cell_count(axes[0], d).astype(float) * cell_count(axes[1], h)
    boxes = ceil_div(batch, n).astype(float)
    for axis, size in zip(axes, (d, h, w), strict=True):
        boxes *= ceil_div(axis.outputs, size)
    best = np.argmin(cost(boxes, rows * cell_count(axes[2], w), rows))
    return Box(*(int(size[best]) for size in (n, d, h, w)))


def lay_out(box: Box, axes: Sequence[Axis], rows: int, batch: int) -> Halo:
    """The tables for a tile of `rows` rows. Those that the box leaves over get an image past the batch's end."""
    positions, taps = zip(*map(_along, axes, box[1:]), strict=True)
    cells = _grid([np.arange(box.n), *positions])
    steps = np.cumprod([1, *map(len, positions[::-1])])[::-1]
    pixels = _grid([np.arange(size) for size in box])
    pixel_cells = pixels @ steps
    # Eight rows are read together, and are fastest from eight different banks: deal them out by bank, in rounds.
    banks = pixel_cells % 8
    by_bank = np.argsort(banks, kind="stable")
    rounds = np.arange(len(banks)) - np.searchsorted(banks[by_bank], banks[by_bank])
    order = by_bank[np.argsort(rounds, kind="stable")]
    spare = rows - len(pixels)
    return Halo(
        cells,
        np.r_[pixels[order], np.tile([batch, 0, 0, 0], (spare, 1))],
        np.pad(pixel_cells[order], (0, spare), "edge"),
        _grid(taps) @ steps[1:],
    )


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
