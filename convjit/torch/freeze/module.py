"""The module that `freeze` returns."""

from collections.abc import Callable, Hashable
from enum import Enum
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn

from convjit import hosting, torch_internals
from convjit.arrays import graphs, libraries
from convjit.problem.options import PRECISIONS, parse_name
from convjit.torch.freeze import passes
from convjit.torch.freeze.constants import Constants
from convjit.torch.freeze.program import Program
from convjit.torch.freeze.snapshot import snapshot, stand_in, tensors_of
from convjit.torch.freeze.trace import TraceError, trace

_MOST_PROGRAMS = 32
_PLAIN = (type(None), Number, Enum, str, bytes, torch.dtype, torch.device)


def freeze(model: nn.Module, *example_inputs: Any, precision: str = "high") -> nn.Module:
    """A snapshot of `model` for inference, with its layers folded, fused and run as a few compiled plans.

    Operators that we lack stay PyTorch's, and printing the result shows which. Other sizes of input work too: the
    first call with each one traces and plans again.

    Parameters
    ----------
    model : torch.nn.Module
        In evaluation mode. It is not changed.
    *example_inputs
        The arguments of one call.
    precision : str
        As in `convjit.conv2d`.

    Returns
    -------
    torch.nn.Module
        It has the model's inputs and outputs, and gives no gradients.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    precision = parse_name("precision", precision, PRECISIONS)
    for name, module in model.named_modules():
        if getattr(module, "training", False) and not isinstance(module, Frozen):
            part = f"The model's {name!r}" if name else "The model"
            raise ValueError(f"{part} is in training mode, but freeze is for inference; call model.eval() first.")
    leaves, structure = torch_internals.flatten((example_inputs, {}))
    if all(kind is not Tensor for kind, *_ in [*map(_signature, leaves)]):
        raise TypeError("freeze needs the model's inputs, with a tensor among them, as in freeze(model, x).")
    frozen = Frozen(snapshot(model), precision)
    # A second call of the same copy shows whether the first has left it something that it reads.
    used = stand_in(frozen.snapshot)
    for _ in range(2):
        _trace(used, leaves, structure)
    frozen(*example_inputs)
    return frozen


class Frozen(nn.Module):
    """Keeps a program for each recent signature: autocast's type, and the arguments but for tensors' values."""

    _programs: dict[Hashable, tuple[Program, Any]]  # with the structure of each one's result

    def __init__(self, model: nn.Module, precision: str) -> None:
        super().__init__()
        # As a submodule, it would follow `train` and `load_state_dict`.
        self.__dict__.update(snapshot=model, precision=precision, training=False)
        self._forget()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch_internals.is_intercepted():
            return self._unfrozen(args, kwargs)
        leaves, structure = torch_internals.flatten((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if not tensors or not all(map(torch_internals.holds_cells, tensors)):
            return self._unfrozen(args, kwargs)
        device = "cuda" if tensors[0].is_cuda else "cpu"
        cast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        # The graph records autocast's casts, so nothing that follows needs it.
        with torch.no_grad(), torch.autocast(device, enabled=False):
            signature = structure, cast, *map(_signature, leaves)
            if (known := self._programs.get(signature)) is None:
                with torch.autocast(device, cast, enabled=cast is not None, cache_enabled=False):
                    graph, returned = _trace(stand_in(self.snapshot), leaves, structure)
                passes.optimize(graph, libraries.view(tensors[0]) is None, self.precision, self._constants)
                known = Program(graph, self._constants), returned
                self._programs = dict([*self._programs.items(), (signature, known)][-_MOST_PROGRAMS:])
            program, returned = known
            if seen := libraries.view(tensors[0]):
                graphs.keep(program, seen.stream)  # with its constants
            with hosting.at_most_threads(torch.get_num_threads()):
                return torch_internals.unflatten(program(tensors), returned)

    def _unfrozen(self, args: Any, kwargs: Any) -> Any:
        """Another tracer cannot see into a compiled plan, so it gets the model."""
        with torch.no_grad():
            return self.snapshot(*args, **kwargs)

    def _forget(self) -> None:
        self._constants = Constants()
        self._programs = {}

    def _apply(self, function: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        """What `to`, `cuda` and `double` call."""
        self.snapshot._apply(function, recurse)
        self._forget()
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # Plans and packed weights belong to one machine.
        return Frozen, (self.snapshot, self.precision)

    def extra_repr(self) -> str:
        title = f"{type(self.snapshot).__name__}, precision={self.precision!r}"
        latest = [program for program, _ in self._programs.values()][-1:]
        return "\n".join([title, *(line for program in latest for line in program.describe())])


def _signature(leaf: Any) -> tuple[Any, ...]:
    if isinstance(leaf, Tensor):
        return Tensor, leaf.shape, leaf.stride(), leaf.dtype, leaf.device
    if not isinstance(leaf, _PLAIN):
        raise TypeError(f"An input must be a tensor, a plain value or a container of those, not {type(leaf).__name__}.")
    return type(leaf), leaf


def _trace(model: nn.Module, leaves: list[Any], structure: Any) -> tuple[torch.fx.Graph, Any]:
    """The graph, and the structure of the model's result."""
    returned = []

    def call(*fakes: Tensor) -> list[Any]:
        remaining = iter(fakes)
        stand_ins = [next(remaining) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        args, kwargs = torch_internals.unflatten(stand_ins, structure)
        results, result_structure = torch_internals.flatten(model(*args, **kwargs))
        for result in results:
            if not isinstance(result, (Tensor, *_PLAIN)):
                raise TraceError(
                    f"it returns a {type(result).__name__}; return tensors in tuples, lists and dicts, or in a class "
                    "that torch.export.register_dataclass has been told of"
                )
        returned.append(result_structure)
        return results

    return trace(call, [leaf for leaf in leaves if isinstance(leaf, Tensor)], tensors_of(model)), returned[0]
