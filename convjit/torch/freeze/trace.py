"""Records the operators that a model calls on inputs of one shape.

`torch.export` gives the same operators, but it patches `nn.Module` for all threads while it works, and with symbolic
sizes it takes minutes over padding that a model works out itself. Here the inputs are fake tensors of known size, and
all that does not depend on them is simply computed, which folds weight norm and every other constant.
"""

import operator
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from convjit import torch_internals
from convjit.torch.freeze.graph import Form, Value, aten, find_all, form, in_layout, remove_unused, storage_of

_DROPOUTS = {
    getattr(aten, f"{kind}dropout{suffix}")
    for kind in ("", "feature_", "alpha_", "feature_alpha_")
    for suffix in ("", "_")
}
# These want only the shape of their second argument, so a constant stays one.
_BY_SHAPE = {
    aten.view_as.default: aten.view.default,
    aten.reshape_as.default: aten.reshape.default,
    aten.expand_as.default: aten.expand.default,
}
_NEED_LAYOUT = {
    *(aten.as_strided_copy.default, aten.as_strided_scatter.default, aten.resize_.default, aten.resize_as_.default),
    *(aten.view.dtype, aten.view_as_complex.default),
}
_KEEPS_STATE = "it keeps state from one call to the next"


class TraceError(ValueError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"The model cannot be traced, since {reason}.")


def _is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, torch_internals.FakeTensor)


def trace(function: Callable[..., Sequence[Any]], inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> Graph:
    """The graph from `inputs` to the list that `function` returns. It may share the memory of `weights`."""
    recorder = _Recorder(weights)
    # In inference mode an operator such as `conv2d` or `pad` arrives whole, not as the parts that autograd needs.
    with torch.inference_mode():
        fakes = [recorder.add_input(tensor) for tensor in inputs]
        try:
            with recorder:
                results = function(*fakes)
        except torch_internals.NEEDS_VALUES as error:
            raise TraceError(f"its course or a size depends on the input's values, {_place(error)}") from None
        except torch_internals.NO_FAKE_KERNEL as error:
            raise TraceError(f"{error.func} does not say what shape it gives, {_place(error)}") from None
        except RuntimeError as error:
            if not any(word in str(error) for word in ("FakeTensor", "tensor subclasses")):
                raise
            raise TraceError(f"it reads a tensor's memory outside PyTorch, {_place(error)}") from error
        output = recorder.graph.output([recorder.read(r) if isinstance(r, Tensor) else r for r in results])
        output.meta["forms"] = [form(result) if isinstance(result, Tensor) else None for result in results]
        # For each input and then each result, a number that is the same where the model has them share memory.
        storages = [storage_of(each) if isinstance(each, Tensor) else None for each in (*fakes, *results)]
        numbers = {storage: number for number, storage in enumerate(storages)}
        output.meta["memories"] = [numbers[storage] for storage in storages]
    remove_unused(recorder.graph)
    return recorder.graph


def _place(error: Exception) -> str:
    """The model's own line."""
    libraries = Path(torch.__file__).parent, Path(__file__).parent
    frames = traceback.extract_tb(error.__traceback__)
    *_, frame = frames[0], *(f for f in frames if not any(map(Path(f.filename).is_relative_to, libraries)))
    return f"in {frame.filename}, line {frame.lineno}: `{frame.line}`"


@dataclass
class _Memory:
    """A storage that depends on the inputs. `whole` is its latest contents, as a tensor of `form`."""

    whole: Value
    form: Form
    nbytes: int
    aliases: dict[int, Value]  # by `id`, the tensors on it that no later write has outdated


class _Recorder(torch_internals.DispatchMode):
    def __init__(self, weights: Sequence[Tensor]) -> None:
        super().__init__()
        self.graph = Graph()
        self._fakes = torch_internals.FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self._weights = set(map(storage_of, weights))
        self._rewritten: set[Any] = set()  # the weights that the model writes to, and so may write to again
        self._memories: dict[Any, _Memory] = {}
        self._seen: list[Tensor] = []  # so that no `id` is used twice

    def add_input(self, tensor: Tensor) -> Tensor:
        with self._fakes:
            fake = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
        self._bind(fake, self.graph.placeholder("input"))
        return fake

    def read(self, tensor: Tensor) -> Value:
        """What `tensor` holds now."""
        if (memory := self._memories.get(storage_of(tensor))) is None:
            if _is_fake(tensor):
                raise TraceError(_KEEPS_STATE)
            is_steady = storage_of(tensor) in self._weights and storage_of(tensor) not in self._rewritten
            return tensor.detach() if is_steady else tensor.clone()
        if id(tensor) not in memory.aliases:
            whole = form(tensor) == memory.form and isinstance(memory.whole, Node)
            self._bind(tensor, memory.whole if whole else self._on_memory(read_alias, memory, tensor))
        return memory.aliases[id(tensor)]

    def _read_in_layout(self, tensor: Tensor) -> Value:
        """As `read`, but with the strides that the model has."""
        if not isinstance(value := self.read(tensor), Node):
            return value
        node = self._add(in_layout, {"tensor": value, "wanted": form(tensor)})
        node.meta["form"] = form(tensor)
        return node

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if op is torch.ops.prim.device.default:
            return op(*args)
        if op in _BY_SHAPE:
            return self.__torch_dispatch__(_BY_SHAPE[op], types, (args[0], [*args[1].shape]), {})
        parameters = torch_internals.parameters_of(op)
        given = {**{parameter.name: value for parameter, value in zip(parameters, args, strict=False)}, **kwargs}
        arguments = {parameter.name: given.get(parameter.name, parameter.default_value) for parameter in parameters}
        if op.overloadpacket in _DROPOUTS and not arguments["train"]:  # on fake tensors it would be a copy
            return args[0]
        written = [p.name for p in parameters if p.alias_info and p.alias_info.is_write and p.name in given]
        varies = any(_is_fake(tensor) or storage_of(tensor) in self._memories for tensor in find_all(given))
        if not varies and torch.Tag.nondeterministic_seeded not in op.tags:
            return self._compute(op, given, find_all([given[name] for name in written]))
        return self._record(op, given, arguments, written)

    def _compute(self, op: Any, given: dict[str, Any], targets: list[Tensor]) -> Any:
        result = op(**given)
        # A layer may mask or clip its weights at every call, which comes to the same as doing so once.
        for weight in (target for target in targets if storage_of(target) in self._weights):
            self._rewritten.add(storage_of(weight))
            once = weight.clone()
            op(**given)
            if not torch.equal(weight, once):
                raise TraceError(_KEEPS_STATE)
        return result

    def _record(self, op: Any, given: dict[str, Any], arguments: dict[str, Any], written: list[str]) -> Any:
        targets = find_all([given[name] for name in written])
        for target in targets:
            self._allow_writes(target)
        # Another library's operator may count on a `contiguous()` before it.
        needs_layout = op in _NEED_LAYOUT or op.namespace not in ("aten", "convjit")
        values = _map_tensors(arguments, self._read_in_layout if needs_layout else self.read)
        fakes = _map_tensors(given, self._as_fake)
        if autocast := _inner_autocast(op, find_all(fakes)):
            with self._fakes, torch.autocast(*autocast):
                result = op.decompose(**fakes)
        else:
            with self._fakes:
                result = op(**fakes)
        if torch.Tag.inplace_view in op.tags:
            self._record_new_form(op, values, result)
        elif written:
            self._record_writes(op, self._exact_twin(op, written, fakes), values, written, targets, result)
        elif op is aten.as_strided.default:  # it depends on the layout, so it is read as the model had it
            self._seen.append(result)
        elif not any(result is fake for fake in find_all(fakes)):
            self._bind(result, node := self._add(op, values))
            node.meta["autocast"] = autocast
        originals = {id(fake): tensor for fake, tensor in zip(find_all(fakes), find_all(given), strict=True)}
        return originals.get(id(result), result)

    def _record_new_form(self, op: Any, values: Any, tensor: Tensor) -> None:
        if op is not aten.as_strided_.default and (twin := _out_of_place(op)):
            self._bind(tensor, self._add(twin, values))
        else:  # it is read afresh from its memory
            self._memories[storage_of(tensor)].aliases.pop(id(tensor), None)

    def _exact_twin(self, op: Any, written: list[str], fakes: dict[str, Any]) -> Any:
        """The operator that returns what `op` writes, if there is one. `gt_` has none, since `gt` gives bools."""
        twin = _out_of_place(op) if written == ["self"] and isinstance(fakes["self"], Tensor) else None
        if not twin or any(fake.dtype != fakes["self"].dtype for fake in find_all(fakes)):
            return None
        with self._fakes:
            return twin if twin(**fakes).dtype == fakes["self"].dtype else None

    def _record_writes(
        self, op: Any, twin: Any, values: Any, written: list[str], targets: list[Tensor], result: Any
    ) -> None:
        if twin:
            contents = [self._add(twin, values)]
        else:
            node = self._add(write_copies, {"op": op, "written": written, "arguments": values})
            node.meta["names"] = [op.__name__.partition(".")[0]]
            returned, *contents = (self._item(node, index) for index in range(1 + len(targets)))
            self._bind(result, returned)
        for target, content in zip(targets, contents, strict=True):
            memory = self._memories[storage_of(target)]
            content.meta["form"] = form(target)
            if form(target) == memory.form:
                memory.whole = content
            else:
                memory.whole = self._on_memory(write_alias, memory, target, content=content)
                memory.whole.meta["form"] = memory.form
            memory.aliases.clear()
            self._bind(target, content)

    def _allow_writes(self, tensor: Tensor) -> None:
        """A constant that the model fills in, such as a new tensor of zeros, stops being one."""
        if storage_of(tensor) in self._weights:
            raise TraceError(_KEEPS_STATE)
        if storage_of(tensor) not in self._memories and not _is_fake(tensor):
            whole = tensor.new_empty(0).set_(storage_of(tensor)).clone()
            memory = _Memory(whole, form(whole), whole.nbytes, {})
            self._memories[storage_of(tensor)] = self._memories[storage_of(self._as_fake(tensor))] = memory

    def _as_fake(self, tensor: Tensor) -> Tensor:
        return tensor if _is_fake(tensor) else self._fakes.from_tensor(tensor)

    def _bind(self, result: Any, node: Node) -> None:
        if isinstance(result, Tensor):
            node.meta.setdefault("form", form(result))
            new = _Memory(node, form(result), storage_of(result).nbytes(), {})
            self._memories.setdefault(storage_of(result), new).aliases[id(result)] = node
            self._seen.append(result)
        elif isinstance(result, list | tuple):
            for index, item in enumerate(result):
                self._bind(item, self._item(node, index))

    def _add(self, target: Any, arguments: dict[str, Any]) -> Node:
        return self.graph.call_function(target, (), arguments)

    def _item(self, node: Node, index: int) -> Node:
        return self.graph.call_function(operator.getitem, (node, index))

    def _on_memory(self, function: Any, memory: _Memory, alias: Tensor, **arguments: Any) -> Node:
        layout = {"nbytes": memory.nbytes, "whole_form": memory.form, "alias_form": form(alias)}
        return self._add(function, {"whole": memory.whole, **layout, **arguments})


def _inner_autocast(op: Any, operands: Sequence[Tensor]) -> tuple[str, torch.dtype] | None:
    """The device and type of an autocast that has yet to act, inside one of our calls or an operator such as `gru`."""
    is_mixed = len({tensor.dtype for tensor in operands if tensor.is_floating_point()}) > 1
    if not (is_mixed or op.namespace == "convjit") or not torch_internals.has_parts(op):
        return None
    device = operands[0].device.type
    with torch.overrides.enable_reentrant_dispatch():  # a dispatch mode runs with autocast off
        return (device, torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else None


def read_alias(whole: Tensor, nbytes: int, whole_form: Form, alias_form: Form) -> Tensor:
    """A view of memory that has been written since the view was made."""
    return _restore(whole, nbytes, whole_form, alias_form)[1]


def write_alias(whole: Tensor, nbytes: int, whole_form: Form, alias_form: Form, content: Tensor) -> Tensor:
    """`whole` after a write to a view of its memory."""
    copy, alias = _restore(whole, nbytes, whole_form, alias_form)
    alias.copy_(content)
    return copy


def write_copies(op: Any, written: Sequence[str], arguments: dict[str, Any]) -> list[Any]:
    """What an operator returns, and then the tensors that it writes, which here are copies."""
    copies = {name: _map_tensors(arguments[name], torch.clone) for name in written}
    return [op(**{**arguments, **copies}), *find_all(copies)]


def _restore(whole: Tensor, nbytes: int, *forms: Form) -> list[Tensor]:
    """Tensors of these forms on one new storage. The first is a copy of `whole`."""
    storage = torch.UntypedStorage(nbytes, device=whole.device)
    tensors = [whole.new_empty(0, dtype=f.dtype).set_(storage, f.offset, f.shape, f.strides) for f in forms]
    tensors[0].copy_(whole)
    return tensors


def _out_of_place(op: Any) -> Any:
    """Such as `relu` for `relu_`, if there is one with the same arguments."""
    name, overload = op.__name__.split(".")
    twin = getattr(getattr(aten, name.removesuffix("_"), None), overload, None)
    signatures = [[(p.name, p.type) for p in torch_internals.parameters_of(each)] for each in (op, twin or op)]
    return twin if twin is not op and signatures[0] == signatures[1] else None


def _map_tensors(values: Any, function: Callable[[Tensor], Any]) -> Any:
    return map_aggregate(values, lambda value: function(value) if isinstance(value, Tensor) else value)
