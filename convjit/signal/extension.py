"""The modes of `upfirdn` that compute their cells, where a padding mode only copies them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from convjit.api.kinds import beside, dtype_of, namespace

# For positions outside a signal of some size: pairs of a factor and a cell, whose products add up to each position's.
Terms = list[tuple[Any, Any]]


def _antisymmetric(positions: np.ndarray, size: int) -> Terms:
    turns, rest = np.divmod(positions, size)
    return [(1 - turns % 2 * 2, np.where(turns % 2, size - 1 - rest, rest))]


def _antireflect(positions: np.ndarray, size: int) -> Terms:
    turns, rest = np.divmod(positions, max(size - 1, 1))
    odd = turns % 2
    return [(1 - 2 * odd, np.where(odd, size - 1 - rest, rest)), (turns + odd, size - 1), (odd - turns, 0)]


def _line(positions: np.ndarray, size: int) -> Terms:
    share = positions / max(size - 1, 1)
    return [(1 - share, 0), (share, size - 1)]


def _smooth(positions: np.ndarray, size: int) -> Terms:
    edge = positions.clip(0, size - 1)
    beyond = abs(positions - edge)
    return [(1 + beyond, edge), (-beyond, (edge - np.sign(positions)).clip(0, size - 1))]


EXTENSIONS: dict[str, Callable[[np.ndarray, int], Terms]] = {
    "antisymmetric": _antisymmetric,
    "antireflect": _antireflect,
    "line": _line,
    "smooth": _smooth,
}


def extend(x: Any, axis: int, mode: str, before: int, after: int) -> Any:
    """A copy of floating x, with that many cells added at each end of `axis`."""
    size, along = x.shape[axis], (-1,) + (1,) * (x.ndim - 1 - axis)

    def border(positions: np.ndarray) -> Any:
        return sum(
            x[(slice(None),) * axis + (np.full_like(positions, cells),)]
            * beside(factors.astype(dtype_of(x)).reshape(along), x)
            for factors, cells in EXTENSIONS[mode](positions, size)
        )

    return namespace(x).concatenate([border(np.arange(-before, 0)), x, border(np.arange(size, size + after))], axis)
