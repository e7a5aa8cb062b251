"""A CUDA graph holds bare addresses, so it must own the memory of the calls that it records for as long as it lives."""

import ctypes
from typing import Any

from convjit.arrays import driver
from convjit.arrays.pool import Pool

# The driver reports a graph's end from a thread of its own, perhaps while Python exits. Releasing one of the
# interpreter's bare locks is a signal that runs no Python code.
_LOCK = ctypes.c_void_p
_new_lock = ctypes.PYFUNCTYPE(_LOCK)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, _LOCK, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))
_RELEASE = ctypes.cast(ctypes.pythonapi.PyThread_release_lock, ctypes.c_void_p).value or 0


class Graph:
    def __init__(self, handle: Any) -> None:
        self.pool = Pool()  # for its scratch and results: it is never trimmed, and nothing else draws on it
        self._kept: dict[int, Any] = {}
        self._alive = _new_lock()
        _acquire(self._alive, 0)
        driver.call_at_end(handle, _RELEASE, self._alive)

    def keep(self, *owners: Any) -> None:
        self._kept.update({id(owner): owner for owner in owners})

    def has_ended(self) -> bool:
        """True for one caller only. The lock is never freed, since the driver's thread may still be inside it."""
        return bool(_acquire(self._alive, 0))


_GRAPHS: dict[int, Graph] = {}  # by the number of their capture


def recording(stream: int) -> Graph | None:
    """The graph that work on `stream` goes into, if there is one."""
    if not stream or not driver.is_capturing(stream):
        return None
    number, handle = driver.capture(stream)
    if number not in _GRAPHS:
        forget_ended()
        _GRAPHS.setdefault(number, Graph(handle))
    return _GRAPHS[number]


def keep(owner: Any, stream: Any) -> None:
    """If work on this `Stream` goes into a graph, that holds `owner` for as long as it lives."""
    if graph := driver.call_on(stream.device, recording, stream.handle):
        graph.keep(owner)


def can_wait(stream: int, other: int) -> bool:
    """A graph cannot wait for a stream outside it."""
    return (graph := recording(stream)) is None or recording(other) is graph


def forget_ended() -> None:
    for number, graph in _GRAPHS.copy().items():
        if graph.has_ended():
            del _GRAPHS[number]
