"""The 1-D kernels of a separable filter, which travel end to end as one operand."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise
from math import prod
from typing import Any

import numpy as np


def join_factors(kernels: Any, as_array: Callable[[Any, str], np.ndarray]) -> tuple[np.ndarray, tuple[int, ...]]:
    """The 1-D kernels of a separable filter end to end, and their lengths. OpenCV's column vectors count as 1-D."""
    wanted = "kernels must be a sequence of one to three 1-D kernels, one per axis, such as [k, k]"
    if not hasattr(kernels, "__len__") or getattr(kernels, "ndim", 1) == 0:
        raise TypeError(f"{wanted}, not {kernels!r}.")
    if getattr(kernels, "shape", ()) in ((2, 2), (3, 3)):
        raise ValueError(f"{wanted}. A square array may be one 2-D kernel: pass it to filter2d, or pass list(kernels).")
    factors = [kernel if type(kernel) is np.ndarray else as_array(kernel, "kernels") for kernel in kernels]
    lengths = tuple([factor.size for factor in factors if factor.size in factor.shape])
    if not 1 <= len(lengths) == len(factors) <= 3:
        raise ValueError(f"{wanted}; the shapes given are {[factor.shape for factor in factors]}.")
    try:
        return np.concatenate(factors, axis=None), lengths
    except np.exceptions.DTypePromotionError:
        raise TypeError(f"kernels have no common type: {[str(factor.dtype) for factor in factors]}.") from None


def split_factors(joined: Any, lengths: Sequence[int]) -> list[Any]:
    """The factors that lie end to end in an array or tensor, shaped so that their product is the whole kernel."""
    ends = enumerate(pairwise(accumulate(lengths, initial=0)))
    return [joined[start:stop].reshape(-1, *(1,) * (len(lengths) - 1 - axis)) for axis, (start, stop) in ends]


def factors_of(kernel: np.ndarray, options: Mapping[str, Any]) -> list[np.ndarray]:
    """The arrays whose product is the kernel of a filter with these options."""
    return split_factors(kernel, options["lengths"]) if "lengths" in options else [kernel]


def gain_of(factors: Sequence[np.ndarray]) -> int:
    """A power of two, so that kernels share plans, above the sum of the magnitudes of the factors' outer product."""
    return 1 << prod(max(sum(abs(int(tap)) for tap in factor.ravel().tolist()), 1) for factor in factors).bit_length()
