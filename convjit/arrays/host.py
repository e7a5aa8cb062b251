"""Arrays in host memory, seen as NumPy arrays without a copy."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from convjit import hosting
from convjit.problem import OUT, RESIDUAL
from convjit.problem.bare import check_bare


def is_tensor(array: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def is_torch(array: Any) -> bool:
    """Whether it is a tensor, or what `torch.fx` puts in the place of one."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, (torch.Tensor, torch.fx.Proxy))


def tensors() -> Any:
    """`arrays.tensors`, which imports PyTorch."""
    return hosting.imported("convjit.arrays.tensors")


def as_numpy(array: Any, name: str) -> np.ndarray:
    """A view of `array` if it is one in host memory, in any byte order; anything else is converted."""
    if type(array) is np.ndarray:
        return array
    check_bare(array, name)
    if isinstance(array, getattr(sys.modules.get("jax.core"), "Tracer", ())):
        raise TypeError(
            f"{name} is traced by JAX, but convjit does not run under jax.jit, grad or vmap. "
            "Call it outside them, or through jax.pure_callback."
        )
    try:
        converted = _convert(array)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array of numbers: {error}") from None
    except (TypeError, RuntimeError, BufferError) as error:
        raise TypeError(f"{name} cannot be read as an array: {error}") from error
    check_bare(converted, name)  # a file's variable may turn out to be masked only when it is read
    return np.asarray(converted)


def _convert(array: Any) -> np.ndarray:
    if is_tensor(array):
        return tensors().read(array)
    if isinstance(array, list | tuple) and "torch" in sys.modules:
        array = tensors().read_nested(array)
    if hasattr(array, "__dlpack__") and not hasattr(array, "__array__"):
        return np.from_dlpack(array)
    return np.asanyarray(array)


def as_input(array: Any, name: str) -> np.ndarray:
    array = as_numpy(array, name)
    if not array.dtype.isnative:
        return array.astype(array.dtype.newbyteorder("="))
    if array.dtype != bool:
        return array
    # Any byte but 0 is True, and PIL writes 255.
    return array if array.view(np.uint8).max(initial=0) <= 1 else array.view(np.uint8).astype(bool)


def as_output(out: Any) -> np.ndarray:
    if not (isinstance(out, np.ndarray) or is_tensor(out)):
        raise TypeError(f"out must be a NumPy array or a tensor, not {type(out).__name__}.")
    out = as_numpy(out, "out")
    if not out.flags.writeable:
        raise ValueError("out is read-only; pass a writeable array.")
    return out


def check_overlap(arrays: Sequence[Any], names: Sequence[str]) -> None:
    """`out` may be `residual` itself, and must share no memory with anything else."""
    out = arrays[OUT]
    for slot, array in enumerate(arrays[:OUT]):
        if array is None or not np.may_share_memory(array, out):
            continue
        if slot == RESIDUAL and array.__array_interface__ == out.__array_interface__:
            continue
        try:
            shared = np.shares_memory(array, out, max_work=10**5)  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            shared = True
        if shared:
            raise ValueError(f"out overlaps {names[slot]}; it may only be `residual` itself, or separate memory.")


def like(result: np.ndarray, x: Any, typed: bool = False) -> Any:
    """`result` as the same kind of array as x. If the caller has `typed` the result, no other type will do."""
    if is_tensor(x):
        return tensors().copy(result)
    if hasattr(x, "__array_namespace__") and not isinstance(x, np.ndarray | np.generic):
        return _in_namespace(result, x, typed)
    return result


def _in_namespace(result: np.ndarray, x: Any, typed: bool) -> Any:
    converted, device = x.__array_namespace__().asarray(result), getattr(x, "device", None)
    narrowed = isinstance(converted.dtype, np.dtype) and converted.dtype != result.dtype
    if narrowed and (typed or not np.array_equal(converted, result, equal_nan=True)):
        raise TypeError(f"The result needs {result.dtype}, which x's library narrows; in JAX, set jax_enable_x64.")
    return converted if device == getattr(converted, "device", None) else converted.to_device(device)
