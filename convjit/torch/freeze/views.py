"""Operators that only move cells, in the few spellings that a stretch knows."""

import operator

import torch
from torch.fx import Node

from convjit.torch.freeze.graph import aten, form, insert, replace, reshaped, shape_of

# On the strides alone. A reshape may need a copy first.
VIEWS = {
    *(aten.reshape.default, aten.permute.default, aten.expand.default, aten.select.int, aten.slice.Tensor),
    *(aten.narrow.default, aten.chunk.default, aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int),
}


def _operators(names: str) -> set:
    return {getattr(aten, name) for name in names.split()}


_COPIES = _operators("alias clone contiguous detach")
_RESHAPES = _operators("view _unsafe_view flatten unflatten squeeze unsqueeze")
_PERMUTES = _operators("transpose swapaxes swapdims t movedim moveaxis mT")
_JOINS = _operators("concat concatenate")


def is_view(node: Node) -> bool:
    return node.target in VIEWS or (node.target is operator.getitem and node.args[0].target in VIEWS)


def source_of(view: Node) -> Node:
    return view.args[0] if view.target is operator.getitem else view.kwargs["self"]


def respell(node: Node) -> None:
    """Among other things no `view` is left, which could fail on a tensor that is now channels-last."""
    kind, arguments = getattr(node.target, "overloadpacket", None), node.kwargs
    if kind in _JOINS:
        node.target = aten.cat.default
    x = arguments.get("self")
    if not isinstance(x, Node) or "form" not in node.meta or form(x).dtype != form(node).dtype:
        return
    if kind in _COPIES:
        replace(node, x)
    elif kind in _RESHAPES:
        replace(node, reshaped(x, shape_of(node), node))
    elif kind in _PERMUTES:
        numbered = torch.empty([*range(2, len(shape_of(x)) + 2)], device="meta")
        axes = [size - 2 for size in node.target(**{**arguments, "self": numbered}).shape]
        replace(node, insert(node, aten.permute.default, self=x, dims=axes))


def permuted(x: Node, axes: tuple[int, ...], before: Node) -> Node:
    return insert(before, aten.permute.default, [shape_of(x)[axis] for axis in axes], self=x, dims=[*axes])
