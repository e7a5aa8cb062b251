"""Compiles routines with Numba, keeps them in the disk cache, and hands out their addresses.

A routine takes and returns machine words only, and is called by address. So each is compiled on its own, and variants
add rather than multiply. Numba's own cache is not used: it misses edits to other files and does not lock its writers.
"""

import os
import pickle
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, ParamSpec

import llvmlite
import numba
from numba.core.compiler_lock import global_compiler_lock

from convjit import cache as disk
from convjit.backend.cpu.runtime.machine import CODEGEN

Parameters = ParamSpec("Parameters")

# No allocation, no exception and no Python object: nothing in a routine needs the interpreter or its lock.
_OPTIONS = {"nogil": True, "error_model": "numpy", "boundscheck": False, "no_cpython_wrapper": True, "_nrt": False}

# Code shared between routines, which is compiled into each of them.
helper = numba.njit(**_OPTIONS, no_cfunc_wrapper=True, forceinline=True)

libraries: dict[str, Any] = {}  # all loaded machine code, by the routine's description

if hasattr(os, "register_at_fork"):  # a child forked in mid-compilation would inherit a lock that nobody releases
    _release = global_compiler_lock.release
    os.register_at_fork(before=global_compiler_lock.acquire, after_in_parent=_release, after_in_child=_release)


def routine(make: Callable[Parameters, Callable[..., Any]], parallel: bool = False) -> Callable[Parameters, int]:
    """Turn a function that makes a routine for some parameters into one that gives the compiled routine's address."""

    @cache
    @wraps(make)
    def address(*args: Parameters.args, **kwargs: Parameters.kwargs) -> int:
        description = f"{make.__module__}.{make.__qualname__}{args}{kwargs}"
        name = disk.entry_name(description, numba.__version__, llvmlite.__version__, CODEGEN.magic_tuple())
        with global_compiler_lock:
            if stored := disk.read(name):
                symbol, code = pickle.loads(stored)
                library = CODEGEN.unserialize_library(code)
            else:
                symbol, library = _compile(make(*args, **kwargs), name, parallel)
                disk.write(name, pickle.dumps((symbol, library.serialize_using_object_code())))
            libraries[description] = library
            return library.get_pointer_to_function(symbol)

    return address  # type: ignore[return-value]


def _compile(function: Any, name: str, parallel: bool) -> tuple[str, Any]:
    # Symbols are process-wide and named after the function, so each variant needs a name of its own.
    function.__qualname__ = f"{function.__name__}_{name}"
    signature = numba.intp(*[numba.intp] * function.__code__.co_argcount)
    compiled = numba.njit(signature, parallel=parallel, no_cfunc_wrapper=False, **_OPTIONS)(function)
    (result,) = compiled.overloads.values()
    return result.fndesc.llvm_cfunc_wrapper_name, result.library
