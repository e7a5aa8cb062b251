"""A slab's weights as a matrix of inputs by columns, and what it costs to pack that."""

from collections.abc import Sequence
from itertools import pairwise
from math import prod

from convjit.backend.cpu import tuning
from convjit.backend.cpu.runtime.machine import skewed
from convjit.backend.cpu.transfer.costs import move_cycles
from convjit.backend.cpu.transfer.move import Side
from convjit.backend.cpu.transfer.pack import Dimension, packing_cycles
from convjit.problem import Problem


def matrix_dimensions(problem: Problem, planar: bool, slab: int) -> list[Dimension]:
    """The inputs that one job packs, and then the axes of the columns."""
    w = problem.w
    assert w is not None
    pitch = slab * problem.taps * problem.sum_dtype.itemsize
    chunk = max(tuning.PACKED_MATRIX_BYTES // pitch // tuning.LEAST_PACKED_INPUTS, 1) * tuning.LEAST_PACKED_INPUTS
    row_bytes, dimensions = skewed(pitch), []
    taps, channels = [*zip(w.shape[:3], w.strides[:3], strict=True)], [(slab, w.strides[4])]
    for length, raw_pitch in channels + taps if planar else taps + channels:
        pitch //= length
        dimensions.append(Dimension(length, pitch, raw_pitch))
    if column_pitch(dimensions) is None:  # so the matrix takes scratch memory
        chunk = min(chunk, max(4 * tuning.L2_ROOM // row_bytes, 1))
    return [Dimension(min(chunk, problem.group_outputs), row_bytes, w.strides[5]), *dimensions]


def column_pitch(columns: Sequence[Dimension]) -> int | None:
    """In the raw weights, if it is always the same."""
    longer = [each for each in columns if each.length > 1] or columns[-1:]
    is_even = all(outer.raw_pitch == inner.length * inner.raw_pitch for outer, inner in pairwise(longer))
    return longer[-1].raw_pitch if is_even else None


def matrix_cycles(problem: Problem, planar: bool, slab: int, is_late: bool) -> float:
    """To pack all the slabs."""
    w, size, columns = problem.w, problem.sum_dtype.itemsize, slab * problem.taps
    assert w is not None
    weights, (chunk, *dimensions) = prod(w.shape), matrix_dimensions(problem, planar, slab)
    cycles = weights * size * tuning.LATE_PACKING_CYCLES if is_late else packing_cycles(problem, problem.taps)
    if problem.reuses_weights or column_pitch(dimensions) is not None:
        return cycles
    # The copy transposes the columns' innermost axis with the one that is innermost in the raw weights.
    inner = problem.taps if planar else slab
    other = chunk.length if abs(w.strides[5]) < abs(w.strides[4]) and chunk.length > 1 else columns // inner
    sides = Side(problem.sum_dtype, (None, size)), Side(w.dtype, (w.dtype.itemsize, None))
    copying = move_cycles(*sides, None, other, inner) / (other * inner)
    spills = chunk.length * chunk.packed_pitch > tuning.L2_ROOM
    return cycles + weights * (copying + spills * size * tuning.SPILLED_MATRIX_CYCLES)
