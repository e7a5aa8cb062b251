"""Covers a kernel's taps with terms: small patterns of neighbours, which share their loads.

A list of terms starts with the address of each pattern's first term, and then of its end.
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.memory import List, Tables, get, put
from convjit.backend.cpu.runtime.records import WORD, item, record, size_of
from convjit.backend.cpu.runtime.schedule import Context, Job, Step
from convjit.backend.cpu.simd import Value, load, select, unrolled
from convjit.problem import Problem

Pattern = tuple[tuple[int, int], ...]  # the row and column of each tap

SQUARE: Pattern = tuple(product(range(3), range(3)))
CROSS: Pattern = ((0, 1), (1, 0), (1, 1), (1, 2), (2, 1))
COLUMN: Pattern = ((0, 0), (1, 0), (2, 0))
ROW: Pattern = ((0, 0), (0, 1), (0, 2))
POINT: Pattern = ((0, 0),)

# What a list does with zero taps. As lone points they leave the order of the others, and so the sum's bits, alone.
DROPPED, AS_POINTS, JOINED = range(3)


class Term(NamedTuple):
    entry: int  # bytes from a row's own entry in the table of rows
    shift: int  # cells along the row
    weights: int  # bytes into the packed kernel
    weights_pitch: int  # from one of its rows to the next


class _Placing(NamedTuple):
    """A pattern in a kernel: its taps' numbers, from that of its corner, and how many rows and columns suit that."""

    taps: List
    rows: int
    columns: int


class _Listing(NamedTuple):
    target: int  # in shared memory, which starts with the weights
    zeros: int
    placings: List
    depth: int
    rows: int
    columns: int
    z_entries: int
    y_entries: int
    x_shift: int
    uncovered: int  # scratch: a word for each tap


TERM_BYTES = size_of(Term)


def list_bytes(problem: Problem, patterns: Sequence[Pattern]) -> int:
    return (len(patterns) + 1) * WORD + problem.taps * TERM_BYTES


def plan_listing(
    problem: Problem,
    patterns: Sequence[Pattern],
    pitches: Sequence[int],
    target: int,
    zeros: int,
    tables: Tables,
) -> Step:
    """`pitches` are those of a term's entry along z and y, and of its shift, from one tap to the next."""
    depth, rows, columns = (axis.kernel for axis in problem.axes)
    placings = [
        _Placing(tables.list([y * columns + x for y, x in pattern]), *np.subtract((rows, columns), np.max(pattern, 0)))
        for pattern in patterns
    ]
    uncovered = tables.scratch(problem.taps * WORD)
    z_entries, y_entries, x_shift = pitches
    listing = _Listing(
        target, zeros, tables.list(placings), depth, rows, columns, z_entries, y_entries, x_shift, uncovered
    )
    return Step(_listing_routine(problem.sum_dtype), tables.add(listing), 1)


@routine
def _listing_routine(dtype: np.dtype) -> Job:
    size = dtype.itemsize

    @unrolled
    def use_of(weight: Value, zeros: Value) -> Value:
        return select(load(weight, dtype).equals(0), zeros, weight.like(JOINED))

    def list_terms(plan: _Listing, context: Context, _job: int) -> None:
        heads, uncovered = context.shared + plan.target, context.scratch + plan.uncovered
        for tap in range(plan.depth * plan.rows * plan.columns):
            put(uncovered, tap, use_of(context.shared + tap * size, plan.zeros))
        end = heads + (plan.placings.length + 1) * WORD
        for number in range(plan.placings.length):
            placing = item(_Placing, plan.placings.address, number)
            least = AS_POINTS if placing.taps.length == 1 else JOINED
            put(heads, number, end)
            for z in range(plan.depth):
                for y in range(placing.rows):
                    for x in range(placing.columns):
                        corner, taps, found = (z * plan.rows + y) * plan.columns + x, placing.taps, 0
                        while found < taps.length and get(uncovered, corner + get(taps.address, found)) >= least:
                            found += 1
                        if found == taps.length:
                            for tap in range(found):
                                put(uncovered, corner + get(taps.address, tap), DROPPED)
                            term, end = record(Term, end), end + TERM_BYTES
                            term.entry, term.shift = z * plan.z_entries + y * plan.y_entries, x * plan.x_shift
                            term.weights, term.weights_pitch = corner * size, plan.columns * size
        put(heads, plan.placings.length, end)

    return list_terms
