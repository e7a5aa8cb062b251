"""What keeps one contender's time from depending on the state that another has left."""

import ctypes
import platform
import time

from convjit.backend.cpu.runtime import threads
from convjit.backend.cpu.runtime.records import offset_of

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def keep_freed_memory() -> None:
    """From now on, this process reuses its pages. Fresh ones cost more than a small filter does. Only under glibc."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def wait_for_the_cores() -> None:
    """The last contender's threads spin for a while after its last call, on the cores that the next one needs.

    If ours have had to share a core all the same, they use fewer for a while, so that is waited out too.
    """
    for _ in range(50):
        used = time.process_time()
        time.sleep(0.01)
        if time.process_time() - used < 0.002:
            break
    backoff_ends = ctypes.c_int64.from_address(threads.TEAM.address + offset_of(threads.Team, "limit_ends")).value
    time.sleep(max(backoff_ends - time.time_ns(), 0) / 1e9)
