"""The Toom-Cook matrices of F(outputs, taps), and how a filter splits into pieces that use them."""

from collections import Counter
from functools import cache
from itertools import product
from math import inf, prod
from typing import NamedTuple

import numpy as np

from convjit.backend.cpu.tiling.boxes import Cut
from convjit.counts import split_taps
from convjit.problem import Problem

_FINITE_POINTS = (0, 1, -1, 2, -2, 3, -3)
_LONGEST_PIECE = {1: 1, 2: 3, 4: 5}  # taps, by the outputs of a patch


class Matrices(NamedTuple):
    """y = output @ ((weight @ taps) * (input @ cells))."""

    input: np.ndarray
    weight: np.ndarray
    output: np.ndarray


def points(outputs: int, taps: int) -> tuple[float, ...]:
    return (*_FINITE_POINTS[: outputs + taps - 2], inf)


@cache
def matrices(outputs: int, taps: int) -> Matrices:
    def powers(count: int) -> np.ndarray:
        return np.vstack([np.vander(finite, count, increasing=True), np.eye(count)[-1]])

    finite = np.array(points(outputs, taps)[:-1], float)
    # Lagrange's denominators move to the weights, which leaves the input's matrix whole numbers.
    scale = np.abs([*((point - finite[finite != point]).prod() for point in finite), 1])[:, None]
    interpolation = np.linalg.inv(powers(outputs + taps - 1)).T
    return Matrices(np.rint(interpolation * scale), powers(taps) / scale, powers(outputs).T)


class Piece(NamedTuple):
    """A box of taps, one stride apart, and the slot of each of its points among all the pieces'."""

    first: tuple[int, ...]
    taps: tuple[int, ...]
    slots: list[int]


class Scheme(NamedTuple):
    """Slots are ordered by point, and `depths` counts those of each point."""

    patch: tuple[int, ...]
    longest: tuple[int, ...]  # the taps of the largest piece, whose points include all the others'
    strides: tuple[int, ...]
    pieces: list[Piece]
    depths: list[int]

    @property
    def slots(self) -> int:
        return sum(self.depths)


def patch_of(problem: Problem, size: int) -> tuple[int, ...]:
    """`size` outputs along each axis that gains from it. Three axes of large patches would lose too much accuracy."""
    patch = [size if cut.window > cut.cell_stride else 1 for cut in map(Cut.along, problem.axes)]
    return (1, *patch[1:]) if prod(patch) > 16 else (*patch,)


def split_axes(problem: Problem, patch: tuple[int, ...]) -> list[list[tuple[int, int]]]:
    cuts = map(Cut.along, problem.axes)
    return [split_taps(c.window, c.cell_stride, _LONGEST_PIECE[size]) for c, size in zip(cuts, patch, strict=True)]


def make_scheme(problem: Problem, size: int) -> Scheme:
    patch = patch_of(problem, size)
    along = split_axes(problem, patch)
    boxes = [tuple(zip(*parts, strict=True)) for parts in product(*along)]
    longest = tuple(max(taps for _, taps in parts) for parts in along)
    used = [list(product(*map(points, patch, taps))) for _, taps in boxes]
    order, counts = list(product(*map(points, patch, longest))), Counter(point for each in used for point in each)
    depths = [counts[point] for point in order]
    free = {
        point: iter(range(stop - counts[point], stop)) for point, stop in zip(order, np.cumsum(depths), strict=True)
    }
    slots = ([int(next(free[point])) for point in each] for each in used)
    pieces = [Piece(first, taps, places) for (first, taps), places in zip(boxes, slots, strict=True)]
    return Scheme(patch, longest, tuple(Cut.along(axis).cell_stride for axis in problem.axes), pieces, depths)
