"""Reads and checks NumPy arrays in compiled code, through the part of their C structure that NumPy keeps stable.

In Python, each array's address and checks would take longer than a small convolution.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from convjit.backend.cpu.runtime.jit import helper, routine
from convjit.backend.cpu.runtime.memory import List, Tables, get
from convjit.backend.cpu.runtime.records import C_INT_MASK, WORD, item, record
from convjit.problem import OUT, RESIDUAL, Spec, View

FITS, DIFFERS, OVERLAPS = range(3)

TYPE_OFFSET = object.__basicsize__ - WORD  # of every Python object's type
WRITEABLE = 0x400
ITEMS_OFFSET = tuple.__basicsize__
KIND_OFFSET = object.__basicsize__ + WORD  # of the word that holds a dtype's kind, byte order and number


class ArrayObject(NamedTuple):
    type: int
    data: int
    ndim: int  # a C `int`
    shape: int
    strides: int
    base: int
    dtype: int
    flags: int


class Expected(NamedTuple):
    """What an operand must be. Its bytes lie from `low` to `high`, counted from its first element."""

    type: int
    dtype: int
    shape: List
    strides: int
    low: int
    high: int
    may_be_out: bool


class Check(Protocol):
    def __call__(self, expected: int, operands: int, /) -> int: ...


def expect(specs: Sequence[Spec | None], tables: Tables) -> int:
    """A list of what the five operands must be."""

    def expected(slot: int, spec: Spec | None) -> Expected:
        if spec is None:
            return Expected(id(type(None)), 0, List(0, 0), 0, 0, 0, False)
        tables.keep(np.empty(0, spec.dtype))
        forwards, backwards = (
            View(0, 0, spec.shape, tuple(sign * s for s in spec.strides), spec.dtype) for sign in (1, -1)
        )
        shape, strides = tables.list(spec.shape), tables.list(spec.strides).address
        low, may_be_out = spec.dtype.itemsize - backwards.end, slot in (RESIDUAL, OUT) and spec == specs[OUT]
        return Expected(id(np.ndarray), id(spec.dtype), shape, strides, low, forwards.end, may_be_out)

    return tables.list([expected(slot, spec) for slot, spec in enumerate(specs)]).address


@helper
def operand_count(operands: int) -> int:
    return get(operands + TYPE_OFFSET, 1)


@helper
def operand(operands: int, slot: int) -> Any:
    """`operands` is a tuple. Unless its item is an array, only `type` means anything."""
    return record(ArrayObject, get(operands + ITEMS_OFFSET, slot) + TYPE_OFFSET)


@routine
def check_routine() -> Check:
    def check(expected: int, operands: int) -> int:
        for slot in range(OUT + 1):
            array, wanted = operand(operands, slot), item(Expected, expected, slot)
            if array.type != wanted.type:
                return DIFFERS
            if wanted.dtype:
                same_kind = get(array.dtype + KIND_OFFSET, 0) == get(wanted.dtype + KIND_OFFSET, 0)
                if not same_kind or array.ndim & C_INT_MASK != wanted.shape.length:
                    return DIFFERS
                for axis in range(wanted.shape.length):
                    extent = get(wanted.shape.address, axis)
                    moves = extent > 1 and get(array.strides, axis) != get(wanted.strides, axis)
                    if moves or get(array.shape, axis) != extent:
                        return DIFFERS
        out, written = operand(operands, OUT), item(Expected, expected, OUT)
        for slot in range(OUT):
            wanted = item(Expected, expected, slot)
            if wanted.dtype:
                apart = operand(operands, slot).data - out.data
                if written.low - wanted.high < apart < written.high - wanted.low and (apart or not wanted.may_be_out):
                    return OVERLAPS
        return FITS if out.flags & WRITEABLE else DIFFERS

    return check
