"""The passes, in order. None of them knows any model."""

from collections.abc import Callable
from functools import partial

from torch.fx import Graph, Node

from convjit.torch.freeze import borders, formulas, fusion, norms, resizing, views, windows
from convjit.torch.freeze.constants import Constants
from convjit.torch.freeze.graph import form, is_supported, remove_unused


def optimize(graph: Graph, on_host: bool, precision: str, constants: Constants) -> None:
    """A GPU has kernels for our windows only, so there interpolation, norms and formulas stay PyTorch's."""
    rewrites: list[Callable[[Node], None]] = [
        views.respell,
        formulas.respell,
        resizing.repeat_cells,
        borders.respell,
        borders.pad_after_cast,
        partial(windows.recognize, precision=precision),
        borders.fold,
        partial(fusion.fuse, constants=constants),
        partial(resizing.shuffle_pixels, constants=constants),
    ]
    if on_host:
        rewrites += [partial(_on_cpu, each) for each in (resizing.interpolate, norms.recognize, formulas.recognize)]
    for rewrite in rewrites:
        for node in [*graph.nodes]:
            if node.op == "call_function" and node.users:
                rewrite(node)
        remove_unused(graph)
    formulas.merge(graph)


def _on_cpu(rewrite: Callable[[Node], None], node: Node) -> None:
    """A model may move its input to a GPU by itself."""
    if is_supported(node) and form(node).device.type == "cpu":
        rewrite(node)
