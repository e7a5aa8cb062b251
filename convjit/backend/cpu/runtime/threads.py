"""Runs one routine on several threads, under Numba's `prange` wherever that is safe.

It is not safe in a forked child (GNU OpenMP dies or hangs, even if only PyTorch used it in the parent), nor beside
other Python threads under the workqueue layer (which aborts). There, plain Python threads run the same routine.
"""

import ctypes
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path

import numba

from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.memory import call

MOST_THREADS: int = numba.config.NUMBA_NUM_THREADS  # by default, the cores that this process may use

_CYCLES_PER_PYTHON_THREAD = 500_000
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, in the flags field of /proc/self/stat

_single_threaded = ContextVar("single_threaded", default=False)


class _Process:
    """What a fork makes stale."""

    def __init__(self, forked: bool) -> None:
        self.forked = forked
        self.busy = threading.Lock()


def _forked_before_import() -> bool:
    if sys.platform != "linux" or not (stat := Path("/proc/self/stat")).exists():
        return False
    return bool(int(stat.read_bytes().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)


_process = _Process(_forked_before_import())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: globals().update(_process=_Process(forked=True)))


@contextmanager
def single_threaded() -> Iterator[None]:
    """Keep this thread's calls on this thread, for callers that already fill the cores."""
    token = _single_threaded.set(True)
    try:
        yield
    finally:
        _single_threaded.reset(token)


def callable_at(address: int, arguments: int) -> Callable[..., int]:
    """The routine as a Python function, which releases the GIL."""
    return ctypes.CFUNCTYPE(ctypes.c_ssize_t, *[ctypes.c_void_p] * arguments)(address)


def available() -> int:
    """How many threads a call from this thread may use; `numba.set_num_threads` lowers it."""
    if MOST_THREADS == 1 or _single_threaded.get():
        return 1
    if not _process.forked:
        _start_numba()
    return numba.get_num_threads() if _start_numba.cache_info().currsize else MOST_THREADS


def run(work: int, argument: int, count: int, cycles: float, memory: object) -> None:
    """Call `work(argument, thread)` for each thread below `count`. Any one of them must be able to do all the work.

    `memory` holds all that the work touches, which must outlive any thread that Ctrl-C leaves running.
    """
    process = _process
    if process.busy.locked():  # another call has the cores
        callable_at(work, 2)(argument, 0)
        return
    with process.busy:
        if process.forked or (_start_numba() == "workqueue" and threading.active_count() > 1):
            worthwhile = min(count, int(cycles // _CYCLES_PER_PYTHON_THREAD) + 1)
            in_python(lambda thread: (callable_at(work, 2)(argument, thread), memory), worthwhile)
        else:
            _driver()(work, argument, count)


def in_python(function: Callable[[int], object], count: int) -> None:
    """Call `function(thread)` on `count` Python threads, this one included. An executor refuses once `main` ends."""
    others = [threading.Thread(target=function, args=(thread,)) for thread in range(1, count)]
    for thread in others:
        thread.start()
    function(0)
    for thread in others:
        thread.join()


@cache
def _start_numba() -> str:
    """Start Numba's threading layer without its side effects, and return its name."""
    start_method = multiprocessing.get_start_method(allow_none=True)
    # It sets OpenMP's thread count, which PyTorch shares, for the thread that starts it.
    in_python(lambda thread: thread and numba.get_num_threads(), 2)
    numba.get_num_threads()  # raises here, if the layer could not start
    multiprocessing.set_start_method(start_method, force=True)
    return numba.threading_layer()


@cache
def _driver() -> Callable[..., int]:
    return callable_at(_prange_routine(), 3)


@partial(routine, parallel=True)
def _prange_routine() -> Callable[..., int]:
    def run_on_threads(work: int, argument: int, count: int) -> int:
        for thread in numba.prange(count):
            call(work, argument, thread)
        return 0

    return run_on_threads
