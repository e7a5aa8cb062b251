"""Reads elementwise operators as expressions, and merges neighbours so that they take one pass over memory.

An expression is a node, a constant, or a tuple of a function's name and the expressions that it is applied to.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from convjit.torch.freeze.graph import FORMULA, aten, form, insert, is_supported, name_of, replace, shape_of

Expression = Any
Arguments = Mapping[str, Any]

_MOST_LEAVES = 24


def respell(node: Node) -> None:
    """`x * sigmoid(x)` is an activation that a convolution can apply, and a gated unit is a product of two halves."""
    if node.target is aten.glu.default:
        x, axis, shape = node.kwargs["self"], node.kwargs["dim"], shape_of(node)
        first, second = (
            insert(node, aten.narrow.default, shape, self=x, dim=axis, start=start, length=shape[axis])
            for start in (0, shape[axis])
        )
        replace(node, insert(node, aten.mul.Tensor, self=first, other=insert(node, aten.sigmoid.default, self=second)))
    elif node.target is aten.mul.Tensor and read(node):
        for x, gate in (pair := [node.kwargs["self"], node.kwargs["other"]]), pair[::-1]:
            if isinstance(gate, Node) and gate.target is aten.sigmoid.default and gate.kwargs["self"] is x:
                return replace(node, insert(node, aten.silu.default, self=x))


def read(node: Node) -> Expression | None:
    """What an elementwise node computes from its arguments."""
    reader = _READERS.get(getattr(node.target, "overloadpacket", None))
    expression = reader(node.kwargs) if reader and is_supported(node) and node.all_input_nodes else None
    if expression is None:
        return None
    alike = (is_supported(leaf) and form(leaf).device == form(node).device for leaf in node.all_input_nodes)
    placed = (
        leaf.device == form(node).device or leaf.ndim == 0 for leaf in leaves(expression) if torch.is_tensor(leaf)
    )
    return expression if all(alike) and all(placed) else None


def recognize(node: Node) -> None:
    if (expression := read(node)) is not None:
        substitute(node, expression)


def working_type(node: Node) -> torch.dtype:
    return torch.promote_types(form(node).dtype, torch.float32)


def substitute(node: Node, expression: Expression) -> None:
    like = {"dtype": working_type(node), "device": form(node).device}
    typed = map_leaves(expression, lambda leaf: leaf if isinstance(leaf, Node) else torch.as_tensor(leaf, **like))
    formula = insert(node, FORMULA, expression=typed)
    formula.meta["names"] = [name_of(node)]
    replace(node, formula)


def merge(graph: Graph) -> None:
    """Write each formula into its only user, unless that one would compute it more than once for a cell."""
    for node in reversed(graph.find_nodes(op="call_function", target=FORMULA, sort=True)):
        user, *others = node.users
        if others or user.target is not FORMULA or shape_of(user) != shape_of(node):
            continue
        # A model that narrows a value and widens it again wants that rounding.
        if form(node).dtype not in (form(user).dtype, working_type(user)):
            continue
        inner = {node: node.kwargs["expression"]}
        merged = map_leaves(user.kwargs["expression"], lambda leaf, inner=inner: inner.get(leaf, leaf))
        if len([*leaves(merged)]) <= _MOST_LEAVES:
            user.kwargs, user.meta["names"] = {"expression": merged}, [name_of(node), name_of(user)]
            graph.erase_node(node)


def leaves(expression: Expression) -> Iterator[Any]:
    if isinstance(expression, tuple):
        for argument in expression[1:]:
            yield from leaves(argument)
    else:
        yield expression


def map_leaves(expression: Expression, function: Callable[..., Any]) -> Expression:
    if isinstance(expression, tuple):
        return expression[0], *(map_leaves(argument, function) for argument in expression[1:])
    return function(expression)


def along_channels(vector: Tensor, x: Node) -> Tensor:
    """A vector that broadcasts along the second axis of x."""
    return vector.reshape(-1, *[1] * (len(shape_of(x)) - 2)) if shape_of(x) else vector.reshape(())


def _unary(name: str) -> Callable[[Arguments], Expression]:
    return lambda arguments: (name, arguments["self"])


def _binary(name: str) -> Callable[[Arguments], Expression | None]:
    def reader(arguments: Arguments) -> Expression | None:
        plain = arguments.get("alpha", 1) == 1 and arguments.get("rounding_mode") is None
        return (name, arguments["self"], arguments["other"]) if plain else None

    return reader


def _addcmul(arguments: Arguments) -> Expression:
    product, factor = ("multiply", arguments["tensor1"], arguments["tensor2"]), arguments["value"]
    return "add", arguments["self"], product if factor == 1 else ("multiply", product, factor)


def _cast(arguments: Arguments) -> Expression | None:
    return None if isinstance(arguments.get("other"), Node) else ("copy", arguments["self"])


def _clamp(x: Node, low: Any, high: Any) -> Expression:
    if isinstance(low, int | float) and low == 0 and (high is None or (isinstance(high, int | float) and high == 6)):
        return "relu" if high is None else "relu6", x
    above = x if low is None else ("maximum", x, low)
    return above if high is None else ("minimum", above, high)


def _batch_norm(arguments: Arguments) -> Expression | None:
    x, *vectors = (arguments[name] for name in ("input", "running_mean", "running_var", "weight", "bias"))
    if arguments.get("training") or arguments.get("use_input_stats") or any(isinstance(v, Node) for v in vectors):
        return None
    mean, variance, weight, bias = (None if vector is None else vector.double() for vector in vectors)
    scale = (1 if weight is None else weight) * (variance + arguments["eps"]).rsqrt()
    shift = (0 if bias is None else bias) - mean * scale
    return "add", ("multiply", x, along_channels(scale, x)), along_channels(shift, x)


def _prelu(arguments: Arguments) -> Expression | None:
    x, slopes = arguments["self"], arguments["weight"]
    return ("leaky_relu", x, along_channels(slopes, x)) if isinstance(slopes, Tensor) else None


def _gelu(arguments: Arguments) -> Expression:
    x, factor = arguments["self"], math.sqrt(8 / math.pi)
    if arguments["approximate"] == "none":
        return "gelu", x
    cubic = "multiply", x, ("add", ("multiply", ("square", x), 0.044715 * factor), factor)
    return "multiply", x, ("sigmoid", cubic)


def _mish(arguments: Arguments) -> Expression:
    """With s = sigmoid(-x), tanh(softplus(x)) is (1 - s) (1 + s) / (1 + s s)."""
    x = arguments["self"]
    rest = "sigmoid", ("negative", x)
    return "divide", ("multiply", ("silu", x), ("add", rest, 1)), ("add", ("square", rest), 1)


def _elu(arguments: Arguments) -> Expression | None:
    return ("elu", arguments["self"]) if all(arguments[n] == 1 for n in ("alpha", "scale", "input_scale")) else None


def _power(arguments: Arguments) -> Expression | None:
    x, exponent = arguments["self"], arguments["exponent"]
    return ("square", x) if isinstance(exponent, int | float) and exponent == 2 else None


_READERS: dict[Any, Callable[[Arguments], Expression | None]] = {
    **{getattr(aten, name): _unary(name) for name in ("relu", "relu6", "silu", "sigmoid", "tanh")},
    **{getattr(aten, name): _unary(name) for name in ("hardswish", "hardsigmoid", "sqrt", "square")},
    aten.add: _binary("add"),
    aten.sub: _binary("subtract"),
    aten.mul: _binary("multiply"),
    aten.div: _binary("divide"),
    aten.maximum: _binary("maximum"),
    aten.minimum: _binary("minimum"),
    aten.rsub: lambda a: ("subtract", a["other"], a["self"]) if a["alpha"] == 1 else None,
    aten.to: _cast,
    aten._to_copy: _cast,
    aten.addcmul: _addcmul,
    aten.neg: _unary("negative"),
    aten.abs: lambda a: ("maximum", a["self"], ("negative", a["self"])),
    aten.reciprocal: lambda a: ("divide", 1, a["self"]),
    aten.rsqrt: lambda a: ("divide", 1, ("sqrt", a["self"])),
    aten.clamp: lambda a: _clamp(a["self"], a["min"], a["max"]),
    aten.clamp_min: lambda a: _clamp(a["self"], a["min"], None),
    aten.clamp_max: lambda a: _clamp(a["self"], None, a["max"]),
    aten.hardtanh: lambda a: _clamp(a["self"], a["min_val"], a["max_val"]),
    aten.leaky_relu: lambda a: ("leaky_relu", a["self"], a["negative_slope"]),
    aten.batch_norm: _batch_norm,
    aten.instance_norm: _batch_norm,
    aten.prelu: _prelu,
    aten.gelu: _gelu,
    aten.mish: _mish,
    aten.elu: _elu,
    aten.pow: _power,
}
