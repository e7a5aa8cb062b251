"""The general kernel's launch: one thread an output, in the order of y's memory."""

from math import prod

from convjit.arrays.driver import Gpu
from convjit.backend.gpu import arguments
from convjit.backend.gpu.arguments import MOST_THREADS, divisors
from convjit.backend.gpu.program import Launch, Program, estimate
from convjit.counts import ceil_div
from convjit.problem import Direction, Missing, Problem, Selection

_MOST_BLOCKS = 2**20  # threads then take several outputs each


def design(problem: Problem, gpu: Gpu) -> Program | str:
    transposed = problem.direction is Direction.INPUT_GRADIENT
    if not transposed and (reason := arguments.declines_forward(problem, omits=True)):
        return reason
    problem = arguments.oriented(problem)
    taps = prod(axis.overlap for axis in problem.axes) if transposed else problem.taps
    _, depths, rows, columns, channels = problem.y.shape
    inner = channels if arguments.along_channels(problem.y) else 1
    items, terms = problem.pixels * channels, taps * problem.group_inputs
    tiling = {
        "items": items,
        **divisors(inner_channels=inner, columns=columns, rows=rows, depths=depths),
        **divisors(outer_channels=channels // inner, outputs=problem.group_outputs),
    }
    threads = MOST_THREADS // 2
    nan, mask, marks_empty = problem.missing or Missing(nan=False)
    constants = {
        **arguments.constants(problem, terms),
        **{"OMITS_NAN": nan, "HAS_MASK": mask is not None, "MARKS_EMPTY": marks_empty},
        "TRANSPOSED": transposed,
        "HAS_KEYS": isinstance(problem, Selection),
        "SELECTS": problem.reduction.selects,
    }
    launch = Launch("general", constants, tiling, ceil_div(items, threads), threads)
    microseconds = estimate(
        gpu,
        launch,
        instructions=threads * (120 + 25 * taps + 10 * terms),
        traffic=threads * (problem.y.dtype.itemsize + problem.x.dtype.itemsize * taps**0.5),
        waits=1 + taps * ceil_div(problem.group_inputs, 4) / 5,
        resident_threads=1536,
    )
    return Program((launch._replace(blocks=min(launch.blocks, _MOST_BLOCKS)),), microseconds)
