"""Cuts a graph into stretches of our operators with PyTorch's between them, and runs those in order."""

import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from convjit.torch.freeze import views
from convjit.torch.freeze.constants import Constants
from convjit.torch.freeze.graph import Ours, aten, find_all, form, in_layout, is_like, is_supported, name_of, storage_of
from convjit.torch.freeze.stretch import Stretch


class _Foreign:
    """One operator that is left to PyTorch, as a step."""

    def __init__(self, node: Node) -> None:
        self.inputs, self.outputs, self._node = node.all_input_nodes, [node], node

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        node, values = self._node, dict(zip(self.inputs, inputs, strict=True))
        with torch.autocast(*autocast) if (autocast := node.meta.get("autocast")) else nullcontext():
            return [node.target(*map_arg(node.args, values.get), **map_arg(node.kwargs, values.get))]


class Program:
    def __init__(self, graph: Graph, constants: Constants) -> None:
        *self._inputs, output = graph.find_nodes(op="placeholder") + graph.find_nodes(op="output")
        self._results = [*zip(output.args[0], output.meta["forms"], strict=True)]
        self._memories = output.meta["memories"]
        self._constant_storages = {*map(storage_of, find_all([[node.args, node.kwargs] for node in graph.nodes]))}
        wanted = {node: result for node, result in self._results if isinstance(node, Node)}
        self._steps: list[_Foreign | Stretch] = []
        for foreign, ours in _rounds(graph):
            self._steps += map(_Foreign, foreign)
            for device in dict.fromkeys(map(_device, ours)):
                self._steps.append(Stretch([node for node in ours if _device(node) == device], wanted, constants))
        last_uses = {node: number for number, step in enumerate(self._steps) for node in step.inputs}
        self._spent = [
            [node for node in step.inputs if last_uses[node] == number and node not in wanted]
            for number, step in enumerate(self._steps)
        ]

    def __call__(self, inputs: Sequence[Tensor]) -> list[Any]:
        values = dict(zip(self._inputs, inputs, strict=True))
        for step, spent in zip(self._steps, self._spent, strict=True):
            values.update(zip(step.outputs, step([values[node] for node in step.inputs]), strict=True))
            for node in spent:
                del values[node]
        return [*self._deliver(inputs, values)]

    def _deliver(self, inputs: Sequence[Tensor], values: dict[Node, Any]) -> Iterator[Any]:
        """The caller may `view` a result or write to it, so it has the model's layout, and shares no more memory."""
        owners = dict(zip(map(storage_of, inputs), self._memories, strict=False))
        for (result, wanted), memory in zip(self._results, self._memories[len(inputs) :], strict=True):
            if wanted is None:
                yield result
                continue
            tensor = values[result] if isinstance(result, Node) else result
            storage = storage_of(tensor)
            is_own = storage not in self._constant_storages and owners.setdefault(storage, memory) == memory
            yield in_layout(tensor, wanted, copy=not is_own)

    def describe(self) -> Iterator[str]:
        for step in self._steps:
            if isinstance(step, Stretch):
                yield "convjit, in one plan:"
                yield from (f"  {_describe(node)}" for node in step.nodes if not views.is_view(node))
            elif not views.is_view(node := step.outputs[0]) and node.target is not operator.getitem:
                yield f"left to PyTorch: {_describe(node)}"


def _device(node: Node) -> torch.device:
    return form(node if "form" in node.meta else views.source_of(node)).device


def _describe(node: Node) -> str:
    return f"{name_of(node)} -> {form(node).shape}" if "form" in node.meta else name_of(node)


def _rounds(graph: Graph) -> list[tuple[list[Node], list[Node]]]:
    """Each round is PyTorch's operators and then ours. A node goes into the first one that has its inputs."""
    rounds: dict[int, tuple[list[Node], list[Node]]] = defaultdict(lambda: ([], []))
    round_of: dict[Node, int] = {}
    ours: set[Node] = set()
    latest = 0  # PyTorch's operators keep their order, since some draw random numbers
    for node in graph.nodes:
        inputs = node.all_input_nodes
        if node.op != "call_function":
            round_of[node] = 0
            continue
        if _is_ours(node, ours):
            ours.add(node)
            round_of[node] = max(round_of[source] for source in inputs)
        else:
            round_of[node] = latest = max([latest, *(round_of[source] + (source in ours) for source in inputs)])
        rounds[round_of[node]][node in ours].append(node)
    return [rounds[number] for number in sorted(rounds)]


def _is_ours(node: Node, ours: set[Node]) -> bool:
    if views.is_view(node):
        return node.all_input_nodes == [views.source_of(node)] and views.source_of(node) in ours
    if node.target is aten.cat.default:
        parts = node.kwargs["tensors"]
        return is_supported(node) and all(is_like(part, node) for part in parts) and not ours.isdisjoint(parts)
    return isinstance(node.target, Ours)
