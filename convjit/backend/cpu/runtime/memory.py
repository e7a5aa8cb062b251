"""Raw memory for routines: a plan's tables, words, atomics, the stack, and C's functions."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from convjit.backend.cpu.runtime.compiler import WORD_TYPE, on_words
from convjit.backend.cpu.runtime.machine import LINE
from convjit.backend.cpu.runtime.records import WORD, offset_of, word_at, words_of
from convjit.counts import round_up

_BYTE = ir.IntType(8)


class List(NamedTuple):
    """Words or records, one after another."""

    address: int
    length: int


class Tables:
    """Owns the constant memory of a pass, and shares out each thread's scratch memory."""

    def __init__(self) -> None:
        self._arrays: list[np.ndarray] = []
        self.scratch_bytes = 0

    def keep(self, array: np.ndarray) -> int:
        self._arrays.append(array)
        return array.ctypes.data

    def hold(self, owner: Any) -> None:
        """Keep what owns other memory that these tables point to."""
        self._arrays.append(owner)

    def add(self, item: tuple) -> int:
        return self.list([item]).address

    def list(self, items: Sequence[Any] | np.ndarray) -> List:
        """Words, or records."""
        are_records = len(items) and hasattr(items[0], "_fields")
        words = list(chain.from_iterable(map(words_of, items))) if are_records else items
        return List(self.keep(np.array(words, np.int64, order="C")), len(items))

    def scratch(self, nbytes: int) -> int:
        """The offset of `nbytes` of each thread's own memory. A line of slack follows, for whole-vector writes."""
        offset = self.scratch_bytes
        self.scratch_bytes += round_up(nbytes, LINE) + LINE * (nbytes > 0)
        return offset


class Cell:
    """A record that lasts as long as the process, and that Python may change."""

    def __init__(self, initial: tuple) -> None:
        self._kind, self._words = type(initial), np.array([*words_of(initial)], np.int64)
        self.address = self._words.ctypes.data

    def set(self, **fields: Any) -> None:
        for name, value in fields.items():
            self._words[offset_of(self._kind, name) // WORD] = value or 0


def call_symbol(builder: Any, name: str, result: Any, arguments: Sequence[Any]) -> Any:
    """Emit a call of a C function or an LLVM intrinsic."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(builder.module.globals.get(name) or ir.Function(builder.module, kind, name), arguments)


def c_function(name: str, arity: int, result_bits: int = 64) -> Any:
    """A function of words from C's library or Python's, for routines to call."""

    def emit(builder: Any, *words: Any) -> Any:
        if len(words) != arity:
            raise TypeError(f"{name} takes {arity} arguments, not {len(words)}.")
        return builder.sext(call_symbol(builder, name, ir.IntType(result_bits), words), WORD_TYPE)

    return on_words(emit)


def on_stack(builder: Any, kind: Any, count: int | None = None) -> Any:
    """Emit room for values that lasts until the function returns."""
    entry = ir.IRBuilder()
    entry.position_at_start(builder.function.entry_basic_block)
    slot = entry.alloca(kind, count)
    builder.position_at_end(builder.block)  # which may be the block that has just grown
    return slot


def stack_bytes(nbytes: int) -> Any:
    """A function for routines, which gives the address of `nbytes` of their stack."""

    def emit(builder: Any) -> Any:
        slot = on_stack(builder, _BYTE, nbytes)
        slot.align = LINE
        return builder.ptrtoint(slot, WORD_TYPE)

    return on_words(emit)


@on_words
def address(_builder: Any, record: Any) -> Any:
    """Of a record or a routine."""
    return record


@on_words
def get(builder: Any, address: Any, index: Any) -> Any:
    return builder.load(word_at(builder, address, index))


@on_words
def put(builder: Any, address: Any, index: Any, value: Any) -> None:
    builder.store(value, word_at(builder, address, index))


@on_words
def peek(builder: Any, address: Any) -> Any:
    """Read a word that other threads change."""
    return builder.load_atomic(word_at(builder, address, WORD_TYPE(0)), "acquire", WORD)


@on_words
def fetch_add(builder: Any, address: Any, amount: Any) -> Any:
    return builder.atomic_rmw("add", word_at(builder, address, WORD_TYPE(0)), amount, "acq_rel")


@on_words
def exchange(builder: Any, address: Any, value: Any) -> Any:
    return builder.atomic_rmw("xchg", word_at(builder, address, WORD_TYPE(0)), value, "acq_rel")


@on_words
def compare_and_set(builder: Any, address: Any, expected: Any, value: Any) -> Any:
    """Whether the word was `expected`, and so became `value`."""
    outcome = builder.cmpxchg(word_at(builder, address, WORD_TYPE(0)), expected, value, "acq_rel", "acquire")
    return builder.zext(builder.extract_value(outcome, 1), WORD_TYPE)


@on_words
def clear(builder: Any, address: Any, nbytes: Any) -> None:
    arguments = [builder.inttoptr(address, _BYTE.as_pointer()), _BYTE(0), nbytes, ir.IntType(1)(0)]
    call_symbol(builder, "llvm.memset.p0.i64", ir.VoidType(), arguments)


@on_words
def quotient(builder: Any, dividend: Any, divisor: Any) -> Any:
    """`//` for numbers that are not negative, without the code for those that are."""
    return builder.udiv(dividend, divisor)
