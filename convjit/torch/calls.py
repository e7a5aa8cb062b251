"""A recipe on operands of known shapes. Real and fake tensors both come this way, so their results cannot differ."""

import weakref
from collections.abc import Callable, Sequence
from functools import lru_cache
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

    def __init__(self, recipe: Recipe, size: Any, strides: Any, _kernel_settings: Any, *operands: Any) -> None:
        """Each operand is None, or its shape, strides, type and device."""
        self.recipe = recipe
        self.operands: list[Any] = [operand and TensorSpec(*operand[:3]) for operand in operands]
        self._specs = [operand and array_spec(*operand) for operand in self.operands]
        call = recipe.operation.describe([*self._specs, None], recipe.sized(size))
        self.sliding, self.problems, (shape, steps, dtype) = call.sliding, call.problems, call.result
        own_strides = tuple(step // dtype.itemsize for step in steps)
        if recipe.folded is not None:
            (x, w), is_transpose = self.operands[:2], recipe.operation.size_option is not None
            on_gpu = operands[FIRST][3].type == "cuda"
            own_strides, *rest = formats.like_nn(x, w, shape, self.sliding, recipe.folded, is_transpose, on_gpu)
            self.gradient_strides = rest
        self.result = TensorSpec(shape, own_strides if strides is None else strides, tensors.torch_type(dtype))
        # A bool may be any byte, so the dispatcher has to look at it.
        self._is_addressable = all(o is None or (o[3].type == "cpu" and o[2] != torch.bool) for o in operands)
        self._plan: Callable[[], dispatch.Plan | None] = lambda: None

    @hosting.cached_attribute
    def gradient_strides(self) -> Sequence[Any]:
        """For the first two operands."""
        return [operand and strides_like(operand.shape, operand.strides) for operand in self.operands[:2]]

    def compute(self, first: Tensor, second: Any, bias: Any, residual: Any) -> Tensor:
        """The result for plain tensors, behind PyTorch's back."""
        if self._is_addressable and (plan := self._plan() or self._find_plan()):
            result = self._allocate()
            addresses = (
                first.data_ptr(),
                None if second is None else second.data_ptr(),
                None if bias is None else bias.data_ptr(),
                None if residual is None else residual.data_ptr(),
                result.data_ptr(),
            )
            if 0 not in addresses:  # which is that of a storage that has been freed
                plan.run.run_at(addresses, torch.get_num_threads())  # type: ignore[attr-defined]
                return result
        shape, strides, dtype = self.result
        result = first.new_empty_strided(shape, strides, dtype=dtype)
        arrays = [tensors.view(t) if t is not None and t.is_cpu else t for t in (first, second, bias, residual, result)]
        with hosting.at_most_threads(torch.get_num_threads()):
            dispatch.execute(self.recipe.operation, arrays, self.recipe.sized(shape))
        return result

    @hosting.cached_attribute
    def _allocate(self) -> Callable[[], Tensor]:
        return tensors.maker(*self.result)

    def _find_plan(self) -> dispatch.Plan | None:
        """A plan that runs on addresses, if the back end has such. The dispatcher alone decides how long it is kept."""
        specs = [*self._specs, array_spec(*self.result)]
        plan = dispatch.find_plan(self.recipe.operation, self.recipe.sized(self.result.shape), specs)
        if not hasattr(plan.run, "run_at"):
            self._is_addressable = False
            return None
        self._plan = weakref.ref(plan)
        return plan


_remembered = lru_cache(maxsize=2 * dispatch.KEPT_PLANS)(TensorCall)


def parse(operands: Operands, recipe: Recipe, size: Any = None, strides: Any = None) -> TensorCall:
    specs = [None if t is None else (t.shape, t.stride(), t.dtype, t.device) for t in operands]
    size, strides = None if size is None else (*size,), None if strides is None else (*strides,)
    key: Any = recipe, size, strides, torch_internals.kernel_settings(), *specs
    try:
        hash(key)
    except TypeError:  # symbolic sizes
        return TensorCall(*key)
    return _remembered(*key)


def array_spec(shape: Sequence[int], strides: Sequence[int], torch_type: torch.dtype) -> Spec:
    dtype = tensors.numpy_type(torch_type)
    return Spec((*shape,), tuple(stride * dtype.itemsize for stride in strides), dtype)
