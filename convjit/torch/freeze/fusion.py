"""Folds what follows a convolution into it: constants into its weights and bias, then a residual and an activation."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from convjit.problem import Direction
from convjit.problem.activations import ACTIVATIONS
from convjit.torch.freeze import formulas, views, windows
from convjit.torch.freeze.constants import Constants
from convjit.torch.freeze.formulas import Expression
from convjit.torch.freeze.graph import (
    WINDOW,
    aten,
    form,
    insert,
    is_like,
    name_of,
    only_user,
    replace,
    reshaped,
    shape_of,
)

Window = dict[str, Any]


def fuse(node: Node, constants: Constants) -> None:
    if node.target is not WINDOW or node.kwargs["w"] is None:
        return
    while _fuse_next(node):
        pass
    for name in "w", "bias":
        if node.kwargs[name] is not None:
            node.update_kwarg(name, constants.intern(node.kwargs[name].to(form(node).dtype)))


def _fuse_next(node: Node) -> bool:
    """Take in the elementwise operator that alone reads the node, directly or through a permutation."""
    result = user if (user := only_user(node)) and user.target is aten.permute.default else node
    if not (user := only_user(result)) or (expression := formulas.read(user)) is None:
        return False
    if shape_of(user) != shape_of(result) or _count(result, expression) != 1:
        return False
    if not all(is_like(each, node) for each in (user, *user.all_input_nodes)):
        return False
    ndim = len(shape_of(node))
    axes = [*range(ndim)] if result is node else [axis % ndim for axis in result.kwargs["dims"]]

    def as_node_sees_it(leaf: Any) -> Any:
        if leaf is result:
            return node
        leaf = leaf if isinstance(leaf, Node) else torch.as_tensor(leaf, dtype=torch.float64).to(form(node).device)
        if len(shape_of(leaf)) < ndim:
            leaf = reshaped(leaf, [1] * (ndim - len(shape_of(leaf))) + [*shape_of(leaf)], user)
        inverse = (*map(axes.index, range(ndim)),)
        if isinstance(leaf, Tensor):
            return leaf.permute(inverse)
        return leaf if result is node else views.permuted(leaf, inverse, user)

    if (window := _absorb(formulas.map_leaves(expression, as_node_sees_it), node, user)) is None:
        return False
    node.kwargs, node.meta["names"] = window, [name_of(node), name_of(user)]
    for moved in dict.fromkeys([node, result]):  # to where the residual is known
        user.prepend(moved)
    replace(user, result)
    return True


def _absorb(expression: Expression, node: Node, user: Node) -> Window | None:
    """The node's arguments, changed so that it computes `expression`, if it can."""
    if not isinstance(expression, tuple):
        return {**node.kwargs} if expression is node else None
    function, inner, *others = expression
    if function in ("add", "multiply") and not _count(node, inner):
        inner, others = others[0], [inner]
    window, other = _absorb(inner, node, user), others[0] if others else None
    if window is None or window["options"].get("activation") or isinstance(other, tuple):
        return None
    call = windows.parse(window)
    transposed, channel_axis = call.problems[0].direction is not Direction.FORWARD, call.sliding.channel_axis
    vector = _per_channel(other, channel_axis, shape_of(node))
    bias = 0 if window["bias"] is None else window["bias"].double()
    if function in ACTIVATIONS and (other is None or vector is not None):
        slopes = [] if vector is None else vector.tolist()
        activation = (function, slopes if len({*slopes}) > 1 else slopes[0]) if slopes else function
        return {**window, "options": {**window["options"], "activation": activation}}
    if function in ("add", "subtract") and vector is not None:
        return {**window, "bias": bias + (vector if function == "add" else -vector)}
    if window["residual"] is not None:
        return None
    if function in ("multiply", "divide") and vector is not None:
        scale = vector if function == "multiply" else 1 / vector
        if scale.isfinite().all():
            w = _scale_outputs(
                window["w"], scale, call.problems[0].groups, transposed, channel_axis == len(shape_of(node)) - 1
            )
            return {**window, "w": w, "bias": None if window["bias"] is None else bias * scale}
    if function == "add" and not transposed:
        if isinstance(other, Tensor):
            other = other.to(form(node).dtype).expand(shape_of(node))
        elif shape_of(other) != shape_of(node):
            other = insert(user, aten.expand.default, shape_of(node), self=other, size=[*shape_of(node)])
        return {**window, "residual": other}
    return None


def _count(node: Node, expression: Expression) -> int:
    return sum(leaf is node for leaf in formulas.leaves(expression))


def _per_channel(value: Any, channel_axis: int | None, shape: tuple[int, ...]) -> Tensor | None:
    """A constant's entry for each channel, if it varies along no other axis."""
    if not isinstance(value, Tensor) or channel_axis is None or value.numel() != value.shape[channel_axis]:
        return None
    return value.flatten().expand(shape[channel_axis])


def _scale_outputs(w: Tensor, scale: Tensor, groups: int, transposed: bool, channels_last: bool) -> Tensor:
    """Weights of 16 bits are widened, so that they are rounded only once, at the end."""
    first = w.movedim((-1, -2), (0, 1)) if channels_last else w
    factors = scale.to(torch.promote_types(w.dtype, torch.float32))
    if transposed:  # the first axis is the input's, and the second has the outputs of one group
        factors = factors.view(groups, -1).repeat_interleave(len(first) // groups, 0)
    scaled = first * factors.view(*factors.shape, *[1] * (w.ndim - factors.ndim))
    return scaled.movedim((0, 1), (-1, -2)) if channels_last else scaled
