"""Shares a plan's jobs out among threads. What a job computes never depends on who runs it.

Each thread has its own stretch of a step's jobs, so it finds its data in its own caches from call to call. It then
helps any thread that is far enough behind to repay moving that data.
"""

from typing import Any, NamedTuple, Protocol

from convjit.backend.cpu import tuning
from convjit.backend.cpu.runtime.jit import helper, routine
from convjit.backend.cpu.runtime.machine import LINE
from convjit.backend.cpu.runtime.memory import (
    List,
    address,
    compare_and_set,
    exchange,
    fetch_add,
    get,
    peek,
    put,
    quotient,
    stack_bytes,
)
from convjit.backend.cpu.runtime.records import WORD, Record, item, offset_of, record, size_of
from convjit.backend.cpu.runtime.threads import Work, now
from convjit.backend.cpu.simd import Value, prefetch, unrolled
from convjit.problem import View

# Prefetchers would pull one thread's counter into another's cache, since they fetch neighbouring lines.
COUNTER_PITCH = 4 * LINE
_PAUSED = 2  # the word of a thread's counter that holds the complement of its paused job


class Context(NamedTuple):
    """The memory that a job works on."""

    buffers: int  # the address of each, by slot
    shared: int  # its pass's packed weights or partial sums
    scratch: int  # its thread's own
    deadline: int  # of the launch, or 0
    pauses: bool  # these two are for `pause_if_late`
    resumes: bool


class Job(Protocol):
    def __call__(self, data: Any, context: Context, number: int, /) -> None: ...


class Step(NamedTuple):
    """Jobs that may run side by side. The next step waits for all of them."""

    job: Job
    data: int
    jobs: int


class Place(NamedTuple):
    """Where a view starts."""

    slot: int
    offset: int


class Scheduled(NamedTuple):
    """A step in a plan, whose jobs are numbered from the plan's first."""

    step: Step
    first: int
    stop: int  # when this many jobs are finished, the step is of no more use
    least_stolen: int
    private: bool  # every thread runs all its jobs, which then do not count
    shared: Place
    shared_in_scratch: bool


class Progress(NamedTuple):
    """One call of a plan."""

    steps: List
    buffers: int
    counters: int  # how many jobs are finished, and then one for each thread
    threads: int
    scratch: int
    scratch_pitch: int
    deadline: int  # or 0
    must_stop: bool


_STOP = offset_of(Progress, "must_stop")


def place(view: View | None) -> Place:
    return Place(0, 0) if view is None else Place(view.slot, view.offset)


@helper
def locate(context: Context, start: Place) -> int:
    return get(context.buffers, start.slot) + start.offset


@helper
def pause_if_late(context: Record) -> bool:
    """For a job that cannot be kept short. If true, it must return, and is called again with `context.resumes` set."""
    context.pauses = 0 < context.deadline < now() - tuning.PAUSE_NANOSECONDS
    return context.pauses


@helper
def counter_bytes(threads: int) -> int:
    return (threads + 1) * COUNTER_PITCH


@helper
def reset_counters(progress: Record, from_start: bool) -> None:
    progress.must_stop = False
    for counter in range(progress.counters, progress.counters + counter_bytes(progress.threads), COUNTER_PITCH):
        put(counter, 1, 0)
        if from_start:
            put(counter, 0, 0)
            put(counter, _PAUSED, 0)


@helper
def _run_job(progress: Progress, step: Step, context: Record, job: int, own: int) -> int:
    """Returns 1, unless the job has paused. Only this thread can go on with it, since it has the scratch memory."""
    context.pauses, context.resumes = False, get(own, _PAUSED) != 0
    step.job(step.data, context, job)
    put(own, _PAUSED, ~job if context.pauses else 0)
    if context.pauses or 0 < progress.deadline < now():
        exchange(address(progress) + _STOP, 1)
    return 1 - context.pauses


@unrolled
def _prefetch(buffers: Value, finished: Value, own_counter: Value) -> None:
    prefetch(buffers)
    prefetch(finished)
    prefetch(own_counter, to_write=True)


@routine
def work_routine() -> Work:
    context_room = stack_bytes(size_of(Context))

    def work(progress: Progress, thread: int) -> None:
        """Do jobs until none are left, or until the deadline."""
        threads, finished, context = progress.threads, progress.counters, record(Context, context_room())
        if thread >= threads:
            return
        stop, own = address(progress) + _STOP, finished + (thread + 1) * COUNTER_PITCH
        # Another core wrote these last, so fetch them side by side.
        _prefetch(progress.buffers, finished, own)
        context.buffers, context.scratch = progress.buffers, progress.scratch + thread * progress.scratch_pitch
        # A thread's counter holds the next job of its stretch, and then whether it has come to see that through.
        context.deadline = progress.deadline
        put(own, 1, 1)
        for number in range(progress.steps.length):
            scheduled = item(Scheduled, progress.steps.address, number)
            step, first, shared = scheduled.step, scheduled.first, scheduled.shared
            if peek(finished) >= scheduled.stop:
                continue
            context.shared = context.scratch + shared.offset if scheduled.shared_in_scratch else locate(context, shared)
            if scheduled.private:
                for job in range(step.jobs):
                    step.job(step.data, context, job)
                continue
            turn = done = 0
            if get(own, _PAUSED):
                done = _run_job(progress, step, context, ~get(own, _PAUSED), own)
            while turn < threads and not peek(stop):
                owner = thread + turn - (threads if thread + turn >= threads else 0)
                counter = finished + (owner + 1) * COUNTER_PITCH
                seen = peek(counter)
                job = max(seen - first, quotient(owner * step.jobs + threads - 1, threads))
                left = quotient((owner + 1) * step.jobs + threads - 1, threads) - job
                if left <= (scheduled.least_stolen if turn and peek(counter + WORD) else 0):
                    turn += 1
                elif compare_and_set(counter, seen, first + job + 1):
                    done += _run_job(progress, step, context, job, own)
            fetch_add(finished, done)
            # Every job is taken or has a running owner, but a paused one may have to wait for another launch.
            while peek(finished) < scheduled.stop:
                if peek(stop) or number + 1 == progress.steps.length or 0 < progress.deadline < now():
                    return

    return work
