"""An operation with its options as text, which an operator's schema can carry."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from convjit import torch_internals
from convjit.arrays import tensors
from convjit.problem import OPERATIONS, Operation
from convjit.problem.dtypes import parse_dtype
from convjit.problem.options import is_sequence


@dataclass(frozen=True, eq=False)
class Recipe:
    text: str
    operation: Operation
    options: Mapping[str, Any]  # with the defaults filled in
    # For a layer, whose tensors lie in memory as `torch.nn`'s would: the sides of any padding layer folded into it.
    folded: Sequence[Sequence[int]] | None = None

    def sized(self, size: Sequence[int] | None) -> Mapping[str, Any]:
        """The options, with `size` in its place if the operation takes one."""
        name = self.operation.size_option
        return self.options if name is None or size is None else {**self.options, name: size}

    @lru_cache(maxsize=512)  # noqa: B019, as `decode` keeps recipes too
    def changed(self, **options: Any) -> "Recipe":
        return decode(encode(self.operation.name, {**self.options, **options}, self.operation.rank, self.folded))

    @lru_cache(maxsize=512)  # noqa: B019
    def shared_with(self, name: str, rank: int, **options: Any) -> "Recipe":
        """The operation `name`, with those of the recipe's options and of these that it takes."""
        given = {**self.options, **options}
        return decode(encode(name, {key: given[key] for key in OPERATIONS[name].defaults if key in given}, rank))


def encode(name: str, options: Mapping[str, Any], rank: int | None = None, folded: Any = None) -> str:
    """`rank` is for the operations whose name has none, which would take a bare volume's kernel for 1-D weights."""
    if torch.compiler.is_dynamo_compiling():
        options = {option: _pinned(value) for option, value in options.items()}
        folded = _pinned(folded)
    return _encode(name, options, rank, folded)


@lru_cache(maxsize=512)
def decode(text: str) -> Recipe:
    name, rank, options, *folded = json.loads(text, object_hook=_with_complex)
    operation = OPERATIONS[name] if rank is None else replace(OPERATIONS[name], rank=rank)
    return Recipe(text, operation, operation.complete(options), *folded)


def as_size(value: Any) -> list[int] | None:
    """`value` if it is a list of sizes as an operator takes it. Any other spelling can go in the text."""
    if isinstance(value, list | tuple) and all(type(n) in (int, torch.SymInt) and 0 <= n < 2**63 for n in value):
        return [*value]
    return None


def per_axis(value: Any, rank: Any) -> tuple[Any, ...]:
    """An option of PyTorch's, where one number stands for every axis."""
    entries = (*value,) if isinstance(value, list | tuple) else (value,)
    return entries * rank if len(entries) == 1 else entries


def holds_array(value: Any) -> bool:
    """Whether an option's value could change while the object stays the same, which a compiler would miss."""
    if isinstance(value, list | tuple):
        return any(holds_array(entry) for entry in value)
    return isinstance(value, Tensor | np.ndarray)


def with_blanks(value: Any, values: list[Tensor]) -> Any:
    """An option with a numbered blank for each of its tensors, which are appended to `values`."""
    if isinstance(value, list | tuple):
        return [with_blanks(entry, values) for entry in value]
    if not isinstance(value, Tensor):
        return value
    values.append(value)
    return {"blank": len(values) - 1}


def filled(text: str, values: Sequence[Tensor]) -> str:
    return _ENCODER.encode(
        json.loads(text, object_hook=lambda part: values[part["blank"]] if "blank" in part else part)
    )


def _pinned(value: Any) -> Any:
    """`value` with its symbolic numbers made constants, so that the graph is compiled again when they change."""
    if isinstance(value, list | tuple):
        return [_pinned(entry) for entry in value]
    return torch.fx.experimental.symbolic_shapes.guard_scalar(value) if isinstance(value, int | float) else value


def _encode(name: str, options: Mapping[str, Any], rank: int | None, folded: Any) -> str:
    return _ENCODER.encode((name, rank, options) if folded is None else (name, rank, options, folded))


torch_internals.mark_constant(_encode)


def _as_json(value: Any) -> Any:
    if isinstance(value, Tensor):
        if value.requires_grad or tensors.needs_gradient(value):
            raise TypeError("An option such as padding_value cannot be given a gradient; detach it.")
        return [*value] if value.ndim else value.item()  # which a tracer refuses, where it would miss `tolist`
    if isinstance(value, torch.SymInt | torch.SymFloat):
        return int(value) if isinstance(value, torch.SymInt) else float(value)
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    if isinstance(value, torch.fx.Proxy):
        raise TypeError("torch.fx cannot trace an option that depends on the input; use torch.fx.wrap or torch.export.")
    if isinstance(value, type | np.dtype | torch.dtype):
        return parse_dtype(value).name
    if hasattr(value, "tolist"):
        return value.tolist()
    # Anything else is no valid option, and validation will quote it.
    return list(value) if is_sequence(value) else float(value) if isinstance(value, Real) else repr(value)


def _with_complex(part: dict[str, Any]) -> Any:
    return complex(*part["complex"]) if part.keys() == {"complex"} else part


_ENCODER = json.JSONEncoder(default=_as_json, check_circular=False)
