"""A recipe on operands of known shapes. Real and fake tensors both come this way, so their results cannot differ."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor

from convjit import dispatch, hosting, torch_internals
from convjit.arrays import tensors
from convjit.problem import FIRST, Spec
from convjit.torch import formats
from convjit.torch.memory import TensorSpec, strides_like
from convjit.torch.recipe import Recipe

Operands = Sequence[Any]  # the first four slots: tensors or None


class TensorCall:
    """Validates a call. `strides` are the result's; by default they are the function's own, or `torch.nn`'s."""

    def __init__(self, recipe: Recipe, size: Any, strides: Any, setting: tuple[Any, ...], *operands: Any) -> None:
        self.recipe, self.is_cpu = recipe, setting[0]
        self.operands: list[Any] = [operand and TensorSpec(*operand) for operand in operands]
        specs = [operand and array_spec(*operand) for operand in self.operands]
        call = recipe.operation.describe([*specs, None], recipe.sized(size))
        self.sliding, self.problems, (shape, steps, dtype) = call.sliding, call.problems, call.result
        own_strides = tuple(step // dtype.itemsize for step in steps)
        if recipe.folded is not None:
            transposed = recipe.operation.size_option is not None
            x, w = self.operands[:2]
            own_strides, *rest = formats.like_nn(x, w, shape, self.sliding, recipe.folded, transposed, self.is_cpu)
            self.gradient_strides = rest
        self.result = TensorSpec(shape, own_strides if strides is None else strides, tensors.torch_type(dtype))

    @cached_property
    def gradient_strides(self) -> Sequence[Any]:
        """For the first two operands."""
        return [operand and strides_like(operand.shape, operand.strides) for operand in self.operands[:2]]

    def compute(self, *operands: Any) -> Tensor:
        """The result for plain tensors, behind PyTorch's back."""
        shape, strides, dtype = self.result
        result = operands[FIRST].new_empty_strided(shape, strides, dtype=dtype)
        arrays = [tensors.view(t) if t is not None and t.is_cpu else t for t in (*operands, result)]
        with hosting.at_most_threads(torch.get_num_threads()):
            dispatch.execute(self.recipe.operation, arrays, self.recipe.sized(shape))
        return result


_remembered = lru_cache(maxsize=512)(TensorCall)


def parse(operands: Operands, recipe: Recipe, size: Any = None, strides: Any = None) -> TensorCall:
    specs = [None if tensor is None else (tensor.shape, tensor.stride(), tensor.dtype) for tensor in operands]
    # PyTorch's choice of kernel, and so of memory format, depends on the last two.
    setting = not operands[FIRST].is_cuda, torch_internals.uses_onednn(), torch.get_num_threads()
    key = recipe, None if size is None else (*size,), None if strides is None else (*strides,), setting, *specs
    try:
        hash(key)
    except TypeError:  # symbolic sizes
        return TensorCall(*key)
    return _remembered(*key)


def array_spec(shape: Sequence[int], strides: Sequence[int], torch_type: torch.dtype) -> Spec:
    dtype = tensors.numpy_type(torch_type)
    return Spec((*shape,), tuple(stride * dtype.itemsize for stride in strides), dtype)
