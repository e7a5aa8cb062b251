"""What a transpose's phases cost beyond their own kernels, since they share their arrays."""

from collections.abc import Sequence
from math import prod

from convjit.backend.cpu import tuning
from convjit.backend.cpu.runtime.machine import LINE
from convjit.backend.cpu.tiling.jobs import is_distant
from convjit.problem import Problem, View


def phase_cycles(transpose: Problem, passes: Sequence[Problem]) -> float:
    """Each phase reads all of dy again, and fetches whole lines for the scattered cells that it writes."""
    phases = [each for each in passes if each.w]
    moving = max(len(phases) - 1, 0) * _nbytes(transpose.y) * tuning.REREAD_BYTE_CYCLES
    if len(phases) < len(passes):  # cells that no phase writes are filled first
        moving += _nbytes(transpose.x) * tuning.FILLED_BYTE_CYCLES
    packing = 0.0
    for each in passes:
        run, gap = _runs(each.y)
        moving += _nbytes(each.y) / run * gap * tuning.GAP_BYTE_CYCLES
        if (w := each.w) and not each.reuses_weights and _runs(w)[0] == w.dtype.itemsize:
            packing += prod(w.shape) * tuning.SPACED_WEIGHT_CYCLES
    if transpose.w and _nbytes(transpose.w) > tuning.CACHED_WEIGHT_BYTES:
        packing *= tuning.DISTANT_PHASE_SLOWDOWN
    return packing + moving * (tuning.DISTANT_PHASE_SLOWDOWN if is_distant(transpose) else 1)


def _nbytes(view: View) -> int:
    return prod(view.shape) * view.dtype.itemsize


def _runs(view: View) -> tuple[int, int]:
    """The bytes that lie side by side, and those of a cache line that lie between them and the next."""
    run = view.dtype.itemsize
    for step, extent in sorted((abs(step), n) for step, n in zip(view.strides, view.shape, strict=True) if n > 1):
        if step > run:
            return run, min(step - run, LINE)
        run *= extent
    return run, 0
