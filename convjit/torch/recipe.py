"""An operation with its options as text, which an operator's schema can carry, and the tensor that it will give."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch

from convjit.problem import OPERATIONS, Operation, Spec
from convjit.problem.dtypes import NAMES, named, parse_dtype
from convjit.problem.options import is_sequence

_TORCH_TYPES = {named(name): getattr(torch, name) for name in NAMES}
_NUMPY_TYPES = {torch_type: dtype for dtype, torch_type in _TORCH_TYPES.items()}

# The options that hold sizes. They may be symbolic, so they travel beside the text.
SIZE_OPTIONS = ("output_size", "x_shape", "w_shape")


class Target(NamedTuple):
    """A tensor that is yet to be allocated. Strides are in elements."""

    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype

    @classmethod
    def dense(cls, shape: Sequence[int], dtype: torch.dtype, like: Sequence[int]) -> "Target":
        """Without gaps, with its axes in memory in the order of the strides `like`."""
        order = None if 0 in like else sorted(range(len(shape)), key=like.__getitem__, reverse=True)
        return cls(shape, Spec.dense(shape, np.dtype("uint8"), order).strides, dtype)


def as_size(value: Any) -> list[int] | None:
    """`value` if it is a list of sizes as an operator takes it. Any other spelling can go in the text."""
    if isinstance(value, list | tuple) and all(type(n) in (int, torch.SymInt) and 0 <= n < 2**63 for n in value):
        return [*value]
    return None


@dataclass(frozen=True, eq=False)
class Recipe:
    text: str
    operation: Operation
    options: Mapping[str, Any]  # with the defaults filled in

    def sized(self, size: Sequence[int] | None) -> Mapping[str, Any]:
        """The options, with `size` in its place if the operation takes one."""
        for name in SIZE_OPTIONS:
            if name in self.options and size is not None:
                return {**self.options, name: size}
        return self.options

    def target(self, tensors: Sequence[torch.Tensor | None], size: Any, channels_last: bool | None) -> Target:
        """Validate a call. Real and fake tensors both come this way, so their results cannot differ."""
        specs = [None if tensor is None else (tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors]
        key = self, None if size is None else (*size,), channels_last, *specs
        try:
            hash(key)
        except TypeError:  # symbolic sizes
            return _describe.__wrapped__(*key)
        return _describe(*key)


def encode(name: str, options: Mapping[str, Any], rank: int | None = None) -> str:
    """`rank` is for the operations whose name has none, which would take a bare volume's kernel for 1-D weights."""
    if torch.compiler.is_dynamo_compiling():
        options = {option: _pinned(value) for option, value in options.items()}
    return _encode(name, options, rank)


@lru_cache(maxsize=512)
def decode(text: str) -> Recipe:
    name, rank, options = json.loads(text)
    operation = OPERATIONS[name] if rank is None else replace(OPERATIONS[name], rank=rank)
    return Recipe(text, operation, operation.complete(options))


def _pinned(value: Any) -> Any:
    """`value` with its symbolic numbers made constants, so that the graph is compiled again when they change."""
    if isinstance(value, list | tuple):
        return [_pinned(entry) for entry in value]
    return torch.fx.experimental.symbolic_shapes.guard_scalar(value) if isinstance(value, int | float) else value


def _encode(name: str, options: Mapping[str, Any], rank: int | None) -> str:
    if options.get("dtype") is not None:
        options = {**options, "dtype": parse_dtype(options["dtype"]).name}
    return _ENCODER.encode((name, rank, options))


# What `torch.compiler.assume_constant_result` sets. Calling it would import the compiler, which takes seconds.
_encode._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _as_json(value: Any) -> Any:
    if getattr(value, "requires_grad", False):
        raise TypeError("An option such as padding_value cannot be given a gradient; detach it.")
    if isinstance(value, torch.SymInt):
        return int(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    # Anything else is no valid option, and validation will quote it.
    return list(value) if is_sequence(value) else float(value) if isinstance(value, Real) else repr(value)


_ENCODER = json.JSONEncoder(default=_as_json, check_circular=False)


@lru_cache(maxsize=512)
def _describe(recipe: Recipe, size: Sequence[int] | None, channels_last: bool | None, *tensors: Any) -> Target:
    specs = [None if tensor is None else _spec(*tensor) for tensor in tensors]
    shape, strides, dtype = recipe.operation.describe([*specs, None], recipe.sized(size)).result
    if channels_last is not None:
        strides = Spec.dense(shape, dtype, (0, *range(2, len(shape)), 1) if channels_last else None).strides
    return Target(shape, [stride // dtype.itemsize for stride in strides], _TORCH_TYPES[dtype])


def _spec(shape: Sequence[int], strides: Sequence[int], torch_type: torch.dtype) -> Spec:
    dtype = _NUMPY_TYPES.get(torch_type) or parse_dtype(torch_type)
    return Spec((*shape,), tuple(stride * dtype.itemsize for stride in strides), dtype)
