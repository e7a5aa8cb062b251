"""GPU memory for arrays whose own library has no pool, or one that knows nothing of CUDA graphs."""

from collections import deque
from contextlib import suppress
from math import inf
from typing import NamedTuple

from convjit.arrays import driver


class _Allocation(NamedTuple):
    stream: int  # the number of the stream that uses it, in whose order it may be used again
    nbytes: int
    memory: driver.Memory


class Pool:
    """Keeps the allocations that were let go of last. Any thread's collector may return one, so it takes no lock."""

    def __init__(self, most_spares: int | None = None, most_bytes: float = inf) -> None:
        self._spare: deque[_Allocation] = deque(maxlen=most_spares)
        self._most_bytes = most_bytes

    def take(self, nbytes: int, stream: int) -> "Lease":
        """Memory of the current device, for work on the stream that the number `stream` tells from all others."""
        for allocation in reversed(self._spare.copy()):
            if allocation.nbytes == nbytes and allocation.stream == stream:
                with suppress(ValueError):  # another thread was quicker
                    self._spare.remove(allocation)
                    return Lease(self, allocation)
        return Lease(self, _Allocation(stream, nbytes, allocate(nbytes)))

    def give_back(self, allocation: _Allocation) -> None:
        self._spare.append(allocation)
        with suppress(IndexError):
            while sum([spare.nbytes for spare in self._spare.copy()]) > self._most_bytes:
                self._spare.popleft()

    def clear(self) -> None:
        self._spare.clear()


class Lease:
    """An allocation, which goes back to its pool when this is dropped."""

    def __init__(self, pool: Pool, allocation: _Allocation) -> None:
        self._pool, self._block, self.pointer = pool, allocation, allocation.memory.pointer

    def __del__(self) -> None:
        self._pool.give_back(self._block)


# Other libraries cannot reclaim what lies here, so it is kept small.
SHARED = Pool(most_spares=32, most_bytes=2**30)


def allocate(nbytes: int) -> driver.Memory:
    """Memory that any stream of the current device may use."""
    try:
        return driver.Memory(nbytes)
    except MemoryError:
        SHARED.clear()
    return driver.Memory(nbytes)
