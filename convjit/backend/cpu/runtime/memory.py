"""Raw memory for routines: words, records, atomics and calls by address.

A record is a `NamedTuple` of words, or of such records. Python lays one out with `Tables.add`, and a routine reads and
writes its fields by name through `record(Type, address)`.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.extending import intrinsic

from convjit.backend.cpu.runtime.machine import LINE
from convjit.counts import round_up

WORD = 8
_WORD = ir.IntType(64)

Record = Any  # one that a routine writes to, which a NamedTuple's type would forbid


class List(NamedTuple):
    """Words or records, one after another."""

    address: int
    length: int


class Tables:
    """Owns the constant memory of a plan, and deals out each thread's scratch memory."""

    def __init__(self) -> None:
        self._arrays: list[np.ndarray] = []
        self.scratch_bytes = 0

    def keep(self, array: np.ndarray) -> int:
        self._arrays.append(array)
        return array.ctypes.data

    def add(self, item: tuple) -> int:
        return self.keep(np.array(item, _layout(type(item))))

    def list(self, items: Sequence[Any] | np.ndarray) -> List:
        """Words, or records."""
        kind: Any = type(items[0]) if len(items) and hasattr(items[0], "_fields") else int
        return List(self.keep(np.array(items, _layout(kind), order="C")), len(items))

    def scratch(self, nbytes: int) -> int:
        """The offset of `nbytes` of each thread's own memory. A line of slack follows, for whole-vector writes."""
        offset = self.scratch_bytes
        self.scratch_bytes += round_up(nbytes, LINE) + LINE * (nbytes > 0)
        return offset


@cache
def _layout(kind: Any) -> np.dtype:
    if kind in (int, bool):
        return np.dtype(np.int64)
    return np.dtype([(name, _layout(field)) for name, field in kind.__annotations__.items()], align=True)


def size_of(kind: type) -> int:
    return _layout(kind).itemsize


def on_words(emit: Callable[..., Any]) -> Any:
    """An intrinsic that takes integers and gives a word, from `emit(builder, *words)`."""

    def typer(_context: Any, *arguments: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            pairs = zip(cgutils.unpack_tuple(builder, values[0]), signature.args[0], strict=True)
            result = emit(builder, *(context.cast(builder, value, kind, types.intp) for value, kind in pairs))
            return _WORD(0) if result is None else result

        return types.intp(types.StarArgTuple.from_types(arguments)), generate

    typer.__name__, typer.__doc__ = emit.__name__, emit.__doc__
    return intrinsic(typer)


def _word_at(builder: Any, address: Any, index: Any = None) -> Any:
    pointer = builder.inttoptr(address, _WORD.as_pointer())
    return pointer if index is None else builder.gep(pointer, [index])


@intrinsic
def item(_context: Any, kind: Any, _address: Any, _index: Any) -> Any:
    """Record `index` of those of type `kind` at `address`."""
    layout = _layout(kind.instance_class)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = builder.add(values[1], builder.mul(values[2], _WORD(layout.itemsize)))
        return builder.inttoptr(address, context.get_value_type(signature.return_type))

    return from_dtype(layout)(kind, types.intp, types.intp), generate


@intrinsic
def record(_context: Any, kind: Any, _address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[1], context.get_value_type(signature.return_type))

    return from_dtype(_layout(kind.instance_class))(kind, types.intp), generate


@on_words
def get(builder: Any, address: Any, index: Any) -> Any:
    return builder.load(_word_at(builder, address, index))


@on_words
def put(builder: Any, address: Any, index: Any, value: Any) -> None:
    builder.store(value, _word_at(builder, address, index))


@on_words
def fetch_add(builder: Any, address: Any, amount: Any) -> Any:
    return builder.atomic_rmw("add", _word_at(builder, address), amount, "acq_rel")


@on_words
def peek(builder: Any, address: Any) -> Any:
    """Read a word that other threads add to."""
    return builder.load_atomic(_word_at(builder, address), "acquire", WORD)


@on_words
def clear(builder: Any, address: Any, nbytes: Any) -> None:
    cgutils.memset(builder, builder.inttoptr(address, cgutils.voidptr_t), nbytes, 0)


@on_words
def quotient(builder: Any, dividend: Any, divisor: Any) -> Any:
    """`//` for numbers that are not negative, without the code for those that are."""
    return builder.udiv(dividend, divisor)


@on_words
def call(builder: Any, address: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(_WORD, [_WORD] * len(arguments))
    return builder.call(builder.inttoptr(address, kind.as_pointer()), arguments)


@on_words
def data_of(builder: Any, array_id: Any) -> Any:
    """A NumPy array's first element, from its `id`: what C's PyArray_DATA reads, at a tenth of `ctypes.data`'s cost."""
    return builder.load(_word_at(builder, builder.add(array_id, _WORD(object.__basicsize__))))
