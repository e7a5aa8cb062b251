"""Explicit vectors for the innermost tiles of routines.

An `@unrolled` function is ordinary Python that runs once, while Numba compiles its caller. Its `for` loops and lists
unroll into registers, arithmetic on `Value`s becomes instructions, and only `loop` and `when` remain at run time.
"""

from convjit.backend.cpu.simd.convert import convert
from convjit.backend.cpu.simd.value import (
    Register,
    Value,
    constant,
    either,
    load,
    loop,
    mask_of,
    maximum,
    minimum,
    multiply_add,
    prefetch,
    select,
    shuffle,
    splat,
    stack_memory,
    store,
    unrolled,
    when,
    word,
)

__all__ = [
    "Register",
    "Value",
    "constant",
    "convert",
    "either",
    "load",
    "loop",
    "mask_of",
    "maximum",
    "minimum",
    "multiply_add",
    "prefetch",
    "select",
    "shuffle",
    "splat",
    "stack_memory",
    "store",
    "unrolled",
    "when",
    "word",
]
