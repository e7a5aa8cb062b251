"""Finish: the only part of a pass that knows bias, residual, activation and the result's type and layout."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from convjit.backend.cpu.runtime.jit import helper, routine
from convjit.backend.cpu.runtime.machine import lanes, pixel_pitch, skewed
from convjit.backend.cpu.runtime.memory import Tables, put, quotient
from convjit.backend.cpu.runtime.records import NO_ROUTINE, WORD
from convjit.backend.cpu.runtime.schedule import Context, Place, locate, place
from convjit.backend.cpu.simd import Value, convert, load, loop, splat, stack_memory, store, unrolled, when, word
from convjit.backend.cpu.simd.activations import activate
from convjit.backend.cpu.tiling.boxes import Box, Strides, Strip
from convjit.backend.cpu.tiling.jobs import Tiling
from convjit.backend.cpu.transfer.move import Mover, Side, mover
from convjit.backend.cpu.tuning import MOST_WAYS
from convjit.geometry import Axis
from convjit.problem import Problem, Reduction, View
from convjit.problem.activations import activation_name, slopes_of
from convjit.problem.dtypes import INT64


class FinishPlane(Protocol):
    """Takes one plane of a box from its sums and its residual to `target`, which may be either of them."""

    def __call__(
        self, sums: int, sum_strides: Strides, addends: int, addend_strides: Strides,
        target: int, target_strides: Strides, rows: int, columns: int, channels: int,
        bias: int, slopes: int, depth: int, row_counts: int, column_counts: int,
    ) -> None: ...  # fmt: skip


class Counted(NamedTuple):
    """What it takes to count the cells of an average along one axis."""

    low: int
    stop: int
    kernel: int
    dilation: int
    spacing: int  # positions from one output of a box to the next
    counts: int  # scratch


class Output(NamedTuple):
    """An array of the result's shape, with the strides between the outputs of a box."""

    start: Place
    strides: Strides
    box_strides: Strides
    move: Mover


class Finish(NamedTuple):
    result: Output
    residual: Output
    least_columns: int  # a core may write a box straight into the result if it is this wide
    sums: Strides  # of a box in scratch memory; `image` is from one box to the next
    addends: int  # scratch, for one plane of the residual
    epilogue: FinishPlane | None
    slopes: int
    item_size: int
    averages: bool
    z: Counted
    y: Counted
    x: Counted


class FinishBox(Protocol):
    def __call__(self, finish: Finish, context: Context, box: Box, first_channel: int, channels: int) -> None: ...


_NEVER = 2**62


def scratch_side(dtype: np.dtype, planar: bool) -> Side:
    return Side(dtype, (dtype.itemsize, None) if planar else (None, dtype.itemsize))


def writes_in_place(problem: Problem, planar: bool, spare_outputs: int) -> bool:
    """Never with a residual, which may be the result itself."""
    y = problem.y
    whole = y.strides[3 if planar else 4] == y.dtype.itemsize and spare_outputs == 0
    return whole and y.dtype == problem.sum_dtype and problem.residual is None


def plan_finish(problem: Problem, planar: bool, spare_outputs: int, tiling: Tiling, tables: Tables) -> Finish:
    """`spare_outputs` is how many channels a core writes beyond the last of a block."""
    dtype, size, cuts = problem.sum_dtype, problem.sum_dtype.itemsize, tiling.cuts
    depth, rows, columns = (cut.extent for cut in cuts)
    channels = tiling.outputs_per_job + spare_outputs
    if planar:
        row = skewed(columns * size)
        plane = skewed(rows * row)
        sums = Strides(depth * channels * plane, channels * plane, row, size, plane)
    else:
        pixel = pixel_pitch(channels * size)
        sums = Strides(depth * rows * columns * pixel, rows * columns * pixel, columns * pixel, pixel, size)
    in_place = writes_in_place(problem, planar, spare_outputs)
    scratch = scratch_side(dtype, planar)
    fixed_channels = problem.y.shape[4] if len(tiling.bands) == 1 and problem.y.shape[4] <= MOST_WAYS else None

    def output(view: View, move: Callable[[Side], Mover]) -> Output:
        image, *spatial, channel = view.strides
        z, y, x = (pitch * cut.subgrids for pitch, cut in zip(spatial, cuts, strict=True))
        side = Side(view.dtype, (x, channel))
        return Output(place(view), Strides(*view.strides), Strides(image, z, y, x, channel), move(side))

    def is_direct(side: Side) -> bool:
        """Whether the epilogue can take its vectors from there, or put them there."""
        return any(stages) and side.dtype == dtype and side.strides[0 if planar else 1] == size

    averages = problem.reduction is Reduction.AVERAGE
    stages = (averages, problem.bias is not None, problem.residual is not None, activation_name(problem.activation))
    result = output(
        problem.y,
        lambda side: (
            NO_ROUTINE if is_direct(side) or (in_place and not planar) else mover(side, scratch, fixed_channels)
        ),
    )
    residual = result._replace(move=NO_ROUTINE)
    if problem.residual:
        via = problem.operand_dtype
        residual = output(
            problem.residual,
            lambda side: NO_ROUTINE if is_direct(side) and via == dtype else mover(scratch, side, via=via),
        )

    def counted(axis: Axis, subgrids: int, extent: int) -> Counted:
        counts = tables.scratch(extent * WORD if averages else 0)
        return Counted(*axis.counted, axis.kernel, axis.dilation, axis.stride * subgrids, counts)

    z, y, x = (counted(axis, cut.subgrids, cut.extent) for axis, cut in zip(problem.axes, cuts, strict=True))
    return Finish(
        result=result,
        residual=residual,
        least_columns=_NEVER if not in_place else lanes(dtype) if planar else 0,
        sums=sums,
        addends=tables.scratch(sums.z if residual.move else 0),
        epilogue=_epilogue_routine(dtype, planar, *stages) if any(stages) else None,
        slopes=tables.keep(slopes_of(problem.activation, problem.y.shape[4], dtype)),
        item_size=size,
        averages=averages,
        z=z,
        y=y,
        x=x,
    )


@helper
def first_output_of(output: Output, context: Context, box: Box, channel: int) -> int:
    strides = output.strides
    offset = box.z.first * strides.z + box.y.first * strides.y + box.x.first * strides.x
    return locate(context, output.start) + box.image * strides.image + offset + channel * strides.channel


@helper
def _count_cells(axis: Counted, strip: Strip, scratch: int) -> int:
    """List how many cells each output's average is over, and return where."""
    counts = scratch + axis.counts
    for output in range(strip.length):
        first, count = strip.position + output * axis.spacing, axis.kernel
        if first < axis.low or first + (count - 1) * axis.dilation >= axis.stop:
            reached = min(quotient(max(axis.stop - first, 0) + axis.dilation - 1, axis.dilation), count)
            count = max(reached - quotient(max(axis.low - first, 0) + axis.dilation - 1, axis.dilation), 0)
        put(counts, output, count)
    return counts


@routine
def finish_routine(averages: bool) -> FinishBox:
    def finish_box(finish: Finish, context: Context, box: Box, first_channel: int, channels: int) -> None:
        scratch = context.scratch
        sums, rows, columns = box.strides, box.y.length, box.x.length
        bias, slopes = (
            context.shared + first_channel * finish.item_size,
            finish.slopes + first_channel * finish.item_size,
        )
        depths = row_counts = column_counts = 0
        if averages:
            depths = _count_cells(finish.z, box.z, scratch)
            row_counts, column_counts = _count_cells(finish.y, box.y, scratch), _count_cells(finish.x, box.x, scratch)
        result, residual = finish.result.box_strides, finish.residual.box_strides
        for z in range(box.z.length):
            plane = box.target + z * sums.z
            target = first_output_of(finish.result, context, box, first_channel) + z * result.z
            addends = first_output_of(finish.residual, context, box, first_channel) + z * residual.z
            addend_strides = residual
            if finish.residual.move:
                finish.residual.move(
                    scratch + finish.addends, sums.y, sums.x, sums.channel,
                    addends, residual.y, residual.x, residual.channel, rows, columns, channels,
                )  # fmt: skip
                addends, addend_strides = scratch + finish.addends, sums
            moves = not box.in_place if finish.result.move else False
            if finish.epilogue:
                finish.epilogue(
                    plane, sums, addends, addend_strides, plane if moves else target, sums if moves else result,
                    rows, columns, channels, bias, slopes, depths + z * WORD, row_counts, column_counts,
                )  # fmt: skip
            if finish.result.move and not box.in_place:
                finish.result.move(
                    target, result.y, result.x, result.channel,
                    plane, sums.y, sums.x, sums.channel, rows, columns, channels,
                )  # fmt: skip

    return finish_box


@routine
def _epilogue_routine(
    dtype: np.dtype, planar: bool, averages: bool, has_bias: bool, has_residual: bool, activation: str | None
) -> FinishPlane:
    width, size = lanes(dtype), dtype.itemsize

    @unrolled
    def finish_line(
        line: Value,
        addends: Value,
        target: Value,
        length: Value,
        bias: Value,
        slopes: Value,
        cells: Value,
        counts: Value,
    ) -> None:
        """One row of a channel, or the channels of one pixel. An average is over `cells` times an entry of `counts`."""

        def finish_vector(lane: Value, count: Value | None) -> None:
            def operand(address: Value, kind: np.dtype, per_lane: bool) -> Value:
                if per_lane:
                    return convert(load(address + lane * kind.itemsize, kind, width, count), dtype)
                return splat(convert(load(address, kind), dtype), width)

            value = operand(line, dtype, True)
            if averages:
                value /= operand(counts, INT64, planar) * splat(convert(cells, dtype), width)
            if has_bias:
                value += operand(bias, dtype, not planar)
            if has_residual:
                value += operand(addends, dtype, True)
            store(target + lane * size, activate(activation, value, lambda: operand(slopes, dtype, not planar)), count)

        whole = length // width * width
        for lane in loop(0, whole, width):
            finish_vector(lane, None)
        with when(whole < length):
            finish_vector(whole, length - whole)

    @unrolled
    def cells_in_row(depth: Value, row_count: Value) -> Value:
        return word(depth) * word(row_count) if averages else depth

    @unrolled
    def for_many_pixels(vector: Value, channels: Value) -> Value:
        """A number for each of a few channels, repeated for as many pixels as a vector has lanes."""
        repeated, once = stack_memory((width + 1) * width * size), load(vector, dtype, width, channels)
        for pixel in loop(0, channels.like(width)):
            store(repeated + pixel * channels * size, once)
        return repeated

    joins_pixels, has_slopes = not planar and not averages, activation == "leaky_relu"

    def epilogue(
        sums: int, sum_strides: Strides, addends: int, addend_strides: Strides, target: int, target_strides: Strides,
        rows: int, columns: int, channels: int, bias: int, slopes: int, depth: int, row_counts: int, column_counts: int,
    ) -> None:  # fmt: skip
        if planar:
            lines, length, pitches = (
                channels,
                columns,
                (sum_strides.channel, addend_strides.channel, target_strides.channel),
            )
        else:
            lines, length, pitches = columns, channels, (sum_strides.x, addend_strides.x, target_strides.x)
        row_length, pixel = lines * length, channels * size
        is_dense = pitches[0] == pixel and pitches[2] == pixel and (pitches[1] == pixel or not has_residual)
        # Narrow pixels that lie side by side are finished together: a load would wait for the store that it overlaps.
        if joins_pixels and channels < width <= columns and is_dense:
            bias = for_many_pixels(bias, channels) if has_bias else bias
            slopes = for_many_pixels(slopes, channels) if has_slopes else slopes
            lines, length = quotient(columns + width - 1, width), channels * width
            pitches = length * size, length * size, length * size
        for y in range(rows):
            starts = sums + y * sum_strides.y, addends + y * addend_strides.y, target + y * target_strides.y
            cells = cells_in_row(depth, row_counts + y * WORD)
            for line in range(lines):
                channel, counts = (line * size, column_counts) if planar else (0, column_counts + line * WORD)
                finish_line(
                    starts[0] + line * pitches[0], starts[1] + line * pitches[1], starts[2] + line * pitches[2],
                    min(length, row_length - line * length), bias + channel, slopes + channel, cells, counts,
                )  # fmt: skip

    return epilogue
