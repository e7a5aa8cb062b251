"""Finds padding, however it is spelled, and folds it into the window that follows."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from convjit.geometry import ZERO, Axis, make_axis, source_index
from convjit.problem import Direction
from convjit.torch.freeze import windows
from convjit.torch.freeze.graph import (
    WINDOW,
    Value,
    aten,
    form,
    insert,
    is_like,
    is_supported,
    name_of,
    only_user,
    replace,
    shape_of,
)

_MODES = ("zeros", "replicate", "circular", "reflect", "symmetric")


def respell(node: Node) -> None:
    """A concatenation or an index that comes to padding one axis becomes a `pad`."""
    if node.target not in (aten.cat.default, aten.index_select.default, aten.index.Tensor):
        return
    if not is_supported(node) or len(shape_of(node)) > 5:
        return
    for axis in range(2, len(shape_of(node))):
        if (found := _cells(node, axis)) and found[0] not in (node, None) and is_like(found[0], node):
            source, cells = found
            for sides, mode in _paddings(cells, shape_of(source)[axis]):
                flat = [0, 0] * (len(shape_of(node)) - 1 - axis) + [*sides]
                # PyTorch has no symmetric mode, but `windows` takes every pad that gets this far.
                return replace(node, insert(node, aten.pad.default, self=source, pad=flat, mode=mode, value=0))


def _cells(value: Value, axis: int) -> tuple[Node | None, np.ndarray] | None:
    """The tensor that `value` picks from along `axis`, and the index of each cell, or ZERO."""
    shape = shape_of(value)
    if isinstance(value, Tensor):
        return None if value.any() else (None, np.full(shape[axis], ZERO))
    target, arguments, itself = value.target, value.kwargs, (value, np.arange(shape[axis]))
    if target in (aten.zeros_like.default, aten.new_zeros.default):
        return None, np.full(shape[axis], ZERO)
    if target is aten.cat.default and arguments["dim"] % len(shape) == axis:
        parts = [_cells(part, axis) if len(shape_of(part)) == len(shape) else None for part in arguments["tensors"]]
        if None in parts or len(sources := {part[0] for part in parts if part} - {None}) != 1:
            return itself
        return sources.pop(), np.concatenate([part[1] for part in parts if part])
    if target is aten.flip.default and [dim % len(shape) for dim in arguments["dims"]] == [axis]:
        picks: np.ndarray | None = np.arange(shape[axis])[::-1]
    elif target in (aten.slice.Tensor, aten.narrow.default, aten.index_select.default, aten.index.Tensor):
        picks = _picks(value, axis)
    else:
        return itself
    found = None if picks is None else _cells(arguments["self"], axis)
    return (found[0], found[1][picks]) if found else itself


def _picks(node: Node, axis: int) -> np.ndarray | None:
    """The cells that an operator takes, if it takes them along `axis` alone and by constants."""
    arguments, shape = node.kwargs, shape_of(node.kwargs["self"])
    if node.target is aten.index.Tensor:
        *skipped, index = arguments["indices"]
        chosen = len(skipped) if all(entry is None for entry in skipped) else None
    else:
        index, chosen = arguments.get("index"), arguments["dim"] % len(shape)
    if chosen != axis or node.all_input_nodes != [arguments["self"]] or len(shape) != len(shape_of(node)):
        return None
    if index is not None:
        return index.cpu().numpy() if index.ndim == 1 and index.dtype == torch.int64 else None
    return node.target(**{**arguments, "self": torch.arange(shape[axis], device="cpu"), "dim": 0}).numpy()


def _paddings(cells: np.ndarray, size: int) -> Iterator[tuple[tuple[int, int], str]]:
    """The amounts and modes that give these cells."""
    for before in map(int, np.flatnonzero(cells[: max(len(cells) - size + 1, 0)] == 0)):
        sides = before, len(cells) - size - before
        for mode in _MODES if np.array_equal(cells[before : before + size], np.arange(size)) else ():
            if np.array_equal(
                cells, source_index(make_axis(size, 1, 1, 1, sides, mode), np.arange(len(cells)) - before)
            ):
                yield sides, mode


def pad_after_cast(node: Node) -> None:
    """Autocast puts a cast between a pad and its convolution. A wider type would not round the pad's value."""
    pad = node.kwargs["self"] if node.target is aten.to.dtype and is_supported(node) else None
    if (
        pad is not None
        and pad.target in (aten.pad.default, aten.constant_pad_nd.default)
        and only_user(pad)
        and is_supported(pad)
        and form(node).dtype.itemsize < form(pad).dtype.itemsize
    ):
        x = pad.kwargs["self"]
        cast = insert(node, node.target, **{**node.kwargs, "self": x})
        cast.meta["form"] = form(x)._replace(dtype=form(node).dtype)
        replace(node, insert(node, pad.target, **{**pad.kwargs, "self": cast}))


def fold(node: Node) -> None:
    pad = node.kwargs["x"] if node.target is WINDOW else None
    if pad is None or pad.target is not WINDOW or pad.kwargs["name"] != "pad":
        return
    call, inner = windows.parse(node.kwargs), windows.parse(pad.kwargs).sliding
    outer, options = call.sliding, node.kwargs["options"]
    if call.problems[0].direction is not Direction.FORWARD or options.get("ceil_mode"):
        return
    axes = [*map(_join, inner.axes, outer.axes)]
    if inner.spatial_axes != outer.spatial_axes or None in axes:
        return
    # Where two borders meet, the later one fills the corner. Ours let a constant win over zeros.
    has_constant = any(_is_padded(axis) and axis.mode == "constant" for axis in inner.axes)
    if has_constant and any(_is_padded(axis) and axis.mode in ("zeros", "constant") for axis in outer.axes):
        return
    options = {
        **options,
        "padding": [(axis.before, axis.after) for axis in axes if axis],
        "padding_mode": [None if axis.mode == "ignore" else axis.mode for axis in axes if axis],
        "padding_value": (pad if has_constant else node).kwargs["options"].get("padding_value", 0),
    }
    if windows.gives(folded := {**node.kwargs, "x": pad.kwargs["x"], "options": options}, node):
        node.kwargs, node.meta["names"] = folded, [name_of(pad), name_of(node)]


def _is_padded(axis: Axis) -> bool:
    return bool(axis.before or axis.after)


def _join(inner: Axis, outer: Axis) -> Axis | None:
    """An axis with the padding of both, if one can have it."""
    if not _is_padded(inner) or not _is_padded(outer):
        return inner if _is_padded(inner) else outer
    if inner.mode == outer.mode == "zeros" and min(inner.before, inner.after) >= 0:
        return outer._replace(before=inner.before + outer.before, after=inner.after + outer.after)
    return None
