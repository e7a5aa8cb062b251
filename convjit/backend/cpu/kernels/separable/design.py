"""Chooses a problem's folds and the size of its boxes. Neither depends on the threads, since the bits would too."""

from collections.abc import Iterator
from functools import lru_cache
from math import prod
from typing import NamedTuple

from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels.separable.down import Descent
from convjit.backend.cpu.kernels.separable.grid import Grid
from convjit.backend.cpu.kernels.separable.recipes import Recipe, Taps, choose_recipe, totals_recipes
from convjit.backend.cpu.kernels.separable.types import Types
from convjit.backend.cpu.runtime.machine import VECTOR_BYTES, lanes, skewed
from convjit.backend.cpu.runtime.records import WORD
from convjit.backend.cpu.tiling.boxes import Cut
from convjit.counts import ceil_div, round_up
from convjit.geometry import UNIT_AXIS, Axis, copies_input
from convjit.problem import Problem


class Design(NamedTuple):
    grid: Grid
    types: Types
    z: Descent
    y: Descent
    recipe: Recipe
    is_staged: bool  # the input's rows have gaps, so the first fold reads a copy
    pixels: int  # of a strip along x
    traffic: int  # the bytes that are read and written
    totals_first: bool = False  # a totals fold reads the input, and leaves no window along x
    is_square: bool = False  # a square fold does all the work
    only_descends: bool = False  # there is no window along x, and the fold along y does all the work
    skips_gaps: bool = False  # the first fold reads only the cells under windows along x, and puts those side by side

    @property
    def is_deep(self) -> bool:
        return self.grid.z.reduces

    @property
    def first(self) -> Descent:
        return self.z if self.is_deep else self.y

    @property
    def is_one_fold(self) -> bool:
        return self.is_square or self.only_descends

    @property
    def row_axis(self) -> Axis:
        """What is left to do along x after the first fold."""
        axis = self.grid.x.axis
        if self.totals_first:
            return UNIT_AXIS.over(axis.outputs)
        return axis._replace(stride=axis.span) if self.skips_gaps else axis

    @property
    def pixel_bytes(self) -> int:
        return self.grid.channels.axis.size * self.types.total.itemsize

    @property
    def indent(self) -> int:
        """Bytes before a row's first cell, so that the first fold's stores are aligned after the border too."""
        return -self.row_axis.lead * self.pixel_bytes % VECTOR_BYTES if self.strips == 1 else 0

    @property
    def pitch(self) -> int:
        return skewed(self.indent + self.row_axis.cells_under(self.pixels) * self.pixel_bytes)

    @property
    def group(self) -> int:
        """The rows that go through their folds along x together."""
        return min(max(tuning.ROW_GROUP_BYTES // self.pitch, 1), self.y.cut.extent)

    @property
    def rows_held(self) -> int:
        z, y = self.z.cut, self.y.cut
        return y.extent + self.is_deep * z.extent * y.halo + self.is_staged * self.first.cut.halo

    @property
    def strips(self) -> int:
        return ceil_div(self.grid.x.axis.outputs, self.pixels)

    @property
    def boxes(self) -> int:
        images = self.grid.images.axis.size * self.grid.channel_images.axis.size
        return images * self.strips * prod(cut.subgrids * cut.strips for cut in (self.z.cut, self.y.cut))

    @property
    def descent_cycles(self) -> float:
        """For one cell of a row."""
        first, y = self.first.cut, self.y.cut
        reading = self.first.cycles() + self.is_staged * tuning.STAGED_VECTOR_CYCLES * first.halo / first.extent
        per_vector = reading * y.halo / y.extent + self.y.cycles() if self.is_deep else reading
        return per_vector * self.grid.channels.axis.size / lanes(self.types.total)

    @property
    def cycles(self) -> float:
        y = self.y.cut
        row = self.descent_cycles * self.row_axis.cells_under(self.pixels) + self.recipe.cycles * self.pixels
        lines = (1 if self.only_descends else 2) + self.is_deep + len(self.recipe.levels)
        if self.skips_gaps:  # each window is a line, whose last vector is not full
            windows = self.pixels * (y.halo / y.extent if self.is_deep else 1)
            row += windows * (self.first.cycles() + tuning.FOLD_LINE_CYCLES)
        is_narrow = self.pixels * self.pixel_bytes < VECTOR_BYTES
        row += lines * (tuning.NARROW_ROW_CYCLES if is_narrow else tuning.FOLD_LINE_CYCLES)
        row += tuning.FOLD_PLANE_CYCLES / y.extent
        row *= tuning.SQUARE_SHARE if self.is_square else 1
        rows = prod(each.axis.outputs for each in self.grid[:4])
        has_fill = self.grid.x.axis.is_padded and not copies_input(self.grid.x.axis)
        starts = self.is_deep * self.boxes * y.halo * tuning.DEEP_ROW_CYCLES[has_fill]
        return row * rows * self.strips + starts + self.traffic / tuning.FOLDED_BYTES_PER_CYCLE

    @property
    def longest_chain(self) -> float:
        """Roughly, of the additions between a pool's cell and its sum along one axis."""
        side_by_side = tuning.PILE_ROWS * max(VECTOR_BYTES // self.pixel_bytes, 1)
        together = {"piles": tuning.PILE_ROWS, "totals": side_by_side, "scan": tuning.SCAN_BLOCK}
        folds = [(each.method, each.cut.window) for each in (self.z, self.y)]
        folds += [(level.method, level.taps) for level in self.recipe.levels]
        last = sum(len(taps.pixels) for taps in self.recipe.last)
        folds.append(("totals", self.grid.x.axis.kernel) if self.totals_first else ("direct", last))
        return max(taps / together.get(method, 1) for method, taps in folds)

    @property
    def is_efficient(self) -> bool:
        """Whether its boxes fit in the cache, compute few cells twice, and are enough to share out."""
        x = self.row_axis
        if not (self.is_deep or self.grid.y.reduces) and x.outputs > 1 and x.stride**2 < x.span:
            return True  # a pool over blocks would have to hold just as long a row
        if self.rows_held * self.pitch + self.first.cut.halo * WORD > tuning.MOST_FOLD_BOX_BYTES:
            return False
        if self.cycles <= tuning.LEAST_SPLIT_CYCLES:
            return True
        if self.is_deep and self.y.cut.halo > 2 * self.grid.y.axis.size:
            return False
        if all(each.axis.outputs > 1 or each.axis.kernel == 1 for each in self.grid):
            return True
        share = min(self.cycles / tuning.SHARES_OF_ONE_WINDOW, tuning.MOST_CYCLES_PER_JOB)
        return self.cycles / self.boxes <= max(share, tuning.LEAST_SPLIT_CYCLES)


@lru_cache(maxsize=16)
def design(problem: Problem) -> Design:
    sized = (each if each.is_square else each._replace(pixels=_strip_pixels(each)) for each in _candidates(problem))
    return min(map(_with_more_rows, sized), key=lambda each: each.cycles)


def _candidates(problem: Problem) -> Iterator[Design]:
    """With whole rows, and as few of them in a box as is efficient."""
    grid, types = Grid.of(problem), Types.of(problem)
    axis, channels, deep = grid.x.axis, grid.channels.axis.size, grid.z.reduces
    reduction, width = None if grid.x.factor else problem.reduction, lanes(types.total)
    staged = not grid.holds_rows(grid.x.x_pitch, grid.channels.x_pitch, problem.x.dtype.itemsize)
    writes_rows = grid.holds_rows(grid.x.y_pitch, grid.channels.y_pitch, problem.y.dtype.itemsize)
    z, y = Descent.along(grid.z, deep and staged), Descent.along(grid.y, deep or staged)
    cells = prod(min(each.axis.size, each.axis.outputs * each.axis.kernel) for each in grid)
    traffic = cells * problem.x.dtype.itemsize + prod(problem.y.shape) * problem.y.dtype.itemsize
    usual = Design(grid, types, z, y, choose_recipe(reduction, axis, channels, width), staged, axis.outputs, traffic)
    if y.method == "sliding" and writes_rows and not (deep or staged) and _suits_square_fold(problem, grid, width):
        yield usual._replace(is_square=True)
        return
    yield usual
    if staged:
        return
    if axis.stride > axis.span:
        packed = choose_recipe(reduction, axis._replace(stride=axis.span), channels, width)
        z_short, y_short = (each.for_short_lines() for each in (z, y))
        yield usual._replace(z=z_short, y=y if deep else y_short, recipe=packed, skips_gaps=True)
    if reduction and not (axis.is_padded or grid.y.reduces or deep):
        for recipe in totals_recipes(axis, channels, width):
            yield usual._replace(recipe=recipe._replace(levels=(), last=[Taps(0, range(1))]), totals_first=True)
    if grid.x.is_plain and writes_rows and not deep and y.cut.window < tuning.PILE_ROWS:
        rows, nothing = Descent("direct", Cut.along(grid.y.axis)).limited(1), usual.recipe._replace(cycles=0)
        yield usual._replace(y=rows, recipe=nothing, only_descends=True)


def _suits_square_fold(problem: Problem, grid: Grid, width: int) -> bool:
    axis, channels = grid.x.axis, grid.channels.axis.size
    is_small = axis.span == axis.kernel == grid.y.axis.kernel <= min(tuning.LARGEST_SQUARE, width // channels)
    reaches_end = axis.stride == 1 and axis.end >= axis.size  # a lone output has that stride too
    slides = reaches_end and all(0 <= cells < axis.kernel for cells in (axis.before, axis.after))
    # Its border must copy nearby cells, or change nothing.
    is_zero = axis.mode in ("zeros", "constant") and not (problem.reduction.selects or any(problem.padding_value))
    can_pad = is_zero or not axis.is_padded or axis.mode in ("reflect", "symmetric", "replicate", "ignore")
    is_long = 2 * (width + axis.kernel * channels) <= axis.size * channels <= tuning.LONGEST_SQUARE_ROW
    return is_small and slides and can_pad and is_long


def _strip_pixels(least: Design) -> int:
    axis, down, across = least.row_axis, least.descent_cycles, least.recipe.cycles
    if least.totals_first:
        strips = ceil_div(axis.outputs * int(across), tuning.TOTALS_BOX_CYCLES)
        return ceil_div(axis.outputs, round_up(strips, tuning.BOXES_THAT_BALANCE) if strips > 2 else strips)
    cells = min(tuning.L2_ROOM // least.rows_held, tuning.STRIP_BYTES) // least.pixel_bytes
    # A filter does no work along x for the cells of its halo.
    halo_share = down * axis.stride / (down * axis.stride + across) if least.grid.x.factor else 1
    windows_that_fit = tuning.MOST_FOLD_BOX_BYTES / (2 * least.rows_held * least.pixel_bytes * axis.span) - 1
    windows = min(tuning.WINDOWS_PER_STRIP * halo_share, max(windows_that_fit, 1))
    pixels = max((cells - axis.span) / axis.stride + 1, windows * (axis.span - axis.stride) / axis.stride)
    pixels = max(pixels, min(tuning.LEAST_STRIP_BYTES / least.pixel_bytes, axis.span / axis.stride - 1))
    if least.skips_gaps:  # a row of fill values has the gaps too
        pixels = min(pixels, tuning.L2_ROOM / (least.grid.x.axis.stride * least.pixel_bytes))
    column_cycles = (down * axis.stride + across) * least.y.cut.extent * least.z.cut.extent
    strips = max(round(axis.outputs / max(min(pixels, tuning.MOST_CYCLES_PER_JOB / column_cycles), 1)), 1)
    vector = ceil_div(lanes(least.types.total), least.grid.channels.axis.size * axis.stride)
    return min(round_up(ceil_div(axis.outputs, strips), vector), axis.outputs)


def _with_more_rows(least: Design) -> Design:
    """Short rows come in larger boxes, which share the work of finding them."""
    z, y = least.z, least.y
    reads = prod(each.cut.cell_stride if each.cut.outputs > 1 else each.cut.window for each in (z, y))
    totalled = least.pixels * least.grid.x.axis.span if least.totals_first else 0
    row_bytes = reads * max(least.pitch, totalled * least.pixel_bytes)
    y = y.limited(max(tuning.FOLD_BOX_BYTES // (row_bytes * y.cut.extent * z.cut.extent), 1) * y.cut.extent)
    z = z.limited(max(tuning.FOLD_BOX_BYTES // (row_bytes * y.cut.extent * z.cut.extent), 1) * z.cut.extent)
    return least._replace(z=z, y=y)
