"""PyTorch's tensors in host memory, read and made.

`Tensor.numpy` and `torch.from_numpy` would both leave a storage that can never be resized, so we use neither.
"""

import ctypes
import mmap
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from convjit import torch_internals
from convjit.problem import Spec
from convjit.problem.dtypes import named
from convjit.problem.layout import LARGEST_RESULT
from convjit.problem.model import outermost_first
from convjit.torch_internals import current_stream as current_stream

_HUGE_FROM = 4 << 20  # bytes


class _Memory(ctypes.c_char * LARGEST_RESULT):  # type: ignore[misc]
    """The bytes from some address on. Its `owner` keeps them alive."""


@cache
def numpy_type(dtype: torch.dtype) -> np.dtype:
    return named(str(dtype))


@cache
def torch_type(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, dtype.name)


def view(tensor: Tensor) -> np.ndarray:
    """An ordinary CPU tensor's memory. The view must not outlive the call, since the tensor may then be resized."""
    storage, dtype = tensor.untyped_storage(), numpy_type(tensor.dtype)
    if not tensor.numel():
        return np.empty(tensor.shape, dtype)
    memory = _Memory.from_address(storage.data_ptr())
    memory.owner = storage
    cells, width = memoryview(memory)[: storage.nbytes()], dtype.itemsize
    if not cells:
        raise TypeError("its storage has been freed.")
    return np.ndarray(tensor.shape, dtype, cells, tensor.storage_offset() * width, [n * width for n in tensor.stride()])


def check_dense(tensor: Tensor, name: str) -> None:
    if tensor.is_nested or tensor.layout != torch.strided:
        raise TypeError(f"{name} is a {'nested' if tensor.is_nested else tensor.layout} tensor; pass a dense one.")


def read(tensor: Tensor) -> np.ndarray:
    """A caller's tensor, if its values can be taken behind PyTorch's back."""
    check_dense(tensor, "it")
    if torch_internals.is_recording() or not torch_internals.holds_cells(tensor):
        raise TypeError(
            "its values are needed at once, but it has none on the CPU, or is being traced or transformed. "
            "Give an ordinary tensor, outside the traced code."
        )
    return view(tensor.resolve_conj().resolve_neg() if tensor.is_neg() or tensor.is_conj() else tensor)


def read_nested(entries: Any) -> Any:
    """Nested lists with arrays in the place of their tensors, on which NumPy would call `Tensor.numpy`."""
    if isinstance(entries, Tensor):
        if needs_gradient(entries):
            raise TypeError("it is a list of tensors that need gradients; join them with torch.stack.")
        return read(entries)
    if isinstance(entries, list | tuple) and not {*map(type, entries)} <= {int, float}:
        return [*map(read_nested, entries)]
    return entries


def needs_gradient(tensor: Tensor) -> bool:
    """Backward or forward."""
    return (tensor.requires_grad and torch.is_grad_enabled()) or unpack_dual(tensor).tangent is not None


def empty(spec: Spec) -> Tensor:
    strides = [stride // spec.dtype.itemsize for stride in spec.strides]
    return maker(spec.shape, strides, torch_type(spec.dtype))()


def maker(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Callable[[], Tensor]:
    """What makes new tensors of this form, without gaps."""
    is_huge = prod(shape) * dtype.itemsize >= _HUGE_FROM and sys.platform == "linux"
    return partial(_on_huge_pages if is_huge else torch_internals.empty_on_cpu, (*shape,), (*strides,), dtype)


def _on_huge_pages(*form: Any) -> Tensor:
    """As NumPy's large arrays are: small pages take longer to fault in than to fill."""
    tensor = torch_internals.empty_on_cpu(*form)
    start, nbytes = ctypes.c_void_p(tensor.data_ptr() & -mmap.PAGESIZE), ctypes.c_size_t(tensor.nbytes)
    ctypes.pythonapi.madvise(start, nbytes, mmap.MADV_HUGEPAGE)
    return tensor


def copy(array: np.ndarray) -> Tensor:
    """A tensor with the array's values, and its axes in the same order in memory."""
    tensor = empty(Spec.dense(array.shape, array.dtype, outermost_first(array.strides)))
    np.copyto(view(tensor), array)
    return tensor
