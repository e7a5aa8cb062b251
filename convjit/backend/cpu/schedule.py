"""Runs a pass: phases of jobs, in order, on any number of threads.

Each thread starts on its own stretch of a phase's jobs, which keeps its memory accesses together, and then helps with
the others'. What a job computes never depends on who runs it.
"""

from collections.abc import Callable, Hashable, Sequence
from struct import Struct
from typing import Any, NamedTuple

import numpy as np

from convjit.backend import Packs
from convjit.backend.cpu import threads
from convjit.backend.cpu.jit import helper, routine
from convjit.backend.cpu.machine import LINE, round_up
from convjit.backend.cpu.memory import (
    WORD,
    List,
    Tables,
    call,
    data_of,
    fetch_add,
    get,
    item,
    peek,
    quotient,
    record,
    size_of,
)
from convjit.problem import View

_CYCLES_PER_THREAD = 25_000  # less work than this does not repay waking a thread
_CYCLES_PER_LAUNCH = 300_000_000  # Python sees Ctrl-C only between launches


class Phase(NamedTuple):
    """`routine(data, run, scratch, job)` for each job. The next phase waits for all of them."""

    routine: int
    data: int
    jobs: int


class Run(NamedTuple):
    """The head of a call's workspace. Job counters follow it, a line each, and then each thread's scratch memory."""

    first: int  # these five are the `id`s of the operands
    second: int
    bias: int
    residual: int
    out: int
    shared: int  # the `id` of the memory that all threads share: packed weights, or partial sums
    phases: List
    threads: int
    jobs_per_launch: int
    scratch: int
    scratch_bytes: int


class Place(NamedTuple):
    """Where a view starts."""

    slot: int
    offset: int


def place(view: View | None) -> Place:
    return Place(0, 0) if view is None else Place(view.slot, view.offset)


@helper
def locate(run: int, start: Place) -> int:
    return data_of(get(run, start.slot)) + start.offset


@helper
def shared_memory(run: int) -> int:
    return data_of(record(Run, run).shared) + LINE - 1 & -LINE


def useful_threads(cycles: float) -> int:
    return max(1, min(threads.MOST_THREADS, int(cycles // _CYCLES_PER_THREAD)))


class Program:
    """A planned pass, ready to be called. With a `pack_key`, all phases but the last only fill the shared memory."""

    def __init__(
        self, tables: Tables, phases: Sequence[Phase], cycles: float, shared_bytes: int = 0, pack_key: Hashable = None
    ) -> None:
        self._tables, self._pack_key, self._shared_bytes = tables, pack_key, shared_bytes + LINE
        self._phases = tables.list(phases)
        self._phases_when_packed = tables.list(phases[-1:])
        self._threads = useful_threads(cycles)
        self._jobs = sum(phase.jobs for phase in phases)
        self._jobs_per_launch = max(1, int(max(phase.jobs for phase in phases) * _CYCLES_PER_LAUNCH / max(cycles, 1)))
        self._head_bytes = _COUNTERS + len(phases) * (self._threads + 1) * LINE
        self._write_head = Struct(f"{size_of(Run) // WORD}q{self._head_bytes - size_of(Run)}x").pack_into
        self._work = _work_routine()
        self._work_here = threads.callable_at(self._work, 2)

    def __call__(self, operands: Sequence[Any], packs: Packs | None) -> None:
        count = 1 if self._threads == 1 else min(self._threads, threads.available())
        packed = packs.get(self._pack_key) if packs else None
        shared = np.empty(self._shared_bytes, np.uint8) if packed is None else packed
        scratch_bytes = self._tables.scratch_bytes
        workspace = np.empty(self._head_bytes + LINE + count * scratch_bytes, np.uint8)
        first, second, bias, residual, out = operands
        phases, length = self._phases if packed is None else self._phases_when_packed
        self._write_head(
            workspace, 0, id(first), id(second), id(bias), id(residual), id(out), id(shared),
            phases, length, count, self._jobs_per_launch, self._head_bytes, scratch_bytes,
        )  # fmt: skip
        while True:
            if count > 1:
                threads.run(self._work, id(workspace), count)
                if self._jobs_per_launch > self._jobs:
                    break
            if self._work_here(id(workspace), 0 if count == 1 else -1):
                break
        if packed is None and packs is not None and self._pack_key:
            packs[self._pack_key] = shared


_COUNTERS = round_up(size_of(Run), LINE)


@routine
def _work_routine() -> Callable[..., int]:
    def work(workspace: int, thread: int) -> int:
        """Do jobs until this launch's are used up, and say whether all are done. Thread -1 only looks."""
        address = data_of(workspace)
        run = record(Run, address)
        scratch = (address + run.scratch + LINE - 1 & -LINE) + thread * run.scratch_bytes
        allowance = run.jobs_per_launch if thread >= 0 else 0
        for number in range(run.phases.length):
            phase = item(Phase, run.phases.address, number)
            finished = address + _COUNTERS + number * (run.threads + 1) * LINE
            turn = done = 0
            while turn < run.threads and allowance > 0:
                owner = thread + turn - (run.threads if thread + turn >= run.threads else 0)
                job = quotient(owner * phase.jobs, run.threads) + fetch_add(finished + (owner + 1) * LINE, 1)
                if job < quotient((owner + 1) * phase.jobs, run.threads):
                    call(phase.routine, phase.data, address, scratch, job)
                    done, allowance = done + 1, allowance - 1
                else:
                    turn += 1
            fetch_add(finished, done)
            # All the jobs are taken unless the allowance ran out, so this waits only for running threads.
            while peek(finished) < phase.jobs:
                if allowance == 0 or (number + 1 == run.phases.length and run.threads > 1):
                    return 0
        return 1

    return work
