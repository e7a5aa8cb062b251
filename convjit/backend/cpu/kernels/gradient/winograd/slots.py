"""The products that a window needs along each axis, and the slots that they are summed in."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from convjit.backend.cpu.kernels.winograd.algebra import matrices, split_axes
from convjit.problem import Problem

PATCH = 1, 2, 2


class Product(NamedTuple):
    """A sum of cells times a sum of outputs, each given by its coefficients. The cells are one stride apart."""

    cells: tuple[float, ...]
    outputs: tuple[float, ...]  # two for a pair, and one for a single

    @property
    def is_paired(self) -> bool:
        return len(self.outputs) > 1


class Slot(NamedTuple):
    """Products of one piece that add to each of its taps with the same weight."""

    first: int  # the piece's first tap
    weights: tuple[float, ...]
    products: list[Product]


def products(taps: int, outputs: int) -> list[tuple[Product, tuple[float, ...]]]:
    """Those of a piece, with their weights: first a pair's, if `outputs` is 2, and then a single's."""
    singles = [(Product((*row,), (1.0,)), (*row,)) for row in np.eye(taps).tolist()]
    if outputs == 1:
        return singles
    cells, weights, sums = matrices(outputs, taps)
    pairs = zip(cells.tolist(), sums.T.tolist(), weights.tolist(), strict=True)
    return [(Product((*x,), (*dy,)), (*weight,)) for x, dy, weight in pairs] + singles


def slots_of_piece(first: int, taps: int, outputs: int) -> list[Slot]:
    by_weights = defaultdict(list)
    for product, weights in products(taps, outputs):
        by_weights[weights].append(product)
    return [Slot(first, *each) for each in by_weights.items()]


def slots_along_axes(problem: Problem) -> list[list[list[Slot]]]:
    """By axis, and then by piece."""
    along = zip(split_axes(problem, PATCH), PATCH, strict=True)
    return [[slots_of_piece(first, taps, outputs) for first, taps in pieces] for pieces, outputs in along]
