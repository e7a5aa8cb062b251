"""The dense kernel's launch, and its engines' tiles."""

from functools import partial
from typing import Any

import numpy as np

from convjit.arrays.driver import Gpu
from convjit.backend.cupy import halo, tensor_cores
from convjit.backend.cupy.tiles import Engine, Tile, Tiling, chunk_pieces, tile_outputs
from convjit.backend.gpu.arguments import along_channels
from convjit.backend.gpu.program import Program, blocks_that_fit, estimate
from convjit.counts import ceil_div, round_up
from convjit.problem import Problem

_THREADS = 128


def _lay_out(tiling: Tiling) -> Program | str:
    problem, tile, gpu = tiling.problem, tiling.tile, tiling.gpu
    stages = {"halo_stages": min(tiling.chunks, 2), "weight_stages": min(tiling.chunks * tiling.k_tiles, 2)}
    result_bytes = 0 if tile.tensor_cores else tile.pixels * (tile.outputs + 4) * problem.sum_dtype.itemsize

    def shared_bytes(cells: Any) -> Any:
        return np.maximum(tiling.shared_bytes(cells, **stages), result_bytes)

    def instructions(cells: Any) -> Any:
        chunk = tiling.products() + tiling.staging(cells) + tiling.k_tiles * tiling.k_tile_bytes / 8
        return tiling.chunks * chunk + 60 * cells + (7 if tile.tensor_cores else 15) * tile.pixels * tile.outputs

    def cost(boxes: halo.Box) -> np.ndarray:
        cells, waves = halo.cell_count(boxes, problem), tiling.tiles(boxes) / gpu.multiprocessors
        together = np.minimum(blocks_that_fit(gpu, shared_bytes(cells)), tile.resident)
        work = instructions(cells + halo.wasted_cells(boxes, problem))
        return (waves + np.ceil(waves)) * work / np.maximum(together, 1e-30) ** 0.5

    box = halo.best_box(problem, tile.pixels, cost)
    cells = int(halo.cell_count(box, problem))
    if shared_bytes(cells) > gpu.shared_bytes:
        return "no halo fits in shared memory"
    launch = tiling.launch("dense", box, stages, int(tiling.tiles(box)), int(shared_bytes(cells)))
    loads = 0 if tiling.copies_x else tiling.chunks * ceil_div(cells * tile.pieces, 4 * tile.threads)
    microseconds = estimate(
        gpu,
        launch,
        instructions=instructions(cells),
        traffic=tiling.traffic(cells),
        waits=3 + loads,
        resident_threads=tile.resident * tile.threads,
    )
    return tiling.program(launch, partial(halo.lay_out, box, problem, tile.pixels), microseconds)


def _fma(problem: Problem, _gpu: Gpu) -> Tile:
    narrow = problem.sum_dtype.itemsize == 4
    outputs = tile_outputs(problem, (64, 32, 16) if narrow else (32, 16))
    return _fma_tile(problem, outputs, thread_pixels=8, thread_outputs=8 if narrow and outputs > 16 else 4, resident=3)


def _small_fma(problem: Problem, _gpu: Gpu) -> Tile:
    """For calls that would leave most multiprocessors without a large tile."""
    return _fma_tile(problem, 32, thread_pixels=2, thread_outputs=4, resident=4)


def _fma_tile(problem: Problem, outputs: int, thread_pixels: int, thread_outputs: int, resident: int) -> Tile:
    pixels = _THREADS * thread_pixels * thread_outputs // outputs
    cost = (1 + 2 * (1 / thread_pixels + 1 / thread_outputs) ** 2) * problem.sum_dtype.itemsize / 4
    constants = {"PIXELS": thread_pixels, "OUTPUTS": thread_outputs}
    constants |= {"Y_ALONG_CHANNELS": along_channels(problem.y), "Y_WIDTH": 8 if problem.y.dtype.itemsize == 2 else 4}
    chunk = _chunk(problem, problem.sum_dtype, pixels, unit=1)
    return Tile(pixels, outputs, *chunk, _THREADS, resident, problem.sum_dtype, cost, constants=constants)


def _mma(problem: Problem, gpu: Gpu) -> Tile | str:
    if reason := tensor_cores.declines(problem) or ("it needs sm_80 or later" if gpu.capability < 80 else None):
        return reason
    split = tensor_cores.splits(problem)
    outputs = tile_outputs(problem, (32, 16) if split else (64, 32, 16))
    narrow = problem.taps <= 4 or tensor_cores.is_strided(problem) or (split and outputs > 16)
    pixels = 128 if narrow else 256
    pieces, slices = _chunk(problem, problem.x.dtype, pixels, unit=2)
    # On the fastest cards, loading operands into registers takes as long as multiplying them.
    cost = tensor_cores.product_cost(problem, gpu) * (1 + (0.7 + 16 / outputs) * (gpu.capability in (80, 90)))
    constants = {"RAGGED": problem.taps * pieces % slices > 0}
    return Tile(pixels, outputs, pieces, slices, _THREADS, 2, problem.x.dtype, cost, True, split, constants)


def _chunk(problem: Problem, stored: np.dtype, pixels: int, unit: int) -> tuple[int, int]:
    """The pieces of a chunk, and the slices of a k-tile: enough work between barriers, with room for two blocks."""
    taps = problem.taps
    pieces = chunk_pieces(problem, stored, most=8 if taps == 1 and pixels <= 128 else 4 if taps <= 4 else 2)
    total = taps * pieces
    even_lengths = [round_up(ceil_div(total, ceil_div(total, limit)), unit) for limit in range(18, 9, -2)]
    return pieces, min(even_lengths, key=lambda slices: round_up(total, slices) + ceil_div(total, slices) / 2)


FMA, SMALL_FMA, MMA = (Engine(choose_tile, _lay_out) for choose_tile in (_fma, _small_fma, _mma))
