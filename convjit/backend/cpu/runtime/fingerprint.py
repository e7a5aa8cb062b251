"""An exact key for a call on NumPy arrays, made in compiled code. In Python it would take as long as a small call."""

from collections.abc import Callable
from functools import cache
from types import NoneType
from typing import Any, NamedTuple, Protocol

import numpy as np

from convjit.backend.cpu.runtime.entry import FastCall, built_in, data_of
from convjit.backend.cpu.runtime.jit import helper, routine
from convjit.backend.cpu.runtime.memory import c_function, get, put, stack_bytes
from convjit.backend.cpu.runtime.operands import KIND_OFFSET, TYPE_OFFSET, ArrayObject
from convjit.backend.cpu.runtime.records import C_INT_MASK, WORD, record

_MOST_BYTES = 8192
_SPARE_BYTES = 4 * WORD  # for what is written without a look at the room that is left
_TEXT, _OCTETS, _INTEGER, _REAL, _TUPLE, _LIST, _DICT, _ARRAY = range(1, 16, 2)  # odd, as no object's address is
_DEEPEST = 6
_NUMERIC_DTYPES = np.dtype(object).num  # their numbers lie below this
_BUFFER_WORDS, _BUFFER_LENGTH = 10, 2  # of a Py_buffer, whose first word is the address
_VALUE_OFFSET = object.__basicsize__  # of a float's value, and of a tuple's or list's length

_next_item, _count_items = c_function("PyDict_Next", 4, 32), c_function("PyDict_Size", 1)
_tuple_item, _list_item = c_function("PyTuple_GetItem", 2), c_function("PyList_GetItem", 2)
_integer, _text = c_function("PyLong_AsLongLongAndOverflow", 2), c_function("PyUnicode_AsUTF8AndSize", 2)
_get_buffer, _release_buffer = c_function("PyObject_GetBuffer", 3, 32), c_function("PyBuffer_Release", 1)
_new_bytes, _clear_error = c_function("PyBytes_FromStringAndSize", 2), c_function("PyErr_Clear", 0)
_copy = c_function("memcpy", 3)


class _Write(Protocol):
    """Describes an object from `start` on, and returns where that ends; or 0, if it cannot before `end`."""

    def __call__(self, writer: Any, value: int, depth: int, start: int, end: int, /) -> int: ...


class _Writer(NamedTuple):
    """The routine, so that it can call itself, and the addresses of Python's types."""

    write: _Write
    text: int = id(str)
    integer: int = id(int)
    real: int = id(float)
    boolean: int = id(bool)
    none: int = id(NoneType)
    octets: int = id(bytes)
    tuple_type: int = id(tuple)
    list_type: int = id(list)
    dict_type: int = id(dict)
    array: int = id(np.ndarray)
    dtype_type: int = id(type(np.dtype))
    metatype: int = id(type)


@cache
def fingerprinter() -> Callable[[Any, tuple, Any], bytes]:
    """A function of any object, a tuple of operands, and options. It gives an empty key for what it cannot describe.

    The first object counts by its address, as types and dtypes do, so a key means something only while those live. An
    operand that is an array counts by its type and layout, and any other array by its values too.
    """
    return built_in(_entry_routine(), _Writer(_write_routine()))


@helper
def _type_of(value: int) -> int:
    return get(value + TYPE_OFFSET, 0)


@helper
def _write_word(start: int, word: int) -> int:
    put(start, 0, word)
    return start + WORD


@helper
def _write_tag(start: int, tag: int, length: int) -> int:
    return _write_word(start, length << 4 | tag)


@helper
def _write_bytes(tag: int, source: int, length: int, start: int, end: int) -> int:
    """They are filled up to whole words with zeros."""
    if length > end - start:
        return 0
    last = start + ((length + WORD - 1) & -WORD)
    put(last, 0, 0)
    _copy(_write_tag(start, tag, length), source, length)
    return last + WORD


@helper
def _write_layout(array: ArrayObject, needs_values: bool, start: int, end: int) -> int:
    rank, kind = array.ndim & C_INT_MASK, get(array.dtype + KIND_OFFSET, 0)
    if 2 * rank * WORD > end - start or (needs_values and kind >> 32 >= _NUMERIC_DTYPES):
        return 0
    start = _write_word(_write_tag(start, _ARRAY, rank), kind)
    for axis in range(rank):
        start = _write_word(_write_word(start, get(array.shape, axis)), get(array.strides, axis))
    return start


@routine
def _write_routine() -> _Write:
    room = stack_bytes(_BUFFER_WORDS * WORD)

    def write(writer: _Writer, value: int, depth: int, start: int, end: int) -> int:
        if not 0 < start < end or depth > _DEEPEST:
            return 0
        kind, words = _type_of(value), room()
        if kind == writer.text:
            characters = _text(value, words)
            return _write_bytes(_TEXT, characters, get(words, 0), start, end) if characters else 0
        if kind == writer.integer:
            number = _integer(value, words)
            return 0 if get(words, 0) & C_INT_MASK else _write_word(_write_word(start, _INTEGER), number)
        is_constant = kind == writer.none or kind == writer.boolean
        if is_constant or kind == writer.metatype or _type_of(kind) == writer.dtype_type:
            return _write_word(start, value)
        if kind == writer.real:
            return _write_word(_write_word(start, _REAL), get(value + _VALUE_OFFSET, 0))
        if kind == writer.tuple_type or kind == writer.list_type:
            length, is_tuple = get(value + _VALUE_OFFSET, 0), kind == writer.tuple_type
            start = _write_tag(start, _TUPLE if is_tuple else _LIST, length)
            for number in range(length):
                each = _tuple_item(value, number) if is_tuple else _list_item(value, number)
                start = writer.write(writer, each, depth + 1, start, end)
                if not start:
                    break
            return start
        if kind == writer.dict_type:
            start = _write_tag(start, _DICT, _count_items(value))
            put(words, 0, 0)
            while start and _next_item(value, words, words + WORD, words + 2 * WORD):
                start = writer.write(writer, get(words, 1), depth + 1, start, end)
                start = writer.write(writer, get(words, 2), depth + 1, start, end)
            return start
        if kind == writer.array:
            start = _write_layout(record(ArrayObject, value + TYPE_OFFSET), depth > 1, start, end)
            if depth == 1:
                return start
        elif kind != writer.octets:
            return 0
        if not start or _get_buffer(value, words, 0):
            return 0
        start = _write_bytes(_OCTETS, get(words, 0), get(words, _BUFFER_LENGTH), start, end)
        _release_buffer(words)
        return start

    return write


@routine
def _entry_routine() -> FastCall:
    room = stack_bytes(_MOST_BYTES + _SPARE_BYTES)

    def fingerprint(owner: int, arguments: int, _count: int) -> int:
        writer, key = record(_Writer, data_of(owner)), room()
        stop = writer.write(writer, get(arguments, 1), 0, _write_word(key, get(arguments, 0)), key + _MOST_BYTES)
        stop = writer.write(writer, get(arguments, 2), 1, stop, key + _MOST_BYTES)
        if not stop:
            _clear_error()
        return _new_bytes(key, max(stop - key, 0))

    return fingerprint
