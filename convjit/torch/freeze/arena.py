"""Lays a stretch's buffers out in one block of memory, where those that are never alive together overlap."""

from collections.abc import Container, Sequence
from dataclasses import dataclass

from convjit.counts import round_up
from convjit.problem import Problem
from convjit.problem.host_passes import AnyProblem, Formula, Repeat

_ALIGNMENT = 256  # whole cache lines, and what a GPU's allocator gives


@dataclass(eq=False)
class _Block:
    nbytes: int
    first: int  # these two are numbers of passes
    last: int
    offset: int = 0


def lay_out(passes: Sequence[AnyProblem], slots: Container[int]) -> dict[int, int]:
    """The offset of the buffer in each of `slots`."""
    # What a repeat's cursors point at lives from its start to its end.
    passes = [part for each in passes for part in ((each, *each.passes, each) if isinstance(each, Repeat) else [each])]
    by_end = sorted((view for each in passes for view in each.views), key=lambda view: view.end)
    nbytes = {view.slot: view.end for view in by_end if view.slot in slots}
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


def _overwritable(one_pass: AnyProblem) -> list[int]:
    """The slots that a pass reads only cell for cell with its result, which is then best written there."""
    if isinstance(one_pass, Formula):
        candidates = one_pass.operands
    elif isinstance(one_pass, Problem) and one_pass.residual:
        candidates = (one_pass.residual,)
    else:
        return []
    slots = [view.slot for view in one_pass.views]
    return [view.slot for view in candidates if view[1:] == one_pass.y[1:] and slots.count(view.slot) == 1]
