"""Reads convolutions, linear layers, pools and pads as calls of our public operations."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from convjit.problem import OPERATIONS, Call, Spec
from convjit.problem.dtypes import FLOAT32
from convjit.torch.freeze.graph import WINDOW, aten, insert, is_like, is_supported, name_of, replace, shape_of
from convjit.torch.recipe import decode

Arguments = Mapping[str, Any]


def recognize(node: Node, precision: str) -> None:
    read = _READERS.get(getattr(node.target, "overloadpacket", None))
    if read is None or not is_supported(node) or (window := read(node.kwargs, shape_of(node))) is None:
        return
    x, w, bias, _ = operands = operands_of(window)
    if not isinstance(x, Node) or isinstance(w, Node) or isinstance(bias, Node):
        return
    if not all(operand is None or is_like(operand, node) for operand in operands):
        return
    if w is not None:
        window["options"] = {"precision": precision, **window["options"]}
    if gives(window, node):
        new = insert(node, WINDOW, **window)
        new.meta["names"] = [window["name"] if read is _our_call else name_of(node)]
        replace(node, new)


def operands_of(window: Arguments) -> list[Any]:
    return [window[name] for name in ("x", "w", "bias", "residual")]


def parse(window: Arguments) -> Call:
    """The call as if on dense float32 tensors, for what depends on their shapes alone."""
    specs = [None if value is None else Spec.dense(shape_of(value), FLOAT32) for value in operands_of(window)]
    return OPERATIONS[window["name"]].describe([*specs, None], window["options"])


def gives(window: Arguments, node: Node) -> bool:
    """Whether we take this call and give it the node's shape. If not, PyTorch gives its own result or error."""
    try:
        return parse(window).result.shape == shape_of(node)
    except (TypeError, ValueError):
        return False


def _window(name: str, x: Any, w: Any = None, bias: Any = None, **options: Any) -> dict[str, Any]:
    options = {"layout": "channels_first", **options}
    return {"x": x, "w": w, "bias": bias, "residual": None, "name": name, "options": options}


def _per_axis(values: Sequence[int], rank: int) -> list[int]:
    return [*values] * (rank if len(values) == 1 else 1)


def _convolution(transposed: bool, arguments: Arguments, _shape: Sequence[int]) -> dict[str, Any]:
    x, w, bias, padding = (arguments[name] for name in ("input", "weight", "bias", "padding"))
    rank, stem = len(shape_of(w)) - 2, "conv"
    if not isinstance(padding, str):
        padding = [(cells, cells) for cells in _per_axis(padding, rank)]
    if arguments.get("transposed", transposed):  # `output_padding` crops that many cells fewer at the end
        stem, extra = "conv_transpose", _per_axis(arguments["output_padding"], rank)
        padding = [(cells, cells - more) for (cells, _), more in zip(padding, extra, strict=True)]
    options = {name: arguments[name] for name in ("stride", "dilation", "groups")}
    return _window(f"{stem}{rank}d", x, w, bias, padding=padding, **options)


def _linear(arguments: Arguments, shape: Sequence[int]) -> dict[str, Any] | None:
    """A convolution of one tap, with channels last."""
    x, w, rank = arguments["input"], arguments["weight"], max(len(shape) - 2, 1)
    if not isinstance(w, Tensor) or w.ndim != 2 or rank > 3:
        return None
    return _window(f"conv{rank}d", x, w.T[(None,) * rank], arguments["bias"], layout="channels_last")


def _pool(stem: str, rank: int, arguments: Arguments, _shape: Sequence[int]) -> dict[str, Any] | None:
    if arguments.get("divisor_override"):
        return None
    return _window(
        f"{stem}{rank}d",
        arguments["self"],
        window=arguments["kernel_size"],
        stride=arguments["stride"] or None,
        padding=[(cells, cells) for cells in _per_axis(arguments["padding"], rank)],
        padding_mode="zeros" if arguments.get("count_include_pad") else None,
        dilation=arguments.get("dilation", 1),
        ceil_mode=arguments["ceil_mode"],
    )


def _adaptive_pool(rank: int, arguments: Arguments, shape: Sequence[int]) -> dict[str, Any] | None:
    """Where its windows are all alike. One over the whole map is a mean, which `norms` takes."""
    sizes = [*zip(shape_of(arguments["self"])[-rank:], shape[-rank:], strict=True)]
    if any(size % outputs for size, outputs in sizes) or all(outputs == 1 for _, outputs in sizes):
        return None
    return _window(f"avg_pool{rank}d", arguments["self"], window=[size // outputs for size, outputs in sizes])


def _pad(arguments: Arguments, shape: Sequence[int]) -> dict[str, Any] | None:
    flat, mode, value = arguments["pad"], arguments.get("mode", "constant"), arguments["value"] or 0
    sides = [*zip(flat[::2], flat[1::2], strict=True), *[(0, 0)] * len(shape)][: len(shape)][::-1]
    if not 3 <= len(shape) <= 5 or any(map(any, sides[:2])) or (mode != "constant" and min(flat) < 0):
        return None
    mode = "zeros" if mode == "constant" and value == 0 else mode
    return _window("pad", arguments["self"], padding=sides[2:], padding_mode=mode, padding_value=value)


def _our_call(arguments: Arguments, _shape: Sequence[int]) -> dict[str, Any] | None:
    """One of our own layers or functions, as a model calls it."""
    recipe = decode(arguments["recipe"])
    name, options = recipe.operation.name, recipe.sized(arguments["size"])
    if recipe.operation.size_option == "w_shape" or "layout" not in options or options["backend"] != "auto":
        return None
    # `freeze` sets the precision of the layers that do not set their own.
    options = {option: value for option, value in options.items() if (option, value) != ("precision", "high")}
    window = _window(name, arguments["first"], arguments["second"], arguments["bias"], **options)
    return {**window, "residual": arguments["residual"]}


_READERS: dict[Any, Callable[[Arguments, Sequence[int]], dict[str, Any] | None]] = {
    aten.convolution: partial(_convolution, False),
    aten._convolution: partial(_convolution, False),  # as TorchScript spells it
    aten.linear: _linear,
    aten.pad: _pad,
    aten.constant_pad_nd: _pad,
    torch.ops.convjit.call: _our_call,
}
for _rank in 1, 2, 3:
    _READERS |= {
        getattr(aten, f"conv{_rank}d"): partial(_convolution, False),
        getattr(aten, f"conv_transpose{_rank}d"): partial(_convolution, True),
        getattr(aten, f"max_pool{_rank}d"): partial(_pool, "max_pool", _rank),
        getattr(aten, f"avg_pool{_rank}d"): partial(_pool, "avg_pool", _rank),
        getattr(aten, f"adaptive_avg_pool{_rank}d"): partial(_adaptive_pool, _rank),
    }
