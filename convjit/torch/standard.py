"""Convolutions and transposes as PyTorch's own operators, for ONNX export.

Sizes may be symbolic, or tensors of `torch.jit.trace`. No branch depends on one, so the graph takes any size.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from convjit import torch_internals
from convjit.geometry import Axis, Padding, make_axis
from convjit.problem import Operation
from convjit.problem.options import is_sequence
from convjit.problem.window import Window
from convjit.torch import activations
from convjit.torch.calls import Operands, TensorCall, parse
from convjit.torch.recipe import decode, encode, holds_array
from convjit.torch.rules import RULES

_COPYING = ("reflect", "symmetric", "replicate", "circular")


def compute(operation: Operation, operands: Operands, options: Mapping[str, Any]) -> Tensor:
    options = {**options}
    size = options.pop(operation.size_option, None) if operation.size_option else None
    if torch.jit.is_tracing() and holds_array([*options.values()]):
        raise TypeError("ONNX needs constant options, but one here is a tensor or a traced size; pass a number.")
    with torch_internals.untraced():
        recipe = decode(encode(operation.name, options))
        call = parse(
            operands, recipe, None if size is None else [*map(_example, size)] if is_sequence(size) else [size]
        )
    rule, sliding = RULES.get(operation.name), call.sliding
    if sliding.groups is None or rule is None or rule.mixes_batch:
        raise NotImplementedError(
            f"convjit.{operation.name} cannot be exported to ONNX; convolutions and transposes can."
        )
    if any(operand is not None and not operand.is_floating_point() for operand in operands):
        raise NotImplementedError(
            f"convjit.{operation.name} is exported to ONNX only for real floating-point operands."
        )

    x, w, bias, residual = (
        t if t is None or t.dtype == call.result.dtype else t.to(call.result.dtype) for t in operands
    )
    rank, channels_last = len(sliding.axes), sliding.channel_axis == len(call.result.shape) - 1
    paddings = Window.parse(recipe.options, rank, channels_last).padding
    missing = rank + 2 - len(call.result.shape)
    x, bias = x[(None,) * missing], None if bias is None else bias.reshape(-1)
    if channels_last:
        x, w = x.movedim(rank + 1, 1), w.permute(rank + 1, rank, *range(rank))
    elif sliding.channel_axis is None:
        w = w[None, None]
    if operation.size_option is None:
        y = _convolve(call, x, w, bias, paddings)
    else:
        y = _transpose(call, x, w, bias, paddings, _spatial(call, size))
    y = (y.movedim(1, rank + 1) if channels_last else y)[(0,) * missing]
    y = y if residual is None else y + residual
    return activations.apply(y, sliding)


def _example(size: Any) -> Any:
    return int(size) if isinstance(size, Tensor) else size


def _spatial(call: TensorCall, size: Any) -> Sequence[Any]:
    """A size for each axis, or None where the default holds."""
    rank, entries = len(call.sliding.axes), [*size] if is_sequence(size) else [size]
    return [entries[axis] for axis in call.sliding.spatial_axes] if len(entries) > rank else (entries * rank)[:rank]


def _sides(axis: Axis, padding: Padding, size: Any) -> tuple[Any, Any]:
    if not _is_same(padding) or axis.stride == 1:
        return make_axis(1, axis.kernel, 1, axis.dilation, padding)[4:6]
    total = axis.span - 1 - (size - 1) % axis.stride
    if axis.span < axis.stride:
        total = total.clamp(min=0) if isinstance(total, Tensor) else torch.sym_max(total, 0)
    half, rest = total // 2, total - total // 2
    return (rest, half) if padding == "SAME_LOWER" else (half, rest)


def _is_same(padding: Padding) -> bool:
    return isinstance(padding, str) and padding.startswith("SAME")


def _is_own(axis: Axis, sides: tuple[Any, Any]) -> bool:
    """Whether the standard operator can do this axis's padding itself."""
    return axis.mode == "zeros" and all(type(side) is int for side in sides) and sides[0] >= 0


def _convolve(call: TensorCall, x: Tensor, w: Tensor, bias: Any, paddings: Sequence[Padding]) -> Tensor:
    axes, own = call.sliding.axes, [0] * len(paddings)
    # The constant comes last, since it wins over zeros in a corner.
    for number in sorted(range(len(axes)), key=lambda number: axes[number].mode == "constant"):
        axis, dimension = axes[number], number + 2
        sides = _sides(axis, paddings[number], x.shape[dimension])
        if _is_own(axis, sides) and sides[0] == sides[1] and not any(call.sliding.padding_value):
            own[number] = sides[0]
        elif axis.mode in _COPYING:
            x = x.index_select(dimension, _sources(axis.mode, x.shape[dimension], sides, x.device))
        elif axis.mode == "zeros" or len(call.sliding.padding_value) == 1:
            x = _pad(x, dimension, sides, 0 if axis.mode == "zeros" else call.sliding.padding_value[0])
        else:
            values = torch.cat([x.new_full((1,) * (len(axes) + 1), value) for value in call.sliding.padding_value])
            x = torch.where(_pad(torch.ones_like(x), dimension, sides) > 0, _pad(x, dimension, sides), values)
    stride, dilation = [axis.stride for axis in axes], [axis.dilation for axis in axes]
    return getattr(functional, f"conv{len(axes)}d")(x, w, bias, stride, own, dilation, call.sliding.groups)


def _transpose(
    call: TensorCall, x: Tensor, w: Tensor, bias: Any, paddings: Sequence[Padding], sizes: Sequence[Any]
) -> Tensor:
    """Spread x over all padded positions, and then crop or fold the border of each axis that needs it."""
    axes, own, extra, borders = call.sliding.axes, [0] * len(sizes), [0] * len(sizes), []
    for number, (axis, padding, size) in enumerate(zip(axes, paddings, sizes, strict=True)):
        spread, is_default = (x.shape[number + 2] - 1) * axis.stride + axis.span, size is None
        if is_default:
            size = x.shape[number + 2] * axis.stride if _is_same(padding) else spread - sum(_sides(axis, padding, 0))
        sides = _sides(axis, padding, size)
        if is_default and not _is_same(padding) and _is_own(axis, sides) and 0 <= sides[0] - sides[1] < axis.stride:
            own[number], extra[number] = sides[0], sides[0] - sides[1]
        else:
            borders.append((number + 2, axis.mode, size, (sides[0], spread - sides[0] - size)))
    stride, dilation = [axis.stride for axis in axes], [axis.dilation for axis in axes]
    transpose = getattr(functional, f"conv_transpose{len(axes)}d")
    y = transpose(x, w, None if borders else bias, stride, own, extra, call.sliding.groups, dilation)
    for dimension, mode, size, (before, after) in borders:
        if mode in _COPYING:
            index = _sources(mode, size, (before, after), y.device).view(-1, *[1] * (y.ndim - 1 - dimension))
            shape = (*y.shape[:dimension], size, *y.shape[dimension + 1 :])
            y = y.new_zeros(shape).scatter_add(dimension, index.expand_as(y), y)
        else:
            y = _pad(y, dimension, (-before, -after))
    return y + bias.view(-1, *[1] * len(axes)) if borders and bias is not None else y


def _pad(x: Tensor, dimension: int, sides: tuple[Any, Any], value: float = 0) -> Tensor:
    return functional.pad(x, (*[0, 0] * (x.ndim - 1 - dimension), *sides), value=value)


def _sources(mode: str, size: Any, sides: tuple[Any, Any], device: torch.device) -> Tensor:
    """`geometry.source_index` for all padded positions. ONNX's own modes lack one of ours, and wide borders."""
    positions = torch.arange(size + sides[0] + sides[1], device=device) - sides[0]
    size = torch.ones((), dtype=torch.int64, device=device) * size
    if mode == "replicate":
        return torch.minimum(positions.clamp(min=0), size - 1)
    if mode == "circular":
        return positions % size
    period, mirrored = ((2 * size - 2).clamp(min=1), -positions) if mode == "reflect" else (2 * size, -1 - positions)
    return torch.minimum(positions % period, mirrored % period)
