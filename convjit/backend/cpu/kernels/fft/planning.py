"""Which problems the FFT takes, at what cost, and their plans."""

from collections.abc import Sequence
from math import inf, prod, sqrt

import numpy as np

from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels import planar
from convjit.backend.cpu.kernels.fft.floats import bits_of
from convjit.backend.cpu.kernels.fft.job import Kernels, Scratch, Tiles, job_routine, prepare_routine
from convjit.backend.cpu.kernels.fft.remedies import remedy_routine
from convjit.backend.cpu.kernels.fft.rounding import read_box_routine, settle_routine
from convjit.backend.cpu.kernels.fft.shape import Shape, Task, choose_shape, correlation_cycles, sum_cycles
from convjit.backend.cpu.kernels.fft.spread import spread_routine
from convjit.backend.cpu.kernels.fft.sums import careful_sum_routine, quick_sums_routine
from convjit.backend.cpu.kernels.fft.tile import Bounds, Doubt, Tile, Types, Work, correlate_routine
from convjit.backend.cpu.kernels.fft.transform import LANES, ROUNDOFF, error_bound, plan_transform
from convjit.backend.cpu.runtime.link import Packing, Pass
from convjit.backend.cpu.runtime.machine import LINE, VECTOR_BYTES, lanes
from convjit.backend.cpu.runtime.memory import Tables
from convjit.backend.cpu.runtime.records import size_of
from convjit.backend.cpu.runtime.schedule import Step
from convjit.backend.cpu.tiling.blocks import bands_of, blocks_in_groups
from convjit.backend.cpu.tiling.boxes import Box, Cut, Strides
from convjit.backend.cpu.tiling.jobs import Tiling
from convjit.backend.cpu.transfer.finish import finish_routine, plan_finish
from convjit.backend.cpu.transfer.gather import gather_routine
from convjit.backend.cpu.transfer.pack import Dimension, bias_bytes, plan_bias, plan_transfer
from convjit.backend.cpu.transfer.stage import Staging, plan_source
from convjit.counts import ceil_div, round_up
from convjit.problem import Problem, Reduction
from convjit.problem.dtypes import FLOAT32, FLOAT64


def declines(problem: Problem) -> str | None:
    if reason := planar.declines(problem):
        return reason
    if problem.w is None or problem.reduction is not Reduction.MULTIPLY:
        return "it computes weighted sums"
    if problem.precision == "highest":
        return "precision='highest' rules it out"
    if _types(problem).rounding == FLOAT64 and problem.precision != "fast":
        return "it takes float64 only under precision='fast'"
    return "it has no stride" if any(Cut.along(axis).cell_stride > 1 for axis in problem.axes) else None


def cost(problem: Problem) -> float:
    return _shape(problem).cycles if problem.taps >= tuning.FEWEST_FFT_TAPS else inf


def plan(problem: Problem) -> Pass:
    tables, types, shape = Tables(), _types(problem), _shape(problem)
    depth, height, width = shape.cells
    size, pitch = types.sums.itemsize, round_up(width, LANES)
    pitches = depth * height * pitch, height * pitch, pitch, 1  # in cells, along (channel, z, y, x)
    channel, z, y, x = (each * size for each in pitches)
    boxes, blocks = problem.batch * prod(cut.subgrids * cut.strips for cut in shape.cuts), blocks_in_groups(problem, 1)
    tiling, jobs = Tiling(shape.cuts, boxes, boxes, bands_of(blocks, len(blocks))), boxes * len(blocks)
    source = plan_source(problem, Staging(planar=True, dtype=types.sums), tiling, tables)
    tile, finish = _plan_tile(problem, shape, pitches, tables), plan_finish(problem, True, 0, tiling, tables)
    kernels = _plan_kernels(problem, tile, (channel, z, y, x), jobs, tables)
    vectors = shape.cuts.z.extent * shape.cuts.y.extent * ceil_div(shape.cuts.x.extent, LANES)
    scratch = Scratch(
        box=tables.scratch(size_of(Box)),
        work=tables.scratch(size_of(Work)),
        cells=tables.scratch(tile.cells * size + VECTOR_BYTES),
        sums=tables.scratch(finish.sums.image),
        data=tables.scratch(2 * tile.spectrum_bytes),
        ones=tables.scratch(0 if problem.skip_zeros else (tile.taps + LANES) * size),
        doubts=tables.scratch(vectors * size_of(Doubt)),
        carries=tables.scratch(vectors * VECTOR_BYTES),
    )
    tiles = Tiles(
        tile=tile,
        cuts=shape.cuts,
        depth=depth,
        height=height,
        width=width,
        inputs=problem.group_inputs,
        channels=len(blocks),
        kernels=kernels,
        source=source._replace(copy=Strides(0, z, y, x, channel)),
        gather=gather_routine(),
        read_box=read_box_routine(types),
        remedy=remedy_routine(types),
        finish_box=finish_routine(False),
        finish=finish,
        scratch=scratch,
    )
    data, shared = tables.add(tiles), kernels.distinct * kernels.are_shared
    steps = plan_bias(problem, tables) + [Step(kernels.prepare, data, shared)] * kernels.are_shared
    # No spectrum outlives the call, since a layer would then keep another for each size of its input.
    packing = Packing(steps, bias_bytes(problem) + shared * kernels.pitch)
    return Pass(tables, [Step(job_routine(), data, jobs)], shape.cycles, packing)


def _types(problem: Problem) -> Types:
    sums = problem.sum_dtype
    is_long = sums == FLOAT64 and problem.operand_dtype != FLOAT64  # millions of float32 terms are added in float64
    return Types(sums, FLOAT32 if is_long else sums)


def _has_doubts(problem: Problem) -> bool:
    """As a rule. Integers have some only if they are huge."""
    return problem.precision != "fast" and _types(problem).are_floats


def _distinct_kernels(problem: Problem) -> int:
    """A filter has the same one for every channel."""
    assert problem.w is not None
    return problem.group_outputs * (problem.groups if problem.w.strides[3] else 1)


def _shape(problem: Problem) -> Shape:
    images, is_dense = problem.batch * problem.y.shape[4], problem.x.strides[3] == problem.x.dtype.itemsize
    moves = tuning.FFT_MOVE_CYCLES if is_dense else tuning.FFT_SCATTERED_MOVE_CYCLES
    task = Task(problem.axes, problem.group_inputs, images, _distinct_kernels(problem), _has_doubts(problem), moves)
    return choose_shape(task)


def _shifts(kernel: int, pitch: int) -> list[int]:
    return [min(1 << power, kernel - (1 << power)) * pitch for power in range((kernel - 1).bit_length())]


def _bounds(length: int, vectors: int) -> Bounds:
    """For a transform of `length`, and direct sums of so many vectors. An estimate's includes the careful sum's."""
    careful = 2 * ((vectors + LANES) * ROUNDOFF) ** 2
    quick = sqrt(vectors * LANES) * (1.01 * ROUNDOFF + 4 * careful)
    return Bounds(*map(bits_of, (error_bound(length) + careful, careful, quick)))


def _plan_tile(problem: Problem, shape: Shape, pitches: Sequence[int], tables: Tables) -> Tile:
    types, window = _types(problem), [problem.group_inputs, *(axis.kernel for axis in problem.axes)]
    rows = np.ravel(sum(np.ix_(*(np.arange(window[axis]) * pitches[axis] for axis in range(3)))))
    row_vectors = ceil_div(window[3], LANES)
    taps = int(rows[-1]) + row_vectors * LANES
    is_rough = problem.precision == "fast" and types.are_floats
    last_output = sum((cut.extent - 1) * pitch for cut, pitch in zip(shape.cuts, pitches[1:], strict=True))
    return Tile(
        length=shape.length,
        spectrum_bytes=shape.length * FLOAT64.itemsize,
        top=plan_transform(shape.length, tables),
        scale=bits_of(2 / shape.length),
        cell_bytes=types.sums.itemsize,
        cells=round_up(max(last_output + taps, window[0] * pitches[0]), lanes(types.sums)),
        taps=taps,
        plane=pitches[1],
        pitch=pitches[2],
        rows=tables.list(rows),
        row_taps=window[3],
        shifts=tables.list([shift for along in zip(window, pitches, strict=True) for shift in _shifts(*along)]),
        skips_zeros=problem.skip_zeros,
        bounds=Bounds(0, 0, 0) if is_rough else _bounds(shape.length, len(rows) * row_vectors),
        correlation_cycles=int(correlation_cycles(shape.length)),
        sum_cycles=sum_cycles(problem.axes, problem.group_inputs),
        spread=spread_routine(types.sums),
        correlate=correlate_routine(),
        settle=settle_routine(types),
        quick_sums=quick_sums_routine(types) if types.are_floats else None,
        careful_sum=careful_sum_routine(types),
    )


def _plan_kernels(problem: Problem, tile: Tile, pitches: Sequence[int], jobs: int, tables: Tables) -> Kernels:
    """`pitches` are in bytes, along (channel, z, y, x)."""
    assert problem.w is not None
    w, distinct = problem.w, _distinct_kernels(problem)
    dimensions = [Dimension(w.shape[a], pitch, w.strides[a]) for a, pitch in zip((4, 0, 1, 2), pitches, strict=True)]
    nbytes = LINE + tile.spectrum_bytes + round_up((tile.taps + LANES) * tile.cell_bytes, LINE)
    are_shared = jobs > distinct and (distinct - 1) * nbytes <= tuning.MOST_SPECTRA_BYTES
    return Kernels(
        weights=plan_transfer(w, dimensions, problem.sum_dtype, problem.operand_dtype, tables),
        group_outputs=problem.group_outputs,
        group_pitch=w.strides[3],
        output_pitch=w.strides[5],
        distinct=distinct,
        prepare=prepare_routine(),
        are_shared=are_shared,
        start=bias_bytes(problem) if are_shared else tables.scratch(nbytes),
        pitch=nbytes,
    )
