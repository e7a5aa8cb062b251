"""Turns a stretch's nodes into passes over numbered buffers, and so chooses how each value lies in memory."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from convjit.lowering import cellwise
from convjit.problem import OPERATIONS, View
from convjit.problem.dtypes import floating
from convjit.problem.host_passes import AnyProblem, Formula, Moments, Resample, with_views
from convjit.torch.freeze import formulas, views, windows
from convjit.torch.freeze.cells import (
    Cells,
    as_pixels,
    channels_last,
    in_columns,
    merge_axes,
    split_for_moments,
    with_axes,
    with_axis,
)
from convjit.torch.freeze.concatenations import find_homes, parts_of
from convjit.torch.freeze.graph import (
    FORMULA,
    MOMENTS,
    RESAMPLE,
    WINDOW,
    Form,
    Value,
    aten,
    form,
    shape_of,
)


class Lowering:
    """`given` has the cells of the inputs and constants, whose slots come first. Each new buffer gets the next."""

    def __init__(self, nodes: Sequence[Node], given: Mapping[Value, Cells], wanted: Mapping[Node, Form]) -> None:
        self.cells: dict[Value, Any] = {**given}
        self.passes: list[AnyProblem] = []
        self.nbytes: dict[int, int] = {}  # of each new buffer
        self._first_slot, self._wanted, self._homes = len(given), wanted, find_homes(nodes, wanted)
        lower = {
            WINDOW: self._window,
            FORMULA: self._formula,
            MOMENTS: self._moments,
            RESAMPLE: self._resample,
            aten.cat.default: self._cat,
        }
        for node in nodes:
            self.cells[node] = self._view(node) if views.is_view(node) else lower[node.target](node)

    def _new(self, shape: Sequence[int], dtype: torch.dtype, order: Sequence[int]) -> Cells:
        slot = self._first_slot + len(self.nbytes)
        layout = torch.empty_permuted(shape, order, dtype=dtype, device="meta")
        self.nbytes[slot] = layout.nbytes
        return Cells(slot, layout)

    def _place(self, node: Node, order: Sequence[int]) -> Cells:
        """Where to write a node: in `order`, unless a concatenation or the caller has settled that."""
        if node in self.cells:
            return self.cells[node]
        if home := self._homes.get(node):
            whole = self._place(home.whole, order)
            cells = whole.seen_as(whole.layout.narrow(home.axis, home.start, shape_of(node)[home.axis]))
        else:
            order = self._wanted[node].order if node in self._wanted else order
            cells = self._new(shape_of(node), form(node).dtype, order)
        return self.cells.setdefault(node, cells)

    def _copy(self, source: Cells, target: Cells) -> Cells:
        both = as_pixels(merge_axes([target.view, source.view]))
        for y, x in with_axes(both, 5) if source.view != target.view else ():
            self.passes.append(cellwise.copy(x, y, floating(y.dtype).sum))
        return target

    def _copied(self, source: Cells, order: Sequence[int]) -> Cells:
        return self._copy(source, self._new(source.layout.shape, source.layout.dtype, order))

    def _view(self, node: Node) -> Any:
        source = self.cells[views.source_of(node)]
        if node.target is operator.getitem:
            return source[node.args[1]]
        if node.target is aten.reshape.default:
            return source.reshaped(shape_of(node)) or self._reshape_by_copy(node, source)
        result = node.target(**{**node.kwargs, "self": source.layout})
        return source.seen_as(result) if isinstance(result, Tensor) else [*map(source.seen_as, result)]

    def _reshape_by_copy(self, node: Node, source: Cells) -> Cells:
        shape, old_shape = shape_of(node), source.layout.shape
        order = channels_last(len(shape))
        trial = Cells(0, torch.empty_permuted(shape, order, device="meta"))
        if source.order[-1] == len(old_shape) - 1 or not trial.reshaped(old_shape):
            order = sorted(order)
        result = self._new(shape, form(node).dtype, order)
        self._copy(source, result.seen_as(result.layout.view(old_shape)))
        return result

    def _cat(self, node: Node) -> Cells:
        axis, parts = parts_of(node)
        whole = self._place(node, self.cells[parts[0][0]].order)
        for part, start in parts:
            self._copy(self.cells[part], whole.seen_as(whole.layout.narrow(axis, start, shape_of(part)[axis])))
        return whole

    def _window(self, node: Node) -> Cells:
        window, ndim = node.kwargs, len(shape_of(node))
        y = self._place(node, channels_last(ndim, windows.parse(window).sliding.channel_axis))
        operands: list[Any] = [
            *(None if value is None else self.cells[value] for value in windows.operands_of(window)),
            y,
        ]
        call = OPERATIONS[window["name"]].describe([cells and cells.spec for cells in operands], window["options"])

        def in_its_buffer(view: View) -> View:
            operand = operands[view.slot].view if view.slot >= 0 else view._replace(offset=0)
            return view._replace(slot=operand.slot, offset=operand.offset + view.offset)

        self.passes += [replace(with_views(problem, in_its_buffer), reuses_weights=True) for problem in call.problems]
        return y

    def _formula(self, node: Node) -> Cells:
        expression, shape = node.kwargs["expression"], shape_of(node)
        leaves = {leaf: self.cells[leaf] for leaf in formulas.leaves(expression)}
        leaves = {
            leaf: cells.seen_as(cells.layout[(None,) * (len(shape) - cells.layout.ndim)])
            for leaf, cells in leaves.items()
        }
        y = self._place(node, max(leaves.values(), key=lambda cells: cells.distinct).order)
        lined_up = (self._along_rows(cells, y) for cells in leaves.values())
        merged = merge_axes([y.view, *(cells.seen_as(cells.layout.expand(shape)).view for cells in lined_up)])
        numbered = formulas.map_leaves(expression, {leaf: number for number, leaf in enumerate(leaves)}.get)
        for result, *operands in with_axes(in_columns(merged), 4):
            self.passes.append(Formula(numbered, (*operands,), result, floating(result.dtype).sum))
        return y

    def _along_rows(self, operand: Cells, y: Cells) -> Cells:
        """The operand, or a copy of it, with no gaps along y's innermost axis."""
        layout, inner = operand.layout, y.order[-1:]
        fits = all(layout.shape[axis] == 1 or layout.stride(axis) <= 1 or y.layout.stride(axis) > 1 for axis in inner)
        return operand if fits else self._copied(operand, y.order)

    def _resample(self, node: Node) -> Cells:
        axis, y = node.kwargs["axis"], self._place(node, channels_last(len(shape_of(node))))
        source = self.cells[node.kwargs["x"]]
        both = y.view, self._along_rows(source, y).view
        first_rows = in_columns(merge_axes([view.take(axis, 0, 1) for view in both]), may_repeat=False)
        if len(first_rows[0].shape) < 2 or first_rows[0].strides[-2] > y.view.strides[axis]:  # then there is one line
            first_rows = [with_axis(view, -1, 1, 0) for view in first_rows]
        for part in with_axes(first_rows, 3):
            result, x = (
                with_axis(v, 1, whole.shape[axis], whole.strides[axis]) for v, whole in zip(part, both, strict=True)
            )
            self.passes.append(Resample(x, result, node.kwargs["positions"]))
        return y

    def _moments(self, node: Node) -> Cells:
        x, reduced, epsilon = self.cells[node.kwargs["x"]], node.kwargs["axes"], node.kwargs["epsilon"]
        if (split := split_for_moments(x, reduced)) is None:
            x = self._copied(x, sorted(x.order, key=lambda axis: axis in reduced))
            split = split_for_moments(x, reduced)
        assert split is not None
        order = x.order if epsilon is None else [0, *(axis + 1 for axis in x.order)]
        y = self._new(shape_of(node), form(node).dtype, order)
        sets, _, groups, _ = split.view.shape
        results = y.seen_as(y.layout.permute(order).view(-1, sets, groups))
        self.passes.append(Moments(split.view, results.view, epsilon, node.kwargs["averages"]))
        return y
