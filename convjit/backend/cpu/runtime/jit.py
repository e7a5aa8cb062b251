"""Compiles routines, keeps them in the disk cache, and hands out their addresses.

A routine is a Numba function of words that is called by address. So each is compiled on its own, and variants add
rather than multiply. Numba's own cache is not used: it misses edits to other files and does not lock its writers.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar, cast

from convjit import cache as disk
from convjit import hosting
from convjit.backend.cpu.runtime import compiler
from convjit.backend.cpu.runtime.compiler import helper as helper
from convjit.backend.cpu.runtime.records import Address, numba_type, parameters_of

Parameters = ParamSpec("Parameters")
Signature = TypeVar("Signature")


def routine(make: Callable[Parameters, Signature], uses_prange: bool = False) -> Callable[Parameters, Signature]:
    """Turn a function that makes a routine for some parameters into one that gives the routine compiled.

    Its return annotation is the routine's signature. The `repr` of its parameters must say all about them.
    """
    signature = make.__annotations__["return"]

    @cache
    @wraps(make)
    def compiled(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Signature:
        with hosting.undisturbed():
            name = disk.entry_name(f"{make.__module__}.{make.__qualname__}{args}{kwargs}", compiler.settings())
            symbol = f"{make.__name__.lstrip('_')}_{name}"
            if not (code := disk.read(name)):
                function = make(*args, **kwargs)
                module = compiler.translate(function, _checked_parameters(function, signature), symbol, uses_prange)
                disk.write(name, code := compiler.machine_code(module))
            address = Address(compiler.load(code, symbol))
        address.signature = signature
        return cast(Signature, address)

    return compiled  # type: ignore[return-value]


def _checked_parameters(function: Any, signature: Any) -> list[Any]:
    """Numba's types for the parameters. One that the signature leaves as `Any` may be a record of any type."""
    own, declared = parameters_of(function).values(), parameters_of(signature.__call__)
    if len(own) != len(declared) or any(wanted not in (Any, kind) for kind, wanted in zip(own, declared.values())):  # noqa: B905
        raise TypeError(f"{function.__name__} does not fit the signature {signature.__name__}({', '.join(declared)}).")
    return [numba_type(kind) for kind in own]
