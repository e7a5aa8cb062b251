"""A sweep slides a window over a whole box, with pixels in the lanes."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from math import prod
from typing import NamedTuple

from convjit.backend.cpu import tuning
from convjit.backend.cpu.microkernels.slide import Section, Slide, SlideTile, Term, plan_terms, slide_routine
from convjit.backend.cpu.runtime.jit import helper
from convjit.backend.cpu.runtime.machine import REGISTERS, lanes
from convjit.backend.cpu.runtime.memory import List, Tables
from convjit.backend.cpu.runtime.records import WORD
from convjit.backend.cpu.tiling.boxes import Box, Cut, Cuts
from convjit.counts import covered, split_taps
from convjit.geometry import UNIT_AXIS
from convjit.problem import Problem


class SweepTile(NamedTuple):
    """A register tile, with its cycles for one tap of one vector of one output channel."""

    cycles: float
    positions: int
    vectors: int
    outputs: int
    along_row: bool

    @property
    def rows(self) -> int:
        return 1 if self.along_row else self.positions

    @property
    def row_vectors(self) -> int:
        return self.positions if self.along_row else self.vectors


class Sweep(NamedTuple):
    """A slide routine with its terms, and the bytes in the table of sources from one output to the next."""

    slide: Slide
    edges: List
    z_entries: int
    y_entries: int


@lru_cache(maxsize=256)
def _fastest_shape(outputs: int, taps: int, along_row: bool, most_rows: int) -> SweepTile:
    """For groups of `outputs` channels, under terms of `taps` taps."""
    tiles = product(tuning.ROW_POSITIONS, [1]) if along_row else product(range(1, most_rows + 1), tuning.SWEEP_VECTORS)
    shapes = []
    for (positions, vectors), together in product(tiles, range(1, min(outputs, tuning.MOST_SWEEP_OUTPUTS) + 1)):
        sums, weights = positions * vectors * together, min(taps, positions) * together
        if sums + weights + 1 <= REGISTERS:
            cycles = _term_cycles(positions, vectors, together, taps) / (sums * taps) * covered(outputs, together)
            shapes.append(SweepTile(cycles, positions, vectors, together, along_row))
    return min(shapes)


def _term_cycles(positions: int, vectors: int, outputs: int, taps: int) -> float:
    """Most loads straddle two cache lines, and count twice."""
    products, loads = positions * vectors * outputs * taps, 2 * (positions + taps - 1) * vectors + taps * outputs
    slots: float = max(products, loads, tuning.SUMS_TO_HIDE_LATENCY * taps)
    slots += (loads + tuning.TERM_INSTRUCTIONS) / tuning.INSTRUCTIONS_PER_SLOT
    return slots / tuning.MULTIPLY_ADDS_PER_CYCLE


def _most_taps(stride: int) -> int:
    """In one term. The code for several taps depends on their stride, so long strides would each compile their own."""
    return tuning.MOST_SWEEP_TAPS if stride <= tuning.LONGEST_COMPILED_STRIDE else 1


def _pieces(problem: Problem) -> tuple[int, list[tuple[int, int, int]]]:
    """The stride of the axis that the window slides along, and the first ky, first kx and taps of each piece of it."""
    y, x = Cut.along(problem.axes[1]), problem.axes[2]
    if problem.axes[1] == UNIT_AXIS:  # taps along x that lie a whole vector apart read the same vectors
        longest = _most_taps(x.stride) if x.dilation == 1 else 1
        return x.stride, [(0, *piece) for piece in split_taps(x.kernel, x.stride * lanes(problem.sum_dtype), longest)]
    along_y = split_taps(y.window, y.cell_stride, _most_taps(y.cell_stride))
    return y.cell_stride, [(ky, kx, taps) for ky, taps in along_y for kx in range(x.kernel)]


def shape_for(problem: Problem) -> tuple[SweepTile, int]:
    """The tile, and the terms of its sums."""
    y, (_, pieces) = problem.axes[1], _pieces(problem)
    most_rows = 1 if Cut.along(y).is_sparse else tuning.MOST_SWEEP_ROWS
    shape = _fastest_shape(problem.group_outputs, pieces[0][2], y == UNIT_AXIS, most_rows)
    # The tile suits the longest pieces. Shorter ones share fewer loads.
    lengths, tile = Counter(taps for *_, taps in pieces), (shape.positions, shape.vectors, shape.outputs)
    cycles = sum(count * _term_cycles(*tile, taps) for taps, count in lengths.items())
    products = prod(tile) * sum(lengths.elements())
    shape = shape._replace(cycles=cycles / products * covered(problem.group_outputs, shape.outputs))
    return shape, problem.group_inputs * problem.axes[0].kernel * len(pieces)


def plan_sweep(
    problem: Problem, shape: SweepTile, cuts: Cuts, starts: Sequence[int], strides: Sequence[int], tables: Tables
) -> Sweep:
    """The taps along x read from `starts`. `strides` are the weights', along (KD, KH, KW, input)."""
    (z, y, _), (stride, pieces) = cuts, _pieces(problem)
    terms = [
        (
            Section(taps),
            Term(
                entry=((channel * z.halo + kz) * y.halo + ky) * WORD,
                start=starts[kx],
                weights=kz * strides[0] + ky * strides[1] + kx * strides[2] + channel * strides[3],
            ),
        )
        for channel, kz, (ky, kx, taps) in product(range(problem.group_inputs), range(z.window), pieces)
    ]
    dtype, pixels = problem.sum_dtype, shape.row_vectors * lanes(problem.sum_dtype) * shape.outputs
    reads = min(problem.group_inputs * problem.axes[2].stride / shape.outputs, 2)
    prefetch = int(pixels * reads) * problem.x.dtype.itemsize, pixels * problem.y.dtype.itemsize
    tile = SlideTile(
        dtype,
        problem.reduction,
        problem.skip_zeros,
        width=lanes(dtype),
        stride=stride if shape.rows > 1 or any(taps > 1 for *_, taps in pieces) else 1,
        positions=shape.positions,
        vectors=shape.vectors,
        outputs=shape.outputs,
        prefetch=prefetch,
        along_row=shape.along_row,
    )
    tile, edges = plan_terms(tile, terms, tables)
    return Sweep(slide_routine(tile), edges, z.cell_stride * y.halo * WORD, y.cell_stride * WORD)


@helper
def run_sweep(
    sweep: Sweep, box: Box, first_input: int, first_output: int, entries: int, weights: int,
    target: int, z_pitch: int, y_pitch: int, rows: int, row_bytes: int,
) -> None:  # fmt: skip
    """Channels count from the band's first."""
    inputs, results = box.next_input, box.result
    for z in range(box.z.length):
        sweep.slide(
            sweep.edges.address, sweep.edges.length, entries + z * sweep.z_entries, sweep.y_entries, weights, 0,
            target + z * z_pitch, y_pitch, box.strides.channel, rows, row_bytes,
            inputs.address + z * inputs.z + first_input * inputs.channel, inputs.y,
            results.address + z * results.z + first_output * results.channel, results.y, 0, 0,
        )  # fmt: skip
