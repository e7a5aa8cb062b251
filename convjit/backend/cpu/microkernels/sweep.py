"""A sweep slides a window over a whole box, with pixels in the lanes."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from convjit.backend.cpu import tuning
from convjit.backend.cpu.microkernels.slide import Section, Slide, SlideTile, Term, plan_terms, slide_routine
from convjit.backend.cpu.runtime.jit import helper
from convjit.backend.cpu.runtime.machine import REGISTERS, lanes
from convjit.backend.cpu.runtime.memory import List, Tables
from convjit.backend.cpu.runtime.records import WORD
from convjit.backend.cpu.tiling.boxes import Box, Cut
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
    rows: int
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
            # Most loads straddle two cache lines, and count twice.
            products, loads = sums * taps, 2 * (positions + taps - 1) * vectors + taps * together
            slots: float = max(products, loads, tuning.SUMS_TO_HIDE_LATENCY * taps)
            slots += (loads + tuning.TERM_INSTRUCTIONS) / tuning.INSTRUCTIONS_PER_SLOT
            cycles = slots / tuning.MULTIPLY_ADDS_PER_CYCLE
            shapes.append(
                SweepTile(cycles / products * covered(outputs, together), positions, vectors, together, along_row)
            )
    return min(shapes)


def _most_taps(stride: int) -> int:
    """In one term. The code for several taps depends on their stride, so long strides would each compile their own."""
    return tuning.MOST_SWEEP_TAPS if stride <= tuning.LONGEST_COMPILED_STRIDE else 1


def _row_pieces(problem: Problem) -> list[tuple[int, int]]:
    """Pieces of the taps along x that lie a whole vector apart, and so read the same vectors."""
    x = problem.axes[2]
    return split_taps(x.kernel, x.stride * lanes(problem.sum_dtype), _most_taps(x.stride) if x.dilation == 1 else 1)


def shape_for(problem: Problem) -> SweepTile:
    y, along_row = Cut.along(problem.axes[1]), problem.axes[1] == UNIT_AXIS
    pieces = _row_pieces(problem) if along_row else split_taps(y.window, y.cell_stride, _most_taps(y.cell_stride))
    return _fastest_shape(problem.group_outputs, pieces[0][1], along_row, 1 if y.is_sparse else tuning.MOST_SWEEP_ROWS)


def count_terms(problem: Problem, shape: SweepTile) -> int:
    depth, y, x = problem.axes[0].kernel, Cut.along(problem.axes[1]), problem.axes[2]
    along_y = split_taps(y.window, y.cell_stride, _most_taps(y.cell_stride))
    return problem.group_inputs * depth * (len(_row_pieces(problem)) if shape.along_row else len(along_y) * x.kernel)


def plan_sweep(
    problem: Problem,
    shape: SweepTile,
    z: Cut,
    y: Cut,
    rows: int,
    starts: Sequence[int],
    strides: Sequence[int],
    tables: Tables,
) -> Sweep:
    """A sweep over planes of `rows` table entries, whose taps along x read from `starts`.

    `strides` are the weights', along (KD, KH, KW, input).
    """
    if shape.along_row:
        stride, pieces = problem.axes[2].stride, [(0, *piece) for piece in _row_pieces(problem) if len(starts) > 1]
    else:
        along_y = split_taps(y.window, y.cell_stride, _most_taps(y.cell_stride))
        stride, pieces = y.cell_stride, [(ky, kx, taps) for ky, taps in along_y for kx in range(len(starts))]
    depth = z.halo
    terms = [
        (
            Section(taps),
            Term(
                entry=((channel * depth + kz) * rows + ky) * WORD,
                start=starts[kx],
                weights=kz * strides[0] + ky * strides[1] + kx * strides[2] + channel * strides[3],
            ),
        )
        for channel, kz, (ky, kx, taps) in product(range(problem.group_inputs), range(z.window), pieces or [(0, 0, 1)])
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
    return Sweep(slide_routine(tile), edges, shape.rows, z.cell_stride * rows * WORD, y.cell_stride * WORD)


@helper
def run_sweep(
    sweep: Sweep, box: Box, first_input: int, first_output: int, entries: int, weights: int,
    target: int, z_pitch: int, y_pitch: int, rows: int, row_bytes: int,
) -> None:  # fmt: skip
    """Channels count from the band's first."""
    inputs, results = box.next_input, box.result
    for z in range(box.z.length):
        for y in range(0, rows, sweep.rows):
            sweep.slide(
                sweep.edges.address, sweep.edges.length,
                entries + z * sweep.z_entries + y * sweep.y_entries, weights, 0,
                target + z * z_pitch + y * y_pitch, y_pitch, box.strides.channel, rows - y, row_bytes,
                inputs.address + z * inputs.z + y * inputs.y + first_input * inputs.channel, inputs.y,
                results.address + z * results.z + y * results.y + first_output * results.channel, results.y, 0, 0,
            )  # fmt: skip
