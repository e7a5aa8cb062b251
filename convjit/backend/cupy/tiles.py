"""What the dense and wgmma kernels share: a layer as tiles of a matrix product, and the packing of its weights."""

from collections.abc import Callable, Mapping
from math import gcd, prod
from typing import Any, NamedTuple

import numpy as np

from convjit.arrays.driver import Gpu
from convjit.backend.cupy import halo
from convjit.backend.gpu import arguments
from convjit.backend.gpu.arguments import MOST_THREADS, Constants, along_channels, divisors
from convjit.backend.gpu.program import Launch, Program, estimate
from convjit.counts import ceil_div, round_up
from convjit.problem import Problem

PIECE_BYTES = 16
HEADER_BYTES = 128  # of shared memory, for a piece of zeros or for barriers


class Tile(NamedTuple):
    """What an engine does best for a layer, whatever its size. The words are those of kernels/packed.cuh."""

    pixels: int
    outputs: int
    pieces: int  # of a chunk
    slices: int  # of a k-tile
    threads: int
    resident: int  # blocks whose registers fit a multiprocessor
    stored: np.dtype  # the operands' type in shared memory
    product_cost: float  # of one multiply-add, in instructions of one thread
    tensor_cores: bool = False
    split: bool = False
    constants: Constants = {}  # the engine's own  # noqa: RUF012
    cells_in_flight: int = 16  # how many a thread loads at once, where they pass through its registers


class Engine(NamedTuple):
    choose_tile: Callable[[Problem, Gpu], Tile | str]
    lay_out: Callable[["Tiling"], Program | str]

    def design(self, problem: Problem, gpu: Gpu) -> Program | str:
        if reason := arguments.declines_forward(problem):
            return reason
        if problem.w is None or problem.skip_zeros or problem.group_inputs * problem.group_outputs == 1:
            return "it is for layers with several channels to a group"
        tile = self.choose_tile(problem, gpu)
        return tile if isinstance(tile, str) else self.lay_out(Tiling(problem, tile, gpu))


class Tiling:
    """A problem under a tile. Where a method takes `cells`, the size of a halo, it takes an array of them too."""

    def __init__(self, problem: Problem, tile: Tile, gpu: Gpu) -> None:
        self.problem, self.tile, self.gpu = problem, tile, gpu
        self.piece = PIECE_BYTES // tile.stored.itemsize
        self.chunks = ceil_div(problem.group_inputs, tile.pieces * self.piece)
        self.k_tiles = ceil_div(problem.taps * tile.pieces, tile.slices)
        self.k_tile_bytes = (1 + tile.split) * tile.slices * tile.outputs * PIECE_BYTES
        self.output_tiles = ceil_div(problem.group_outputs, tile.outputs)
        self.loads_in_flight = tile.cells_in_flight // max(self.piece, 4)
        x = problem.x
        self.copies_x = x.dtype == tile.stored and along_channels(x) and x.strides[4] == x.dtype.itemsize
        pitches = [pitch for pitch, extent in zip(x.strides[:4], x.shape, strict=False) if extent > 1]
        self.copies_x &= gcd(problem.group_inputs * x.dtype.itemsize, *pitches) % PIECE_BYTES == 0

    def piece_pitch(self, cells: Any) -> Any:
        """Eight threads copy at a time, and then write to eight different banks."""
        return round_up(cells * PIECE_BYTES, 128) + 128 // self.tile.pieces % 128

    def halo_bytes(self, cells: Any) -> Any:
        return (1 + self.tile.split) * self.tile.pieces * self.piece_pitch(cells)

    def staging(self, cells: Any) -> Any:
        """The instructions that stage one chunk."""
        converting = 30 if self.tile.split else 12 * (self.tile.tensor_cores and self.piece == 4)
        return cells * self.tile.pieces * ((20 if self.copies_x else 30 + 6 * self.piece) + converting)

    def products(self) -> float:
        """The cost of one chunk's, in instructions."""
        tile = self.tile
        return tile.pixels * tile.outputs * self.k_tiles * tile.slices * self.piece * tile.product_cost

    def traffic(self, cells: Any) -> Any:
        """The bytes that one tile reads and writes."""
        tile = self.tile
        return (
            self.chunks * cells * tile.pieces * PIECE_BYTES + tile.pixels * tile.outputs * self.problem.y.dtype.itemsize
        )

    def tiles(self, box: halo.Box) -> Any:
        return halo.box_count(box, self.problem) * self.problem.groups * self.output_tiles

    def launch(self, kernel: str, box: halo.Box, stages: Mapping[str, int], blocks: int, shared_bytes: int) -> Launch:
        """Shared memory holds a header, the stages of halos and of weights, and the offsets of a halo's cells."""
        problem, tile, cells = self.problem, self.tile, int(halo.cell_count(box, self.problem))
        deep, down, across = problem.axes
        constants: Constants = {
            **arguments.constants(problem, 2**62 if tile.tensor_cores else problem.taps * problem.group_inputs),
            **self._packed(),
            **{"TILE_PIXELS": tile.pixels, "THREADS": tile.threads, "RESIDENT": tile.resident},
            **{"COPIES_X": self.copies_x, "X_ALONG_CHANNELS": along_channels(problem.x)},
            "LOADS_IN_FLIGHT": self.loads_in_flight,
            **tile.constants,
        }
        weights_start = round_up(HEADER_BYTES + stages["halo_stages"] * self.halo_bytes(cells), 128)
        tiling = {
            **divisors(output_tiles=self.output_tiles, groups=problem.groups),
            **divisors(column_tiles=ceil_div(across.outputs, box.w), row_tiles=ceil_div(down.outputs, box.h)),
            **divisors(depth_tiles=ceil_div(deep.outputs, box.d)),
            **{"box": box._asdict(), **divisors(cells=cells)},
            **{"tiles": int(self.tiles(box)), "chunks": self.chunks, "k_tiles": self.k_tiles},
            **{"pixels_table": 4 * cells, "offsets_table": 4 * (cells + tile.pixels)},
            "slices_table": 4 * (cells + tile.pixels) + tile.pixels,
            **stages,
            **{"halo_start": HEADER_BYTES, "weights_start": weights_start},
            "cells_start": weights_start + stages["weight_stages"] * self.k_tile_bytes,
            "piece_pitch": self.piece_pitch(cells),
        }
        return Launch(kernel, constants, tiling, blocks, tile.threads, shared_bytes)

    def shared_bytes(self, cells: Any, halo_stages: Any, weight_stages: Any) -> Any:
        halos = round_up(HEADER_BYTES + halo_stages * self.halo_bytes(cells), 128)
        return halos + weight_stages * self.k_tile_bytes + 8 * cells

    def program(self, product: Launch, lay_out: Callable[[], halo.Halo], microseconds: float) -> Program:
        problem, tile = self.problem, self.tile
        slices = self.k_tiles * tile.slices

        def tables() -> np.ndarray:
            layout = lay_out()
            pieces = np.arange(tile.pieces) * self.piece_pitch(len(layout.cells))
            offsets = np.add.outer(layout.tap_cells * PIECE_BYTES, pieces).ravel()
            offsets = np.pad(offsets, (0, slices + 1 - len(offsets)), constant_values=-1)
            return np.r_[layout.cells.ravel(), layout.pixels.ravel(), layout.pixel_cells * PIECE_BYTES, offsets]

        items = prod((problem.groups, self.output_tiles, self.chunks, slices, tile.outputs))
        tiling = {
            **{"items": items, **divisors(slices=slices, chunks=self.chunks, output_tiles=self.output_tiles)},
            **divisors(filter_columns=problem.axes[2].kernel, filter_rows=problem.axes[1].kernel),
        }
        constants = {**arguments.weight_constants(problem), **self._packed()}
        packing = Launch("pack", constants, tiling, ceil_div(items, MOST_THREADS), MOST_THREADS)
        microseconds += estimate(
            self.gpu,
            packing,
            instructions=MOST_THREADS * 100,
            traffic=MOST_THREADS * 32,
            waits=1,
            resident_threads=2048,
        )
        scratch_bytes = items * (1 + tile.split) * PIECE_BYTES
        return Program((packing, product), microseconds, scratch_bytes, packs=True, tables=tables)

    def _packed(self) -> Constants:
        tile = self.tile
        return {
            **{"Stored": tile.stored, "TENSOR_CORES": tile.tensor_cores, "SPLIT": tile.split},
            **{"PIECES": tile.pieces, "SLICES": tile.slices, "TILE_OUTPUTS": tile.outputs},
        }


def tile_outputs(problem: Problem, widths: tuple[int, ...]) -> int:
    """The width that wastes least, counting 16 outputs' work for each time that the halo is staged."""
    return min(widths, key=lambda width: round_up(problem.group_outputs, width) * (1 + 16 / width))


def chunk_pieces(problem: Problem, stored: np.dtype, most: int) -> int:
    """A power of two up to `most`, which leaves few pieces of the last chunk empty."""
    all_pieces = ceil_div(problem.group_inputs * stored.itemsize, PIECE_BYTES)
    pieces = min(most, 1 << (all_pieces - 1).bit_length())
    while pieces > 2 and all_pieces % pieces:
        pieces //= 2
    return pieces
