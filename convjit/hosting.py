"""Living in someone else's program: its limit on threads, its tracer, and its forks and Ctrl-C.

Neither a fork nor Ctrl-C may leave an import or a compilation half done.
"""

import logging  # noqa: F401  # so that a fork takes its lock after ours: imports and compilations need it
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")

# The most threads that this thread's CPU calls may use, for a host that fills the cores or has a setting of its own.
thread_limit = ContextVar("thread_limit", default=sys.maxsize)

_locks: list[Any] = [threading.RLock()]  # outermost first
_held_for_fork: list[Any] = []


@contextmanager
def at_most_threads(count: int) -> Iterator[None]:
    token = thread_limit.set(count)
    try:
        yield
    finally:
        thread_limit.reset(token)


def hold_during_forks(*locks: Any) -> None:
    """A child that is forked while another thread has one of these locks could never take it."""
    _locks.extend(locks)


@contextmanager
def undisturbed() -> Iterator[None]:
    """A fork in another thread, and Ctrl-C, wait for the end of this block. Keep it short."""
    with _locks[0]:
        if threading.current_thread() is not threading.main_thread() or not callable(signal.getsignal(signal.SIGINT)):
            yield
            return
        pressed = []
        handler: Any = signal.signal(signal.SIGINT, lambda *arguments: pressed.append(arguments))
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, handler)
            if pressed:
                handler(*pressed[0])


@cache
def imported(name: str) -> ModuleType:
    """A module that a call needs for the first time."""
    with undisturbed():
        return import_module(name)


def tracing_compiler() -> Any:
    """`torch.compiler` while `torch.compile` follows the caller, as it does through NumPy code too. Otherwise None."""
    compiler = sys.modules.get("torch.compiler")
    return compiler if compiler and compiler.is_dynamo_compiling() else None


class cached_attribute(Generic[Value]):
    """`functools.cached_property` without the lock that it has in Python 3.11, which a fork could leave taken."""

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._compute = compute

    def __get__(self, instance: Any, _owner: type) -> Value:
        return vars(instance).setdefault(self._compute.__name__, self._compute(instance))


def _before_fork() -> None:
    for lock in _locks:
        lock.__enter__()
        _held_for_fork.append(lock)


def _after_fork() -> None:
    # Emptied before the outermost lock goes, since another thread may be waiting to fork.
    held, _held_for_fork[:] = _held_for_fork[::-1], []
    for lock in held:
        lock.__exit__(None, None, None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
