"""How the direct, Winograd and inner kernels share a pass among threads: by its pixels, or by its weights."""

from collections.abc import Sequence
from math import inf, prod

from convjit.backend.cpu import tuning
from convjit.backend.cpu.microkernels.dots import Dot
from convjit.backend.cpu.microkernels.product import ProductTile
from convjit.backend.cpu.runtime.machine import lanes
from convjit.backend.cpu.runtime.records import WORD
from convjit.backend.cpu.runtime.threads import useful_threads
from convjit.backend.cpu.tiling.blocks import Block
from convjit.backend.cpu.tiling.boxes import Cut
from convjit.backend.cpu.tiling.jobs import Tiling, bands_of_planes, fit_box, limit_by_halos, plan_jobs
from convjit.backend.cpu.transfer.stage import Staging
from convjit.backend.cpu.tuning import L2_ROOM
from convjit.counts import ceil_div, covered
from convjit.problem import Problem


def choose_tile(problem: Problem, dot: Dot, packing_pixels: int, parts_overlaps: bool) -> ProductTile:
    """Where packing is much of the work, the blocks should fall into two even bands, so that threads share it out.

    It takes as long as `packing_pixels` do. A core that `parts_overlaps` can end a band before a block that steps back.
    """
    outputs, pixels = problem.group_outputs, problem.pixels
    fastest = ProductTile.for_outputs(dot, outputs)
    is_light = problem.taps * problem.group_inputs * outputs < tuning.LEAST_HALVED_WEIGHTS
    if is_light or problem.reuses_weights or problem.groups > 1 or pixels > tuning.LITTLE_PACKING * packing_pixels:
        return fastest

    def time_on_two_threads(tile: ProductTile) -> float:
        blocks = ceil_div(outputs, tile.width)
        is_halved = blocks > 3 or parts_overlaps or outputs % tile.width == 0
        halved = (packing_pixels + pixels) * ceil_div(blocks, 2) / blocks if is_halved else inf
        return tile.cycles(outputs) * min(halved, packing_pixels + pixels / 2)

    others = (ProductTile.for_outputs(dot, vectors * lanes(dot.accumulator)) for vectors in tuning.PRODUCT_VECTORS)
    return min([fastest, *others], key=time_on_two_threads)


def tile_pixels(
    problem: Problem,
    staging: Staging,
    blocks: Sequence[Block],
    cuts: Sequence[Cut],
    pixels: float,
    least_pixels: int,
    cycles: float,
) -> Tiling:
    """Jobs of about `pixels` outputs, or fewer if their inputs and sums would crowd the cache."""
    size = staging.dtype.itemsize
    bands = 1 if problem.groups == 1 else min(ceil_div(problem.x.shape[4] * size, tuning.BAND_BYTES), len(blocks))
    cell_bytes = problem.x.shape[4] * size // bands + WORD
    pixel_bytes = cell_bytes * prod(cut.cell_stride for cut in cuts) + blocks[0].outputs * problem.sum_dtype.itemsize
    pixels = min(
        pixels, max(L2_ROOM // pixel_bytes, least_pixels * (tuning.PANEL_PIXEL_GAIN if cuts[2].unit == 1 else 1))
    )
    if staging.reads_in_place(problem):  # small boxes cost nothing, and share out evenly
        cells = L2_ROOM / WORD
        fitted = fit_box(cuts, pixels / tuning.BOXES_PER_JOB, cells / tuning.MOST_HALO_ROOMS, widest=pixels, flat=True)
    else:  # halos are copied, so boxes are larger and squarer
        cells, tall = tuning.MOST_HALO_ROOMS * L2_ROOM / cell_bytes, cuts[1].window > 1
        pixels = max(pixels, tuning.COPIED_BOX_PIXELS) if tall else pixels
        flat = cuts[0].cell_stride >= cuts[0].window  # planes then share nothing, and longer streams come faster
        fitted = fit_box(cuts, pixels, cells, widest=tuning.COPIED_BOX_WIDTH if tall else pixels, flat=flat)
    pixels = limit_by_halos(fitted, pixels, cells)
    if _shares_out_weights(problem, len(blocks), threads := useful_threads(cycles)):
        bands = max(bands, threads)
    bands = max(bands, bands_of_planes(problem, cycles))
    return plan_jobs(problem.batch, fitted, blocks, cycles, pixels, least_pixels, bands)


def _shares_out_weights(problem: Problem, blocks: int, threads: int) -> bool:
    """Where weights outweigh pixels, each thread packs and keeps its own, unless the shares would be too uneven."""
    packing, pixels = 0 if problem.reuses_weights else tuning.PACKING_PIXELS, problem.pixels
    is_even_enough = covered(blocks, threads) * (packing + pixels) <= packing * threads + pixels
    return problem.taps * problem.y.shape[4] > pixels * problem.groups and is_even_enough and blocks >= threads
