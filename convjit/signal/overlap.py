"""From two shapes and one of SciPy's modes to a filter of ours: which array slides, and over what padding."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from convjit.api.memo import remembered
from convjit.dispatch import options_key
from convjit.problem import OPERATIONS, Operation
from convjit.problem.dtypes import FLOAT32, FLOAT64, INT64, is_float

Shape = tuple[int, ...]

_MODES = ("full", "same", "valid")
_PRECISIONS = {"auto": "fast", "fft": "fast", "direct": "high"}


class Style(NamedTuple):
    """What tells SciPy's functions apart."""

    correlates: bool = False
    spectral: bool = False  # as fftconvolve: floating results, and an axis of one cell is broadcast even in "valid"
    as_correlate2d: bool = False  # an even kernel's "same" starts a cell later; "valid" conjugates the smaller array


class Overlap(NamedTuple):
    operation: Operation
    options: dict[str, Any]
    options_key: bytes | None
    swaps: bool  # in1 is the kernel
    conjugates: int | None  # 0 for in1, 1 for in2
    crop: tuple[slice, ...] | None  # of x, along the axes that are not filtered
    spread: Shape | None  # what x is then broadcast to
    kernel_index: tuple[Any, ...] | None
    x_type: np.dtype
    kernel_type: np.dtype
    computed_type: np.dtype
    result_type: np.dtype
    is_direct: bool = False  # none of the above has anything to do, which decides the speed of small calls


@remembered
def plan_overlap(
    style: Style, first: Shape, second: Shape, first_type: np.dtype, second_type: np.dtype,
    mode: Any, method: Any, axes: Any, border: str, fill: complex,
) -> Overlap:  # fmt: skip
    """`border` is our name for what lies around in1."""
    mode = _parse_word("mode", mode, _MODES, "acceptable mode flags are 'valid', 'same', or 'full'")
    method = _parse_word("method", method, _PRECISIONS, "acceptable method flags are 'auto', 'direct', or 'fft'")
    summed = _parse_axes(axes, len(first))
    if style.spectral:
        summed = [axis for axis in summed if 1 not in (first[axis], second[axis])]
    others = [axis for axis in range(len(first)) if axis not in summed]
    if any(len({1, first[axis], second[axis]}) > 2 for axis in others):
        raise ValueError(
            f"incompatible shapes for in1 and in2: {first} and {second}, on the axes that are not in axes."
        )
    if mode == "valid":
        border, fill, swaps = "zeros", 0, _second_holds_first(first, second, summed)
    else:
        swaps = border == "zeros" and _cells(second, summed) > _cells(first, summed)
    x, kernel = (second, first) if swaps else (first, second)

    # Every mode keeps a range of the full result.
    kept = []
    for axis, (size, taps) in enumerate(zip(x, kernel, strict=True)):
        full = size + taps - 1 if axis in summed else max(size, taps)
        length = {"full": full, "same": first[axis], "valid": size - taps + 1 if axis in summed else full}[mode]
        start = (full - length + (style.as_correlate2d and mode == "same")) // 2
        kept.append(range(start, start + length))
    filtered = [axis for axis in summed if kernel[axis] > 1]
    paired = [axis for axis in others if kernel[axis] > 1 and len(kept[axis]) > 1]
    if len(filtered) > 3:
        raise ValueError(
            f"in1 {first} and in2 {second} are both longer than one cell on {len(filtered)} axes; convjit convolves "
            "along at most three."
        )
    crop: list[Any] = [
        _slice(cells) if axis not in filtered and x[axis] > 1 else slice(None) for axis, cells in enumerate(kept)
    ]
    spread = tuple(x[axis] if axis in filtered else len(cells) for axis, cells in enumerate(kept))
    index: list[Any] = [
        slice(None) if axis in filtered + paired else kept[axis].start * (kernel[axis] > 1) for axis in range(len(x))
    ]
    padding = [(kernel[axis] - 1 - kept[axis].start, kept[axis].stop - x[axis]) for axis in filtered]
    if not filtered:  # a product, which is a filter of one tap along an axis that x gains
        crop, index, spread, padding = [*crop, None], [*index, None], (*spread, 1), [(0, 0)]

    result = _result_type(first_type, second_type, style.spectral and bool(summed))
    types = (second_type, first_type) if swaps else (first_type, second_type)
    x_type, kernel_type = (_stand_in(dtype, result) for dtype in types)
    computed = np.dtype("int8") if result.kind == "b" else _stand_in(result, result)
    conjugated = 0 if style.as_correlate2d and swaps and mode == "valid" else 1
    along = filtered or [len(x)]
    options = {
        "axes": tuple(along),
        "padding": tuple(padding),
        "padding_mode": border,
        "padding_value": fill,
        "flip": swaps or not style.correlates,
        "dtype": None if result == np.uint64 else computed.name,  # int64 wraps to the bits of the right uint64
        "precision": "high" if computed.kind in "iu" else _PRECISIONS[method],
        "skip_zeros": False,
    }
    if paired:
        options["kernel_axes"] = tuple(sorted(along + paired))
    overlap = Overlap(
        OPERATIONS["fftconvolve" if paired else f"filter{len(along)}d"],
        options,
        options_key(options),
        swaps,
        conjugated if style.correlates and (first_type, second_type)[conjugated].kind == "c" else None,
        None if spread == x else (*crop,),
        spread if any(x[axis] == 1 for axis in paired) else None,
        None if len(filtered) == len(x) > 0 else (*index,),
        computed if fill else x_type,
        kernel_type if computed.kind in "iu" or kernel_type.kind in "fc" else FLOAT64,
        computed,
        result,
    )
    keeps_types = (overlap.x_type, overlap.kernel_type, computed) == (first_type, second_type, result)
    rearranges = swaps or any(step is not None for step in (overlap.conjugates, overlap.crop, overlap.kernel_index))
    return overlap._replace(is_direct=keeps_types and not rearranges)


def _parse_word(name: str, word: Any, choices: Any, advice: str) -> str:
    if not isinstance(word, str) or word.lower() not in choices:
        raise ValueError(f"{name}={word!r} is unknown: {advice}.")
    return word.lower()


def _parse_axes(axes: Any, ndim: int) -> list[int]:
    if axes is None:
        return list(range(ndim))
    entries = axes if isinstance(axes, tuple) else (axes,)
    if not entries:
        raise ValueError("when provided, axes cannot be empty.")
    if not all(isinstance(entry, int) for entry in entries):
        raise ValueError(f"axes must be a scalar or iterable of integers, not {axes!r}.")
    if not all(-ndim <= entry < ndim for entry in entries):
        raise ValueError(f"axes exceeds dimensionality of input: {axes} for {ndim} axes.")
    if len(numbers := {entry % ndim for entry in entries}) < len(entries):
        raise ValueError(f"all axes must be unique, not {axes}.")
    return sorted(numbers)


def _second_holds_first(first: Shape, second: Shape, axes: Sequence[int]) -> bool:
    if all(first[axis] >= second[axis] for axis in axes):
        return False
    if all(first[axis] <= second[axis] for axis in axes):
        return True
    raise ValueError(
        f"For 'valid' mode, one must be at least as large as the other in every dimension, unlike {first} and {second}."
    )


def _cells(shape: Shape, axes: Sequence[int]) -> int:
    return prod(shape[axis] for axis in axes)


def _slice(cells: range) -> slice:
    return slice(cells.start, cells.stop)


def _result_type(first: np.dtype, second: np.dtype, spectral: bool) -> np.dtype:
    if spectral:
        first, second = (_as_transformed(dtype) for dtype in (first, second))
    return np.result_type(first, second)


def _as_transformed(dtype: np.dtype) -> np.dtype:
    return FLOAT64 if dtype.kind in "biu" else np.promote_types(dtype, FLOAT32)


def _stand_in(dtype: np.dtype, result: np.dtype) -> np.dtype:
    """The nearest type that the kernels have."""
    if dtype.kind not in "biufc" and not is_float(dtype):
        raise TypeError(f"in1 and in2 must hold numbers of a NumPy type, not {dtype}.")
    widest = {"u": INT64 if result.kind == "u" else FLOAT64, "f": FLOAT64, "c": np.dtype("complex128")}.get(
        dtype.kind, dtype
    )
    return widest if dtype.itemsize >= widest.itemsize else dtype
