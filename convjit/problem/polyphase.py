"""Resampling by a ratio: a strided window whose output channels are the phases, and interleave in the result."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from convjit.problem.arrangement import Arrangement, Dimension, dimensions_of
from convjit.problem.dtypes import filter_types, parse_dtype
from convjit.problem.filters import result_like
from convjit.problem.model import FIRST, OUT, SECOND, Call, Problem, Sliding, View
from convjit.problem.window import Window, parse_padding_value


class PhaseGroup(NamedTuple):
    """Neighbouring phases, and the part of the window that they read."""

    first_phase: int
    phases: int
    first_tap: int
    taps: int


def polyphase(_rank: int, operands: Sequence[Any], options: Mapping[str, Any]) -> Call:
    """The kernel is (phase_groups, taps, phases), where a group that has fewer of either uses the first."""
    x, kernel, _, _, out = operands
    number, phase_groups = options["axes"], [PhaseGroup(*group) for group in options["phase_groups"]]
    last = phase_groups[-1]
    phases, span = last.first_phase + last.phases, last.first_tap + last.taps
    window = Window.parse(options, 1, None)
    [axis] = window.over([x.shape[number]], [span])
    types = filter_types(x.dtype, kernel.dtype, span, parse_dtype(options["dtype"]))
    result = result_like(x, {number: axis.outputs * phases}, types.result, out)
    value = parse_padding_value(options["padding_value"], window.mode, 1, x.dtype)

    def problems(group: PhaseGroup, weights_offset: int) -> list[Problem]:
        unread = span - group.first_tap - group.taps
        narrowed = axis._replace(kernel=group.taps, before=axis.before - group.first_tap, after=axis.after - unread)
        dimensions, pitch = dimensions_of((x, None, None, None, result), [number], [narrowed]), result.strides[number]
        dimensions[number] = dimensions[number]._replace(strides=(*dimensions[number].strides[:OUT], pitch * phases))
        arranged = Arrangement.of(dimensions, Dimension.unfiltered(group.phases, (0, 0, 0, 0, pitch)))
        w = View.of(SECOND, kernel, [*(None if place is None else 1 for place in arranged.places), None, None, 2])
        w = w._replace(offset=weights_offset).take(arranged.places.index(0), 0, group.taps).take(5, 0, group.phases)
        return [
            Problem(
                arranged.inputs(FIRST, offsets, x.dtype).take(4, 0, 1),
                arranged.outputs(OUT, offsets, result.dtype).take(4, group.first_phase, group.phases),
                arranged.axes,
                1,
                types.sum,
                types.operand,
                w=w,
                padding_value=value,
                skip_zeros=options["skip_zeros"],
            )
            for offsets in arranged.offsets()
        ]

    parts = (problems(group, index * kernel.strides[0]) for index, group in enumerate(phase_groups) if result.nbytes)
    return Call(result, tuple(problem for part in parts for problem in part), Sliding((number,), None, (axis,), value))
