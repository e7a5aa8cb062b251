"""The table of public operations: their operands, their options with defaults, and what describes them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any

import numpy as np

from convjit.problem import convolution, filters, polyphase, pooling
from convjit.problem.dtypes import check_dtype
from convjit.problem.model import SECOND, Call, Direction, Problem, Reduction, Spec
from convjit.problem.options import check_option_names

_WEIGHT_FACTS = ("reuses_weights", "zero_taps")  # options that the API may add to any operation
_PADDED = {"padding": "VALID", "padding_mode": "zeros", "padding_value": 0, "backend": "auto"}
_PAD = {**_PADDED, "layout": "channels_last"}
_POOL = {
    **_PAD,
    "window": None,
    "stride": None,
    "dilation": 1,
    "padding_mode": None,
    "ceil_mode": False,
    "nan_policy": "propagate",
}
_SELECT = {**_POOL, "reduction": "maximum"}
_LINEAR = {**_PAD, "stride": 1, "dilation": 1, "groups": 1, "precision": "high"}
_CONV = {**_LINEAR, "activation": None}
_TRANSPOSE = {**_CONV, "output_size": None}
_INPUT_GRADIENT = {**_LINEAR, "x_shape": None}
_WEIGHT_GRADIENT = {**_LINEAR, "w_shape": None}
_FILTER = {
    **_PADDED,
    "padding": "SAME_LOWER",
    "padding_mode": "reflect",
    "axes": None,
    "flip": False,
    "dtype": None,
    "nan_policy": "propagate",
    "stride": 1,
    "dilation": 1,
    "precision": "high",
}


@dataclass(frozen=True, eq=False)
class Operation:
    name: str
    rank: int | None  # None where the weights or the padding tell it
    inputs: tuple[str, ...]  # the names of the first operands, which must be given
    defaults: Mapping[str, Any]
    build: Callable[..., Call]
    derived: tuple[str, ...] = ()  # options that the API works out itself
    size_option: str | None = None  # the option that holds the result's size

    @property
    def operand_names(self) -> tuple[str, ...]:
        first, *others = self.inputs
        return first, others[0] if others else "", "bias", "residual", "out"

    @property
    def gives_weights(self) -> bool:
        """Whether the result is shaped like w, where all others have the axes of the first operand."""
        return self.build is convolution.weight_gradient

    @property
    def takes_masks(self) -> bool:
        return "marks_empty" in self.derived

    def complete(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """`options` with the defaults filled in."""
        derived = (*self.derived, *_WEIGHT_FACTS)
        check_option_names(self.name, (name for name in options if name not in derived), self.defaults)
        return {**self.defaults, **options}

    def describe(self, operands: Sequence[Spec | None], options: Mapping[str, Any]) -> Call:
        """Validate a call, from its operands' shapes, strides and types alone."""
        for name, spec in zip(self.operand_names, operands, strict=True):
            if spec is not None:
                check_dtype(name, spec.dtype)
            elif name in self.inputs:
                raise TypeError(f"{name} must be an array, not None.")
        call = self.build(self.rank, operands, self.complete(options))
        problems = (_with_weight_facts(problem, operands[SECOND], options) for problem in call.problems)
        return call._replace(problems=tuple(map(_with_bools_as_bytes, problems)) if call.result.nbytes else ())

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)


def for_fixed_weights(w: np.ndarray | None) -> dict[str, Any]:
    """The options that tell any operation that its weights are these, at every call."""
    return {"reuses_weights": True, "zero_taps": 0 if w is None else w.size - int(np.count_nonzero(w))}


def _with_weight_facts(problem: Problem, w: Spec | None, options: Mapping[str, Any]) -> Problem:
    one_kernel = problem.direction is Direction.FORWARD and problem.w and w and prod(w.shape) == problem.taps
    zero_taps = options.get("zero_taps", 0) if one_kernel else 0
    return replace(problem, reuses_weights=options.get("reuses_weights", False), zero_taps=zero_taps)


def _with_bools_as_bytes(problem: Problem) -> Problem:
    """Kernels know no bool."""

    def seen(view: Any) -> Any:
        return view._replace(dtype=np.dtype("uint8")) if view and view.dtype.kind == "b" else view

    views = {name: seen(getattr(problem, name)) for name in ("x", "y", "w", "bias", "residual")}
    missing = problem.missing and problem.missing._replace(mask=seen(problem.missing.mask))
    return replace(problem, missing=missing, factors=tuple(map(seen, problem.factors)), **views)


def _named(name: str) -> Operation:
    return OPERATIONS[name]


def _ranked(stem: str, *fields: Any) -> list[Operation]:
    return [Operation(f"{stem}{rank}d", rank, *fields) for rank in (1, 2, 3)]


def _box(name: str, reduction: Reduction) -> Operation:
    derived = (*_MASKED, *_TAPS, "window")
    return Operation(name, None, ("x",), _FILTER, partial(filters.filter_, reduction), derived)


_WEIGHTED = partial(filters.filter_, Reduction.MULTIPLY)
_MASKED = ("marks_empty",)
_TAPS = ("skip_zeros", "gain")

OPERATIONS = {
    operation.name: operation
    for operation in (
        *_ranked("conv", ("x", "w"), _CONV, convolution.convolution),
        Operation("Conv", None, ("x", "w"), _CONV, convolution.convolution),
        *_ranked("conv_transpose", ("x", "w"), _TRANSPOSE, convolution.transpose, (), "output_size"),
        Operation("conv_grad_input", None, ("dy", "w"), _INPUT_GRADIENT, convolution.input_gradient, (), "x_shape"),
        Operation("conv_grad_weight", None, ("x", "dy"), _WEIGHT_GRADIENT, convolution.weight_gradient, (), "w_shape"),
        *_ranked("max_pool", ("x",), _POOL, partial(pooling.pool, Reduction.MAXIMUM), _MASKED),
        *_ranked("min_pool", ("x",), _POOL, partial(pooling.pool, Reduction.MINIMUM), _MASKED),
        *_ranked("avg_pool", ("x",), _POOL, partial(pooling.pool, Reduction.AVERAGE), _MASKED),
        Operation("pad", None, ("x",), _PAD, pooling.pad),
        *_ranked("filter", ("x", "kernel"), _FILTER, _WEIGHTED, (*_MASKED, *_TAPS)),
        Operation("separable_filter", None, ("x", "kernels"), _FILTER, _WEIGHTED, (*_MASKED, *_TAPS, "lengths")),
        # These three are the derivatives of `pad`, and of max and min pools.
        Operation("unpad", None, ("dy",), _PAD, pooling.unpad),
        Operation("from_extremes", None, ("values", "keys"), _SELECT, partial(pooling.select, Direction.FORWARD)),
        Operation("to_extremes", None, ("values", "keys"), _SELECT, partial(pooling.select, Direction.INPUT_GRADIENT)),
        # The rest serve `ndimage` and `signal`.
        _box("uniform_filter", Reduction.AVERAGE),
        _box("maximum_filter", Reduction.MAXIMUM),
        _box("minimum_filter", Reduction.MINIMUM),
        Operation(
            "derivative",
            None,
            ("x", "kernels"),
            _FILTER,
            filters.derivative,
            (*_TAPS, "lengths", "squares", "activation"),
        ),
        Operation("fftconvolve", None, ("in1", "in2"), _FILTER, _WEIGHTED, (*_TAPS, "kernel_axes")),
        Operation("upfirdn", 1, ("x", "h"), _FILTER, polyphase.polyphase, (*_TAPS, "phase_groups")),
    )
}
