"""`upfirdn`. No zero is inserted and no dropped sample is computed: each output meets only its own phase's taps."""

from math import gcd
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from convjit import xarray
from convjit.api.kinds import astype, beside, dtype_of, give, shape_of, take
from convjit.api.memo import remembered
from convjit.api.route import route
from convjit.api.types import Array
from convjit.arrays import device
from convjit.counts import ceil_div, round_up
from convjit.dispatch import options_key
from convjit.problem import OPERATIONS
from convjit.problem.dtypes import FLOAT32
from convjit.problem.options import LARGEST_OPTION
from convjit.problem.polyphase import PhaseGroup
from convjit.signal.extension import EXTENSIONS, extend

_MODES = {
    "constant": "constant",
    "symmetric": "symmetric",
    "reflect": "reflect",
    "edge": "replicate",
    "wrap": "circular",
}
_MOST_PHASE_GROUPS = 128  # each is a pass to plan
_PHASES_UNIT = 16  # what fills a vector


class _Bank(NamedTuple):
    """A filter cut into phases."""

    taps: np.ndarray  # (phase_groups, taps, phases): where each weight is in h, or len(h) for a zero
    phase_groups: tuple[tuple[int, ...], ...]
    stride: int
    reach: int  # the taps of one phase


class _Plan(NamedTuple):
    taps: np.ndarray
    groups_phases: bool  # phases with different windows share a pass, and have zeros for each other's cells
    options: dict[str, Any]
    options_key: bytes | None
    x_type: np.dtype
    result_type: np.dtype
    extension: tuple[str, int, int] | None
    outputs: int
    kept: tuple[slice, ...] | None  # unless the last frame is whole


def upfirdn(
    h: Array, x: Array, up: int = 1, down: int = 1, axis: int | str = -1, mode: str = "constant", cval: complex = 0
) -> Array:
    """Upsample x by `up`, apply the FIR filter h, and keep every `down`-th sample."""
    if getattr(h, "requires_grad", False):
        raise TypeError("upfirdn gives h no gradient; detach it, or use conv_transpose1d.")
    weights, signal = h, take(x, "x")
    if type(h) is not np.ndarray:
        weights = device.as_host_input(take(xarray.lay_kernel(h, "h", x, axis)[0], "h"), "h")
    if weights.ndim != 1 or not weights.size:
        raise ValueError(f"h must be 1-D with non-zero length, not of shape {weights.shape}.")
    axis = normalize_axis_index(axis if type(axis) is int else xarray.number_axes(axis, x), len(signal.shape))
    x_type = dtype_of(signal)
    plan = _plan(len(weights), shape_of(signal)[axis], axis, weights.dtype, x_type, up, down, mode, cval)
    if not signal.shape[axis]:
        shape = (*signal.shape[:axis], max(plan.outputs, 0), *signal.shape[axis + 1 :])
        return give(beside(np.zeros(shape, plan.result_type), signal), x)
    if x_type != plan.x_type:
        signal = astype(signal, plan.x_type)
    if plan.extension:
        signal = extend(signal, axis, *plan.extension)
    taps, options, key = np.zeros(len(weights) + 1, plan.result_type), plan.options, plan.options_key
    taps[:-1] = weights
    # The zeros around each phase's taps must not spread a NaN, and skipping them costs more than looking for one.
    if plan.groups_phases and not (type(signal) is np.ndarray and _is_finite(signal)):
        options, key = options | {"skip_zeros": True}, None
    result = route(OPERATIONS["upfirdn"], (signal, taps.take(plan.taps), None, None, None), options, None, key)
    return give(result if plan.kept is None else result[plan.kept], x)


def _is_finite(signal: np.ndarray) -> bool:
    return signal.dtype.kind in "biu" or bool(np.isfinite(signal).all())


@remembered
def _plan(
    length: int, size: int, axis: int, h_type: np.dtype, x_type: np.dtype, up: Any, down: Any, mode: Any, cval: Any
) -> _Plan:
    up, down = int(up), int(down)
    if not 1 <= min(up, down) <= max(up, down) <= LARGEST_OPTION:
        raise ValueError(f"Both up and down must be >= 1, and at most {LARGEST_OPTION:,}, not {up} and {down}.")
    if not isinstance(mode, str) or (mode := mode.lower()) not in (*_MODES, *EXTENSIONS):
        raise ValueError(f"Unknown mode: {mode!r} is not one of {', '.join(map(repr, (*_MODES, *EXTENSIONS)))}.")
    dtype = np.result_type(h_type, x_type, FLOAT32)
    if (cval and mode == "constant") or mode in EXTENSIONS or x_type == np.uint64:
        x_type = dtype
    outputs, bank = ((size - 1) * up + length - 1) // down + 1, _cut(length, up, down)
    last = PhaseGroup(*bank.phase_groups[-1])
    phases = last.first_phase + last.phases
    frames = ceil_div(outputs, phases)
    padding = bank.reach - 1, (frames - 1) * bank.stride + last.first_tap + last.taps - (bank.reach - 1) - size
    cval, extension = cval if mode == "constant" else 0, None
    if mode in EXTENSIONS:
        extension, padding = (mode, padding[0], max(padding[1], 0)), (0, min(padding[1], 0))
    options = {
        "axes": axis,
        "phase_groups": bank.phase_groups,
        "stride": bank.stride,
        "padding": (padding,),
        "padding_mode": _MODES.get(mode, "constant"),
        "padding_value": cval,
        "dtype": dtype.name,
        "skip_zeros": False,
    }
    kept = (*[slice(None)] * axis, slice(outputs)) if outputs % phases else None
    groups_phases = bank.stride > 1 and bank.taps.shape[2] > 1
    return _Plan(bank.taps, groups_phases, options, options_key(options), x_type, dtype, extension, outputs, kept)


def _cut(length: int, up: int, down: int) -> _Bank:
    """Output `frame * up + phase` ends at sample `frame * down + phase * down // up`, and starts a filter earlier."""
    common = gcd(up, down)
    up, down = up // common, down // common
    reach = ceil_div(length, up * common)
    # In a group this wide, about half of the weights are zeros.
    width = max(ceil_div(reach * up, down), ceil_div(up, _MOST_PHASE_GROUPS))
    width = min(round_up(width, _PHASES_UNIT) if 4 * width >= _PHASES_UNIT else width, up)
    firsts = np.arange(0, up, width)
    lasts = np.minimum(firsts + width, up) - 1
    starts = firsts * down // up
    spans = lasts * down // up - starts + reach
    phases = firsts[:, None, None] + np.arange(width)
    samples = starts[:, None, None] + np.arange(spans.max())[:, None] - (reach - 1)
    taps = (phases * down - samples * up) * common
    phase_groups = np.stack([firsts, lasts - firsts + 1, starts, spans], axis=1).tolist()
    return _Bank(np.where((taps >= 0) & (taps < length), taps, length), tuple(map(tuple, phase_groups)), down, reach)
