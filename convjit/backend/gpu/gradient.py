"""The launches of a weight gradient: a fixed number of shares of the pixels, and then the sum of their partial sums."""

from math import prod

from convjit.arrays.driver import Gpu
from convjit.backend.gpu import arguments
from convjit.backend.gpu.arguments import MOST_THREADS, along_channels, divisors
from convjit.backend.gpu.program import Launch, Program, estimate
from convjit.counts import ceil_div, round_up
from convjit.problem import Direction, Problem
from convjit.problem.dtypes import FLOAT64, is_float

_ONLY_GRADIENTS = "it computes only weight gradients"


def design_narrow(problem: Problem, gpu: Gpu) -> Program | str:
    if problem.direction is not Direction.WEIGHT_GRADIENT:
        return _ONLY_GRADIENTS
    deep, down, across = problem.axes
    words = problem.sum_dtype.itemsize // 4
    run, taps = 8 // words, ceil_div(across.kernel, ceil_div(across.kernel, 8))
    if (window := (run - 1) * across.stride + (taps - 1) * across.dilation + 1) > 32 // words:
        run = taps = window = 1
    outputs = min(problem.group_outputs, 4 // words)
    digits = {
        "output_tiles": ceil_div(problem.group_outputs, outputs),
        "inputs": problem.group_inputs,
        "groups": problem.groups,
        "segments": ceil_div(across.kernel, taps),
        "filter_rows": down.kernel,
        "filter_depths": deep.kernel,
    }
    runs = ceil_div(across.outputs, run)
    all_runs, owners = problem.batch * deep.outputs * down.outputs * runs, prod(digits.values())
    shares = max(min(1024 * gpu.multiprocessors // owners, all_runs // 4), 1)
    visits = ceil_div(all_runs, shares)
    tiling = {
        "items": shares * owners,
        **divisors(near_shares=1 if along_channels(problem.x) or along_channels(problem.y) else shares, **digits),
        **divisors(runs=runs, rows=down.outputs, depths=deep.outputs),
        **{"shares": shares, "all_runs": all_runs, "weights": _weights(problem)},
    }
    constants = {
        **arguments.constants(problem, terms=2**62),  # whatever the size
        **{"RUN": run, "TAPS": taps, "OUTPUTS": outputs},
        **{"COLUMN_STRIDE": across.stride * (run > 1), "COLUMN_DILATION": across.dilation * (taps > 1)},
    }
    threads = MOST_THREADS // 2
    launch = Launch("narrow_gradient", constants, tiling, ceil_div(shares * owners, threads), threads)
    microseconds = estimate(
        gpu,
        launch,
        instructions=threads * (200 + visits * (80 + 4 * window + run * outputs * (4 + taps * words))),
        traffic=threads * visits * run * problem.x.dtype.itemsize,
        waits=visits,
        resident_threads=1024,
    )
    return _with_sum(problem, launch, shares, microseconds)


def design_dense(problem: Problem, gpu: Gpu) -> Program | str:
    if problem.direction is not Direction.WEIGHT_GRADIENT:
        return _ONLY_GRADIENTS
    (deep, down, across), cell = problem.axes, problem.sum_dtype.itemsize
    threads, resident, k_tile, tile_slices = 128, 3 if cell == 4 else 2, 16, 32
    tile_outputs = (
        64 if cell == 4 and round_up(problem.group_outputs, 64) <= round_up(problem.group_outputs, 32) else 32
    )
    quads = ceil_div(problem.group_inputs, 4)
    slices = problem.taps * quads
    tiles = {
        "output_tiles": ceil_div(problem.group_outputs, tile_outputs),
        "slice_tiles": ceil_div(slices, tile_slices),
        "groups": problem.groups,
    }
    # Whole waves of blocks, as nearly as up to four of them allow.
    wave, all_tiles = resident * gpu.multiprocessors, prod(tiles.values())
    counts = [max(waves * wave // all_tiles, 1) for waves in (1, 2, 3, 4)]
    shares = min(counts, key=lambda count: ceil_div(count * all_tiles, wave) / count * (1 + 0.02 * counts.index(count)))
    share = round_up(max(ceil_div(problem.pixels, shares), 4 * k_tile), k_tile)
    shares = max(ceil_div(problem.pixels, share), 1)
    tiling = {
        **divisors(**tiles, quads=quads, filter_columns=across.kernel, filter_rows=down.kernel),
        **divisors(columns=across.outputs, rows=down.outputs, depths=deep.outputs),
        **{"slices": slices, "pixels": problem.pixels, "share": share, "weights": _weights(problem)},
    }
    shared = 2 * k_tile * (tile_slices + tile_outputs // 4 + 2) * 4 * cell + tile_slices * 32
    if shared > gpu.shared_bytes:
        return "its tile does not fit in shared memory"
    constants = {
        **arguments.constants(problem, terms=2**62),
        **{"THREADS": threads, "RESIDENT": resident, "K_TILE": k_tile, "SHARED_BYTES": shared},
        **{"SLICES": tile_slices, "TILE_OUTPUTS": tile_outputs, "OUTPUTS": tile_outputs // 8},
        "X_ALONG_CHANNELS": along_channels(problem.x),
    }
    launch = Launch("dense_gradient", constants, tiling, shares * all_tiles, threads, shared)
    microseconds = estimate(
        gpu,
        launch,
        instructions=share * (1.1 * tile_slices * tile_outputs * cell + threads * 300 / k_tile) + threads * 600,
        traffic=share * (4 * tile_slices + tile_outputs) * problem.x.dtype.itemsize,
        waits=2,
        resident_threads=resident * threads,
    )
    return _with_sum(problem, launch, shares, microseconds)


def _with_sum(problem: Problem, partials: Launch, shares: int, microseconds: float) -> Program:
    (_, down, across), weights = problem.axes, _weights(problem)
    team = min(1 << (ceil_div(shares, 8) - 1).bit_length(), MOST_THREADS if weights < 1024 else MOST_THREADS // 32)
    lanes = MOST_THREADS // team
    tiling = {
        **divisors(lanes=lanes, outputs=problem.group_outputs, inputs=problem.group_inputs, groups=problem.groups),
        **divisors(filter_columns=across.kernel, filter_rows=down.kernel),
        **{"team": team, "shares": shares, "weights": weights},
    }
    total = FLOAT64 if is_float(problem.sum_dtype) else problem.sum_dtype
    constants = {**arguments.weight_constants(problem), "Total": total}
    adding = Launch("add_partials", constants, tiling, ceil_div(weights, lanes), MOST_THREADS, MOST_THREADS * 8)
    return Program((partials, adding), microseconds, shares * weights * problem.sum_dtype.itemsize)


def _weights(problem: Problem) -> int:
    return problem.taps * problem.x.shape[4] * problem.group_outputs
