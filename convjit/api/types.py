"""The types of the public options."""

from collections.abc import Sequence
from typing import Any, TypedDict

Array = Any  # NumPy, CuPy, PyTorch, Numba or Dask arrays, lists, and anything with DLPack
PerAxis = int | Sequence[int]
PaddingArgument = str | int | Sequence[str | int | Sequence[int]]
Modes = str | Sequence[str]
Activation = str | tuple[str, Any] | None


class WindowOptions(TypedDict, total=False):
    stride: PerAxis
    padding: PaddingArgument
    dilation: PerAxis
    padding_mode: Modes


class LinearOptions(WindowOptions, total=False):
    groups: int
    padding_value: complex | Sequence[complex]
    layout: str
    precision: str
    backend: str


class ConvOptions(LinearOptions, total=False):
    activation: Activation


class PoolOptions(TypedDict, total=False):
    stride: PerAxis | None
    padding: PaddingArgument
    dilation: PerAxis
    padding_mode: str | Sequence[str | None] | None
    padding_value: complex | Sequence[complex]
    ceil_mode: bool
    nan_policy: str
    layout: str
    backend: str


class PadOptions(TypedDict, total=False):
    padding_mode: Modes
    padding_value: complex | Sequence[complex]
    layout: str
    backend: str


class FilterOptions(WindowOptions, total=False):
    axes: PerAxis | None
    flip: bool
    dtype: Any
    nan_policy: str
    padding_value: complex | Sequence[complex]
    precision: str
    backend: str
