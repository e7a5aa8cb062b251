"""Folded and packed weights, which the programs for all shapes share while any of them is in use."""

from collections.abc import Sequence
from weakref import WeakValueDictionary

import torch
from torch import Tensor


class _Packs(dict):
    """A `dict` that can be referred to weakly."""


class Constants:
    def __init__(self) -> None:
        self._tensors: WeakValueDictionary[tuple, Tensor] = WeakValueDictionary()
        self._packs: WeakValueDictionary[tuple, _Packs] = WeakValueDictionary()

    def intern(self, tensor: Tensor) -> Tensor:
        """An equal tensor that is already held, or else this one."""
        key = tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.sum().item()
        held = self._tensors.setdefault(key, tensor)
        return held if held is tensor or torch.equal(held, tensor) else tensor

    def packs_for(self, weights: Sequence[Tensor]) -> dict:
        """For a run whose first slots hold these interned tensors. The caller keeps them alive with it."""
        return self._packs.setdefault((*map(id, weights),), _Packs())
