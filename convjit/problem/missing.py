"""Which cells a filter or pool leaves out: NaN under `nan_policy="omit"`, and those under a mask."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from convjit.problem.dtypes import INTEGERS, Types, is_float
from convjit.problem.model import FIRST, MASK, Missing
from convjit.problem.options import parse_name

_POLICIES = ("propagate", "omit")


def omits_nan(policy: Any) -> bool:
    hints = {"interpolate": "astropy's 'interpolate' is 'omit' here."}
    return parse_name("nan_policy", policy, _POLICIES, hints) == "omit"


def parse_missing(operands: Sequence[Any], options: Mapping[str, Any]) -> Missing | None:
    """Without the mask's view, which depends on the problem. None if no cell can be missing."""
    omits, is_masked = omits_nan(options.get("nan_policy", "propagate")), operands[MASK] is not None
    if (omits or is_masked) and any(spec is not None and spec.dtype.kind == "c" for spec in operands):
        raise TypeError("Complex numbers take neither nan_policy='omit' nor a masked array; filter each part apart.")
    nan = omits and is_float(operands[FIRST].dtype)
    return Missing(nan, marks_empty=options.get("marks_empty", False)) if nan or is_masked else None


def with_marks(types: Types, missing: Missing | None) -> Types:
    return types._replace(result=np.dtype(bool)) if missing and missing.marks_empty else types


def check_kernel_sum(factors: Sequence[np.ndarray]) -> None:
    """The cells that remain stand in for the others in proportion to the kernel's sum, so it must have one."""
    for factor in factors:
        if not factor.size or not (is_float(factor.dtype) or factor.dtype in INTEGERS):
            return  # the call is refused for that, with a better message
        taps = factor.astype(np.float64)
        rounding = np.finfo(np.float32 if factor.itemsize < 8 else np.float64).eps * np.abs(taps).sum()
        if abs(taps.sum()) <= rounding < np.inf:
            raise ValueError(
                "The kernel sums to zero, so it cannot be rescaled over the cells that are not missing. "
                "Fill them with a smoothing kernel first, and then filter."
            )
