"""Runs a pass: phases of jobs, in order, on any number of threads. What a job computes never depends on who runs it.

Each thread has its own stretch of a phase's jobs, so it finds its data in its own caches from call to call. It then
helps any thread that is far enough behind to repay moving that data.
"""

from collections.abc import Callable, Hashable, Sequence
from struct import Struct
from typing import Any, NamedTuple

import numpy as np

from convjit.backend import Packs
from convjit.backend.cpu.runtime import threads
from convjit.backend.cpu.runtime.jit import helper, routine
from convjit.backend.cpu.runtime.machine import LINE
from convjit.backend.cpu.runtime.memory import (
    WORD,
    List,
    Tables,
    call,
    data_of,
    fetch_add,
    get,
    item,
    peek,
    put,
    quotient,
    record,
    size_of,
)
from convjit.problem import View

_CYCLES_PER_THREAD = 25_000  # less work than this does not repay waking a thread
_CYCLES_TO_STEAL = 60_000
CYCLES_PER_LAUNCH = 300_000_000  # Python sees Ctrl-C only between launches
_PRIVATE_BYTES = 8 << 20  # for all threads together
# Prefetchers would pull one thread's memory into another's cache: they fetch neighbouring lines, and run ahead of a
# stream to the end of its page.
_APART, _PAGES_APART = 4 * LINE, 8192


class Phase(NamedTuple):
    """`routine(data, run, scratch, job)` for each job. The next phase waits for all of them."""

    routine: int
    data: int
    jobs: int


class _Schedule(NamedTuple):
    phases: List
    private_phases: int  # every thread runs these first ones whole, into a copy of its own
    private_memory: int  # these two are scratch
    run: int
    jobs_per_launch: int
    least_stolen: int
    head_bytes: int
    scratch_bytes: int
    none: int  # its `id`


class _Head(NamedTuple):
    """The start of a call's workspace. Job counters follow it, and then each thread's scratch memory."""

    first: int  # these six are `id`s: of the operands, and of the shared memory
    second: int
    bias: int
    residual: int
    out: int
    shared: int
    schedule: int
    threads: int


class Place(NamedTuple):
    """Where a view starts."""

    slot: int
    offset: int


_DONE = size_of(_Head)  # the byte of the workspace that is set when all jobs are finished
_SHARED = _Head._fields.index("shared")


def place(view: View | None) -> Place:
    return Place(0, 0) if view is None else Place(view.slot, view.offset)


@helper
def locate(run: int, start: Place) -> int:
    """A `run` lists the addresses of the operands and of the shared memory."""
    return get(run, start.slot) + start.offset


@helper
def shared_memory(run: int) -> int:
    """Packed weights, or partial sums."""
    return get(run, _SHARED)


@helper
def _aligned(address: int) -> int:
    return (address + LINE - 1) & -LINE


def useful_threads(cycles: float) -> int:
    return max(1, min(threads.MOST_THREADS, int(cycles // _CYCLES_PER_THREAD)))


class Program:
    """A planned pass, whose `cycles` are spent in `jobs` jobs.

    With a `pack_key`, all phases but the last only fill the shared memory, which a `Conv` then keeps under that key.
    """

    def __init__(
        self,
        tables: Tables,
        phases: Sequence[Phase],
        cycles: float,
        jobs: int,
        shared_bytes: int = 0,
        pack_key: Hashable = None,
    ) -> None:
        self._tables, self._pack_key, self._shared_bytes = tables, pack_key, shared_bytes + LINE
        self._cycles, self._threads = cycles, useful_threads(cycles)
        # Packing a few weights again costs a thread less than waiting for them and fetching them from another core.
        self._private = (
            bool(pack_key or not shared_bytes) and shared_bytes <= min(_PRIVATE_BYTES, 8192 + cycles) / self._threads
        )
        private_memory = tables.scratch(shared_bytes if self._private else 0)
        run = tables.scratch(LINE)
        cycles_per_job = max(cycles, 1) / jobs
        self._one_launch = cycles < CYCLES_PER_LAUNCH * self._threads
        self._head_bytes = _APART + len(phases) * (self._threads + 1) * _APART
        self._scratch_bytes = tables.scratch_bytes + (_PAGES_APART if self._threads > 1 else 0)
        schedule = _Schedule(
            phases=tables.list(phases),
            private_phases=0,
            private_memory=private_memory,
            run=run,
            jobs_per_launch=2**62 if self._one_launch else max(1, int(CYCLES_PER_LAUNCH / cycles_per_job)),
            least_stolen=int(_CYCLES_TO_STEAL / cycles_per_job) if self._one_launch else 0,
            head_bytes=self._head_bytes,
            scratch_bytes=self._scratch_bytes,
            none=id(None),
        )
        self._whole = tables.add(schedule)
        self._packed = tables.add(schedule._replace(phases=tables.list(phases[-1:])))
        self._packing_privately = tables.add(schedule._replace(private_phases=len(phases) - 1))
        self._write_head: Callable[..., None] = Struct(
            f"{len(_Head._fields)}q{self._head_bytes - size_of(_Head)}x"
        ).pack_into
        self._work = _work_routine()
        self._work_here = threads.callable_at(self._work, 2)

    def __call__(self, operands: Sequence[Any], packs: Packs | None) -> None:
        count = 1 if self._threads == 1 else min(self._threads, threads.available())
        workspace = np.empty(self._head_bytes + LINE + count * self._scratch_bytes, np.uint8)
        if packs is not None and (shared := packs.get(self._pack_key)) is not None:
            schedule = self._packed
        elif packs is None and self._private:
            schedule, shared = self._packing_privately, workspace
        else:
            schedule, shared = self._whole, np.empty(self._shared_bytes, np.uint8)
        first, second, bias, residual, out = operands
        self._write_head(
            workspace, 0, id(first), id(second), id(bias), id(residual), id(out), id(shared), schedule, count
        )
        while True:
            if count == 1:
                self._work_here(id(workspace), 0)
            else:
                threads.run(self._work, id(workspace), count, self._cycles, (self, workspace, shared, operands))
            if self._one_launch or workspace[_DONE]:
                break
        if schedule == self._whole and packs is not None and self._pack_key:
            packs[self._pack_key] = shared


@routine
def _work_routine() -> Callable[..., int]:
    def work(workspace: int, thread: int) -> int:
        """Do jobs until this launch's are used up."""
        address = data_of(workspace)
        head = record(_Head, address)
        schedule, count = record(_Schedule, head.schedule), head.threads
        scratch = _aligned(address + schedule.head_bytes) + thread * schedule.scratch_bytes
        run = scratch + schedule.run
        for slot in range(_SHARED + 1):
            put(run, slot, data_of(get(address, slot)) if get(address, slot) != schedule.none else 0)
        private = schedule.private_phases > 0
        put(run, _SHARED, scratch + schedule.private_memory if private else _aligned(shared_memory(run)))
        allowance = schedule.jobs_per_launch
        for number in range(schedule.phases.length):
            phase = item(Phase, schedule.phases.address, number)
            if number < schedule.private_phases:
                for job in range(phase.jobs):
                    call(phase.routine, phase.data, run, scratch, job)
                continue
            finished = address + _APART + number * (count + 1) * _APART
            turn = done = 0
            while turn < count and allowance > 0:
                owner = thread + turn - (count if thread + turn >= count else 0)
                taken, first = finished + (owner + 1) * _APART, quotient(owner * phase.jobs, count)
                jobs = quotient((owner + 1) * phase.jobs, count) - first
                attended = taken + WORD  # set once the owner is at work, and so will see its stretch through
                if turn == 0:
                    put(attended, 0, 1)
                nearly_done = turn > 0 and peek(attended) and jobs - peek(taken) <= schedule.least_stolen
                job = jobs if nearly_done else fetch_add(taken, 1)
                if job < jobs:
                    call(phase.routine, phase.data, run, scratch, first + job)
                    done, allowance = done + 1, allowance - 1
                else:
                    turn += 1
            fetch_add(finished, done)
            # Unless the allowance ran out, every job is taken or has a running owner, so this wait ends.
            while peek(finished) < phase.jobs:
                if allowance == 0 or number + 1 == schedule.phases.length:
                    return 0
        put(address + _DONE, 0, -1)
        return 0

    return work
