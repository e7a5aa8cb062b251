"""Words and vectors as Python objects whose operators emit LLVM instructions."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import partialmethod, wraps
from typing import Any

import numpy as np
from llvmlite import ir

from convjit.backend.cpu.runtime.compiler import on_words
from convjit.backend.cpu.runtime.memory import call_symbol, on_stack
from convjit.backend.cpu.runtime.records import WORD, offset_of
from convjit.problem.dtypes import FLOAT32, FLOAT64, INT64

BOOL = np.dtype(bool)
_INDEX = ir.IntType(32)
_FLOAT_TYPES = {FLOAT32: ir.FloatType(), FLOAT64: ir.DoubleType()}

builder: ContextVar[Any] = ContextVar("builder")


def unrolled(emit: Callable[..., "Value | None"]) -> Any:
    """Make `emit`, a function of words, callable from a routine."""

    @wraps(emit)
    def generate(current: Any, *words: Any) -> Any:
        builder.set(current)
        # Without this, LLVM splits 512-bit vectors in two on Intel's processors.
        set.add(current.function.attributes, '"min-legal-vector-width"="512"')
        result = emit(*(Value(each, INT64) for each in words))
        return None if result is None else result.code

    return on_words(generate)


def llvm_type(dtype: np.dtype, lanes: int | None) -> Any:
    """16-bit floats are held as their bits, and bool as a mask."""
    element = _FLOAT_TYPES.get(dtype) or ir.IntType(1 if dtype == BOOL else 8 * dtype.itemsize)
    return element if lanes is None else ir.VectorType(element, lanes)


class Value:
    """A vector, or a single number. Python numbers that meet it take its type."""

    def __init__(self, code: Any, dtype: np.dtype) -> None:
        self.code, self.dtype = code, dtype

    @property
    def lanes(self) -> int | None:
        return getattr(self.code.type, "count", None)

    def like(self, other: "Value | float") -> "Value":
        return other if isinstance(other, Value) else constant(other, self.dtype, self.lanes)

    def cast(self, instruction: str, dtype: np.dtype) -> "Value":
        return Value(getattr(builder.get(), instruction)(self.code, llvm_type(dtype, self.lanes)), dtype)

    def viewed(self, dtype: np.dtype) -> "Value":
        """A vector's bytes, as lanes of another type."""
        lanes = (self.lanes or 1) * self.dtype.itemsize // dtype.itemsize
        return Value(builder.get().bitcast(self.code, llvm_type(dtype, lanes)), dtype)

    def apply(self, name: str, *others: "Value") -> "Value":
        """An LLVM intrinsic whose arguments and result all have this type."""
        arguments = [value.code for value in (self, *others)]
        return Value(intrinsic(f"{name}.{_suffix(self.code.type)}", self.code.type, arguments), self.dtype)

    def any(self) -> "Value":
        """A word that is not zero if any lane of this mask is set."""
        bits = builder.get().bitcast(self.code, ir.IntType(self.lanes))
        return Value(builder.get().zext(bits, llvm_type(INT64, None)), INT64)

    def _arithmetic(self, for_integers: str, for_floats: str, other: "Value | float") -> "Value":
        emit = getattr(builder.get(), for_floats if self.dtype.kind == "f" else for_integers)
        return Value(emit(self.code, self.like(other).code), self.dtype)

    def _compare(self, operator: str, other: "Value | float") -> "Value":
        emit = {"f": builder.get().fcmp_ordered, "u": builder.get().icmp_unsigned}.get(self.dtype.kind)
        return Value((emit or builder.get().icmp_signed)(operator, self.code, self.like(other).code), BOOL)

    __add__: Any = partialmethod(_arithmetic, "add", "fadd")
    __sub__: Any = partialmethod(_arithmetic, "sub", "fsub")
    __mul__: Any = partialmethod(_arithmetic, "mul", "fmul")
    __truediv__: Any = partialmethod(_arithmetic, "", "fdiv")
    __floordiv__: Any = partialmethod(_arithmetic, "udiv", "")
    __and__: Any = partialmethod(_arithmetic, "and_", "")
    __or__: Any = partialmethod(_arithmetic, "or_", "")
    __xor__: Any = partialmethod(_arithmetic, "xor", "")
    __lshift__: Any = partialmethod(_arithmetic, "shl", "")
    __rshift__: Any = partialmethod(_arithmetic, "lshr", "")
    shift_right_signed: Any = partialmethod(_arithmetic, "ashr", "")
    __radd__, __rmul__ = __add__, __mul__
    __lt__: Any = partialmethod(_compare, "<")
    __le__: Any = partialmethod(_compare, "<=")
    __gt__: Any = partialmethod(_compare, ">")
    __ge__: Any = partialmethod(_compare, ">=")
    equals: Any = partialmethod(_compare, "==")

    def __neg__(self) -> "Value":
        return Value(builder.get().fneg(self.code), self.dtype)

    def __invert__(self) -> "Value":
        return Value(builder.get().not_(self.code), self.dtype)

    def is_nan(self) -> "Value":
        return ~self.equals(self)


class Register:
    """A value that changes from one turn of a `loop` to the next."""

    def __init__(self, initial: Value) -> None:
        self._slot, self._dtype = on_stack(builder.get(), initial.code.type), initial.dtype
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(builder.get().load(self._slot), self._dtype)

    @value.setter
    def value(self, value: Value) -> None:
        builder.get().store(value.code, self._slot)


def constant(number: Any, dtype: np.dtype, lanes: int | None = None) -> Value:
    """The same number in every lane, or a list with one for each."""
    return Value(ir.Constant(llvm_type(dtype, lanes), number), dtype)


def loop(start: Value | int, stop: Value, step: Value | int = 1) -> Iterator[Value]:
    """A `range` at run time. LLVM is told not to unroll it, since tiles already fill the registers."""
    emit = builder.get()
    index = Register(stop.like(start))
    body, after = emit.append_basic_block(), emit.append_basic_block()
    emit.cbranch((index.value < stop).code, body, after)
    emit.position_at_end(body)
    yield index.value
    index.value += step
    hints = [["llvm.loop.unroll.disable"], ["llvm.loop.isvectorized", _INDEX(1)]]
    node = emit.module.add_metadata([f"loop {len(emit.module.metadata)}"])
    node.operands = (node, *map(emit.module.add_metadata, hints))
    emit.cbranch((index.value < stop).code, body, after).set_metadata("llvm.loop", node)
    emit.position_at_end(after)


def when(condition: Value) -> AbstractContextManager:
    return builder.get().if_then(condition.code)


def either(condition: Value) -> AbstractContextManager:
    """Gives two blocks to enter in turn: for when the condition holds, and for when it does not."""
    return builder.get().if_else(condition.code)


def select(condition: Value, chosen: Value | float, otherwise: Value) -> Value:
    return Value(builder.get().select(condition.code, otherwise.like(chosen).code, otherwise.code), otherwise.dtype)


def minimum(value: Value, bound: Value | float) -> Value:
    """A NaN `value` passes through."""
    return select(value > bound, bound, value)


def maximum(value: Value, bound: Value | float) -> Value:
    """A NaN `value` passes through."""
    return select(value < bound, bound, value)


def multiply_add(a: Value, b: Value | float, addend: Value | float) -> Value:
    return a.apply("fmuladd", a.like(b), a.like(addend)) if a.dtype.kind == "f" else a * b + addend


def shuffle(vectors: Sequence[Value], lanes: Sequence[int]) -> Value:
    """The chosen lanes of equally long vectors, laid end to end."""
    emit, parts = builder.get(), [vector.code for vector in vectors]

    def pick(first: Any, second: Any, chosen: Sequence[int]) -> Any:
        return emit.shuffle_vector(first, second, ir.VectorType(_INDEX, len(chosen))(list(chosen)))

    if len(parts) <= 2:
        return Value(pick(parts[0], parts[-1], lanes), vectors[0].dtype)
    width, count = parts[0].type.count, len(lanes)
    result = pick(parts[0], parts[1], [lane if lane < 2 * width else 0 for lane in lanes])
    for number, part in enumerate(parts[2:], 2):
        placed = pick(part, part, [lane % width for lane in lanes])
        result = pick(result, placed, [i + count * (lane // width == number) for i, lane in enumerate(lanes)])
    return Value(result, vectors[0].dtype)


def splat(value: Value, lanes: int) -> Value:
    """A number, or a vector's first lane, in every lane."""
    if value.lanes is None:
        value = Value(builder.get().insert_element(llvm_type(value.dtype, 1)(None), value.code, _INDEX(0)), value.dtype)
    return shuffle([value], [0] * lanes)


def word(address: Value, index: Value | int = 0) -> Value:
    return load(address + index * WORD, INT64)


def fields_at(kind: Any, address: Value) -> Any:
    """A record of plain words, with a value for each."""
    return kind(*(word(address + offset_of(kind, name)) for name in kind._fields))


def mask_of(bits: Value, lanes: int) -> Value:
    """The lanes whose bits are set in a word, from the lowest."""
    emit = builder.get()
    return Value(emit.bitcast(emit.trunc(bits.code, ir.IntType(lanes)), llvm_type(BOOL, lanes)), BOOL)


def load(
    address: Value, dtype: np.dtype, lanes: int | None = None, count: Value | None = None, mask: Value | None = None
) -> Value:
    """With a `count` or a `mask`, only those lanes are read, and the rest are zero."""
    kind = llvm_type(dtype, lanes)
    pointer = builder.get().inttoptr(address.code, kind.as_pointer())
    chosen = mask and mask.code if count is None else _first_lanes(count, kind.count)
    if chosen is None:
        return Value(builder.get().load(pointer, align=1), dtype)
    arguments = [pointer, _INDEX(1), chosen, kind(None)]
    return Value(intrinsic(f"masked.load.{_suffix(kind)}.p0", kind, arguments), dtype)


def store(address: Value, value: Value, count: Value | None = None, mask: Value | None = None) -> None:
    """All lanes, or the first `count`, or those of a `mask`."""
    kind = value.code.type
    pointer = builder.get().inttoptr(address.code, kind.as_pointer())
    lanes = mask and mask.code if count is None else _first_lanes(count, kind.count)
    if lanes is None:
        builder.get().store(value.code, pointer, align=1)
    else:
        arguments = [value.code, pointer, _INDEX(1), lanes]
        intrinsic(f"masked.store.{_suffix(kind)}.p0", ir.VoidType(), arguments)


def prefetch(address: Value, to_write: bool = False, level: int = 1) -> None:
    """Start to fetch a line into the cache of that level. Any address is harmless."""
    pointer = builder.get().inttoptr(address.code, ir.IntType(8).as_pointer())
    intrinsic("prefetch.p0", ir.VoidType(), [pointer, _INDEX(int(to_write)), _INDEX(4 - level), _INDEX(1)])


def stack_memory(nbytes: int) -> Value:
    slot = on_stack(builder.get(), ir.IntType(8), nbytes)
    slot.align = 64
    return Value(builder.get().ptrtoint(slot, llvm_type(INT64, None)), INT64)


def _first_lanes(count: Value, lanes: int) -> Any:
    index = np.dtype("int32")
    return (constant(list(range(lanes)), index, lanes) < splat(minimum(count, lanes).cast("trunc", index), lanes)).code


def _suffix(kind: Any) -> str:
    return f"v{kind.count}{kind.element.intrinsic_name}" if isinstance(kind, ir.VectorType) else kind.intrinsic_name


def intrinsic(name: str, result: Any, arguments: list[Any]) -> Any:
    return call_symbol(builder.get(), f"llvm.{name}", result, arguments)
