"""Cuts passes into equal microbatches along their outermost axes, wherever no microbatch reads what another wrote."""

from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import NamedTuple

from convjit.problem import Problem, View
from convjit.problem.host_passes import AnyProblem, Formula, Moments, Resample, with_views


class Cut(NamedTuple):
    first: AnyProblem  # for the first microbatch
    pitches: dict[View, int]  # from each of its views to the next microbatch's


def cut_all(passes: Sequence[AnyProblem], count: int, read_only: Container[int]) -> list[Cut | None]:
    """Each pass in `count` microbatches, or None. Any neighbours of these may then go through one at a time."""
    cuts = [_cut(each, count) for each in passes]
    pitches: dict[int, set[int | None]] = defaultdict(set)
    for view, pitch in (pair for cut in cuts if cut for pair in cut.pitches.items()):
        pitches[view.slot].add(pitch if _keeps_to_its_share(view, pitch, count) else None)
    mixed = {slot for slot, seen in pitches.items() if slot not in read_only and (len(seen) > 1 or None in seen)}
    return [cut if cut and mixed.isdisjoint(view.slot for view in cut.pitches) else None for cut in cuts]


def _keeps_to_its_share(view: View, pitch: int, count: int) -> bool:
    """The microbatches take turns to own `pitch` bytes of a buffer."""
    turn = pitch * count
    return (
        turn > 0 and view._replace(offset=view.offset % turn, strides=(*(s % turn for s in view.strides),)).end <= pitch
    )


def _cut(one_pass: AnyProblem, count: int) -> Cut | None:
    axes = _independent_axes(one_pass)
    if not axes or any(view.shape[axis] % count for view, axis in axes.items()):
        return None
    firsts = {view: view.take(axis, 0, view.shape[axis] // count) for view, axis in axes.items()}
    first = with_views(one_pass, lambda view: firsts.get(view, view))
    if isinstance(first, Problem) and (number := max(axes.values()) - 1) >= 0:
        shortened = first.axes[number].over(first.y.shape[1 + number])
        first = replace(first, axes=(*first.axes[:number], shortened, *first.axes[number + 1 :]))
    pitches = {firsts[view]: firsts[view].shape[axis] * view.strides[axis] for view, axis in axes.items()}
    return Cut(first, {view: pitches.get(view, 0) for view in first.views})


def _independent_axes(one_pass: AnyProblem) -> dict[View, int]:
    """The outermost axis of each view that follows the batch, if the pass does not mix cells along it."""
    assert isinstance(one_pass, Problem | Formula | Moments | Resample)
    outermost = next((axis for axis, extent in enumerate(one_pass.y.shape) if extent > 1), 0)
    if isinstance(one_pass, Problem):
        if outermost == 4 or (outermost and not one_pass.axes[outermost - 1].is_plain):
            return {}
        return {view: outermost for view in (one_pass.x, one_pass.y, one_pass.residual) if view}
    if isinstance(one_pass, Moments):
        return {one_pass.x: 0, one_pass.y: 1} if one_pass.x.shape[:2] != (1, 1) else {one_pass.x: 2, one_pass.y: 2}
    return dict.fromkeys(one_pass.views, outermost if isinstance(one_pass, Formula) else 0)
