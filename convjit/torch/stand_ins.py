"""What `convert` makes of pools and linear layers: subclasses that run our kernels on large CPU tensors.

Any other call is left to PyTorch, with its own errors. So are tracers and transforms, which see standard operators.
"""

from collections.abc import Sequence
from copy import copy
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from convjit import torch_internals
from convjit.torch import formats, rules
from convjit.torch.calls import array_spec
from convjit.torch.layers import SCRIPTING_ERROR
from convjit.torch.memory import TensorSpec, format_strides, preferring
from convjit.torch.recipe import Recipe, decode, encode, per_axis

# Below these, a call of ours costs more than its kernel saves.
LEAST_CELLS = 2**16
LEAST_PRODUCTS = 2**22
LEAST_ROWS = 16  # that share the packing of a linear layer's weights

_PRODUCT = decode(encode("conv1d", {}))


class Border(NamedTuple):
    """A padding layer, as the arguments of `torch.nn.functional.pad`."""

    flat: tuple[int, ...]
    mode: str
    value: float | None


class _StandIn(nn.Module):
    _original: Any

    def __prepare_scriptable__(self) -> nn.Module:
        plain = copy(self)
        plain.__class__ = self._original
        return plain


class Linear(_StandIn, nn.Linear):
    """A convolution of one tap."""

    _original = nn.Linear

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias  # read once, since a parametrisation may be random or keep a state
        if not _is_ours(input) or not _is_large_product(input, weight, bias):
            return functional.linear(input, weight, bias)
        rows = rules.step((input.flatten(0, -2), weight.t()[None], bias, None), _PRODUCT)
        return rows.view(*input.shape[:-1], -1) if input.ndim > 2 else rows


class _Pool(_StandIn):
    _rank: int
    _averages: bool
    _border: Border | None = None  # a padding layer that `convert` has folded in

    def forward(self, input: Tensor) -> Any:
        if _is_ours(input) and input.numel() >= LEAST_CELLS and (options := self._options(input.shape)):
            x = TensorSpec(input.shape, input.stride(), input.dtype)
            if way := _way(self._original, x, self._border, **options):
                return rules.step((input, None, None, None), *way)
        return super().forward(functional.pad(input, *self._border) if self._border else input)

    def _options(self, shape: Sequence[int]) -> dict[str, Any] | None:
        """Our pool's, for an input of this shape, if it gives the same."""
        raise NotImplementedError

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", after {self._border}" if self._border else "")

    def __prepare_scriptable__(self) -> nn.Module:
        if self._border:
            raise NotImplementedError(SCRIPTING_ERROR)
        return super().__prepare_scriptable__()


class _SlidingPool(_Pool):
    def _options(self, shape: Sequence[int]) -> dict[str, Any] | None:
        window, padding = per_axis(self.kernel_size, self._rank), per_axis(self.padding, self._rank)
        if not has_plain_result(self) or any(not 0 <= 2 * side <= taps for side, taps in zip(padding, window)):  # noqa: B905
            return None
        if self._border and not takes_border(self):
            return None
        return {
            "window": window,
            "stride": per_axis(self.stride or window, self._rank),
            "dilation": per_axis(getattr(self, "dilation", 1), self._rank),
            "padding": padding,
            "padding_mode": "zeros" if getattr(self, "count_include_pad", False) else None,
            "ceil_mode": self.ceil_mode,
        }


class _AdaptivePool(_Pool):
    def _options(self, shape: Sequence[int]) -> dict[str, Any] | None:
        sizes, wanted = shape[-self._rank :], self.output_size
        wanted = [wanted] * self._rank if isinstance(wanted, int) else wanted
        if not has_plain_result(self) or not isinstance(wanted, Sequence) or len(wanted) != len(sizes):
            return None
        pairs = [(size, size if outputs is None else outputs) for size, outputs in zip(sizes, wanted, strict=True)]
        # PyTorch takes a plane's mean at memory speed, and its maximum's gradient without reading the plane again.
        is_theirs = all(outputs == 1 for _, outputs in pairs) and (self._averages or torch.is_grad_enabled())
        if is_theirs or any(outputs < 1 or size % outputs for size, outputs in pairs):
            return None
        return {"window": tuple(size // outputs for size, outputs in pairs)}


def _pool_class(stem: str, rank: int) -> tuple[type, type]:
    original = getattr(nn, f"{stem}Pool{rank}d")
    base = _AdaptivePool if stem.startswith("Adaptive") else _SlidingPool
    body = {"__module__": __name__, "_original": original, "_rank": rank, "_averages": stem.endswith("Avg")}
    return original, type(original.__name__, (base, original), body)


STAND_INS = dict(_pool_class(stem, rank) for stem in ("Max", "Avg", "AdaptiveMax", "AdaptiveAvg") for rank in (1, 2, 3))
STAND_INS[nn.Linear] = Linear
globals().update({kind.__name__: kind for kind in STAND_INS.values()})  # where pickle looks for them


def has_plain_result(layer: nn.Module) -> bool:
    return not getattr(layer, "return_indices", False) and getattr(layer, "divisor_override", None) is None


def takes_border(layer: nn.Module) -> bool:
    """`ceil_mode` starts a last window in a padding layer's cells, but never in a pool's own padding."""
    return isinstance(layer, _SlidingPool) and not layer.ceil_mode and not any(per_axis(layer.padding, 1))


def _is_ours(x: Any) -> bool:
    """Autocast has rules of its own for these layers."""
    if torch_internals.is_transformed() or torch_internals.has_autocast() or torch_internals.has_function_mode():
        return False
    return torch_internals.is_plain(x) and x.is_cpu and x.is_floating_point() and x.itemsize > 1


def _is_large_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """In float32 alone, since PyTorch has oneDNN's kernels for narrower types."""
    if x.dtype != torch.float32 or weight.ndim != 2 or x.shape[-1:] != weight.shape[1:]:
        return False
    if x.numel() < LEAST_ROWS * x.shape[-1] or x.numel() * weight.shape[0] < LEAST_PRODUCTS:
        return False
    if bias is not None and bias.shape != weight.shape[:1]:
        return False
    return all(each is None or (_is_ours(each) and each.dtype == x.dtype) for each in (weight, bias))


@lru_cache(maxsize=512)
def _way(original: Any, x: TensorSpec, border: Border | None, **options: Any) -> tuple[Recipe, None, Any] | None:
    """The arguments of `rules.step`, if we take the call and know the memory format that PyTorch would give."""
    kind: Any = STAND_INS[original]
    rank = kind._rank
    is_last = len(x.shape) == rank + 2 and formats.looks_channels_last(x)
    is_contiguous = preferring(x.strides, x.shape, format_strides(x.shape, False)) == x.strides
    if not rank < len(x.shape) <= rank + 2 or not (is_last or is_contiguous):
        return None
    if border:
        options |= {"padding": sides_of(border.flat), "padding_mode": border.mode, "padding_value": border.value or 0}
    name = f"{'avg' if kind._averages else 'max'}_pool{rank}d"
    recipe = decode(encode(name, {**options, "layout": "channels_first"}))
    try:
        shape = recipe.operation.describe([array_spec(*x), None, None, None, None], recipe.options).result.shape
    except (TypeError, ValueError):
        return None
    keeps_format = (rank == 2 or original is nn.MaxPool3d) and not (border and border.mode == "circular")
    return recipe, None, format_strides(shape, is_last and keeps_format)


def sides_of(flat: Sequence[int]) -> list[tuple[int, int]]:
    """(before, after) for each axis, from PyTorch's flat list, which starts at the last axis."""
    return list(zip(flat[::2], flat[1::2], strict=True))[::-1]
