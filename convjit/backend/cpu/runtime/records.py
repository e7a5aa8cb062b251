"""The calling convention: records, and routines with declared signatures. Both are addresses, one word long.

A record is a `NamedTuple` of words, routines and other records. Python lays one out with `Tables.add`, and a routine
reads and writes its fields by name. A signature is a `Protocol` with a `__call__`, whose parameters are words, routines
or records. A field that is annotated with one can be called, and the call is checked when it compiles.
"""

from collections.abc import Iterator
from functools import cache
from types import NoneType, UnionType
from typing import Any, NamedTuple, get_args

from llvmlite import ir
from numba import NumbaTypeError, types
from numba.extending import (
    infer_getattr,
    lower_builtin,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_model,
)

from convjit.backend.cpu.runtime.compiler import WORD_TYPE, AttributeTemplate, Primitive

WORD = 8
C_INT_MASK = 0xFFFFFFFF  # the part of a word that a C `int` fills

Record = Any  # one that a routine writes to, which a NamedTuple's type would forbid
NO_ROUTINE: Any = None  # for a field that is never called in this plan


class Address(int):
    """A compiled routine, as Python holds it."""

    signature: type


class _Field(NamedTuple):
    offset: int
    kind: Any


def _required(kind: Any) -> Any:
    """`kind` without its `| None`. A missing routine is a zero word."""
    optional = isinstance(kind, UnionType) or NoneType in get_args(kind)
    return get_args(kind)[0] if optional else kind


def _is_record(kind: Any) -> bool:
    return hasattr(kind, "_fields")


def _is_signature(kind: Any) -> bool:
    return "__call__" in vars(kind)


@cache
def _fields(kind: Any) -> dict[str, _Field]:
    fields, offset = {}, 0
    for name, annotation in kind.__annotations__.items():
        fields[name] = _Field(offset, _required(annotation))
        offset += size_of(_required(annotation))
    return fields


@cache
def size_of(kind: Any) -> int:
    return sum(size_of(field.kind) for field in _fields(kind).values()) if _is_record(kind) else WORD


def offset_of(kind: type, name: str) -> int:
    return _fields(kind)[name].offset


def words_of(item: Any, kind: Any = None) -> Iterator[int]:
    """A record as it lies in memory. `kind` is the record type, if `item` is a plain tuple."""
    for (name, field), value in zip(_fields(kind or item.__class__).items(), item, strict=True):
        if field.kind is int:
            yield value
        elif _is_record(field.kind):
            yield from words_of(value, field.kind)
        elif _is_signature(field.kind) and value and getattr(value, "signature", None) is not field.kind:
            raise TypeError(f"The field {name} takes a routine of signature {field.kind.__name__}.")
        else:
            yield value or 0


def parameters_of(function: Any) -> dict[str, Any]:
    return {name: _required(kind) for name, kind in function.__annotations__.items() if name != "return"}


class _RecordType(types.Type):
    def __init__(self, kind: type) -> None:
        self.kind = kind
        super().__init__(f"{kind.__module__}.{kind.__qualname__}")


class _RoutineType(types.Callable):
    def __init__(self, signature: Any) -> None:
        self.parameters = parameters_of(signature.__call__)
        super().__init__(f"{signature.__module__}.{signature.__qualname__}")

    def get_call_type(self, _context: Any, arguments: Any, keywords: Any) -> Any:
        if keywords or len(arguments) != len(self.parameters):
            raise NumbaTypeError(f"{self} takes ({', '.join(self.parameters)}), not {len(arguments)} arguments.")
        declared = []
        for (name, kind), given in zip(self.parameters.items(), arguments, strict=True):
            wanted = given if kind is Any and isinstance(given, _RecordType) else numba_type(kind)
            if wanted != given and not (wanted == types.intp and isinstance(given, types.Integer | types.Boolean)):
                raise NumbaTypeError(f"{name} of {self} must be {wanted}, not {given}.")
            declared.append(wanted)
        return types.intp(*declared).replace(recvr=self)

    def get_call_signatures(self) -> tuple[Any, bool]:
        return (), False

    def get_impl_key(self, _signature: Any) -> Any:
        return _RoutineType


@cache
def numba_type(kind: Any) -> Any:
    return _RecordType(kind) if _is_record(kind) else _RoutineType(kind) if _is_signature(kind) else types.intp


@register_model(_RecordType)
@register_model(_RoutineType)
class AddressModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, WORD_TYPE)


@infer_getattr
class _Attributes(AttributeTemplate):
    key = _RecordType

    def generic_resolve(self, record: _RecordType, name: str) -> Any:
        field = _fields(record.kind).get(name)
        return field and numba_type(field.kind)


def word_at(builder: Any, address: Any, index: Any) -> Any:
    return builder.gep(builder.inttoptr(address, WORD_TYPE.as_pointer()), [index])


def call_address(builder: Any, address: Any, arguments: Any) -> Any:
    kind = ir.FunctionType(WORD_TYPE, [WORD_TYPE] * len(arguments))
    return builder.call(builder.inttoptr(address, kind.as_pointer()), arguments)


@lower_getattr_generic(_RecordType)
def _read_field(_context: Any, builder: Any, record: _RecordType, address: Any, name: str) -> Any:
    offset, kind = _fields(record.kind)[name]
    if _is_record(kind):
        return builder.add(address, WORD_TYPE(offset))
    return builder.load(word_at(builder, address, WORD_TYPE(offset // WORD)))


@lower_setattr_generic(_RecordType)
def _write_field(context: Any, builder: Any, signature: Any, values: Any, name: str) -> None:
    (offset, kind), (address, value) = _fields(signature.args[0].kind)[name], values
    if _is_record(kind):
        words = [builder.load(word_at(builder, value, WORD_TYPE(index))) for index in range(size_of(kind) // WORD)]
    else:
        words = [context.cast(builder, value, signature.args[1], numba_type(kind))]
    for index, word in enumerate(words, offset // WORD):
        builder.store(word, word_at(builder, address, WORD_TYPE(index)))


@lower_builtin(_RoutineType, _RoutineType, types.VarArg(types.Any))
def _call(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
    return call_address(builder, values[0], values[1:])


@Primitive
def record(kind: Any, _address: Any) -> Any:
    """The record of type `kind` at `address`."""
    return numba_type(kind.instance_class), [kind, types.intp], lambda _builder, _kind, address: address


@Primitive
def item(kind: Any, _address: Any, _index: Any) -> Any:
    """Record `index` of those of type `kind` at `address`."""

    def emit(builder: Any, _kind: Any, address: Any, index: Any) -> Any:
        return builder.add(address, builder.mul(index, WORD_TYPE(size_of(kind.instance_class))))

    return numba_type(kind.instance_class), [kind, types.intp, types.intp], emit
