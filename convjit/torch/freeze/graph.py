"""The graph that the passes work on.

It is a `torch.fx.Graph` in which nothing is written in place. Every argument goes by its name in the operator's schema,
and constants stand in the arguments as tensors.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

aten = torch.ops.aten

Value: TypeAlias = Node | Tensor

_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


class Form(NamedTuple):
    """A tensor as the model had it. The frozen model is free to lay it out in another way."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device

    @property
    def order(self) -> list[int]:
        return memory_order(self.shape, self.strides)


class Ours:
    """The target of a node that only a stretch can compute."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(self, **_arguments: Any) -> None:
        raise TypeError(f"A {self.__name__} runs only in a stretch.")


# x, w, bias and residual go to the public operation `name`, with `options`.
WINDOW = Ours("window")
# An `expression`, as in `formulas`, whose leaves broadcast.
FORMULA = Ours("formula")
# The mean of x over `axes`, with those axes kept. With an `epsilon`, 1 / sqrt(variance + epsilon) is stacked on it.
# Unless it `averages`, it is the sum.
MOMENTS = Ours("moments")
# x at `positions` along `axis`, by linear interpolation.
RESAMPLE = Ours("resample")


def form(value: Value) -> Form:
    if isinstance(value, Node):
        return value.meta["form"]
    return Form((*value.shape,), value.stride(), value.storage_offset(), value.dtype, value.device)


def memory_order(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The axes from the outermost in. One of a single cell, or one that is broadcast, may go anywhere."""
    return sorted(range(len(shape)), key=lambda axis: (shape[axis] > 1 and strides[axis] > 0, -strides[axis]))


def shape_of(value: Value) -> tuple[int, ...]:
    return form(value).shape


def storage_of(tensor: Tensor) -> Any:
    return tensor.untyped_storage() if tensor.layout == torch.strided else None


def in_layout(tensor: Tensor, wanted: Form, copy: bool = False) -> Tensor:
    """The tensor itself if it has those strides, or else a dense copy with its axes in that order."""
    sizes_and_strides = zip(wanted.shape, tensor.stride(), wanted.strides, strict=True)
    if not copy and all(size == 1 or a == b for size, a, b in sizes_and_strides):
        return tensor
    return torch.empty_permuted(wanted.shape, wanted.order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def is_supported(node: Node) -> bool:
    """Whether our kernels can write this tensor."""
    result = node.meta.get("form")
    return bool(result) and result.dtype in _FLOATS and result.device.type in ("cpu", "cuda") and 0 not in result.shape


def is_like(value: Value, node: Node) -> bool:
    """Whether it has cells, of the node's type and on its device."""
    given, wanted = form(value), form(node)
    return (given.dtype, given.device) == (wanted.dtype, wanted.device) and 0 not in given.shape


def name_of(node: Node) -> str:
    """The operator that the model called, or all those that the node stands for."""
    return " + ".join(node.meta.get("names", [])) or node.target.__name__.partition(".")[0]


def insert(before: Node, target: Callable[..., Any], shape: Sequence[int] | None = None, /, **arguments: Any) -> Node:
    """A new node to take the place of `before`, or with a `shape`, a step on the way that has its `self`'s type."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, (), arguments)
    like = form(before if shape is None else arguments.get("self", before))
    node.meta["form"] = like if shape is None else like._replace(shape=(*shape,))
    return node


def reshaped(value: Value, shape: Sequence[int], before: Node) -> Value:
    if isinstance(value, Tensor):
        return value.reshape(shape)
    return insert(before, aten.reshape.default, shape, self=value, shape=[*shape])


def replace(node: Node, new: Node) -> None:
    node.replace_all_uses_with(new)
    node.graph.erase_node(node)


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def find_all(values: Any, kind: Any = Tensor) -> list[Any]:
    """Those of this kind among nested arguments, in order."""
    found: list[Any] = []
    map_aggregate(values, found.append)
    return [value for value in found if isinstance(value, kind)]


def remove_unused(graph: Graph) -> None:
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users:
            graph.erase_node(node)
