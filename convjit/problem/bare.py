"""Finds a mask or a unit on an argument, which reading it as plain numbers would drop in silence."""

from collections.abc import Sequence
from typing import Any

import numpy as np

# The attributes in which np.ma, astropy, pint, unyt, netCDF4, PyTorch and their like keep what is not a number.
_CARRIED = {"mask": "mask", "get_mask": "mask", "unit": "unit", "units": "unit", "uncertainty": "uncertainty"}
_ADVICE = {
    "mask": "Filters and pools leave out the masked cells of an x from numpy.ma; elsewhere, fill them first.",
    "unit": "Convert it to the unit that you want, and pass the plain numbers.",
    "uncertainty": "Pass its data alone.",
}
_BARE_TYPES = frozenset((type(None), bool, int, float, complex, str, bytes, range, memoryview, np.ndarray))
_DEEPEST = 64  # NumPy's limit on axes, which also ends a list that holds itself


def check_bare(value: Any, name: str, honours_mask: bool = False) -> None:
    """Raise if `value`, or anything in it if it is a list, carries more than numbers."""
    _check(value, name, honours_mask and isinstance(value, np.ma.MaskedArray), depth=0)


def _check(value: Any, name: str, honours_mask: bool, depth: int) -> None:
    kind = type(value)
    if _is_bare(kind):
        return
    subject = f"{name} {'holds' if depth else 'is'}"
    found = dict.fromkeys(carried for attribute, carried in _CARRIED.items() if _carries(value, attribute))
    if lost := [carried for carried in found if not (honours_mask and carried == "mask")]:
        what = f"masked array ({kind.__name__})" if "mask" in lost else kind.__name__
        raise TypeError(f"{subject} a {what}, whose {' and '.join(lost)} would be lost. {_ADVICE[lost[0]]}")
    if depth and hasattr(kind, "__dask_graph__") and value.__dask_graph__() is not None:
        raise TypeError(f"{subject} a lazy array, which would be computed whole. Join the parts with dask.array.stack.")
    if hasattr(kind, "dims") and hasattr(kind, "data"):  # xarray's labels, around data of any kind
        _check(value.data, name, False, depth)
    if isinstance(value, Sequence) and depth < _DEEPEST and not all(map(_is_bare, set(map(type, value)))):
        for item in value:
            _check(item, name, False, depth + 1)


def _carries(value: Any, attribute: str) -> bool:
    if not hasattr(value, attribute):  # first, since torch.compile cannot look at a tensor's __dict__
        return False
    # Tables and xarray also serve their columns and metadata as attributes, and pandas has a method called mask.
    if not hasattr(type(value), attribute) and attribute not in getattr(value, "__dict__", ()):
        return False
    found = getattr(value, attribute)
    is_method = hasattr(found, "__self__")
    return found is not None and found is not False and (attribute == "get_mask" or not is_method)


def _is_bare(kind: type) -> bool:
    return kind in _BARE_TYPES or issubclass(kind, np.generic)
