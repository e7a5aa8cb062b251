"""Finds the values that can be made inside the concatenation that they will be part of."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from torch.fx import Node

from convjit.torch.freeze.graph import FORMULA, RESAMPLE, WINDOW, Form, Value, aten, shape_of


class Home(NamedTuple):
    """The part of a concatenation in which a value is made, so that it need not be copied there."""

    whole: Node
    axis: int
    start: int


def parts_of(cat: Node) -> tuple[int, list[tuple[Value, int]]]:
    """The axis of a concatenation, and each part with its start."""
    axis, parts = cat.kwargs["dim"] % len(shape_of(cat)), cat.kwargs["tensors"]
    return axis, [*zip(parts, accumulate((shape_of(part)[axis] for part in parts), initial=0), strict=False)]


def find_homes(nodes: Sequence[Node], wanted: Mapping[Node, Form]) -> dict[Node, Home]:
    """The last concatenations choose first. An earlier one whose parts already lie in a row is then only a view."""
    homes: dict[Node, Home] = {}
    movable = {
        node for node in nodes if node.target in (WINDOW, FORMULA, RESAMPLE, aten.cat.default) and node not in wanted
    }
    for cat in (node for node in reversed(nodes) if node.target is aten.cat.default):
        axis, parts = parts_of(cat)
        first = homes.get(parts[0][0])
        lined_up = first and all(homes.get(part) == (first.whole, axis, first.start + start) for part, start in parts)
        if first and lined_up and cat in movable:
            homes.setdefault(cat, first)
        for part, start in parts:
            if part in movable:
                homes.setdefault(part, Home(cat, axis, start))
    return homes
