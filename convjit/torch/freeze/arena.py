"""Lays a stretch's buffers out in one block of memory, where those that are never alive together overlap."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from convjit.counts import round_up
from convjit.problem import Problem, View
from convjit.problem.host_passes import Formula, Pass

_ALIGNMENT = 256  # whole cache lines, and what a GPU's allocator gives


@dataclass(eq=False)
class _Block:
    nbytes: int
    first: int  # these two are numbers of passes
    last: int
    offset: int = 0


def with_views(one_pass: Any, change: Callable[[View], View]) -> Any:
    def changed(value: Any) -> Any:
        if isinstance(value, View):
            return change(value)
        if isinstance(value, Problem):
            return with_views(value, change)
        return (*map(changed, value),) if type(value) is tuple else value

    return replace(one_pass, **{field.name: changed(getattr(one_pass, field.name)) for field in fields(one_pass)})


def lay_out(passes: Sequence[Pass], nbytes: Mapping[int, int]) -> dict[int, int]:
    """The offset of each buffer in `nbytes`, which are by slot."""
    last_uses = {view.slot: number for number, each in enumerate(passes) for view in each.views}
    blocks: dict[int, _Block] = {}
    for number, each in enumerate(passes):
        for slot in {view.slot for view in each.views if view.slot in nbytes and view.slot not in blocks}:
            spent = [blocks[s] for s in _overwritable(each) if last_uses[s] == number and nbytes.get(s) == nbytes[slot]]
            blocks[slot] = spent[0] if spent else _Block(round_up(nbytes[slot], _ALIGNMENT), number, number)
            blocks[slot].last = last_uses[slot]
    placed: list[_Block] = []
    for block in sorted(dict.fromkeys(blocks.values()), key=lambda block: -block.nbytes):
        rivals = (other for other in placed if other.first <= block.last and block.first <= other.last)
        for rival in sorted(rivals, key=lambda other: other.offset):
            if rival.offset < block.offset + block.nbytes:
                block.offset = max(block.offset, rival.offset + rival.nbytes)
        placed.append(block)
    return {slot: block.offset for slot, block in blocks.items()}


def _overwritable(one_pass: Pass) -> list[int]:
    """The slots that a pass reads only cell for cell with its result, which is then best written there."""
    if isinstance(one_pass, Formula):
        candidates = one_pass.operands
    elif isinstance(one_pass, Problem) and one_pass.residual:
        candidates = (one_pass.residual,)
    else:
        return []
    slots = [view.slot for view in one_pass.views]
    return [view.slot for view in candidates if view[1:] == one_pass.y[1:] and slots.count(view.slot) == 1]
