"""Chooses how many microbatches each pass takes. More keep its tensors in the cache, but each reads all its weights."""

from collections import Counter
from collections.abc import Container, Mapping, Sequence
from itertools import groupby, starmap
from math import prod
from typing import Any

import numpy as np

from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels.microbatch.cuts import Cut, cut_all
from convjit.problem import Problem, View
from convjit.problem.host_passes import Aim, AnyProblem, Repeat, with_views

_BYTE = np.dtype("uint8")


def find_repeats(
    passes: Sequence[AnyProblem], inputs: range, spare_slots: Container[int], first_cursor: int
) -> list[AnyProblem]:
    """`passes`, with some runs of them as repeats. Nothing else reads the buffers in `spare_slots`."""
    # Unlike a chain, this may change which kernel a layer takes, so it must not depend on the thread count.
    batch = max((each.batch for each in passes if isinstance(each, Problem)), default=1)
    if batch == 1 or all(_nbytes(each.views) <= tuning.MICROBATCH_BYTES for each in passes):
        return [*passes]
    cuts = {count: cut_all(passes, count, inputs) for count in range(2, batch + 1) if batch % count == 0}
    uses, found = Counter(view.slot for each in passes for view in each.views), []
    for count, numbered in groupby(enumerate(_cheapest_counts(passes, cuts)), key=lambda pair: pair[1]):
        numbers = [number for number, _ in numbered]
        if count == 1:
            found += [passes[number] for number in numbers]
        else:
            own_uses = Counter(view.slot for number in numbers for view in passes[number].views)
            inside = {slot for slot in own_uses if slot in spare_slots and own_uses[slot] == uses[slot]}
            found.append(_repeat([cuts[count][number] for number in numbers], count, inside, first_cursor))
    return found


def _nbytes(views: Sequence[View]) -> int:
    return sum(prod(n for n, step in zip(v.shape, v.strides, strict=True) if step) * v.dtype.itemsize for v in views)


def _cheapest_counts(passes: Sequence[AnyProblem], cuts: Mapping[int, Sequence[Cut | None]]) -> list[int]:
    best: dict[int, tuple[float, list[int]]] = {1: (0, [])}  # by the last pass's count: the cycles so far, and how
    for number, each in enumerate(passes):
        weight_bytes = _nbytes([each.w] if isinstance(each, Problem) and each.w else [])
        tensor_bytes = _nbytes(each.views) - weight_bytes
        # Where the count changes, the tensor in between is written and read whole.
        change, earlier, best = _spill_cycles(tensor_bytes) / 2, best, {}
        for count in 1, *(count for count in cuts if cuts[count][number]):
            cycles, counts = min(
                (cycles + change * (last != count), counts) for last, (cycles, counts) in earlier.items()
            )
            own = _spill_cycles(tensor_bytes / count) + weight_bytes * tuning.REREAD_WEIGHT_CYCLES
            best[count] = cycles + count * (own + tuning.MICROBATCH_CYCLES), [*counts, count]
    return min(best.values())[1]


def _spill_cycles(nbytes: float) -> float:
    return max(nbytes - tuning.MICROBATCH_BYTES, 0) / tuning.SPILLED_BYTES_PER_CYCLE


def _repeat(cuts: Sequence[Any], count: int, inside: Container[int], first_cursor: int) -> Repeat:
    """All microbatches use the same part of a buffer that lives `inside` the repeat, and their own of any other."""
    ends: dict[tuple[int, int], int] = {}  # by slot and pitch
    for view, pitch in (pair for cut in cuts for pair in cut.pitches.items()):
        if pitch and view.slot not in inside:
            ends[view.slot, pitch] = max(ends.get((view.slot, pitch), 0), view.end)
    slots = {key: slot for slot, key in enumerate(ends, first_cursor)}

    def through_cursors(first: AnyProblem, pitches: Mapping[View, int]) -> AnyProblem:
        return with_views(first, lambda view: view._replace(slot=slots.get((view.slot, pitches[view]), view.slot)))

    cursors = (View(slots[key], 0, (end,), (1,), _BYTE) for key, end in ends.items())
    targets = (View(slot, 0, (count, end), (pitch, 1), _BYTE) for (slot, pitch), end in ends.items())
    return Repeat((*starmap(through_cursors, cuts),), Aim((*cursors,), (*targets,)), count)
