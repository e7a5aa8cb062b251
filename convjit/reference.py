"""The plain definition of every operation: `np.pad`, then a float64 or integer sum over the window.

It is the "numpy" back end, and what every kernel is tested against, so it shares no index code with them.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from convjit.geometry import Axis
from convjit.problem import Direction, Problem, Reduction, Selection, View
from convjit.problem.activations import Activation, Leaky
from convjit.problem.dtypes import integer_range, is_float

_NUMPY_MODES: dict[str, Any] = {"reflect": "reflect", "symmetric": "symmetric", "replicate": "edge", "circular": "wrap"}

_ACTIVATIONS: dict[str | None, Callable[[np.ndarray], np.ndarray]] = {
    None: lambda v: v,
    "relu": lambda v: np.maximum(v, 0),
    "relu6": lambda v: np.clip(v, 0, 6),
    "elu": lambda v: np.where(v < 0, np.expm1(v), v),
    "gelu": lambda v: v / 2 * np.vectorize(math.erfc, otypes=[float])(-v / math.sqrt(2)),
    "silu": lambda v: v / (1 + np.exp(-v)),
    "sigmoid": lambda v: 1 / (1 + np.exp(-v)),
    "tanh": np.tanh,
    "hardswish": lambda v: v * np.clip(v + 3, 0, 6) / 6,
    "hardsigmoid": lambda v: np.clip(v + 3, 0, 6) / 6,
    "negative": np.negative,
    "square": np.square,
    "sqrt": np.sqrt,
}


@np.errstate(all="ignore")
def solve(problem: Problem, operands: Sequence[Any]) -> None:
    wide: Any = np.float64 if is_float(problem.sum_dtype) else object if problem.unwraps else np.int64
    operand_dtype = problem.operand_dtype
    if any(view.dtype.kind == "c" for view in problem.views):
        wide, operand_dtype = np.complex128, np.promote_types(operand_dtype, np.complex64)

    def rounded(view: View | None) -> np.ndarray:
        assert view is not None
        return resolve(view, operands).astype(operand_dtype).astype(wide)

    if problem.direction is Direction.INPUT_GRADIENT:
        target = problem.x
        w: Any = rounded(problem.w) if problem.w else np.ones((1, 1, 1, problem.groups, 1, 1), wide)  # for `pad`
        total = _input_gradient(problem, resolve(problem.y, operands).astype(wide), w)
    else:
        x = resolve(problem.x, operands).astype(wide)
        constant = np.array(problem.padding_value).astype(problem.x.dtype)
        padded = _pad(x, problem.axes, zero=0, constant=constant.astype(wide), ignored=problem.ignored_value)
        if problem.direction is Direction.WEIGHT_GRADIENT:
            assert problem.w is not None
            target, total = problem.w, _weight_gradient(problem, padded, rounded(problem.y))
        else:
            target, w = problem.y, problem.w and rounded(problem.w)
            if problem.factors:
                factors = [np.ones(1, wide) if view is None else rounded(view) for view in problem.factors]
                w = reduce(np.multiply.outer, [*factors, np.ones((problem.groups, 1, 1), wide)])
            total = _without_missing(problem, padded, w, operands) if problem.missing else _reduce(problem, padded, w)
    for addend in problem.bias, problem.residual:
        if addend is not None:
            total = total + rounded(addend)
    resolve(target, operands)[...] = _narrow(_activate(problem.activation, total), target.dtype)


@np.errstate(all="ignore")
def select(selection: Selection, operands: Sequence[Any]) -> None:
    """Find the number of each window's chosen cell, and move values along those."""
    x, y, keys = (resolve(view, operands) for view in (selection.x, selection.y, selection.keys))
    nowhere, sign = x.size, 1 if selection.reduction is Reduction.MAXIMUM else -1
    numbers = _pad(np.arange(nowhere).reshape(x.shape), selection.axes, nowhere, nowhere, nowhere)
    keys, chosen = np.append(sign * keys.astype(np.float64), -np.inf), np.full(y.shape, nowhere)
    for _, cells in _windows(numbers, selection.axes):
        chosen = np.where((chosen == nowhere) | (keys[cells] > keys[chosen]) | np.isnan(keys[cells]), cells, chosen)
    if selection.direction is Direction.FORWARD:
        y[...] = np.append(x.astype(np.float64), 0)[chosen]
    else:
        x[...] = np.bincount(chosen.ravel(), y.astype(np.float64).ravel(), nowhere + 1)[:nowhere].reshape(x.shape)


def _activate(activation: Activation | None, total: np.ndarray) -> np.ndarray:
    if isinstance(activation, Leaky):
        return np.where(total < 0, total * np.resize(activation.slopes, total.shape[-1]), total)
    return _ACTIVATIONS[activation](total)


def resolve(view: View, operands: Sequence[Any]) -> np.ndarray:
    """The NumPy array that `view` stands for."""
    operand = operands[view.slot]
    first = as_strided(operand.view(f"V{operand.itemsize}"), (1,), (operand.itemsize,)).view(np.uint8)
    start = as_strided(first, (2, view.dtype.itemsize), (view.offset, 1))[1].view(f"V{view.dtype.itemsize}")
    return as_strided(start, view.shape, view.strides).view(view.dtype)


def _pad(x: np.ndarray, axes: Sequence[Axis], zero: Any, constant: Any, ignored: Any) -> np.ndarray:
    """x with its padding, and with ignored cells for any overhang. Later steps own the corners."""
    values = {"zeros": zero, "constant": constant, "ignore": ignored}
    order = [*_NUMPY_MODES, *values]
    for number, axis in sorted(enumerate(axes, 1), key=lambda item: order.index(item[1].mode)):
        width = max(axis.before, axis.after, 0)
        widths = [(width, width) if other == number else (0, 0) for other in range(5)]
        x = np.moveaxis(np.pad(x, widths, _NUMPY_MODES.get(axis.mode, "constant")), number, 0)
        if axis.mode in values:
            x[:width] = x[width + axis.size :] = values[axis.mode]
        x = np.moveaxis(x[width - axis.before : max(width + axis.size + axis.after, 0)], 0, number)
    reach = [(axis.outputs - 1) * axis.stride + axis.span for axis in axes]
    overhang = [(0, max(needed - has, 0)) for needed, has in zip(reach, x.shape[1:4], strict=True)]
    return np.pad(x, [(0, 0), *overhang, (0, 0)], constant_values=np.array(ignored, x.dtype))


def _windows(padded: np.ndarray, axes: Sequence[Axis]) -> Iterator[tuple[tuple[int, ...], np.ndarray]]:
    """Each tap, with the cells that it meets in all the windows."""
    for tap in np.ndindex(*(axis.kernel for axis in axes)):
        shifted = padded[:, *(slice(k * a.dilation, None, a.stride) for k, a in zip(tap, axes, strict=True))]
        yield tap, shifted[:, *(slice(axis.outputs) for axis in axes)]


def _by_group(array: np.ndarray, groups: int) -> np.ndarray:
    """(N, D, H, W, C) as (groups, pixels, channels of the group)."""
    return array.reshape(-1, groups, array.shape[4] // groups).transpose(1, 0, 2)


def _product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """A matrix product per group. BLAS may skip a zero factor, which would lose the NaN of 0 * inf."""
    if a.shape[2] == 1:
        return a * b
    finite = a.dtype.kind not in "fc" or (np.isfinite(a).all() and np.isfinite(b).all())
    return a @ b if finite else np.einsum("gij,gjk->gik", a, b)


def _reduce(problem: Problem, padded: np.ndarray, w: Any) -> np.ndarray:
    return (_convolve if problem.reduction is Reduction.MULTIPLY else _pool)(problem, padded, w)


def _without_missing(problem: Problem, padded: np.ndarray, w: Any, operands: Sequence[Any]) -> np.ndarray:
    assert problem.missing is not None
    nan, mask, marks_empty = problem.missing
    masked = np.zeros(problem.x.shape, bool) if mask is None else resolve(mask, operands) != 0
    counts = ~_pad(masked, problem.axes, zero=False, constant=False, ignored=True) & ~(nan & np.isnan(padded))
    total = _reduce(problem, np.where(counts, padded, problem.ignored_value), w)
    if problem.reduction.selects:
        empty = _reduce(replace(problem, reduction=Reduction.MAXIMUM), counts, w) == 0
    else:
        weight = _reduce(problem, counts.astype(float), w)
        empty = ~(weight > 0) if w is None else weight == 0
        total = total / weight * (1 if w is None else w.sum((0, 1, 2, 4, 5)))
    return empty.astype(int) if marks_empty else np.where(empty, np.nan if total.dtype.kind == "f" else 0, total)


def _convolve(problem: Problem, padded: np.ndarray, w: np.ndarray) -> np.ndarray:
    total = np.zeros((problem.groups, problem.pixels, problem.group_outputs), padded.dtype)
    for tap, cells in _windows(padded, problem.axes):
        if w[tap].any() or not problem.skip_zeros:
            total += _product(_by_group(cells, problem.groups), w[tap])
    return total.transpose(1, 0, 2).reshape(problem.y.shape)


def _pool(problem: Problem, padded: np.ndarray, footprint: np.ndarray | None) -> np.ndarray:
    windows = (cells for tap, cells in _windows(padded, problem.axes) if footprint is None or footprint[tap].any())
    total = reduce(getattr(np, problem.reduction.operation), windows)
    if problem.reduction.selects:
        return total
    counted = _pad(np.ones((1, *problem.x.shape[1:4], 1)), problem.axes, zero=1, constant=1, ignored=0)
    return total / sum(cells for _, cells in _windows(counted, problem.axes))


def _weight_gradient(problem: Problem, padded: np.ndarray, dy: np.ndarray) -> np.ndarray:
    assert problem.w is not None
    total = np.zeros(problem.w.shape, padded.dtype)
    for tap, cells in _windows(padded, problem.axes):
        total[tap] = _product(_by_group(cells, problem.groups).transpose(0, 2, 1), _by_group(dy, problem.groups))
    return total


def _input_gradient(problem: Problem, dy: np.ndarray, w: np.ndarray) -> np.ndarray:
    """Pad an array of cell numbers, and send each product to the cell whose number its window meets."""
    shape = problem.x.shape
    nowhere = math.prod(shape)
    numbers = _pad(np.arange(nowhere).reshape(shape), problem.axes, nowhere, nowhere, nowhere)
    total = np.zeros(nowhere + 1, dy.dtype)
    for tap, cells in _windows(numbers, problem.axes):
        products = _product(_by_group(dy, problem.groups), w[tap].transpose(0, 2, 1))
        np.add.at(total, _by_group(cells, problem.groups), products)
    return total[:nowhere].reshape(shape)


def _narrow(total: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """To an integer type: half to even, saturating, with NaN as 0."""
    if is_float(dtype) or dtype.kind == "c":
        return (total.astype(np.float64) if total.dtype == object else total).astype(dtype)
    low, high = integer_range(dtype)
    if total.dtype == object:
        return total.clip(low, high).astype(dtype)
    if total.dtype.kind == "f":
        total = np.rint(np.where(np.isnan(total), 0, total))
    return np.where(total >= high, high, np.where(total <= low, low, total.astype(np.int64))).astype(dtype)
