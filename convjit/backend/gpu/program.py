"""A pass as a list of launches, and the step that queues them."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate
from math import hypot
from typing import Any, NamedTuple

import numpy as np

from convjit.arrays import device, driver, graphs, pool
from convjit.arrays.driver import Gpu
from convjit.arrays.libraries import DeviceArray
from convjit.backend import Kernel, Packs
from convjit.backend.gpu import arguments
from convjit.backend.gpu.arguments import Constants, Fields
from convjit.counts import ceil_div, round_up
from convjit.problem import FIRST, Problem
from convjit.problem.activations import slopes_of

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


# Queues one launch, given the addresses of x, the weights, bias, residual, y and the scratch, and a stream's handle.
Launcher = Callable[[Sequence[int], int], None]

# A back end's own part: it compiles a launch for the current device, given its record.
Binder = Callable[[Launch, np.ndarray, Tables], Launcher]

# Lays a pass out on a GPU, or says why it cannot.
Designer = Callable[[Problem, Gpu], Program | str]


def kernel(name: str, designer: Designer, bind: Binder) -> Kernel:
    def declines(problem: Problem) -> str | None:
        return reason if isinstance(reason := design(designer, problem), str) else None

    return Kernel(
        name, declines, lambda p: design(designer, p).microseconds, lambda p: Step(p, design(designer, p), bind)
    )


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


class Step:
    """Compiles and uploads at its first call, on the device that is then current."""

    def __init__(self, problem: Problem, program: Program, bind: Binder, index: np.dtype | None = None) -> None:
        self._problem, self._program, self._binder = problem, program, bind
        self._index = program.index_type(problem) if index is None else index
        self._places = [view and (view.slot, view.offset) for view in arguments.views(problem)]
        self._bound: list[tuple[DeviceArray, list[Launcher]]] = []
        packing = program.launches[0]
        self._recipe = repr((problem.w, packing.constants, packing.tiling)) if program.packs else None

    def __call__(self, operands: Sequence[Any], packs: Packs | None) -> None:
        stream = operands[FIRST].stream
        if not self._bound:
            with driver.outside_graphs():
                self._bound.append(self._bind())
        tables, launchers = self._bound[0]
        if graph := graphs.recording(stream.handle):
            graph.keep(tables, packs)
        pointers = [operands[place[0]].pointer + place[1] if place else 0 for place in self._places]
        if not self._program.scratch_bytes:
            pointers.append(0)
        elif packs is not None and (packed := packs.get((self._recipe, stream.device))):
            pointers.append(packed.pointer)
            launchers = launchers[1:]
        elif packs is not None and self._recipe and not graph:
            packed = pool.allocate(self._program.scratch_bytes)
            launchers[0]([*pointers, packed.pointer], stream.handle)
            driver.synchronize(stream.handle)  # later calls may come on any stream
            pointers.append(packs.setdefault((self._recipe, stream.device), packed).pointer)
            launchers = launchers[1:]
        else:
            _owner, scratch = stream.scratch(self._program.scratch_bytes)
            pointers.append(scratch)
        for launcher in launchers:
            launcher(pointers, stream.handle)

    def _bind(self) -> tuple[DeviceArray, list[Launcher]]:
        problem, program, index = self._problem, self._program, self._index
        fields, borders = arguments.geometry(problem)
        records = [arguments.record({"problem": fields, **launch.tiling}, index) for launch in program.launches]
        slopes = slopes_of(problem.activation, problem.y.shape[4], problem.sum_dtype)
        parts = [problem.fill, borders.astype(index), program.tables().astype(index), slopes, *records]
        padded = [part.tobytes().ljust(round_up(part.nbytes + 1, 16), b"\0") for part in parts]
        memory = device.resident(np.frombuffer(b"".join(padded), np.uint8))
        fill, borders_at, own, slopes_at, *starts = accumulate(map(len, padded[:-1]), initial=memory.pointer)
        return memory, [
            self._binder(launch, record, Tables(fill, borders_at, own, slopes_at, start))
            for launch, record, start in zip(program.launches, records, starts, strict=True)
        ]
