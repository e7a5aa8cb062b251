"""Sends hostile shapes, strides and options through every public function, with unreadable pages round the arrays.

Each case must give the reference's answer or one of our own errors. A crash or a hang ends the process, and the last
number printed replays it: `python -m tests.fuzzer --first NUMBER --cases 1`.
"""

import argparse
import ctypes
import faulthandler
import mmap
import random
import sys
import traceback
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

import convjit
from tests.cases import OPERATIONS, SMALL, make_case
from tests.checks import CPU, assert_matches_reference
from tests.memory import ORDERS, WRITEABLE_ORDERS, place
from tests.targets import REFERENCE

SPACE = replace(SMALL, extents=(1, 1, 2, 3, 5, 8), batches=(0, *SMALL.batches * 2), orders=ORDERS)
NUMBERS = (0, 1, 2, 3, 7, -1, -2, -9, 2**31, 2**63, -(2**63), 10**12, 10**400, 0.5, 2.0, np.nan, np.inf, 1j, True)
WORDS = (
    "",
    "same",
    "VALID",
    "causal",
    "Wrap",
    "constant",
    "NCHW",
    "relu",
    "fast",
    "float16",
    "u8",
    "{0}",
    "\0",
    b"SAME",
)
OTHERS = (
    None,
    (),
    [[]],
    {},
    {1},
    ...,
    slice(2),
    range(2),
    np.int8(2),
    np.array(2),
    np.ones((2, 2), int),
    np.int64,
    len,
)
OPTIONS = ("stride", "padding", "dilation", "groups", "padding_mode", "padding_value", "layout", "activation", "axes")
_SECONDS_A_CASE = 120

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def fenced_bytes(rng, size):
    """`size` bytes that begin right after an unreadable page, or end right before one."""
    page = mmap.PAGESIZE
    inner = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    memory[:] = 0xFF
    for offset in 0, page + inner:
        assert _mprotect(memory.ctypes.data + offset, page, 0) == 0
    start = page + rng.choice((0, inner - size))
    return memory[start : start + size]


def hostile_value(rng, old=None):
    """Anything at all, or `old` with one entry changed."""
    if isinstance(old, tuple | list) and old and rng.random() < 0.6:
        index = rng.randrange(len(old))
        return [*old[:index], hostile_value(rng, old[index]), *old[index + 1 :]]
    if rng.random() < 0.2:
        return [hostile_value(rng) for _ in range(rng.randrange(6))]
    return rng.choice(rng.choice((NUMBERS, NUMBERS, WORDS, OTHERS)))


def mutate(rng, case):
    """The case with one option, shape or type changed, which may or may not leave it valid."""
    if rng.random() < 0.6:
        name = rng.choice([*case.options, *case.options, *OPTIONS])
        return case.with_options(**{name: hostile_value(rng, case.options.get(name))})
    name, (shape, dtype, _) = rng.choice(list(case.operands.items()))
    axis = rng.randrange(len(shape) + 1)
    shape = (*shape[:axis], *rng.choice(((), (0,), (1,), (2,), (1, 1))), *shape[axis + rng.randrange(2) :])
    dtype = rng.choice((dtype,) * 8 + ("uint64", "complex64", "longdouble"))
    return replace(case, operands=case.operands | {name: case.operands[name]._replace(shape=shape, dtype=dtype)})


class Refusal(Exception):
    """One of our own errors, rather than one that escaped from NumPy, Numba or a slip in our code."""


def attempt(function, *arguments, **options):
    try:
        return function(*arguments, **options)
    except (ValueError, TypeError) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        ours = Path(frame.filename).is_relative_to(Path(convjit.__file__).parent) and frame.line.startswith("raise")
        if ours or "unexpected keyword argument" in str(error):
            raise Refusal from error
        raise


def ask_questions(rng, case, arguments):
    """The functions that compute nothing must answer or refuse."""
    x, w = (operand.shape for operand in [*case.operands.values(), case.operands["x"]][:2])
    size, kernel = (rng.choice((shape[-2:], shape[-2:], 3, hostile_value(rng))) for shape in (x, w))
    window = {name: case.options.get(name, 1) for name in ("padding", "stride", "dilation")}
    for question in (
        partial(convjit.output_shape, x, w, **case.options),
        partial(convjit.resolve_padding, size, kernel, **window),
        partial(convjit.receptive_field, [{"kernel": kernel, **window}] * 2, rng.choice((size, None))),
        partial(convjit.coverage, x[-2:], kernel, **window),
        partial(convjit.explain, **arguments),
    ):
        with suppress(Refusal):
            attempt(question)


def through_conv(x, residual=None, out=None, **arguments):
    return convjit.Conv(**arguments)(x, residual, out)


def run_case(number):
    """Whether the case was valid."""
    rng = random.Random(number)
    operation = rng.choice(OPERATIONS)
    case = make_case(rng.choice, operation, SPACE)
    for _ in range(rng.choice((0, 0, 1, 1, 2))):
        case = mutate(rng, case)
    allocate = partial(fenced_bytes, rng)
    arguments, function = case.arguments(allocate=allocate), case.function
    if operation == "conv":
        ask_questions(rng, case, arguments)
    try:
        expected = attempt(REFERENCE.run, function, **arguments)
    except Refusal:
        return False
    target = next(target for target in rng.sample(CPU, len(CPU)) if target.accepts(function, **arguments))
    if operation == "conv" and arguments["w"].ndim == int(case.name[4]) + 2 and rng.random() < 0.3:
        function = through_conv
    out = {} if operation == "pad" else {"out": place(np.ones_like(expected), rng.choice(WRITEABLE_ORDERS), allocate)}
    with target.active():
        result = function(**arguments, **rng.choice((out, out, {})))
    assert_matches_reference(result, case, arguments)
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=1000, help="how many to run")
    parser.add_argument("--first", type=int, default=0, help="the number, and seed, of the first")
    options, valid, failed = parser.parse_args(), 0, []
    faulthandler.enable()
    for number in range(options.first, options.first + options.cases):
        print(f"case {number}", end="\r", file=sys.stderr, flush=True)
        faulthandler.dump_traceback_later(_SECONDS_A_CASE, exit=True)
        try:
            valid += run_case(number)
        except Exception:
            print(f"case {number} failed:\n{traceback.format_exc(limit=-3)}")
            failed.append(number)
    print(f"{valid} right answers, {options.cases - valid - len(failed)} clear errors, {len(failed)} failures {failed}")
    return bool(failed)


if __name__ == "__main__":
    raise SystemExit(main())
