"""All that we use of PyTorch's private API. Import this only where PyTorch is already in use."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import _C, Tensor, get_num_threads, nn
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses import fake_tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

# What a tensor is, and who is watching this thread.


def _bits(*names: str) -> int:
    keys = _C.DispatchKeySet(_C.DispatchKey.Undefined)
    for name in names:
        keys = keys.add(_C._dispatch_key_parse(name))
    return keys.raw_repr()


_DEVICE_KEYS = [f"{stem}{device}" for stem in ("", "Autograd", "Autocast") for device in ("CPU", "CUDA")]
_NOT_PLAIN = ~_bits(*_DEVICE_KEYS, "ADInplaceOrView")
_NOT_DENSE = _NOT_PLAIN & ~_bits("Negative", "Conjugate")
_RECORDING = _bits("Tracer", "Python", "PreDispatch")
_INTERCEPTING = ~_bits("BackendSelect", "ADInplaceOrView")
_TRANSFORMING = _INTERCEPTING & ~_bits("VmapMode")
PLAIN_TYPES = Tensor, nn.Parameter

# Looked up once, since every call of a layer asks them all.
_thread_keys, _has_transform = _C._dispatch_tls_local_include_set, _C._are_functorch_transforms_active
has_autocast, has_function_mode = _C._is_any_autocast_enabled, _C._is_torch_function_mode_enabled
_has_profiler, _has_onednn = _C._autograd._profiler_enabled, _C._get_mkldnn_enabled


def is_plain(value: Any) -> bool:
    """Whether it is a CPU or CUDA tensor whose operators go straight to autograd and its device."""
    return type(value) in PLAIN_TYPES and not _C._dispatch_keys(value).raw_repr() & _NOT_PLAIN


def guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A quick test that other tensors are like these in all but values. It misses some tracers."""
    return _C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def holds_cells(tensor: Tensor) -> bool:
    """Whether the tensor's cells lie in its storage, unlike those of a fake, sparse or wrapped one."""
    return not _C._dispatch_keys(tensor).raw_repr() & _NOT_DENSE


def is_recording() -> bool:
    """Whether `torch.jit.trace` or a dispatch mode, such as `make_fx`'s, follows this thread's operators."""
    return bool(_thread_keys().raw_repr() & _RECORDING)


def is_intercepted() -> bool:
    """Whether any tracer, dispatch mode or transform does."""
    return is_dynamo_compiling() or _thread_keys().raw_repr() & _INTERCEPTING != 0


def is_transformed() -> bool:
    """As `is_intercepted`, but not for a batched backward pass, in which a checkpoint must repeat its first run."""
    return is_dynamo_compiling() or _thread_keys().raw_repr() & _TRANSFORMING != 0


def is_observed() -> bool:
    """Whether the profiler or a function mode is on. They do no harm to a call that they miss."""
    return has_function_mode() or _has_profiler()


def has_tangents() -> bool:
    """Whether tensors may have forward-mode gradients, or gradients that a transform hides."""
    return forward_ad._current_level >= 0 or _has_transform()


def is_exporting_to_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


@contextmanager
def untraced() -> Iterator[None]:
    """Inside, new tensors are real, sizes are numbers, and no tracer sees anything."""
    state = _C._get_tracing_state()
    if state:
        _C._set_tracing_state(None)
    try:
        with _disable_current_modes(), _C._DisableFuncTorch(), _C.DisableTorchFunction():
            yield
    finally:
        if state:
            _C._set_tracing_state(state)


def example_size(size: int | torch.SymInt) -> int:
    """A symbolic size's value in the call that is being traced, without a guard. Any will do where it has none."""
    return size if isinstance(size, int) else size.node.hint or 2


def mark_constant(function: Callable[..., Any]) -> None:
    """`torch.compiler.assume_constant_result`, which would import the compiler and take seconds."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]


def current_stream(device: int) -> int:
    """`torch.cuda.current_stream`, without the microseconds that its Stream object costs."""
    return _C._cuda_getCurrentRawStream(device)


empty_on_cpu = _C._dynamo.guards._empty_strided_cpu  # (shape, strides, dtype), past the dispatcher and its modes


# Autograd, as PyTorch's own operators meet it: one transform at a time, from inside the dispatcher.


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without the Python around it, which is slow and would hand it to `torch.func` again."""
    return super(torch.autograd.Function, function).apply


one_level = enable_single_level_autograd_function
forward_gradients = forward_ad._set_fwd_grad_enabled
below_autograd = _C._AutoDispatchBelowAutograd


def in_present_modes(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`function` under the gradient modes of now, which `Function.forward` turns off for outer transforms too."""
    backward, forward = torch.is_grad_enabled(), _C._is_fwd_grad_enabled()

    def run(*arguments: Any) -> Tensor:
        with torch.set_grad_enabled(backward), forward_gradients(forward):
            return function(*arguments)

    return run


def primal(tensor: Tensor | None) -> Any:
    return None if tensor is None else forward_ad.unpack_dual(tensor, level=0).primal


# `torch.nn`'s layers.

COMPUTING_METHODS = "forward", "_conv_forward", "_output_padding"  # of a convolution layer, as far as it has them


def kernel_settings() -> tuple[bool, int]:
    """The settings that sway PyTorch's choice of kernel on the CPU, and so of memory format."""
    return _has_onednn(), get_num_threads()


def keeps_channels_last(x_shape: Sequence[int], w_shape: Sequence[int], dtype: torch.dtype, *arguments: Any) -> bool:
    """Whether the CPU kernel that `torch.convolution(x, w, None, *arguments)` takes follows a channels-last operand."""
    memory_format = torch.channels_last if len(x_shape) == 4 else torch.channels_last_3d
    with untraced():
        x, w = (torch.empty((), dtype=dtype, device="cpu").expand(shape) for shape in (x_shape, w_shape))
        kernel = _C._select_conv_backend(x, w, None, *arguments)
        sample = torch.empty([2] * x.ndim, dtype=dtype, device="cpu", memory_format=memory_format)
        return _C._conv_determine_backend_memory_format(sample, sample, kernel) == memory_format


def children(module: nn.Module) -> dict[str, Any]:
    """The module's own table, where a child that it holds twice stands twice."""
    return module._modules


def has_hooks(module: nn.Module) -> bool:
    return any((module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks))


def border_padding(layer: nn.Module) -> Sequence[int]:
    """What a convolution layer gives to `torch.nn.functional.pad` unless its mode is zeros."""
    return layer._reversed_padding_repeated_twice


def forget_load_hooks(module: nn.Module) -> None:
    module._load_state_dict_pre_hooks.clear()


# Tracing, for `freeze`.

DispatchMode = TorchDispatchMode
flatten, unflatten = _pytree.tree_flatten, _pytree.tree_unflatten
FakeTensor, FakeTensorMode = fake_tensor.FakeTensor, fake_tensor.FakeTensorMode
NEEDS_VALUES = fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException
NO_FAKE_KERNEL = fake_tensor.UnsupportedOperatorException


def has_parts(operator: Any) -> bool:
    """Whether it is written in other operators, which `operator.decompose` calls."""
    return operator.has_kernel_for_dispatch_key(_C.DispatchKey.CompositeImplicitAutograd)


def parameters_of(operator: Any) -> list[Any]:
    """The arguments in its schema."""
    return operator._schema.arguments
