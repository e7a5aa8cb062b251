"""The wgmma kernel's tile and launch."""

from functools import partial
from typing import Any

import numpy as np

from convjit.arrays.driver import Gpu
from convjit.backend.cupy import halo, tensor_cores
from convjit.backend.cupy.halo import LINE
from convjit.backend.cupy.tiles import PIECE_BYTES, Engine, Tile, Tiling, chunk_pieces, tile_outputs
from convjit.backend.gpu.arguments import index_type
from convjit.backend.gpu.program import (
    BYTES_A_CYCLE,
    CYCLES_A_MICROSECOND,
    LANES,
    LATENCY,
    LAUNCH_MICROSECONDS,
    Program,
)
from convjit.counts import ceil_div
from convjit.problem import Problem

_THREADS, _STAGERS = 384, 96
_MOST_STAGES = 4  # the header of shared memory has barriers for two rings of this many
_MOST_PAIRS = 9  # of slices in a k-tile


def _tile(problem: Problem, gpu: Gpu) -> Tile | str:
    if reason := tensor_cores.declines(problem) or ("it needs sm_90" if gpu.capability != 90 else None):
        return reason
    split = tensor_cores.splits(problem)
    # A split product's two parts lie side by side, so its 64 outputs are an instruction of 128 columns too.
    outputs = tile_outputs(problem, (64, 32, 16) if split else (128, 64, 32, 16))
    strided = tensor_cores.is_strided(problem)
    # A chunk's products should last as long as the next one takes to come from memory.
    brief = problem.taps <= 4 or (problem.taps <= 9 and outputs <= 64 and not split and not strided)
    pieces = max(chunk_pieces(problem, problem.x.dtype, 8 if problem.taps == 1 and not split else 4 if brief else 2), 2)
    all_pairs = problem.taps * pieces // 2
    pairs = max(count for count in range(1, _MOST_PAIRS + 1) if all_pairs % count == 0)
    # An instruction of few columns waits for shared memory, from which it reads as many pixels as a wide one.
    cost = tensor_cores.product_cost(problem, gpu) * max(1, 0.5 + (21 if split else 32) / outputs) * (1 + 1 / pairs)
    pixels = 128 if strided or index_type(problem).itemsize > 4 else 256
    # The registers that the multipliers' sums and residuals leave over go to the stagers' loads.
    crowded = pixels * outputs // 256 * (3 if split else 1) + outputs // 4 * bool(problem.residual) >= 160
    constants = {"MOST_STAGES": _MOST_STAGES, "MULTIPLIER_REGISTERS": 216 if crowded else 192}
    tile = Tile(pixels, outputs, pieces, 2 * pairs, _THREADS, 1, problem.x.dtype, cost, True, split, constants)
    return tile if crowded else tile._replace(cells_in_flight=32)


def _lay_out(tiling: Tiling) -> Program | str:
    problem, tile, gpu = tiling.problem, tiling.tile, tiling.gpu

    def shared_bytes(boxes: halo.Box, halo_stages: int = 2, weight_stages: int = 2) -> Any:
        """Rows that the box leaves over read on past the last halo, and must stay inside shared memory."""
        cells = halo.cell_count(boxes, problem)
        overrun = tile.pixels // LINE * halo.line_pitch(boxes, problem) * PIECE_BYTES
        halos = tiling.shared_bytes(cells, halo_stages, 0)
        return np.maximum(tiling.shared_bytes(cells, halo_stages, weight_stages), halos + overrun)

    def cycles(boxes: halo.Box) -> Any:
        cells = halo.cell_count(boxes, problem)
        waits = 0.5 if tiling.copies_x else ceil_div(cells * tile.pieces, _STAGERS * tiling.loads_in_flight)
        staging = tiling.chunks * (waits * LATENCY + 2 * tiling.staging(cells) / _STAGERS) + 120 * cells / _STAGERS
        multiplying = (tiling.chunks * tiling.products() + 7 * tile.pixels * tile.outputs) / LANES
        moving = tiling.traffic(cells + halo.wasted_cells(boxes, problem)) / BYTES_A_CYCLE
        slowest = np.maximum(np.maximum(staging, multiplying), moving)
        # The three overlap, but not perfectly; and of two boxes that tie, this picks the one that stages less.
        return np.ceil(tiling.tiles(boxes) / gpu.multiprocessors) * (slowest + staging / 8) + 3 * LATENCY

    def cost(boxes: halo.Box) -> np.ndarray:
        return np.where(halo.is_lines(boxes) & (shared_bytes(boxes) <= gpu.shared_bytes), cycles(boxes), np.inf)

    box = halo.best_box(problem, tile.pixels, cost, line=LINE)
    depths = [(halos, weights) for halos in range(2, _MOST_STAGES + 1) for weights in range(2, _MOST_STAGES + 1)]
    if not (fitting := [depth for depth in depths if shared_bytes(box, *depth) <= gpu.shared_bytes]):
        return "no halo fits in shared memory"
    depth = max(fitting, key=lambda depth: (min(depth), depth))
    stages = dict(zip(("halo_stages", "weight_stages"), depth, strict=True))
    blocks = min(int(tiling.tiles(box)), gpu.multiprocessors)
    launch = tiling.launch("wgmma", box, stages, blocks, int(shared_bytes(box, *depth)))
    microseconds = LAUNCH_MICROSECONDS + float(cycles(box)) / CYCLES_A_MICROSECOND
    return tiling.program(launch, partial(halo.lay_out_lines, box, problem, tile.pixels), microseconds)


WGMMA = Engine(_tile, _lay_out)
