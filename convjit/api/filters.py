"""Image and signal filters, for those who come from OpenCV and SciPy."""

from collections.abc import Sequence
from math import prod
from typing import Any, Unpack

import numpy as np
from numpy import ndarray

from convjit import hosting, xarray
from convjit.api.recording import recording
from convjit.api.route import route, torch_adapter
from convjit.api.types import Array, FilterOptions
from convjit.arrays import device, host
from convjit.dispatch import Options
from convjit.problem import OPERATIONS, Operation
from convjit.problem.dtypes import is_float
from convjit.problem.factors import factors_of, gain_of, join_factors, split_factors
from convjit.problem.missing import check_kernel_sum, omits_nan
from convjit.shortcut.host import attempt_separable

_MANY_TAPS = 2000  # NumPy counts this many quicker as bools
_SLOWLY_COUNTED_TAPS, _FEW_OUTPUTS = 30_000, 16  # with both, a kernel's zeros are skipped but not counted


def filter2d(x: Array, kernel: Array, *, out: Array = None, **options: Unpack[FilterOptions]) -> Array:
    """Apply one kernel along two axes, to each other position on its own. The defaults match ``cv2.filter2D``.

    Zero taps are skipped, so a NaN reaches only the outputs that weigh it.

    Parameters
    ----------
    x : array
        With two or more axes.
    kernel : array
        2-D.
    axes : pair of int, optional
        The axes of x that the kernel's lie along. The default is the leading ones.
    flip : bool
        True for convolution proper; the default is correlation.
    padding : default "SAME_LOWER"
    padding_mode : default "reflect"
    dtype : optional
        The result's type. An integer type rounds once, half to even, and saturates, with NaN as 0. By default an 8- or
        16-bit image with a floating kernel gives float32.
    nan_policy : "propagate" or "omit"
        With "omit", NaN cells do not count, and the weights of the others are rescaled to the whole kernel's sum. A
        window with no cell gives NaN. The masked cells of a masked array are always omitted.
    stride, dilation, padding_value, precision, out, backend
        As in `conv2d`. A `padding_value` per channel runs along the last axis that is not filtered.

    Returns
    -------
    array
        With its axes in the same memory order as x's.

    Examples
    --------
    >>> filter2d(np.array([[0, 100, 250]], np.uint8), [[-0.5, 2, -0.5]], dtype="uint8")
    array([[  0,  75, 255]], dtype=uint8)
    """
    return _filter("filter2d", x, kernel, out, options)


def filter1d(x: Array, kernel: Array, *, out: Array = None, **options: Unpack[FilterOptions]) -> Array:
    """Apply one kernel along one axis, the first by default.

    Parameters
    ----------
    x, kernel, out, **options
        As in `filter2d`, with a 1-D kernel.

    Returns
    -------
    array
    """
    return _filter("filter1d", x, kernel, out, options)


def filter3d(x: Array, kernel: Array, *, out: Array = None, **options: Unpack[FilterOptions]) -> Array:
    """Apply one kernel along three axes, the leading ones by default.

    Parameters
    ----------
    x, kernel, out, **options
        As in `filter2d`, with a 3-D kernel.

    Returns
    -------
    array
    """
    return _filter("filter3d", x, kernel, out, options)


def separable_filter(
    x: Array, kernels: Sequence[Array], *, out: Array = None, **options: Unpack[FilterOptions]
) -> Array:
    """Filter with the outer product of 1-D kernels, one axis after another, rounding only at the end.

    Parameters
    ----------
    x : array
    kernels : sequence of array
        One to three 1-D kernels, one for each of `axes`.
    out, **options
        As in `filter2d`.

    Returns
    -------
    array

    Examples
    --------
    >>> separable_filter(np.eye(3), [[1, 2, 1], [-1, 0, 1]])[1]
    array([0., 0., 0.])
    """
    is_plain = type(x) is ndarray and type(kernels) in (list, tuple)
    if is_plain and recording.get() is None and not hosting.tracing_compiler():
        result = attempt_separable(_join, x, kernels, out, options)
        if result is not None:
            return result
    if xarray.is_labelled(x):
        kernels, axes = xarray.lay_factors(kernels, x, options.get("axes"))
        options["axes"] = xarray.number_axes(axes, x)
    operation, kernel, derived = _join(kernels, options)
    return route(operation, (x, kernel, None, None, out), derived)


def _join(kernels: Sequence[Array], options: Options) -> tuple[Operation, Array, Options]:
    name, kernel, facts = _study(kernels)
    options = {**options, **facts}
    _check_omission(kernel, options)
    return OPERATIONS[name], kernel, options


def _study(kernels: Sequence[Array]) -> tuple[str, Array, dict[str, Any]]:
    """The operation that applies these kernels, its one kernel, and the options that follow from their values."""
    parts = kernels if isinstance(kernels, list | tuple) else [kernels]
    adapter = torch_adapter() if any(map(host.is_torch, parts)) else None
    if adapter and adapter.hides_values(parts):
        joined, lengths = adapter.join_traced(kernels)
        return "separable_filter", joined, {"skip_zeros": True, "gain": None, "lengths": lengths}
    values, lengths = join_factors(kernels, device.as_host_input)
    joined = adapter.rejoin(values, kernels) if adapter else values
    facts: dict[str, Any] = {"skip_zeros": True, "gain": None}
    if is_float(values.dtype) and np.count_nonzero(np.isfinite(values)) < values.size:
        with np.errstate(all="ignore"):
            if not np.isnan(values).any():  # an infinite tap must meet each pixel, and not a sum of them
                return f"filter{len(lengths)}d", prod(split_factors(joined, lengths)), facts
            joined = joined + joined.sum()  # all NaN, as every result is, even where a factor is all zeros
    elif joined is values:
        facts["skip_zeros"] = int(np.count_nonzero(values)) < values.size
        if values.dtype.kind in "iu" or (is_float(values.dtype) and (values == np.trunc(values)).all()):
            facts["gain"] = gain_of(split_factors(values, lengths))
    return "separable_filter", joined, {**facts, "lengths": lengths}


def _filter(name: str, x: Array, kernel: Array, out: Array, options: Any) -> Array:
    """It adds to `options`."""
    if type(x) is not ndarray and xarray.is_labelled(x):
        kernel, axes = xarray.lay_kernel(kernel, "kernel", x, options.get("axes"))
        kernel, options["axes"] = xarray.unlabel(kernel, "kernel"), xarray.number_axes(axes, x)
    # Skipping zeros takes a slower kernel, and a sum that may pass int64 many passes. Rule both out where that is free.
    if type(kernel) is not ndarray and isinstance(kernel, list | tuple):
        kernel = host.as_input(kernel, "kernel")
    options["skip_zeros"], options["gain"] = True, None
    if type(kernel) is ndarray:
        size = kernel.size
        if size < _SLOWLY_COUNTED_TAPS or not _has_few_outputs(x, kernel, options):
            zero_taps = size - int(np.count_nonzero(kernel if size < _MANY_TAPS else kernel != 0))
            options["zero_taps"], options["skip_zeros"] = zero_taps, zero_taps > 0
        if kernel.dtype.kind in "iu" and options.get("dtype") is not None:
            options["gain"] = gain_of([kernel])
    if "nan_policy" in options:
        _check_omission(kernel, options)
    return route(OPERATIONS[name], (x, kernel, None, None, out), options)


def _has_few_outputs(x: Array, kernel: ndarray, options: Options) -> bool:
    """Whether a look through the kernel would take about as long as the sums."""
    padding = options.get("padding")
    if type(x) is not ndarray or x.ndim != kernel.ndim or not (isinstance(padding, str) and padding.upper() == "VALID"):
        return False
    return prod(size - taps + 1 for size, taps in zip(x.shape, kernel.shape, strict=True)) <= _FEW_OUTPUTS


def _check_omission(kernel: Array, options: Options) -> None:
    if omits_nan(options.get("nan_policy", "propagate")):
        check_kernel_sum(factors_of(device.as_host_input(xarray.unlabel(kernel, "kernel"), "kernel"), options))
