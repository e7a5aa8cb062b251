"""A plan that one job of another runs on its own thread and in its own scratch memory."""

from typing import NamedTuple

from convjit.backend.cpu.runtime.jit import helper
from convjit.backend.cpu.runtime.link import Linked
from convjit.backend.cpu.runtime.memory import Tables, get, peek, put
from convjit.backend.cpu.runtime.records import WORD, record, size_of
from convjit.backend.cpu.runtime.run import Plan
from convjit.backend.cpu.runtime.schedule import COUNTER_PITCH, Context, Progress, pause_if_late, reset_counters
from convjit.problem import FIRST, OUT, SECOND


class Nested(NamedTuple):
    plan: Plan
    progress: int  # the rest are scratch
    counters: int
    buffers: int
    temporaries: int
    scratch: int


def plan_nested(linked: Linked, tables: Tables) -> Nested:
    tables.hold(linked)
    plan = linked.plan(keeps_weights=False)
    own_slots = plan.temporaries.length * WORD
    return Nested(
        plan,
        progress=tables.scratch(size_of(Progress)),
        counters=tables.scratch(2 * COUNTER_PITCH),
        buffers=tables.scratch(own_slots + (OUT + 1) * WORD) + own_slots,
        temporaries=tables.scratch(plan.temporary_bytes),
        scratch=tables.scratch(plan.scratch_pitch),
    )


@helper
def run_nested(nested: Nested, context: Context, x: int, y: int, resumes: bool) -> bool:
    """With its own x and result, and the weights of the outer plan. Returns False if the job must pause."""
    plan, scratch = nested.plan, context.scratch
    progress, buffers = record(Progress, scratch + nested.progress), scratch + nested.buffers
    put(buffers, FIRST, x)
    put(buffers, SECOND, get(context.buffers, SECOND))
    put(buffers, OUT, y)
    for number in range(plan.temporaries.length):
        put(buffers, ~number, scratch + nested.temporaries + get(plan.temporaries.address, number))
    progress.steps, progress.buffers, progress.counters = plan.steps, buffers, scratch + nested.counters
    progress.threads, progress.scratch, progress.deadline = 1, scratch + nested.scratch, context.deadline
    from_start = not resumes
    while from_start or peek(progress.counters) < plan.jobs:
        reset_counters(progress, from_start)
        plan.work(progress, 0)
        if peek(progress.counters) < plan.jobs and pause_if_late(context):
            return False
        from_start = False
    return True
