"""Runs one routine on several threads, under Numba's `prange` wherever that is safe.

It is not safe in a forked child (GNU OpenMP dies or hangs, even if only PyTorch used it in the parent), nor beside
other Python threads under the workqueue layer (which aborts). There, each launch starts threads of its own.

Threads that wait for each other do great harm when they share cores with another program. So each one notes how long
it was kept from its core, and after such a delay calls use fewer threads for a while.
"""

import ctypes
import multiprocessing
import os
import sys
import threading
import time
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, Protocol

import numba

from convjit import hosting
from convjit.backend.cpu import tuning
from convjit.backend.cpu.runtime import compiler
from convjit.backend.cpu.runtime.jit import helper, routine
from convjit.backend.cpu.runtime.memory import Cell, address, c_function, exchange, fetch_add, get, stack_bytes
from convjit.backend.cpu.runtime.records import C_INT_MASK, NO_ROUTINE, WORD, Record, item, offset_of, record, size_of

MOST_THREADS: int = numba.config.NUMBA_NUM_THREADS  # by default, the cores that this process may use

_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, in the flags field of /proc/self/stat
_POSIX = os.name == "posix"
_TIME_UTC, _THREAD_CLOCK = 1, getattr(time, "CLOCK_THREAD_CPUTIME_ID", 0)

_timespec_get = c_function("timespec_get" if _POSIX else "_timespec64_get", 2, 32)
_clock_gettime = c_function("clock_gettime", 2, 32)
_pthread_create, _pthread_join = c_function("pthread_create", 4, 32), c_function("pthread_join", 2, 32)
_python_thread_state = c_function("PyGILState_GetThisThreadState", 0)
_timespec = stack_bytes(2 * WORD)


class Work(Protocol):
    """Any one thread must be able to do all of it."""

    def __call__(self, data: Any, thread: int, /) -> Any: ...


class Launch(NamedTuple):
    """One run of `work` on each of `threads`, which report any delay."""

    work: Work
    data: int
    threads: int
    useful_threads: int  # the others have nothing to do
    started: int
    is_watched: bool  # reading their own clocks is slow, so they do it only after a launch that was long
    delayed: int  # how many were kept from their cores
    delay: int


class _Driver(Protocol):
    def __call__(self, team: Any, launch: Launch, /) -> None: ...


class _Member(Protocol):
    def __call__(self, launch: Launch, thread: int, /) -> None: ...


class _Getter(Protocol):
    def __call__(self) -> int: ...


class _Setter(Protocol):
    def __call__(self, count: int, /) -> None: ...


class _Thread(NamedTuple):
    member: _Member
    launch: int
    number: int
    failed: int
    handle: int


class _ThreadMain(Protocol):
    def __call__(self, thread: _Thread, /) -> None: ...


class Team(NamedTuple):
    """The threads of the process. Times are in nanoseconds."""

    busy: int = 0  # a call has them
    driver: _Driver = NO_ROUTINE
    cycles_per_thread: int = 0
    member: _Member = NO_ROUTINE
    thread_main: _ThreadMain = NO_ROUTINE
    users_threads: _Getter = NO_ROUTINE  # what `numba.set_num_threads` has set
    in_openmp: _Getter = NO_ROUTINE
    get_prange_threads: _Getter = NO_ROUTINE
    set_prange_threads: _Setter = NO_ROUTINE
    limit: int = 0  # on threads, until `limit_ends`
    limit_ends: int = 0
    backoff: int = 0
    watch_ends: int = 0
    calm: int = 0


TEAM = Cell(Team())


def useful_threads(cycles: float) -> int:
    return max(1, min(MOST_THREADS, int(cycles // tuning.CYCLES_PER_THREAD)))


def available() -> int:
    """The most threads that a call from this Python thread may use. Call it before each one that could use two."""
    most = min(MOST_THREADS, hosting.thread_limit.get())
    if most > 1:
        _use_prange(not _forked and (_start_prange() or threading.active_count() == 1))
    return most


@helper
def now() -> int:
    moment = _timespec()
    _timespec_get(moment, _TIME_UTC)
    return get(moment, 0) * 1_000_000_000 + (get(moment, 1) & C_INT_MASK)


@helper
def _time_on_core() -> int:
    moment = _timespec()
    _clock_gettime(_THREAD_CLOCK, moment)
    return get(moment, 0) * 1_000_000_000 + get(moment, 1)


@helper
def in_users_prange(team: Team) -> bool:
    """Numba's own threads are unknown to Python, and OpenMP also knows when the caller's has joined them."""
    return not _python_thread_state() or (bool(team.in_openmp) and team.in_openmp() & C_INT_MASK != 0)


@helper
def reserve(team: Team, cycles: int, most: int) -> int:
    """How many threads a call has. With more than one, it must `release` them."""
    if most < 2 or not team.driver or cycles < 2 * team.cycles_per_thread:
        return 1
    if team.users_threads:
        most = min(most, team.users_threads() & C_INT_MASK)
    return 1 if most < 2 or exchange(address(team), 1) else most


@helper
def release(team: Team) -> None:
    exchange(address(team), 0)


@helper
def run_launch(team: Record, launch: Record) -> None:
    if 0 < team.limit_ends - launch.started <= tuning.LONGEST_BACKOFF_NANOSECONDS:
        launch.threads = min(launch.threads, team.limit)
    if launch.threads == 1:
        launch.work(launch.data, 0)
        return
    launch.delayed, launch.is_watched = 0, _POSIX and launch.started < team.watch_ends
    team.driver(team, launch)
    ended = now()
    team.calm = 0 if launch.delayed else team.calm + ended - launch.started
    if launch.delayed:
        longest = tuning.LONGEST_BACKOFF_NANOSECONDS if team.backoff else tuning.FIRST_BACKOFF_NANOSECONDS
        team.backoff = min(max(team.backoff * tuning.BACKOFF_GROWTH, 1), tuning.MOST_BACKOFF)
        team.limit = max(launch.threads - launch.delayed, 1)
        team.limit_ends = ended + min(team.backoff * launch.delay, longest)
    elif team.calm > tuning.CALM_NANOSECONDS:
        team.backoff = 0
    if ended - launch.started > tuning.DELAY_NANOSECONDS:
        team.watch_ends = ended + 2 * tuning.LONGEST_BACKOFF_NANOSECONDS


@routine
def _member_routine() -> _Member:
    def member(launch: Launch, thread: int) -> None:
        on_core = _time_on_core() if _POSIX and launch.is_watched else 0
        launch.work(launch.data, thread)
        if _POSIX and launch.is_watched:
            elapsed, report = now() - launch.started, record(Launch, address(launch))
            delay = elapsed - (_time_on_core() - on_core)
            if delay > max(tuning.DELAY_NANOSECONDS, elapsed >> 2):
                fetch_add(address(launch) + _DELAYED, 1)
                report.delay = delay

    return member


_DELAYED = offset_of(Launch, "delayed")


@partial(routine, uses_prange=True)
def _prange_routine() -> _Driver:
    def run_under_prange(team: Team, launch: Launch) -> None:
        before, member = team.get_prange_threads(), team.member
        team.set_prange_threads(launch.threads)
        for thread in numba.prange(launch.threads):
            member(launch, thread)
        team.set_prange_threads(before)

    return run_under_prange


@routine
def _thread_main_routine() -> _ThreadMain:
    def thread_main(thread: _Thread) -> None:
        thread.member(record(Launch, thread.launch), thread.number)

    return thread_main


@routine
def _new_threads_routine(most: int) -> _Driver:
    room, handle = stack_bytes(most * size_of(_Thread)), offset_of(_Thread, "handle")

    def run_on_new_threads(team: Team, launch: Launch) -> None:
        threads, count = room(), min(launch.threads, launch.useful_threads)
        for number in range(1, count):
            thread = item(_Thread, threads, number)
            thread.member, thread.launch, thread.number = team.member, address(launch), number
            thread.failed = _pthread_create(address(thread) + handle, 0, team.thread_main, thread)
        team.member(launch, 0)
        for number in range(1, count):
            if not item(_Thread, threads, number).failed:
                _pthread_join(item(_Thread, threads, number).handle, 0)

    return run_on_new_threads


def _use_prange(is_safe: bool) -> None:
    global _uses_prange
    if is_safe is _uses_prange:
        return
    if is_safe:
        TEAM.set(member=_member_routine(), cycles_per_thread=tuning.CYCLES_PER_THREAD, driver=_prange_routine())
    else:
        TEAM.set(member=_member_routine(), thread_main=_thread_main_routine())
        driver = _new_threads_routine(MOST_THREADS) if _POSIX else None
        TEAM.set(cycles_per_thread=tuning.CYCLES_PER_NEW_THREAD, driver=driver)
    if users_layer := compiler.started_layer():
        TEAM.set(users_threads=users_layer.get_num_threads)
    _uses_prange = is_safe


@cache
def _start_prange() -> bool:
    """Choose the threading layer, and say whether it is safe beside other Python threads."""
    with hosting.undisturbed():
        if not compiler.started_layer():
            _start_numba()
        name = numba.threading_layer()
        # Numba prefers TBB wherever some package has loaded it, but PyTorch's threads are OpenMP's.
        with suppress(ImportError):
            TEAM.set(in_openmp=_openmp_query(compiler.threading_layer("omp")))
            name = "omp" if numba.config.THREADING_LAYER == "default" else name
        layer = compiler.threading_layer(name)
        compiler.run_prange_on(layer)
        TEAM.set(get_prange_threads=layer.get_num_threads, set_prange_threads=layer.set_num_threads)
    return name != "workqueue"


def _openmp_query(layer: ModuleType) -> int | None:
    """Only POSIX finds a function through a library that links to it."""
    return ctypes.cast(ctypes.CDLL(layer.__file__).omp_in_parallel, ctypes.c_void_p).value if _POSIX else None


def _start_numba() -> None:
    """Start Numba's threading layer without its side effects."""
    start_method = multiprocessing.get_start_method(allow_none=True)
    # It sets OpenMP's thread count, which PyTorch shares, for the thread that starts it.
    starter = threading.Thread(target=numba.get_num_threads)
    starter.start()
    starter.join()
    numba.get_num_threads()  # raises here, if the layer could not start
    multiprocessing.set_start_method(start_method, force=True)


def _forked_before_import() -> bool:
    if sys.platform != "linux" or not (stat := Path("/proc/self/stat")).exists():
        return False
    return bool(int(stat.read_bytes().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)


def _forget_parents_threads() -> None:
    global _forked, _uses_prange
    _forked, _uses_prange = True, None
    TEAM.set(busy=0, driver=None)


_forked = _forked_before_import()
_uses_prange: bool | None = None
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_threads)
