"""Upsampling: by repeating cells, by shuffling channels into pixels, and by linear interpolation."""

import numpy as np
import torch
from torch.fx import Node

from convjit.problem.dtypes import parse_dtype
from convjit.torch.freeze import formulas, views
from convjit.torch.freeze.constants import Constants
from convjit.torch.freeze.graph import (
    RESAMPLE,
    WINDOW,
    aten,
    insert,
    is_supported,
    name_of,
    only_user,
    replace,
    reshaped,
    shape_of,
)

_NEAREST = {
    getattr(aten, f"{stem}{rank}d").vec for stem in ("upsample_nearest", "_upsample_nearest_exact") for rank in "123"
}
_LINEAR = {aten.upsample_linear1d.vec, aten.upsample_bilinear2d.vec, aten.upsample_trilinear3d.vec}


def repeat_cells(node: Node) -> None:
    """Nearest-neighbour upsampling by whole factors is an expansion."""
    if node.target not in _NEAREST or not is_supported(node):
        return
    x, given = node.kwargs["input"], node.kwargs["scale_factors"]
    batch, channels, *size = shape_of(x)
    factors = [new / old for new, old in zip(shape_of(node)[2:], size, strict=True)]
    if [*(given or factors)] == factors and all(factor.is_integer() for factor in factors):
        cells = reshaped(x, (batch, channels, *(n for old in size for n in (old, 1))), node)
        shape = [batch, channels, *(int(n) for pair in zip(size, factors, strict=True) for n in pair)]
        replace(node, reshaped(insert(node, aten.expand.default, shape, self=cells, size=shape), shape_of(node), node))


def shuffle_pixels(node: Node, constants: Constants) -> None:
    """A convolution can give its outputs in any order, and so keep each new pixel's channels together."""
    x = node.kwargs["self"] if node.target is aten.pixel_shuffle.default else None
    if x is None or x.target is not WINDOW or x.kwargs["name"] != "conv2d" or len(shape_of(x)) != 4 or not only_user(x):
        return
    options, factor = x.kwargs["options"], node.kwargs["upscale_factor"]
    has_slopes = not isinstance(options.get("activation") or "", str) and np.ndim(options["activation"][1]) > 0
    if (
        options["layout"] != "channels_first"
        or options.get("groups", 1) != 1
        or x.kwargs["residual"] is not None
        or has_slopes
    ):
        return
    (batch, outputs, rows, columns), channels = shape_of(x), shape_of(node)[1]
    order = torch.arange(outputs, device="cpu").view(channels, -1).T.flatten()
    for name in "w", "bias":
        if x.kwargs[name] is not None:
            x.update_kwarg(name, constants.intern(x.kwargs[name][order]))
    x.meta["names"] = [name_of(x), name_of(node)]
    cells = reshaped(x, (batch, factor, factor, channels, rows, columns), node)
    replace(node, reshaped(views.permuted(cells, (0, 3, 4, 1, 5, 2), node), shape_of(node), node))


def interpolate(node: Node) -> None:
    """One axis at a time. The last has the shortest runs of cells, so it goes first, while the tensor is small."""
    if node.target not in _LINEAR or not is_supported(node):
        return
    x, real = node.kwargs["input"], parse_dtype(formulas.working_type(node)).type
    for axis in reversed(range(2, len(shape_of(node)))):
        old, new, given = shape_of(x)[axis], shape_of(node)[axis], node.kwargs["scale_factors"]
        # In PyTorch's own arithmetic, whose rounding moves the positions of a long axis visibly.
        cells = np.arange(new, dtype=real)
        if old == new:
            continue
        if node.kwargs["align_corners"]:
            positions = cells * (real(old - 1) / real(max(new - 1, 1)))
        else:
            step = real(1 / given[axis - 2]) if given else real(old) / real(new)
            positions = np.maximum((cells.astype(np.float64) + 0.5) * step - 0.5, 0).astype(real)
        x = insert(node, RESAMPLE, [*shape_of(x)[:axis], *shape_of(node)[axis:]], x=x, axis=axis, positions=positions)
        x.meta["names"] = [name_of(node)]
    if x is not node.kwargs["input"]:
        replace(node, x)
