"""Public calls on tensors: which of them PyTorch has to see, and the operator that shows them to it."""

import marshal
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Proxy

from convjit import dispatch, hosting, torch_internals
from convjit.arrays import host, tensors
from convjit.backend import Packs
from convjit.problem import FIRST, OUT, SECOND, Operation
from convjit.problem.bare import check_bare
from convjit.problem.dtypes import check_dtype, is_bfloat16
from convjit.problem.factors import join_factors
from convjit.problem.layout import Layout
from convjit.problem.options import parse_layout
from convjit.shortcut import VALUES_ONLY, is_plain_value
from convjit.torch import activations, rules, shortcut, standard
from convjit.torch.calls import Operands, TensorCall, parse
from convjit.torch.composite import autocast, call, call_with, write
from convjit.torch.recipe import as_size, decode, encode, holds_array, with_blanks


def route(operation: Operation, operands: Sequence[Any], options: Mapping[str, Any], packs: Packs | None) -> Any:
    """A public call with a tensor among its operands."""
    if operands[OUT] is None and packs is None and (result := _attempt(operation, operands[:OUT], options)) is not None:
        return result
    if _is_needed(operands) or _needs_gradient([activations.learned_slopes(options.get("activation"))]):
        return execute(operation, operands, options)
    with hosting.at_most_threads(torch.get_num_threads()):
        return dispatch.execute(operation, operands, options, packs)


def _is_needed(operands: Sequence[Any]) -> bool:
    """Whether PyTorch has to see the call: for a gradient, a trace or autocast, or since a tensor is not plain."""
    if hides_values(operands) or _needs_gradient(operands):
        return True
    x = operands[FIRST]
    is_watched = torch_internals.is_observed() or torch_internals.has_autocast() or not torch_internals.is_plain(x)
    return operands[OUT] is None and isinstance(x, Tensor) and is_watched


def hides_values(operands: Sequence[Any]) -> bool:
    """Whether reading these operands would fail, or would leave a tracer or transform with the wrong program."""
    if torch_internals.is_intercepted():
        return True
    return any(isinstance(o, Proxy) or (isinstance(o, Tensor) and not torch_internals.holds_cells(o)) for o in operands)


def execute(operation: Operation, operands: Sequence[Any], options: Mapping[str, Any]) -> Tensor:
    """`dispatch.execute` as an operator. Operands of other kinds become tensors, and so does the result."""
    if not torch.compiler.is_dynamo_compiling():
        for name, value in (*zip(operation.operand_names, operands, strict=True), *options.items()):
            check_bare(value, name)
    out = operands[OUT]
    if out is not None and _needs_gradient(operands):
        raise ValueError("out cannot be used when an operand needs a gradient; leave it out, or use no_grad().")
    if out is not None and not isinstance(out, Tensor | Proxy):
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(dispatch.execute)(operation, operands, options)
        raise TypeError(f"out must be a tensor while PyTorch traces or transforms the call, not {type(out).__name__}.")
    inputs = _as_tensors(operands[:OUT], operation.operand_names)
    if inputs[FIRST] is None:
        raise TypeError(f"{operation.inputs[FIRST]} must be an array, not None.")
    if out is None:
        return invoke(operation, inputs, options)
    with torch.autocast("cuda" if isinstance(out, Tensor) and out.is_cuda else "cpu", enabled=False):
        write(out, invoke(operation, inputs, options))
    return out


def invoke(operation: Operation, operands: Operands, options: Mapping[str, Any], folded: Any = None) -> Tensor:
    """The operator that suits whatever is tracing. `folded` is a layer's, as in `Recipe`."""
    if (result := _attempt(operation, operands, options, folded)) is not None:
        return result
    if (slopes := activations.learned_slopes(options.get("activation"))) is not None:
        sums, w_axes = invoke(operation, operands, {**options, "activation": None}, folded), operands[SECOND].ndim
        rank = operation.rank or (w_axes if w_axes <= 2 else w_axes - 2)
        layout = Layout(rank, sums.ndim, parse_layout(options.get("layout", "channels_last")))
        return activations.prelu(sums, slopes, layout.channel_axis)
    if torch.compiler.is_dynamo_compiling():
        if holds_array([*options.values()]):
            return torch.compiler.disable(invoke)(operation, operands, options, folded)
    elif torch.jit.is_tracing():  # whose sizes are tensors
        if torch_internals.is_exporting_to_onnx():
            return standard.compute(operation, operands, options)
        values: list[Tensor] = []
        options = {name: with_blanks(value, values) for name, value in options.items()}
        if values:
            return call_with(*operands, encode(operation.name, options, None, folded), values)
    # Sizes may be symbolic, so they travel beside the text.
    size = None
    if operation.size_option and (size := as_size(options.get(operation.size_option))) is not None:
        options = {**options, operation.size_option: None}
    text = encode(operation.name, options, None, folded)
    if shortcut.is_direct(operands):
        return rules.step(autocast(operation.name, operands), decode(text), size)
    return call(*operands, text, size)


def _attempt(operation: Operation, operands: Operands, options: Any, folded: Any = None) -> Tensor | None:
    """The result by the short way, if the tensors and the options are plain."""
    if torch.compiler.is_dynamo_compiling():
        return None
    try:
        spelling = marshal.dumps((options, folded), VALUES_ONLY)
    except ValueError:
        return None

    def parse_plain(operands: Operands) -> TensorCall | None:
        if not is_plain_value(options):
            return None
        return parse(operands, decode(encode(operation.name, options, None, folded)))

    return run_directly(operation.name, (operation, spelling), operands, parse_plain)


def run_directly(name: str, settings: Hashable, operands: Operands, parse: Callable[..., Any]) -> Tensor | None:
    """The result of operation `name` if `shortcut.direct_call` takes it."""
    if torch_internals.has_autocast():
        if not shortcut.is_direct(operands):
            return None
        operands = autocast(name, operands)
    call = shortcut.direct_call(settings, operands, parse)
    return call and rules.run(operands, call, call.compute)


def rejoin(joined: np.ndarray, kernels: Sequence[Any]) -> Any:
    """A separable filter's kernels end to end: `joined`, or the same in the graph if one needs a gradient."""
    return join_traced(kernels)[0] if _needs_gradient(kernels) else joined


def join_traced(kernels: Sequence[Any]) -> tuple[Tensor, list[Any]]:
    """`join_factors` in PyTorch's operators."""
    factors = _as_tensors(kernels, ["kernels"] * len(kernels))
    if not torch.compiler.is_dynamo_compiling() and all(isinstance(factor, Tensor) for factor in factors):
        with torch_internals.untraced():  # for its checks alone
            join_factors(kernels, lambda kernel, _: np.empty([*map(torch_internals.example_size, np.shape(kernel))]))
    factors = [factor.flatten() for factor in factors]
    return torch.cat(factors), [factor.shape[0] for factor in factors]


def _needs_gradient(operands: Sequence[Any]) -> bool:
    return any(isinstance(operand, Tensor) and tensors.needs_gradient(operand) for operand in operands)


def _as_tensors(operands: Sequence[Any], names: Sequence[str]) -> list[Any]:
    result = list(operands)
    for slot, operand in enumerate(operands):
        if isinstance(operand, Tensor):
            tensors.check_dense(operand, names[slot])
        elif operand is not None and not isinstance(operand, Proxy):
            device = next((other.device for other in operands if isinstance(other, Tensor)), None)
            result[slot] = _as_tensor(operand, names[slot], device)
    return result


def _as_tensor(array: Any, name: str, device: torch.device | None) -> Tensor:
    """A copy that a tracer takes as a constant."""
    if torch.compiler.is_dynamo_compiling():
        if type(array) is np.ndarray:
            return torch.from_numpy(array).to(device=device, copy=True)
        return torch.compiler.disable(_as_tensor)(array, name, device)
    if hasattr(array, "__cuda_array_interface__"):
        return torch.as_tensor(array, device=device)
    array = host.as_input(array, name)
    check_dtype(name, array.dtype)
    readable = np.array(array, np.float32 if is_bfloat16(array.dtype) else None, order="C")
    return torch.from_numpy(readable).to(device=device, dtype=tensors.torch_type(array.dtype))
