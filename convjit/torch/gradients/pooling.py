"""The gradients of pools and `pad`. A pool with a padding mode is `pad`, and then a pool that ignores its padding."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from convjit.geometry import Axis
from convjit.problem.layout import Layout
from convjit.problem.options import parse_layout, parse_per_axis
from convjit.problem.pooling import pad_entries
from convjit.problem.window import Window
from convjit.torch.gradients.planes import from_planes, only, sliding, spread, to_planes
from convjit.torch.kernel import kernel
from convjit.torch.recipe import Recipe, Target


class Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, recipe: Recipe, target: Target) -> Tensor:
        ctx.recipe, ctx.shape = recipe, x.shape
        if recipe.operation.name.startswith("max"):
            ctx.save_for_backward(x)
        return kernel(x, None, None, None, recipe.text, *target)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if not grad.numel():
            return grad.new_zeros(ctx.shape), None, None
        name, options = ctx.recipe.operation.name, ctx.recipe.options
        spatial, axes = _place(ctx.recipe, ctx.shape)
        border, window = zip(*map(_split, axes), strict=True)
        is_padded, backend = any(axis.before or axis.after for axis in border), options["backend"]
        grad = to_planes(grad, spatial)
        if name.startswith("max"):
            x = to_planes(ctx.saved_tensors[0].detach(), spatial)
            if is_padded:
                x = _maximum(x, border, padding_value=options["padding_value"], backend=backend)
            grad = _to_maxima(grad, x, window, backend)
        elif name.startswith("avg"):
            grad = spread(_divide_by_counts(grad, window), grad.new_ones(()), window, backend=backend)
        if is_padded:
            grad = spread(grad, grad.new_ones(()), border, backend=backend)
        return from_planes(grad, spatial, ctx.shape), None, None


def _place(recipe: Recipe, shape: Sequence[int]) -> tuple[list[int], tuple[Axis, ...]]:
    """The spatial axes of x, and the window on each."""
    options, rank = dict(recipe.options), recipe.operation.rank
    channels_last = parse_layout(options["layout"])
    if rank is None:
        options["padding"] = pad_entries(options["padding"], len(shape), channels_last)
        rank = len(options["padding"])
    size = parse_per_axis("window", options.get("window", 1), rank, channels_last)
    window = Window.parse(options | {"stride": options.get("stride") or size}, rank, channels_last, pooling=True)
    layout = Layout(rank, len(shape), channels_last)
    return layout.spatial_axes, window.over(layout.size(shape), size)


def _split(axis: Axis) -> tuple[Axis, Axis]:
    """A one-tap window that pads, and the window on its result."""
    before, after, mode = (0, 0, "zeros") if axis.mode == "ignore" else (axis.before, axis.after, axis.mode)
    if axis.mode == "ignore" and axis.after < 0 < axis.size + axis.after:  # the overhang must not reach cropped cells
        after = axis.after
    padded = axis.size + before + after
    rest = axis._replace(size=padded, before=axis.before - before, after=axis.after - after, mode="ignore")
    return Axis(axis.size, 1, 1, 1, before, after, mode, padded), rest


def _divide_by_counts(grad: Tensor, axes: Sequence[Axis]) -> Tensor:
    counts = torch.ones((), dtype=torch.promote_types(grad.dtype, torch.float32), device=grad.device)
    for axis in axes:
        starts = torch.arange(axis.outputs, device=grad.device) * axis.stride - axis.before
        positions = starts[:, None] + torch.arange(axis.kernel, device=grad.device) * axis.dilation
        counts = counts[..., None] * ((positions >= 0) & (positions < axis.counted[1])).sum(1)
    return torch.where(counts > 0, grad / counts.clamp(min=1), 0).to(grad.dtype)


def _maximum(x: Tensor, axes: Sequence[Axis], **options: Any) -> Tensor:
    recipe = sliding(f"max_pool{len(axes)}d", axes, window=[axis.kernel for axis in axes], **options)
    target = Target.dense((*x.shape[:2], *(axis.outputs for axis in axes)), x.dtype, like=x.stride())
    return kernel(x, None, None, None, recipe.text, *target)


def _to_maxima(grad: Tensor, x: Tensor, axes: Sequence[Axis], backend: str) -> Tensor:
    """Send each gradient to its window's maximum. The first row that has it, then the first column, is PyTorch's."""
    stages = [x.nan_to_num(torch.inf, torch.inf, -torch.inf)]  # a NaN is the maximum, but equals nothing
    for number in reversed(range(len(axes))):
        stages.insert(0, _maximum(stages[0], only(number, axes), backend=backend))
    for number, axis in enumerate(axes):
        maxima, cells = stages[number : number + 2]
        # The masks are floats, since PyTorch's CPU loops over bools are not vectorised.
        routed, unclaimed = torch.zeros_like(cells), torch.ones_like(maxima)
        for windows, met in _taps(axis, number + 2):
            hit = torch.empty_like(maxima[windows])
            torch.eq(cells[met], maxima[windows], out=hit).mul_(unclaimed[windows])
            unclaimed[windows].sub_(hit)
            routed[met].add_(torch.ops.aten.threshold_backward(grad[windows], hit, 0))
        grad = routed
    return grad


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
