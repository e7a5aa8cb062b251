"""An `Aim` rewrites the table of buffers, so the same planned steps serve every microbatch."""

from typing import NamedTuple

from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.link import Pass
from convjit.backend.cpu.runtime.memory import List, Tables, put
from convjit.backend.cpu.runtime.records import item
from convjit.backend.cpu.runtime.schedule import Context, Job, Place, Step, locate, place
from convjit.problem.host_passes import Aim


class _Cursor(NamedTuple):
    slot: int
    target: Place


def plan(aim: Aim) -> Pass:
    tables = Tables()
    cursors = [_Cursor(cursor.slot, place(target)) for cursor, target in zip(aim.cursors, aim.targets, strict=True)]
    return Pass(tables, [Step(_aim_routine(), tables.add(tables.list(cursors)), 1)], 0)


@routine
def _aim_routine() -> Job:
    def aim_cursors(cursors: List, context: Context, _job: int) -> None:
        for number in range(cursors.length):
            cursor = item(_Cursor, cursors.address, number)
            put(context.buffers, cursor.slot, locate(context, cursor.target))

    return aim_cursors
