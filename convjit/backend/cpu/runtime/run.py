"""The one routine that runs any plan: it checks the operands, finds a workspace and threads, and launches the steps."""

import mmap
import sys
from typing import NamedTuple, Protocol

from convjit.backend.cpu import tuning
from convjit.backend.cpu.runtime import threads
from convjit.backend.cpu.runtime.jit import helper, routine
from convjit.backend.cpu.runtime.machine import LINE
from convjit.backend.cpu.runtime.memory import (
    Cell,
    List,
    address,
    c_function,
    exchange,
    get,
    peek,
    put,
    quotient,
    stack_bytes,
)
from convjit.backend.cpu.runtime.operands import ITEMS_OFFSET, OVERLAPS, Check, operand, operand_count
from convjit.backend.cpu.runtime.records import WORD, record, size_of
from convjit.backend.cpu.runtime.schedule import Progress, counter_bytes, reset_counters
from convjit.backend.cpu.runtime.threads import Launch, Team, Work

NO_MEMORY = OVERLAPS + 1

_LINUX, _PAGE, _HUGE_PAGES = sys.platform == "linux", mmap.PAGESIZE, getattr(mmap, "MADV_HUGEPAGE", 0)

_malloc, _free = c_function("PyMem_RawMalloc", 1), c_function("PyMem_RawFree", 1)
_madvise = c_function("madvise", 3, 32)
_release_gil, _take_gil = c_function("PyEval_SaveThread", 0), c_function("PyEval_RestoreThread", 1)
_int_value = c_function("PyLong_AsVoidPtr", 1)
_run_signal_handlers = c_function("PyErr_CheckSignals", 0, 32)


class Plan(NamedTuple):
    """Steps over a table of buffers. From slot -1 down it holds the temporaries, and then the kept weights."""

    steps: List
    jobs: int
    cycles: int
    temporaries: List  # their offsets
    temporary_bytes: int
    kept_weights: int  # how many
    scratch_pitch: int
    work: Work
    team: int
    spare_workspace: int  # the address of a word that holds one between calls
    array_type: int
    int_type: int
    check: Check | None = None
    expected: int = 0
    holds_gil: bool = True


class Run(Protocol):
    """`operands` is a tuple of arrays, addresses and Nones, and `kept` lists the weights that are packed already."""

    def __call__(self, plan: Plan, operands: int, kept: int, most_threads: int, /) -> int: ...


class _Spare(NamedTuple):
    workspace: int = 0


SPARE_WORKSPACE = Cell(_Spare())


@helper
def _aligned(start: int) -> int:
    return (start + LINE - 1) & -LINE


@helper
def _take_workspace(spare: int, nbytes: int) -> int:
    """Its first word holds its size."""
    workspace = exchange(spare, 0)
    if not workspace or get(workspace, 0) < nbytes:
        _free(workspace)
        workspace = _malloc(nbytes)
        if workspace:
            if _LINUX and nbytes >= tuning.HUGE_PAGE_BYTES:
                _madvise(workspace & -_PAGE, nbytes, _HUGE_PAGES)
            put(workspace, 0, nbytes)
    return workspace


@routine
def run_routine() -> Run:
    progress_room, launch_room = stack_bytes(size_of(Progress)), stack_bytes(size_of(Launch))
    small_workspace = stack_bytes(tuning.STACK_WORKSPACE_BYTES)

    def run(plan: Plan, operands: int, kept: int, most_threads: int) -> int:
        status = plan.check(plan.expected, operands) if plan.check else 0
        if status:
            return status
        team, progress, launch = (
            record(Team, plan.team),
            record(Progress, progress_room()),
            record(Launch, launch_room()),
        )
        # OpenMP is slow to change the size of its team, so threads that the plan cannot use come along idle.
        reserved = threads.reserve(team, plan.cycles, most_threads)
        count = min(reserved, quotient(plan.cycles, team.cycles_per_thread)) if reserved > 1 else 1
        own_slots = plan.temporaries.length + plan.kept_weights
        head_bytes = _aligned((own_slots + operand_count(operands)) * WORD) + counter_bytes(count)
        nbytes = 2 * LINE + head_bytes + plan.temporary_bytes + count * plan.scratch_pitch
        is_small = nbytes <= tuning.STACK_WORKSPACE_BYTES
        workspace = small_workspace() if is_small else _take_workspace(plan.spare_workspace, nbytes)
        if workspace:
            start = _aligned(workspace + WORD)
            buffers, temporaries = start + counter_bytes(count) + own_slots * WORD, start + head_bytes
            for slot in range(operand_count(operands)):
                array = operand(operands, slot)
                data = _int_value(get(operands + ITEMS_OFFSET, slot)) if array.type == plan.int_type else 0
                put(buffers, slot, array.data if array.type == plan.array_type else data)
            for number in range(own_slots):
                later = number - plan.temporaries.length
                own = temporaries + get(plan.temporaries.address, number) if later < 0 else get(kept, later)
                put(buffers, ~number, own)
            progress.steps, progress.buffers, progress.counters, progress.threads = plan.steps, buffers, start, count
            progress.scratch, progress.scratch_pitch = temporaries + plan.temporary_bytes, plan.scratch_pitch
            launch.work, launch.data, launch.useful_threads = plan.work, address(progress), count
            from_start, interrupted = True, False
            while from_start or (peek(start) < plan.jobs and not interrupted):
                python = _release_gil() if plan.holds_gil else 0
                reset_counters(progress, from_start)
                is_timed = python != 0 and (plan.jobs > 1 or plan.cycles > tuning.CYCLES_PER_THREAD)  # a job may pause
                launch.threads, launch.started = reserved, threads.now() if is_timed or reserved > 1 else 0
                progress.deadline, from_start = launch.started + tuning.LAUNCH_NANOSECONDS if is_timed else 0, False
                threads.run_launch(team, launch)
                if python:
                    _take_gil(python)
                    interrupted = _run_signal_handlers() < 0
            if not is_small:
                _free(workspace if nbytes > tuning.KEPT_WORKSPACE_BYTES else exchange(plan.spare_workspace, workspace))
        if reserved > 1:
            threads.release(team)
        return 0 if workspace else NO_MEMORY

    return run
