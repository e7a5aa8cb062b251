"""The gradients of pools and `pad`. A pool with a padding mode is `pad`, and then a pool that ignores its padding."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from convjit import torch_internals
from convjit.geometry import Axis
from convjit.torch.calls import TensorCall
from convjit.torch.gradients.planes import from_planes, on_planes, only, spread, to_planes
from convjit.torch.rules import Rule, register, step


def _backward(unpool: Callable[..., Tensor], call: TensorCall, grad: Tensor, x: Any, *_: Any) -> tuple[Any, ...]:
    """`unpool(call, grad, x)` gives the gradient of the padded planes."""
    shape, spatial_axes = call.operands[0].shape, call.sliding.spatial_axes
    if not grad.numel():
        return grad.new_zeros(shape), None, None
    grad = unpool(call, to_planes(grad, spatial_axes), x)
    if border := _border(call):
        grad = spread(call, grad, grad.new_ones(()), border)
    return from_planes(grad, spatial_axes, shape), None, None


def _linear_tangent(call: TensorCall, _x: Tensor, _second: None, tangent: Tensor, _: None) -> list[Tensor]:
    return [step((tangent, None, None, None), call.recipe.changed(padding_value=0))]


def _border(call: TensorCall) -> list[Axis]:
    """The one-tap windows that pad, or none if there is no padding."""
    border = [_split(axis)[0] for axis in call.sliding.axes]
    return border if any(axis.before or axis.after for axis in border) else []


def _window(call: TensorCall) -> list[Axis]:
    return [_split(axis)[1] for axis in call.sliding.axes]


def _split(axis: Axis) -> tuple[Axis, Axis]:
    """A one-tap window that pads, and the window on its result."""
    before, after, mode = (0, 0, "zeros") if axis.mode == "ignore" else (axis.before, axis.after, axis.mode)
    if axis.mode == "ignore" and axis.after < 0 < axis.size + axis.after:  # the overhang must not reach cropped cells
        after = axis.after
    padded = axis.size + before + after
    rest = axis._replace(size=padded, before=axis.before - before, after=axis.after - after, mode="ignore")
    return Axis(axis.size, 1, 1, 1, before, after, mode, padded), rest


def _unaverage(call: TensorCall, grad: Tensor, _x: None) -> Tensor:
    window = _window(call)
    counts = _counts(window, grad)
    return spread(
        call, torch.where(counts > 0, grad / counts.clamp(min=1), 0).to(grad.dtype), grad.new_ones(()), window
    )


def _average_tangent(call: TensorCall, *arguments: Any) -> list[Tensor]:
    """A window with no cell is NaN whatever x is."""
    (tangent,), spatial_axes = _linear_tangent(call, *arguments), call.sliding.spatial_axes
    planes = torch.where(_counts(_window(call), tangent) > 0, to_planes(tangent, spatial_axes), 0)
    return [from_planes(planes, spatial_axes, tangent.shape)]


def _counts(axes: Sequence[Axis], like: Tensor) -> Tensor:
    """The cells that count in each window."""
    counts = torch.ones((), dtype=torch.promote_types(like.dtype.to_real(), torch.float32), device=like.device)
    for axis in axes:
        starts = torch.arange(axis.outputs, device=like.device) * axis.stride - axis.before
        positions = starts[:, None] + torch.arange(axis.kernel, device=like.device) * axis.dilation
        counts = counts[..., None] * ((positions >= 0) & (positions < axis.counted[1])).sum(1)
    return counts


def _maximum(call: TensorCall, planes: Tensor, axes: Sequence[Axis], **options: Any) -> Tensor:
    sizes = [axis.kernel for axis in axes]
    recipe = on_planes(call, f"max_pool{len(axes)}d", axes, window=sizes, ceil_mode=False, **options)
    return step((planes, None, None, None), recipe)


def _padded(call: TensorCall, x: Tensor, value: Any) -> Tensor:
    planes, border = to_planes(x, call.sliding.spatial_axes), _border(call)
    return _maximum(call, planes, border, padding_value=value) if border else planes


def _stages(sign: int, call: TensorCall, x: Tensor) -> list[Tensor]:
    """The maxima of `sign * x` over all axes, over all but the first, and so on down to the padded cells."""
    if call.operands[1] is not None:
        raise TypeError(
            f"{call.recipe.operation.name} has no gradient with a footprint; detach its input, or give a size."
        )
    cells, axes = _padded(call, x.detach(), call.sliding.padding_value), _window(call)
    # A NaN is the extreme, but equals nothing.
    stages = [(cells if sign > 0 else -cells).nan_to_num(torch.inf, torch.inf, -torch.inf)]
    for number in reversed(range(len(axes))):
        stages.insert(0, _maximum(call, stages[0], only(number, axes)))
    return stages


def _to_extremes(sign: int, call: TensorCall, grad: Tensor, x: Tensor) -> Tensor:
    """Send each gradient to its window's extreme. The first row that has it, then the first column, is PyTorch's."""
    stages = _stages(sign, call, x)
    for number, axis in enumerate(_window(call)):
        maxima, cells = stages[number : number + 2]
        routed = _zeros(cells, grad)
        for windows, met, hit in _hits(maxima, cells, axis, number + 2):
            routed[met].add_(torch.ops.aten.threshold_backward(grad[windows], hit, 0))
        grad = routed
    return grad


def _from_extremes(sign: int, call: TensorCall, x: Tensor, _second: None, tangent: Tensor, _: None) -> list[Tensor]:
    """Each window takes the tangent of its extreme."""
    if not x.numel():
        return []
    stages, tangent = _stages(sign, call, x), _padded(call, tangent, 0)
    for number, axis in reversed([*enumerate(_window(call))]):
        maxima, cells = stages[number : number + 2]
        taken = _zeros(maxima, tangent)
        for windows, met, hit in _hits(maxima, cells, axis, number + 2):
            taken[windows].add_(torch.ops.aten.threshold_backward(tangent[met], hit, 0))
        tangent = taken
    return [from_planes(tangent, call.sliding.spatial_axes, call.result.shape)]


def _zeros(like: Tensor, addend: Tensor) -> Tensor:
    """Zeros that `vmap` maps over if it maps over either, so that a function of both can be added in place."""
    return torch.zeros_like(like) + addend.new_zeros(())


def _hits(maxima: Tensor, cells: Tensor, axis: Axis, dimension: int) -> Iterator[tuple[Any, Any, Tensor]]:
    """`_taps`, and the windows whose first maximum each meets."""
    unclaimed = torch.ones_like(maxima)
    for windows, met in _taps(axis, dimension):
        hit = _equal(maxima[windows], cells[met]).mul_(unclaimed[windows])
        unclaimed[windows].sub_(hit)
        yield windows, met, hit


def _equal(one: Tensor, other: Tensor) -> Tensor:
    """As floats, since PyTorch's CPU loops over bools are not vectorised. `vmap` cannot take the short way."""
    if torch_internals.is_intercepted():
        return (one == other).to(one.dtype)
    return torch.eq(one, other, out=torch.empty_like(one))


def _taps(axis: Axis, dimension: int) -> Iterator[tuple[Any, Any]]:
    """For each tap, the indices of the windows in which it meets a cell that counts, and of those cells."""
    leading = (slice(None),) * dimension
    for tap in range(axis.kernel):
        offset = tap * axis.dilation - axis.before
        first = max(-(offset // axis.stride), 0)
        last = min((axis.counted[1] - 1 - offset) // axis.stride, axis.outputs - 1)
        if first <= last:
            cells = slice(offset + first * axis.stride, offset + last * axis.stride + 1, axis.stride)
            yield (*leading, slice(first, last + 1)), (*leading, cells)


def _linear(unpool: Callable[..., Tensor], tangent: Callable[..., list[Tensor]]) -> Rule:
    return Rule(lambda *_: (None, None), partial(_backward, unpool), tangent)


def _selecting(sign: int) -> Rule:
    return Rule(
        lambda _call, x, *_: (x, None), partial(_backward, partial(_to_extremes, sign)), partial(_from_extremes, sign)
    )


register(_linear(lambda _call, grad, _x: grad, _linear_tangent), "pad")
register(_linear(_unaverage, _average_tangent), "avg_poolNd", "uniform_filter")
register(_selecting(1), "max_poolNd", "maximum_filter")
register(_selecting(-1), "min_poolNd", "minimum_filter")
