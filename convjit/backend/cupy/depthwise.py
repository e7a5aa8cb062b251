"""The depthwise kernel's launch: a thread's registers follow from the layer alone, and its strip from the size."""

from itertools import product
from math import prod

from convjit.arrays.driver import Gpu
from convjit.backend.gpu import arguments
from convjit.backend.gpu.arguments import along_channels, divisors
from convjit.backend.gpu.program import Launch, Program, estimate
from convjit.counts import ceil_div, round_up
from convjit.problem import Problem

_THREADS = 128
_MOST_REGISTERS = 128  # for weights, sums and cells; addresses take the rest


def design(problem: Problem, gpu: Gpu) -> Program | str:
    if reason := arguments.declines_forward(problem):
        return reason
    deep, down, across = problem.axes
    if problem.group_inputs * problem.group_outputs > 1 or not along_channels(problem.x):
        return "it is for one input and one output to a group, with the channels innermost"
    if problem.factors or problem.skip_zeros or deep.kernel > 1 or (down.dilation > 1 and down.kernel > 1):
        return "it takes no separable filter, zero taps to skip, filter depth or dilated rows"
    words = problem.sum_dtype.itemsize // 4
    new_rows, open_rows = min(down.stride, down.kernel), ceil_div(down.kernel, down.stride)

    def cells(run: int) -> int:
        return new_rows * ((run - 1) * across.stride + across.span)

    def registers(width: int, run: int) -> int:
        weights, residuals = problem.taps * (problem.w is not None), run * (problem.residual is not None)
        return width * words * (weights + open_rows * run + cells(run) + residuals)

    def instructions(width: int, run: int) -> float:
        """For one row of one thread."""
        return (
            30
            + cells(run) * (4 + width * (problem.x.dtype != problem.sum_dtype))
            + run * (16 + width * words * problem.taps)
        )

    shapes = [shape for shape in product((4 // words, 2, 1), (8, 4, 2, 1)) if registers(*shape) <= _MOST_REGISTERS]
    shapes = [(width, run) for width, run in shapes if width * run <= 16 and cells(run) <= 32]
    if not shapes:
        return "its weights and window do not fit in registers"
    width, run = min(shapes, key=lambda shape: instructions(*shape) / shape[1] * ceil_div(problem.groups, shape[0]))
    resident = min(512 // round_up(registers(width, run) + 40, 8), 8)
    constants = {
        **arguments.constants(problem),
        **{"THREADS": _THREADS, "RESIDENT": resident, "WIDTH": width, "RUN": run},
        **{"FILTER_ROWS": down.kernel, "FILTER_COLUMNS": across.kernel, "ROW_STRIDE": down.stride},
        **{"COLUMN_STRIDE": across.stride, "COLUMN_DILATION": across.dilation},
    }

    def program(strip_rows: int) -> Program:
        digits = {"packs": ceil_div(problem.groups, width), "runs": ceil_div(across.outputs, run)}
        digits |= {"strips": ceil_div(down.outputs, strip_rows), "depths": deep.outputs}
        items = problem.batch * prod(digits.values())
        tiling = {"items": items, "strip_rows": strip_rows, **divisors(**digits)}
        launch = Launch("depthwise", constants, tiling, ceil_div(items, _THREADS), _THREADS)
        rows = strip_rows + open_rows - 1
        # A warp that finds fewer than 128 adjacent bytes wastes the rest.
        share = max(width, 128 / problem.x.dtype.itemsize / problem.groups * width / 2)
        microseconds = estimate(
            gpu,
            launch,
            instructions=_THREADS * (80 + 8 * problem.taps + rows * instructions(width, run)),
            traffic=_THREADS * share * run * problem.x.dtype.itemsize * (rows * new_rows * across.stride + strip_rows),
            waits=1 + rows,
            resident_threads=resident * _THREADS,
        )
        return Program((launch,), microseconds)

    heights = {ceil_div(down.outputs, ceil_div(down.outputs, limit)) for limit in (1, 2, 4, 8, 12, 16, 24, 32, 64)}
    return min(map(program, heights), key=lambda candidate: candidate.microseconds)
