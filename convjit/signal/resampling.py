"""`upfirdn`. No zero is inserted and no dropped sample is computed: each output meets only its own phase's taps."""

from math import gcd
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from convjit import xarray
from convjit.api.kinds import astype, dtype_of, give, remembered, shape_of, take
from convjit.api.route import route
from convjit.api.types import Array
from convjit.arrays import device
from convjit.counts import ceil_div, round_up
from convjit.problem import OPERATIONS
from convjit.problem.dtypes import FLOAT32, FLOAT64
from convjit.problem.options import LARGEST_OPTION
from convjit.problem.polyphase import Band
from convjit.signal.extension import EXTENSIONS, extend

_MODES = {
    "constant": "constant",
    "symmetric": "symmetric",
    "reflect": "reflect",
    "edge": "replicate",
    "wrap": "circular",
}
_MOST_BANDS = 128  # each is a pass to plan
_PHASES_UNIT = 16  # what fills a vector


class _Bank(NamedTuple):
    """A filter cut into phases."""

    taps: np.ndarray  # (bands, taps, phases): where each weight is in h, or len(h) for a zero
    bands: tuple[tuple[int, ...], ...]
    stride: int
    reach: int  # the taps of one phase


def upfirdn(
    h: Array, x: Array, up: int = 1, down: int = 1, axis: int | str = -1, mode: str = "constant", cval: complex = 0
) -> Array:
    """Upsample x by `up`, apply the FIR filter h, and keep every `down`-th sample."""
    if getattr(h, "requires_grad", False):
        raise TypeError("upfirdn gives h no gradient; detach it, or use conv_transpose1d.")
    weights, signal = device.as_host_input(take(h, "h"), "h"), take(x, "x")
    if weights.ndim != 1 or not weights.size:
        raise ValueError(f"h must be 1-D with non-zero length, not of shape {weights.shape}.")
    axis = normalize_axis_index(axis if type(axis) is int else xarray.number_axes(axis, x), signal.ndim)
    known = len(weights), shape_of(signal)[axis], axis, weights.dtype, dtype_of(signal)
    bank, options, x_type, dtype, outputs, extension = _plan(known, up, down, mode, cval)
    signal = astype(signal, x_type)
    if extension:
        signal = extend(signal, axis, *extension)
    matrix = np.zeros(len(weights) + 1, dtype)
    matrix[:-1] = weights
    # The zeros around each phase's taps must not spread a NaN, and skipping them costs more than looking for one.
    if bank.stride > 1 and bank.taps.shape[2] > 1 and not (type(signal) is np.ndarray and _is_finite(signal)):
        options = options | {"skip_zeros": True}
    result = route(OPERATIONS["upfirdn"], (signal, matrix[bank.taps], None, None, None), options)
    return give(result if result.shape[axis] == outputs else result[(slice(None),) * axis + (slice(outputs),)], x)


def _is_finite(signal: np.ndarray) -> bool:
    return signal.dtype.kind in "biu" or bool(np.isfinite(signal).all())


@remembered
def _plan(
    length: int, size: int, axis: int, h_type: np.dtype, x_type: np.dtype, up: Any, down: Any, mode: Any, cval: Any
) -> tuple[Any, ...]:
    up, down = int(up), int(down)
    if not 1 <= min(up, down) <= max(up, down) <= LARGEST_OPTION:
        raise ValueError(f"Both up and down must be >= 1, and at most {LARGEST_OPTION:,}, not {up} and {down}.")
    if not isinstance(mode, str) or (mode := mode.lower()) not in (*_MODES, *EXTENSIONS):
        raise ValueError(f"Unknown mode: {mode!r} is not one of {', '.join(map(repr, (*_MODES, *EXTENSIONS)))}.")
    dtype = np.result_type(h_type, x_type, FLOAT32)
    outputs, bank = ((size - 1) * up + length - 1) // down + 1, _cut(length, up, down)
    last = Band(*bank.bands[-1])
    frames = ceil_div(outputs, last.first_phase + last.phases)
    padding = bank.reach - 1, (frames - 1) * bank.stride + last.first_tap + last.taps - (bank.reach - 1) - size
    cval, extension = cval if mode == "constant" else 0, None
    if mode in EXTENSIONS:
        extension, padding = (mode, padding[0], max(padding[1], 0)), (0, min(padding[1], 0))
    options = {
        "axes": axis,
        "bands": bank.bands,
        "stride": bank.stride,
        "padding": (padding,),
        "padding_mode": _MODES.get(mode, "constant"),
        "padding_value": cval,
        "dtype": dtype.name,
        "skip_zeros": False,
    }
    return (
        bank,
        options,
        dtype if cval or extension else FLOAT64 if x_type == np.uint64 else x_type,
        dtype,
        outputs,
        extension,
    )


def _cut(length: int, up: int, down: int) -> _Bank:
    """Output `frame * up + phase` ends at sample `frame * down + phase * down // up`, and starts a filter earlier."""
    common = gcd(up, down)
    up, down = up // common, down // common
    reach = ceil_div(length, up * common)
    # In a band this wide, about half of the weights are zeros.
    width = max(ceil_div(reach * up, down), ceil_div(up, _MOST_BANDS))
    width = min(round_up(width, _PHASES_UNIT) if 4 * width >= _PHASES_UNIT else width, up)
    firsts = np.arange(0, up, width)
    lasts = np.minimum(firsts + width, up) - 1
    starts = firsts * down // up
    spans = lasts * down // up - starts + reach
    phases = firsts[:, None, None] + np.arange(width)
    samples = starts[:, None, None] + np.arange(spans.max())[:, None] - (reach - 1)
    taps = (phases * down - samples * up) * common
    bands = np.stack([firsts, lasts - firsts + 1, starts, spans], axis=1).tolist()
    return _Bank(np.where((taps >= 0) & (taps < length), taps, length), tuple(map(tuple, bands)), down, reach)
