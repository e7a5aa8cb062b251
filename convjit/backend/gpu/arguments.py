"""A `Problem` as kernels receive it: the constants that they are compiled for, and the numbers that they are passed."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from convjit.geometry import border_table
from convjit.problem import Direction, Problem, View
from convjit.problem.activations import activation_name
from convjit.problem.dtypes import INT32, INT64, is_float, longest_chain

MOST_THREADS = 256

# Tiles hang over an axis's end by fewer outputs than this.
_OVERHANG = 2**14

_AXES = ("n", "d", "h", "w", "channel")
_WEIGHT_AXES = ("d", "h", "w", "group", "input", "output")

Fields = Mapping[str, Any]  # integers, and more `Fields`


class Choice(NamedTuple):
    """A member of one of the kernels' enumerations."""

    kind: str
    name: str


Constants = Mapping[str, int | np.dtype | Choice]


def divisor(value: int) -> Fields:
    """For n under 2**31, `n // value` is `n * magic >> shift`. Larger n take a true division."""
    shift = 31 + (value - 1).bit_length()
    return {"value": value, "negative": -value, "magic": -(-(1 << shift) // value), "shift": shift}


def divisors(**values: int) -> dict[str, Fields]:
    return {name: divisor(value) for name, value in values.items()}


def oriented(problem: Problem) -> Problem:
    """Kernels read x and write y, in a transpose too."""
    if problem.direction is not Direction.INPUT_GRADIENT:
        return problem
    return replace(problem, x=problem.y, y=problem.x, w=problem.w and problem.w.permute(0, 1, 2, 3, 5, 4))


def views(problem: Problem) -> tuple[View | None, ...]:
    """What a kernel's first five pointers point at: x, the weights, bias, the residual or mask, and y."""
    factors = [view._replace(offset=0) for view in problem.factors if view is not None]
    return problem.x, factors[0] if factors else problem.w, problem.bias, _residual_or_mask(problem), problem.y


def along_channels(view: View) -> bool:
    """Whether an (N, D, H, W, C) view has its channels closer together than its pixels."""
    strides = [abs(pitch) for pitch, extent in zip(view.strides[1:4], view.shape[1:4], strict=True) if extent > 1]
    return view.shape[4] > 1 and abs(view.strides[4]) <= min(strides, default=2**63)


def index_type(problem: Problem, scratch_bytes: int = 0) -> np.dtype:
    """int32 if every offset, position and count fits with room to spare, since 64-bit arithmetic is emulated."""
    numbers = [scratch_bytes, 3 * problem.x.shape[4]]
    numbers += [(axis.outputs + _OVERHANG) * axis.stride + axis.span + abs(axis.before) for axis in problem.axes]
    for view in filter(None, (*views(problem), *problem.factors)):
        reach = sum(abs(pitch) * extent for pitch, extent in zip(view.strides, view.shape, strict=True) if extent > 1)
        numbers += [reach // view.dtype.itemsize, int(np.prod(view.shape, dtype=object))]
    return INT32 if max(numbers) < 2**30 else INT64


def constants(problem: Problem, terms: int = 0) -> Constants:
    """What every kernel is compiled for, where a thread adds up to `terms` terms into one sum."""
    x, w, bias, residual, y = ((view or problem.x).dtype for view in views(problem))
    chain = longest_chain(problem.sum_dtype)
    return {
        **{"X": x, "W": w, "Bias": bias, "Residual": residual, "Y": y},
        **{"Sum": problem.sum_dtype, "Operand": problem.operand_dtype},
        "HAS_BIAS": problem.bias is not None,
        "HAS_RESIDUAL": problem.residual is not None,
        "SEPARABLE": bool(problem.factors),
        "WEIGHTED": bool(problem.w or problem.factors),
        "SKIP_ZEROS": problem.skip_zeros,
        "SKIP_PADDING": problem.skip_padding,
        "LONG_SUM": terms > chain and is_float(problem.sum_dtype) and not problem.reduction.selects,
        "LONGEST_BLOCK": (chain - chain // 16) // (2 if problem.factors else 1),  # rows, and then columns
        "REDUCTION": Choice("Reduction", problem.reduction.value),
        "ACTIVATION": Choice("Activation", activation_name(problem.activation) or "none"),
        "MOST_THREADS": MOST_THREADS,
        "RESIDENT": 4,
    }


def weight_constants(problem: Problem) -> Constants:
    """`constants` for a kernel that touches weights only, so that more problems share it."""
    assert problem.w is not None
    cells = problem.x._replace(dtype=problem.operand_dtype)
    return constants(Problem(cells, cells, problem.axes, 1, problem.sum_dtype, problem.operand_dtype, w=problem.w))


def geometry(problem: Problem) -> tuple[Fields, np.ndarray]:
    """The numbers in problem.cuh's `Problem`, and the border tables of its axes, end to end."""
    insides, tables = zip(*map(border_table, problem.axes), strict=True)
    ends, axes = list(accumulate(map(len, tables))), {}
    for number, (name, axis) in enumerate(zip("dhw", problem.axes, strict=True)):
        factor = problem.factors[number] if problem.factors else None
        origin = ends[number] - len(tables[number]) + axis.lead
        axes[name] = {
            **{field: getattr(axis, field) for field in ("kernel", "stride", "dilation", "before", "outputs")},
            "inside": insides[number],
            "before_entry": origin,
            "after_entry": origin - insides[number],
            "last": ends[number] - 1,
            "counted_from": axis.counted[0],
            "counted_to": axis.counted[1],
            "separable": factor is not None,
            "factor": 0 if factor is None else factor.offset // factor.dtype.itemsize,
            "factor_pitch": _strides(factor, ("tap",))["tap"],
        }
    fields = {
        **{"batch": problem.batch, "groups": problem.groups},
        **{"inputs": problem.group_inputs, "outputs": problem.group_outputs},
        **axes,
        "x_strides": _strides(problem.x, _AXES),
        "y_strides": _strides(problem.y, _AXES),
        "residual_strides": _strides(_residual_or_mask(problem), _AXES),
        "weight_strides": _strides(problem.w, _WEIGHT_AXES),
        "bias_pitch": _strides(problem.bias, ("channel",))["channel"],
    }
    return fields, np.concatenate(tables)


def record(fields: Fields, index: np.dtype) -> np.ndarray:
    """`fields` as a C structure of `index` integers. A divisor's magic number may wrap round to a negative one."""

    def layout(group: Fields) -> np.dtype:
        return np.dtype([(k, layout(v) if isinstance(v, Mapping) else index) for k, v in group.items()], align=True)

    def numbers(group: Fields) -> list[int]:
        return [n for value in group.values() for n in (numbers(value) if isinstance(value, Mapping) else [value])]

    return np.array(numbers(fields), np.int64).astype(index).view(layout(fields))


def declines_forward(problem: Problem, omits: bool = False) -> str | None:
    """Why a forward kernel cannot take the problem, or None."""
    if problem.missing and not omits:
        return "it cannot leave out missing cells"
    return None if problem.direction is Direction.FORWARD else f"it computes no {problem.direction}"


def _residual_or_mask(problem: Problem) -> View | None:
    return problem.missing.mask if problem.missing else problem.residual


def _strides(view: View | None, names: tuple[str, ...]) -> Fields:
    """Strides in cells. An axis of one cell may have any stride, so it gets 0."""
    if view is None:
        return dict.fromkeys(names, 0)
    strides = (
        pitch // view.dtype.itemsize * (extent > 1) for pitch, extent in zip(view.strides, view.shape, strict=True)
    )
    return dict(zip(names, strides, strict=True))
