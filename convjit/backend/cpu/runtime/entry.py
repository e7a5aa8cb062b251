"""Routines as built-in functions of Python's. A call through ctypes would cost as much as a small convolution."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, Protocol

from convjit.backend.cpu.runtime.jit import helper, routine
from convjit.backend.cpu.runtime.memory import Cell, c_function, get
from convjit.backend.cpu.runtime.records import record
from convjit.backend.cpu.runtime.run import NO_MEMORY, Plan, Run, run_routine

_METH_FASTCALL = 0x80
_NAME = ctypes.create_string_buffer(b"routine")

_int_value, _new_int = c_function("PyLong_AsVoidPtr", 1), c_function("PyLong_FromSsize_t", 1)
_raised, _raise_memory_error = c_function("PyErr_Occurred", 0), c_function("PyErr_NoMemory", 0)


class FastCall(Protocol):
    def __call__(self, owner: int, arguments: int, count: int, /) -> int: ...


class _MethodDefinition(NamedTuple):
    """C's PyMethodDef, and then the address of a record for the function."""

    name: int
    function: FastCall
    flags: int
    docstring: int
    data: int


class _Entry(NamedTuple):
    run: Run


def built_in(function: FastCall, data: tuple) -> Callable[..., Any]:
    """`function` for Python to call. It finds the record `data` with `data_of`."""
    cell = Cell(data)
    definition = Cell(_MethodDefinition(ctypes.addressof(_NAME), function, _METH_FASTCALL, 0, cell.address))
    new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.py_object)
    # Its owner is the definition's address, and its module holds both records alive.
    return new_function(("PyCFunction_NewEx", ctypes.pythonapi))(
        definition.address, definition.address, (definition, cell)
    )


@helper
def data_of(owner: int) -> int:
    return record(_MethodDefinition, _int_value(owner)).data


@cache
def python_entry() -> Callable[[int, tuple, int, int], int]:
    """It takes the arguments of `Run`, with the plan's address and the tuple itself."""
    return built_in(_entry_routine(), _Entry(run_routine()))


@routine
def _entry_routine() -> FastCall:
    def enter(owner: int, arguments: int, _count: int) -> int:
        run, plan = record(_Entry, data_of(owner)).run, record(Plan, _int_value(get(arguments, 0)))
        status = run(plan, get(arguments, 1), _int_value(get(arguments, 2)), _int_value(get(arguments, 3)))
        if status == NO_MEMORY:
            return _raise_memory_error()
        return 0 if _raised() else _new_int(status)

    return enter
