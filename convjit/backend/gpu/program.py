"""A pass as a list of launches, and what it is likely to cost."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import hypot
from typing import Any, NamedTuple

import numpy as np

from convjit.arrays import driver
from convjit.arrays.driver import Gpu
from convjit.arrays.libraries import Stream
from convjit.backend.gpu import arguments
from convjit.backend.gpu.arguments import Constants, Fields
from convjit.counts import ceil_div
from convjit.problem import Problem

MOST_BLOCKS = 2**31 - 1

# One multiprocessor's rates, from the data sheets of recent GPUs. They rank tiles and kernels, and predict nothing.
LANES, BYTES_A_CYCLE, LATENCY, CYCLES_A_MICROSECOND, LAUNCH_MICROSECONDS = 128, 16, 800, 1700, 4


class Launch(NamedTuple):
    kernel: str
    constants: Constants  # what it is compiled for
    tiling: Fields  # its arguments after the problem's
    blocks: int
    threads: int
    shared_bytes: int = 0


class Program(NamedTuple):
    launches: tuple[Launch, ...]
    microseconds: float  # an estimate
    scratch_bytes: int = 0
    packs: bool = False  # the first launch fills the scratch from the weights alone, so a `Conv` needs it once
    tables: Callable[[], np.ndarray] = lambda: np.zeros(0, np.int64)

    def index_type(self, problem: Problem) -> np.dtype:
        return arguments.index_type(problem, self.scratch_bytes)


class Tables(NamedTuple):
    """The addresses of what a plan keeps on the device."""

    fill: int
    borders: int
    own: int
    slopes: int
    record: int  # the launch's numbers, for a back end that does not pass them by value


# Queues one launch, given the addresses of x, the weights, bias, residual, y and the scratch, and a stream.
Launcher = Callable[[Sequence[int], Stream], None]

# A back end's own part: it compiles a launch for the current device, given its record.
Binder = Callable[[Launch, np.ndarray, Tables], Launcher]

# Lays a pass out on a GPU, or says why it cannot.
Designer = Callable[[Problem, Gpu], Program | str]


def design(designer: Designer, problem: Problem) -> Any:
    """The designer's answer for the current GPU."""
    return _design(designer, problem, driver.current_gpu())


def estimate(
    gpu: Gpu, launch: Launch, *, instructions: float, traffic: float, waits: float, resident_threads: int
) -> float:
    """Microseconds, from what one block does: instructions of all its threads, bytes moved, and waits for memory."""
    queued = ceil_div(launch.blocks, gpu.multiprocessors)
    warps = ceil_div(launch.threads, 32)
    together = max(min(resident_threads // (32 * warps), blocks_that_fit(gpu, launch.shared_bytes), 32), 1)
    issue = instructions * 32 * warps / launch.threads / LANES
    busy = hypot(issue, traffic / BYTES_A_CYCLE)
    alone = 1.5 * instructions / launch.threads + waits * LATENCY
    return LAUNCH_MICROSECONDS + hypot(queued * busy, ceil_div(queued, together) * alone) / CYCLES_A_MICROSECOND


def blocks_that_fit(gpu: Gpu, shared_bytes: Any) -> Any:
    reserved = 1024  # by the driver, for each block
    return (gpu.shared_bytes + reserved) // (shared_bytes + reserved)


@lru_cache(maxsize=64)
def _design(designer: Designer, problem: Problem, gpu: Gpu) -> Program | str:
    program = designer(problem, gpu)
    if not isinstance(program, str) and any(launch.blocks > MOST_BLOCKS for launch in program.launches):
        return f"it would need more than {MOST_BLOCKS:,} blocks"
    return program
