"""Chooses the folds along a row, whose neighbouring cells share a vector.

A short window is read tap by tap. A long pool first takes levels, each of which joins four windows of the level before.
Once those are a vector long they can be treated as rows are, and one scan does the rest. What the levels leave over is
added by the last fold, or for a maximum, covered by one more window that overlaps.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from convjit.backend.cpu import tuning
from convjit.backend.cpu.microkernels.folds.direct import Shuffles
from convjit.backend.cpu.microkernels.folds.parts import PARTS
from convjit.counts import ceil_div, covered
from convjit.geometry import Axis
from convjit.problem import Reduction


class Level(NamedTuple):
    """A fold over the line before, whose `taps` lie `spacing` pixels apart."""

    method: str
    taps: int
    spacing: int


class Taps(NamedTuple):
    """Some of the last fold's. Line 0 is the row itself, and the levels write the others."""

    line: int
    pixels: range


class Recipe(NamedTuple):
    cycles: float  # for each output pixel
    levels: Sequence[Level]
    last: Sequence[Taps]
    stride: int  # of the last fold
    shuffles: Shuffles | None  # None if the last fold takes each pixel as a line of its own

    @property
    def lines(self) -> int:
        return max(taps.line for taps in self.last)


def shifts_for(taps: int, gap: int) -> Shuffles:
    """For taps that are `gap` elements apart."""
    return Shuffles(gap if 1 < taps <= tuning.MOST_SHIFTED_TAPS and gap <= tuning.WIDEST_SHIFT else 0)


def choose_recipe(reduction: Reduction | None, axis: Axis, channels: int, width: int) -> Recipe:
    """`reduction` is None for an axis with weights, and a vector holds `width` elements."""
    row = _Row(axis, channels, width)
    recipes = [*row.before_skipping()]
    # Each stride that shuffles follow is a routine, which weights would double for little gain.
    if not (recipes and reduction is None and row.shuffles_follow(axis.stride)):
        recipes.append(row.ending(0, [], [Taps(0, range(0, axis.span, axis.dilation))], axis.stride))
    if reduction is None:
        recipes += row.in_parts()
    else:
        recipes += [*row.in_levels(reduction.selects), *row.in_totals()]
    return min(recipes, key=lambda recipe: recipe.cycles)


def totals_recipes(axis: Axis, channels: int, width: int) -> Iterator[Recipe]:
    """A pool's recipe that totals each window, if there is one."""
    return _Row(axis, channels, width).in_totals()


class _Row(NamedTuple):
    axis: Axis
    channels: int
    width: int

    def vectors(self, pixels: int) -> float:
        """Of a line of so many, for each output pixel."""
        return ceil_div(pixels * self.channels, self.width) / self.axis.outputs

    def tap_cycles(self, taps: int, spacing: int) -> float:
        shifts = shifts_for(taps, spacing * self.channels).gap
        return 1 + taps * (tuning.SHIFTED_TAP_CYCLES if shifts else 1)

    def shuffles_follow(self, stride: int) -> bool:
        return stride <= tuning.MOST_WAYS and stride * self.channels <= tuning.MOST_SHUFFLED_VECTORS

    def ending(self, cycles: float, levels: Sequence[Level], last: Sequence[Taps], stride: int) -> Recipe:
        last = [taps for taps in last if taps.pixels]
        count, vectors = sum(len(taps.pixels) for taps in last), self.vectors(self.axis.outputs)
        if stride == 1 and len(last) == 1:
            shuffles = shifts_for(count, last[0].pixels.step * self.channels)
            return Recipe(cycles + vectors * self.tap_cycles(count, last[0].pixels.step), levels, last, 1, shuffles)
        if stride == 1 or self.shuffles_follow(stride):
            shuffles = Shuffles(0, stride, self.channels if stride > 1 else 1)
            return Recipe(cycles + vectors * (count * stride + 1), levels, last, stride, shuffles)
        # Only a short sum overlaps the next one. A long one waits for each of its additions.
        waiting = (count - tuning.OVERLAPPED_TAPS) * tuning.WAITING_TAP_CYCLES
        per_pixel = max(count * ceil_div(self.channels, self.width), waiting) + tuning.FOLD_LINE_CYCLES
        return Recipe(cycles + per_pixel, levels, last, stride, None)

    def in_levels(self, may_overlap: bool) -> Iterator[Recipe]:
        axis, radix = self.axis, tuning.LEVEL_TAPS
        vectors, end = self.vectors(axis.cells_under(axis.outputs)), axis.kernel * axis.dilation
        levels: list[Level] = []
        leftovers: list[Taps] = []

        def after(cycles: float, levels: list[Level]) -> Recipe:
            reach = levels[-1].taps * levels[-1].spacing
            whole = Taps(len(levels), range(0, end - reach + 1, reach))
            overlapping = [Taps(len(levels), range(end - reach, end - reach + (end % reach > 0)))]
            return self.ending(cycles, levels, [whole, *(overlapping if may_overlap else leftovers)], axis.stride)

        spacing, cycles = axis.dilation, 0.0
        while (count := end // spacing) >= radix:
            if spacing * self.channels >= self.width:
                scanning = vectors * tuning.ROW_SCAN_CYCLES * covered(spacing * self.channels, self.width)
                yield after(cycles + scanning, [*levels, Level("scan", count, spacing)])
            leftovers.append(Taps(len(levels), range((count - count % radix) * spacing, count * spacing, spacing)))
            levels = [*levels, Level("direct", radix, spacing)]
            spacing, cycles = spacing * radix, cycles + vectors * self.tap_cycles(radix, spacing)
            yield after(cycles, levels)

    def before_skipping(self) -> Iterator[Recipe]:
        """Fold all windows, also those that the stride leaves out. Only their results then have to be shuffled."""
        axis = self.axis
        if axis.stride > 1 and axis.kernel > 1:
            cycles = self.vectors(axis.outputs * axis.stride) * self.tap_cycles(axis.kernel, axis.dilation)
            yield self.ending(cycles, [Level("direct", axis.kernel, axis.dilation)], [Taps(1, range(1))], axis.stride)

    def in_totals(self) -> Iterator[Recipe]:
        axis, channels = self.axis, self.channels
        shortest = 2 if channels <= tuning.MOST_GROUPED_CHANNELS else tuning.SHORTEST_WIDE_TOTAL
        fits = channels * axis.dilation <= tuning.MOST_TOTALLED_VECTORS * self.width
        if fits and axis.dilation <= tuning.MOST_TOTALLED_DILATION and axis.kernel >= shortest:
            # Many channels have only a lane or two each, which leaves little to join at the end.
            ending = min(channels * tuning.TOTAL_CYCLES, tuning.MOST_GROUPED_CHANNELS * tuning.TOTAL_CYCLES + channels)
            cycles = channels * axis.span / self.width * tuning.TOTAL_VECTOR_CYCLES + ending
            yield self.ending(cycles, [Level("totals", axis.kernel, axis.dilation)], [Taps(1, range(1))], 1)

    def in_parts(self) -> Iterator[Recipe]:
        axis = self.axis
        if axis.kernel > PARTS:
            vectors = self.vectors(axis.cells_under(axis.outputs) - axis.span + PARTS * axis.dilation)
            last = [Taps(part + 1, range(part * axis.dilation, part * axis.dilation + 1)) for part in range(PARTS)]
            cycles = vectors * (axis.kernel * tuning.PART_TAP_CYCLES + PARTS / 2)
            yield self.ending(cycles, [Level("parts", axis.kernel, axis.dilation)], last, axis.stride)
