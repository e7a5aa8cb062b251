"""Reads means and sums as moments, and the norms that take their statistics from the input as moments and a formula."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx import Node

from convjit.torch.freeze import formulas
from convjit.torch.freeze.graph import (
    FORMULA,
    MOMENTS,
    aten,
    form,
    insert,
    is_like,
    is_supported,
    name_of,
    replace,
    reshaped,
    shape_of,
)

_GLOBAL_POOLS = {getattr(aten, f"adaptive_avg_pool{rank}d").default: rank for rank in (1, 2, 3)}


def recognize(node: Node) -> None:
    target, arguments = node.target, node.kwargs
    x = arguments.get("input", arguments.get("self"))
    if not is_supported(node) or node.all_input_nodes != [x] or not is_like(x, node) or not shape_of(x):
        return
    shape = shape_of(x)
    axes = range(len(shape))
    if target in _REDUCTIONS:
        _REDUCTIONS[target](node, x, sorted(axis % len(shape) for axis in arguments["dim"] or axes))
    elif target in _GLOBAL_POOLS and all(size == 1 for size in shape_of(node)[-_GLOBAL_POOLS[target] :]):
        _mean(node, x, axes[-_GLOBAL_POOLS[target] :])
    elif target is aten.layer_norm.default:
        statistics = _statistics(node, x, axes[-len(arguments["normalized_shape"]) :])
        _normalize(node, x, statistics, arguments["weight"], arguments["bias"])
    elif target is aten.instance_norm.default and arguments["use_input_stats"] and arguments["running_mean"] is None:
        _normalize(node, x, _statistics(node, x, axes[2:]), *_affine(node, x))
    elif target is aten.group_norm.default:
        _normalize(node, x, _group_statistics(node, x, arguments["num_groups"]), *_affine(node, x))


def _moments(node: Node, x: Node, axes: Sequence[int], epsilon: float | None = None, averages: bool = True) -> Node:
    shape = [1 if axis in axes else size for axis, size in enumerate(shape_of(x))]
    shape = shape if epsilon is None else [2, *shape]
    moments = insert(node, MOMENTS, shape, x=x, axes=[*axes], epsilon=epsilon, averages=averages)
    moments.meta["names"] = [name_of(node) if epsilon is None else f"statistics of {name_of(node)}"]
    return moments


def _mean(node: Node, x: Node, axes: Sequence[int]) -> None:
    replace(node, reshaped(_moments(node, x, axes), shape_of(node), node))


def _total(node: Node, x: Node, axes: Sequence[int]) -> Node:
    """In x's type. A mean times the count would miss whole numbers, such as the length of a mask."""
    total = _moments(node, x, axes, averages=False)
    total.meta["form"] = form(total)._replace(dtype=form(x).dtype)
    return insert(node, aten.reshape.default, shape_of(node), self=total, shape=[*shape_of(node)])


def _sum(node: Node, x: Node, axes: Sequence[int]) -> None:
    replace(node, _total(node, x, axes))


def _length(node: Node, x: Node, axes: Sequence[int]) -> None:
    if node.kwargs["ord"] == 2:
        squares = insert(node, FORMULA, expression=("square", x))
        squares.meta.update(form=form(x)._replace(dtype=formulas.working_type(node)), names=["square"])
        formulas.substitute(node, ("sqrt", _total(node, squares, axes)))


_REDUCTIONS = {aten.mean.dim: _mean, aten.sum.dim_IntList: _sum, aten.linalg_vector_norm.default: _length}


def _statistics(node: Node, x: Node, axes: Sequence[int]) -> Node:
    """The mean and the inverse deviation, stacked."""
    statistics = _moments(node, x, axes, node.kwargs["eps"])
    statistics.meta["form"] = form(node)._replace(shape=shape_of(statistics), dtype=formulas.working_type(node))
    return statistics


def _group_statistics(node: Node, x: Node, groups: int) -> Node:
    """Repeated for each channel, so that the formula runs along all channels at once."""
    batch, channels, *size = shape_of(x)
    grouped = reshaped(x, (batch, groups, channels // groups, *size), node)
    statistics = _statistics(node, grouped, range(2, 3 + len(size)))
    shape = [2, batch, groups, channels // groups, *[1] * len(size)]
    repeated = insert(node, aten.expand.default, shape, self=statistics, size=shape)
    return reshaped(repeated, [2, batch, channels, *[1] * len(size)], node)


def _affine(node: Node, x: Node) -> list[Tensor | None]:
    vectors = node.kwargs["weight"], node.kwargs["bias"]
    return [None if vector is None else formulas.along_channels(vector, x) for vector in vectors]


def _normalize(node: Node, x: Node, statistics: Node, weight: Any, bias: Any) -> None:
    shape = shape_of(statistics)[1:]
    mean, scale = (insert(node, aten.select.int, shape, self=statistics, dim=0, index=index) for index in range(2))
    expression: Any = "multiply", ("subtract", x, mean), scale
    for function, constant in ("multiply", weight), ("add", bias):
        expression = expression if constant is None else (function, expression, constant)
    formulas.substitute(node, expression)
