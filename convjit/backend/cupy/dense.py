"""The dense kernel's launches, for any engine: packing the weights, and the product."""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import numpy as np

from convjit.arrays.driver import Gpu
from convjit.backend.cupy import halo
from convjit.backend.gpu import arguments
from convjit.backend.gpu.arguments import MOST_THREADS, Constants, along_channels, divisors
from convjit.backend.gpu.program import Launch, Program, blocks_that_fit, estimate
from convjit.counts import ceil_div, round_up
from convjit.problem import Problem

_PIECE_BYTES = 16


class Tile(NamedTuple):
    """What an engine does best for a layer, whatever its size."""

    pixels: int
    outputs: int
    threads: int
    resident: int  # blocks whose registers fit a multiprocessor
    stored: np.dtype  # the operands' type in shared memory
    product_cost: float  # of one multiply-add, in instructions of one thread
    tensor_cores: bool = False
    split: bool = False
    constants: Constants = {}  # the engine's own  # noqa: RUF012


def design(choose_tile: Callable[[Problem, Gpu], Tile | str], problem: Problem, gpu: Gpu) -> Program | str:
    if reason := arguments.is_forward(problem):
        return reason
    if problem.w is None or problem.skip_zeros or problem.group_inputs * problem.group_outputs == 1:
        return "it is for layers with several channels to a group"
    if isinstance(tile := choose_tile(problem, gpu), str):
        return tile
    deep, down, across = axes = problem.axes
    piece = _PIECE_BYTES // tile.stored.itemsize
    pieces, slices = _chunk(problem.taps, ceil_div(problem.group_inputs, piece), tile)
    chunks, steps = ceil_div(problem.group_inputs, pieces * piece), ceil_div(problem.taps * pieces, slices)
    step_bytes = (1 + tile.split) * slices * tile.outputs * _PIECE_BYTES
    halo_start = 128 + min(chunks * steps, 2) * step_bytes
    result_bytes = tile.pixels * (tile.outputs + 4) * problem.sum_dtype.itemsize
    x_by_channel = along_channels(problem.x)
    copies_x = problem.x.dtype == tile.stored and problem.x.strides[4] == tile.stored.itemsize
    copies_x = copies_x and problem.group_inputs % piece == 0

    def piece_step(cells: Any) -> Any:
        """Eight threads copy at a time, and then write to eight different banks."""
        return round_up(cells * _PIECE_BYTES, 128) + 128 // pieces % 128

    def shared_bytes(cells: Any) -> Any:
        return np.maximum(halo_start + min(chunks, 2) * pieces * piece_step(cells) + 8 * cells, result_bytes)

    def instructions(cells: Any) -> Any:
        products = tile.pixels * tile.outputs * steps * slices * piece * tile.product_cost
        staging = cells * pieces * (20 if copies_x else 30 + 6 * piece) + steps * step_bytes / 8
        return chunks * (products + staging) + 60 * cells + 15 * tile.pixels * tile.outputs

    def box_cost(boxes: np.ndarray, cells: np.ndarray, rows: np.ndarray) -> np.ndarray:
        together = np.minimum(blocks_that_fit(gpu, shared_bytes(cells)), tile.resident)
        ragged_ends = 0 if x_by_channel else 8 * rows
        waves = boxes * problem.groups * ceil_div(problem.group_outputs, tile.outputs) / gpu.multiprocessors
        return (waves + np.ceil(waves)) * instructions(cells + ragged_ends) / np.maximum(together, 1e-30) ** 0.5

    box = halo.best_box(problem.batch, axes, tile.pixels, box_cost)
    cells = box.n * prod(int(halo.cell_count(axis, size)) for axis, size in zip(axes, box[1:], strict=True))
    if shared_bytes(cells) > gpu.shared_bytes:
        return "no halo fits in shared memory"

    def tables() -> np.ndarray:
        layout = halo.lay_out(box, axes, tile.pixels, problem.batch)
        offsets = np.add.outer(layout.tap_cells * _PIECE_BYTES, np.arange(pieces) * piece_step(cells)).ravel()
        offsets = np.pad(offsets, (0, steps * slices + 1 - len(offsets)), constant_values=-1)
        return np.r_[layout.cells.ravel(), layout.pixels.ravel(), layout.pixel_cells * _PIECE_BYTES, offsets]

    tiles = {
        "output_tiles": ceil_div(problem.group_outputs, tile.outputs),
        "groups": problem.groups,
        "column_tiles": ceil_div(across.outputs, box.w),
        "row_tiles": ceil_div(down.outputs, box.h),
        "depth_tiles": ceil_div(deep.outputs, box.d),
    }
    packed: Constants = {
        **{"Stored": tile.stored, "TENSOR_CORES": tile.tensor_cores, "SPLIT": tile.split},
        **{"PIECES": pieces, "SLICES": slices, "TILE_OUTPUTS": tile.outputs},
    }
    y_by_channel = along_channels(problem.y)
    constants: Constants = {
        **arguments.constants(problem, problem.taps * problem.group_inputs),
        **packed,
        **{"TILE_PIXELS": tile.pixels, "THREADS": tile.threads, "RESIDENT": tile.resident},
        **{"COPIES_X": copies_x, "X_ALONG_CHANNELS": x_by_channel, "LOADS_IN_FLIGHT": 4 if piece <= 4 else 2},
        **{"Y_ALONG_CHANNELS": y_by_channel, "Y_WIDTH": 8 if problem.y.dtype.itemsize == 2 else 4},
        **{"RAGGED": tile.tensor_cores and steps * slices > problem.taps * pieces, "WARPGROUPS": False},
        **tile.constants,
    }
    tiling = {
        **divisors(**tiles),
        **{"box": box._asdict(), **divisors(cells=cells), "chunks": chunks, "steps": steps},
        "pixels_table": 4 * cells,
        "offsets_table": 4 * (cells + tile.pixels),
        "slices_table": 4 * (cells + tile.pixels) + tile.pixels,
        "cells_start": halo_start + min(chunks, 2) * pieces * piece_step(cells),
        **{"weights_start": 128, "halo_start": halo_start, "piece_step": piece_step(cells)},
    }
    blocks = ceil_div(problem.batch, box.n) * prod(tiles.values())
    product = Launch("dense", constants, tiling, blocks, tile.threads, int(shared_bytes(cells)))

    all_steps = problem.groups * tiles["output_tiles"] * chunks * steps
    items = all_steps * slices * tile.outputs
    digits = divisors(steps=steps, chunks=chunks, output_tiles=tiles["output_tiles"])
    tiling = {"items": items, **digits, **divisors(filter_columns=across.kernel, filter_rows=down.kernel)}
    constants = {**arguments.weight_constants(problem), **packed}
    packing = Launch("pack", constants, tiling, ceil_div(items, MOST_THREADS), MOST_THREADS)

    microseconds = estimate(
        gpu,
        product,
        instructions=instructions(cells),
        traffic=chunks * cells * pieces * _PIECE_BYTES + tile.pixels * tile.outputs * problem.y.dtype.itemsize,
        waits=3 if copies_x else 3 + chunks * ceil_div(cells * pieces, 4 * tile.threads),
        resident_threads=tile.resident * tile.threads,
    )
    microseconds += estimate(
        gpu, packing, instructions=MOST_THREADS * 100, traffic=MOST_THREADS * 32, waits=1, resident_threads=2048
    )
    return Program((packing, product), microseconds, all_steps * step_bytes, packs=True, tables=tables)


def _chunk(taps: int, all_pieces: int, tile: Tile) -> tuple[int, int]:
    """The pieces of a chunk, and the slices of a step: enough work between barriers, in room enough for two blocks."""
    most = 8 if taps == 1 and tile.pixels <= 128 else 4 if taps <= 4 else 2
    pieces = min(most, 1 << (all_pieces - 1).bit_length())
    while pieces > 2 and all_pieces % pieces:
        pieces //= 2
    total, unit = taps * pieces, 2 if tile.tensor_cores else 1
    even_steps = [round_up(ceil_div(total, ceil_div(total, limit)), unit) for limit in range(18, 9, -2)]
    return pieces, min(even_steps, key=lambda slices: round_up(total, slices) + ceil_div(total, slices) / 2)
