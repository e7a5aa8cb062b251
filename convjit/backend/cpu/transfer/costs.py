"""What stage and finish cost, in cycles."""

from collections.abc import Sequence
from math import prod

from convjit.backend.cpu import tuning
from convjit.backend.cpu.runtime.machine import LINE, VECTOR_BYTES
from convjit.backend.cpu.tiling.boxes import Cut
from convjit.backend.cpu.tiling.jobs import is_distant
from convjit.backend.cpu.transfer.finish import scratch_side, writes_in_place
from convjit.backend.cpu.transfer.move import Side, find_pattern
from convjit.backend.cpu.transfer.stage import Staging
from convjit.counts import ceil_div
from convjit.problem import Problem, Reduction


def stage_cycles(problem: Problem, staging: Staging, cuts: Sequence[Cut], bands: int = 1) -> float:
    """For the whole pass, cut in this way."""
    (z, y, x), source, channels = cuts, problem.x, ceil_div(problem.x.shape[4], bands)
    planes = problem.batch * bands * z.subgrids * z.strips * z.mean_halo * prod(c.subgrids * c.strips for c in (y, x))
    rows, columns, axis = planes * y.mean_halo, round(x.mean_halo), problem.axes[2]
    if staging.reads_in_place(problem):
        return rows * (tuning.LISTED_ROW_CYCLES + columns * tuning.LISTED_CELL_CYCLES)
    z_share, y_share = (gaps.read / gaps.period for gaps in map(staging.gaps, (z, y)))
    planes, rows = planes * z_share * staging.gaps(y).read, rows * z_share * y_share
    side, count = staging.side(channels), channels if bands == 1 else None
    border = min(ceil_div(axis.lead + max(axis.end - axis.size, 0), x.spacing * x.strips), columns)
    inside = Side(source.dtype, (source.strides[3] * x.spacing, source.strides[4]))
    outside = Side(source.dtype, (0, source.dtype.itemsize) if axis.mode == "zeros" else (None, source.strides[4]))
    per_row = move_cycles(side, inside, count, columns - border, channels)
    per_row += 2 * move_cycles(side, outside, count, ceil_div(border, 2), channels)
    # Cells that lie apart bring in more memory than is copied.
    pitch = abs(source.strides[3] * x.spacing)
    is_interleaved = channels > 1 and abs(source.strides[4]) < pitch
    cell_bytes = min(pitch, channels * abs(source.strides[4]) + LINE) if is_interleaved else channels * min(pitch, LINE)
    per_row += columns * cell_bytes * tuning.STAGED_BYTE_CYCLES
    if is_distant(problem, tuning.DISTANT_BYTES // 2):  # no arithmetic hides the wait for memory
        per_row += columns * cell_bytes * tuning.AWAITED_BYTE_CYCLES
    copy_bytes = z.mean_halo * y.mean_halo * columns * channels * staging.dtype.itemsize * len(staging.segments)
    if copy_bytes > tuning.L2_ROOM:
        per_row += columns * channels * staging.dtype.itemsize * tuning.SPILLED_BYTE_CYCLES
    if not staging.planar and not staging.dense:  # pixels are padded to whole vectors
        per_row += columns * ceil_div(channels * staging.dtype.itemsize, VECTOR_BYTES) * tuning.COPIED_VECTOR_CYCLES
    if staging.lends_rows:  # only boxes at the border are copied
        per_row *= 1 - prod(max(1 - 2 * a.is_padded / c.strips, 0) for a, c in zip(problem.axes, cuts, strict=True))
        per_row += columns * channels * source.dtype.itemsize * tuning.LENT_BYTE_CYCLES
    return len(staging.segments) * (planes * (1 + 2 * bool(border)) * tuning.MOVE_CYCLES + rows * per_row)


def finish_cycles(problem: Problem, planar: bool, spare_outputs: int, x: Cut | None = None, bands: int = 1) -> float:
    """For the whole pass, whose rows are cut as `x` says."""
    y, x = problem.y, x or Cut.along(problem.axes[2])
    columns, channels = ceil_div(x.outputs, x.subgrids * x.strips), ceil_div(y.shape[4], bands)
    sums, rows = scratch_side(problem.sum_dtype, planar), problem.pixels / columns * bands
    whole_vectors = not planar or columns * problem.sum_dtype.itemsize >= VECTOR_BYTES
    dividing = problem.pixels * bands * _mean_cycles(problem, channels)
    if writes_in_place(problem, planar, spare_outputs) and whole_vectors:
        return dividing
    result = Side(y.dtype, (y.strides[3] * x.subgrids, y.strides[4]))
    per_row = move_cycles(result, sums, channels if bands == 1 else None, columns, channels)
    is_crowded = channels > tuning.MOST_WAYS and y.strides[4] % tuning.CROWDED_PITCH == 0
    per_byte = tuning.FINISHED_BYTE_CYCLES + is_crowded * tuning.CROWDED_RESULT_CYCLES
    return dividing + rows * (per_row + columns * channels * y.dtype.itemsize * per_byte)


def _mean_cycles(problem: Problem, channels: int) -> float:
    """To divide a pixel's sums. The load of less than a vector waits for the last pixel's store, which it overlaps."""
    if problem.reduction is not Reduction.AVERAGE:
        return 0
    vectors = channels * problem.sum_dtype.itemsize / VECTOR_BYTES
    return tuning.NARROW_MEAN_CYCLES if vectors < 1 else tuning.MEAN_PIXEL_CYCLES + vectors * tuning.MEAN_VECTOR_CYCLES


def move_cycles(target: Side, source: Side, last_count: int | None, columns: int, channels: int) -> float:
    """For one row of pixels."""
    if not columns:
        return 0
    name, lane_axis, ways, spread = pattern = find_pattern(target, source, last_count)
    width = pattern.width(target.dtype, source.dtype)
    lanes, lines = (channels, columns) if lane_axis else (columns, channels)
    if lane_axis and target.ways(0) == source.ways(0) == channels:
        lanes, lines = lanes * lines, 1
    vectors = lines * ceil_div(lanes, width)
    if name == "scalar" or (name != "across" and lanes < width and not pattern.masks_short_rows(source.dtype)):
        return lines * (tuning.MOVED_LINE_CYCLES + lanes * tuning.MOVED_CELL_CYCLES)
    spreading = vectors * (spread - 1) * tuning.SPREAD_CYCLES
    if name == "across":
        squares, whole = ceil_div(lanes, width) * ceil_div(lines, width), (lanes // width) * (lines // width)
        transposing = whole * tuning.TRANSPOSE_CYCLES + (squares - whole) * tuning.PART_TRANSPOSE_CYCLES
        return width * (transposing + squares * (ways - 1) * tuning.SPACED_READ_CYCLES) + spreading
    per_vector = tuning.MOVED_VECTOR_CYCLES + (ways > 1) * ways * tuning.SHUFFLE_CYCLES
    return lines * tuning.MOVED_LINE_CYCLES + vectors * per_vector + spreading
