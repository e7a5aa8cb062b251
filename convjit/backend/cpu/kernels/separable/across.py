"""Folds along a row, whose neighbouring cells share a vector.

A short window is read tap by tap, with unaligned loads. A long one first takes levels, each of which joins four windows
of the level before. Once those are a vector long they can be treated as rows are, and one scan does the rest. What the
levels leave over is added by the last fold, or for a maximum, covered by one more window that overlaps.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels.separable.types import Types, arithmetic
from convjit.backend.cpu.microkernels.folds.common import Fold
from convjit.backend.cpu.microkernels.folds.direct import direct_routine
from convjit.backend.cpu.microkernels.folds.parts import PARTS, parts_routine
from convjit.backend.cpu.microkernels.folds.scan import scan_routine
from convjit.backend.cpu.microkernels.folds.totals import totals_routine
from convjit.backend.cpu.runtime.machine import lanes
from convjit.backend.cpu.runtime.memory import List, Tables
from convjit.counts import ceil_div, covered
from convjit.geometry import Axis
from convjit.problem import Problem


class Level(NamedTuple):
    """A fold over the level before, whose `taps` lie `spacing` pixels apart."""

    method: str
    taps: int
    spacing: int


class Recipe(NamedTuple):
    """The last fold joins some runs of taps, as (level, pixels). Level 0 is the row itself."""

    cycles: float  # for each output pixel
    levels: tuple[Level, ...]
    runs: Sequence[tuple[int, range]]
    stride: int

    @property
    def takes_totals(self) -> bool:
        return any(level.method == "totals" for level in self.levels)

    @property
    def lines(self) -> int:
        return max(level for level, _ in self.runs)


class RowFold(NamedTuple):
    """A fold with its arguments. The table and the target count from the first of the rows."""

    fold: Fold
    table: int
    target: int
    outputs: int
    length: int


class Row(NamedTuple):
    """The folds for a strip of so many output `pixels`, from so many `cells`."""

    pixels: int
    cells: int
    levels: List
    last: RowFold


def totals_cycles(axis: Axis, total: np.dtype) -> float:
    return axis.kernel / lanes(total) + tuning.TOTAL_CYCLES


def choose_recipe(problem: Problem, axis: Axis, channels: int, weighted: bool, total: np.dtype) -> Recipe:
    width = lanes(total)
    vectors = (axis.end + axis.before) / axis.outputs * channels / width  # that a level computes for each output pixel

    def recipe(cycles: float, levels: Sequence[Level], runs: Sequence[tuple[int, range]], stride: int) -> Recipe:
        taps = sum(len(pixels) for _, pixels in runs)
        if _spacing(stride, channels):
            return Recipe(cycles + (taps * stride + 1) * channels / width, (*levels,), runs, stride)
        return Recipe(cycles + taps * ceil_div(channels, width) + tuning.FOLD_LINE_CYCLES, (*levels,), runs, stride)

    def in_levels() -> Iterator[Recipe]:
        levels: list[Level] = []
        leftovers: list[tuple[int, range]] = []
        count, reach, cycles = axis.kernel, axis.dilation, 0.0

        def ending(cycles: float, levels: list[Level], count: int, reach: int) -> Recipe:
            whole, rest = (len(levels), range(0, count * reach, reach)), axis.kernel * axis.dilation - reach
            overlapping = [(len(levels), range(rest, rest + 1))] if rest % reach else []
            return recipe(
                cycles, levels, [whole, *(overlapping if problem.reduction.selects else leftovers)], axis.stride
            )

        while count >= tuning.LEVEL_TAPS:
            if reach * channels >= width:
                scanning = vectors * tuning.ROW_SCAN_CYCLES * covered(reach * channels, width)
                yield ending(cycles + scanning, [*levels, Level("scan", count, reach)], 1, count * reach)
            leftovers.append(
                (len(levels), range(count // tuning.LEVEL_TAPS * tuning.LEVEL_TAPS * reach, count * reach, reach))
            )
            levels.append(Level("direct", tuning.LEVEL_TAPS, reach))
            count, reach, cycles = (
                count // tuning.LEVEL_TAPS,
                reach * tuning.LEVEL_TAPS,
                cycles + vectors * (tuning.LEVEL_TAPS + 1),
            )
            yield ending(cycles, levels, count, reach)

    recipes = [recipe(0, [], [(0, range(0, axis.span, axis.dilation))], axis.stride)]
    if not weighted:
        recipes += in_levels()
        if channels == axis.dilation == 1 and axis.kernel > 1:
            recipes.append(recipe(totals_cycles(axis, total), [Level("totals", axis.kernel, 1)], [(1, range(1))], 1))
    elif axis.kernel > PARTS:
        level, parts = Level("parts", axis.kernel, axis.dilation), range(0, PARTS * axis.dilation, axis.dilation)
        runs = [(number, range(pixel, pixel + 1)) for number, pixel in enumerate(parts, 1)]
        computed = (axis.end + axis.before - axis.span + 1) / axis.outputs * channels / width
        recipes.append(
            recipe(computed * (axis.kernel * tuning.PART_TAP_CYCLES + PARTS / 2), [level], runs, axis.stride)
        )
    return min(recipes, key=lambda each: each.cycles)


def _spacing(stride: int, channels: int) -> int:
    """How far apart a row's last fold finds the elements of one line, or 0 if each pixel has to be a line."""
    return stride if stride == 1 or (channels == 1 and stride <= tuning.MOST_FOLD_SPACING) else 0


class Rows(NamedTuple):
    """Rows in scratch memory. Level n of a group of them goes n groups before it, over rows that are done with."""

    channels: int
    pitch: int
    group: int
    result_pitch: int


def overhang(recipe: Recipe, channels: int, total: np.dtype) -> int:
    """The bytes that folds may read beyond the end of a row."""
    pixels = max((level.spacing * (PARTS if level.method == "parts" else 1) for level in recipe.levels), default=0)
    return (pixels * channels + tuning.MOST_FOLD_SPACING * lanes(total)) * total.itemsize


def plan_row(
    problem: Problem, recipe: Recipe, axis: Axis, weights: int | None, rows: Rows, pixels: int, tables: Tables
) -> Row:
    """`weights` is where the axis's are packed, if it has any."""
    (total, quotient), channels, target = Types.of(problem), rows.channels, problem.y.dtype
    size, level_bytes = total.itemsize, rows.group * rows.pitch
    plain, weighted = arithmetic(problem, total, total), arithmetic(problem, total, total, axis.kernel)
    cells = remaining = axis.cells_under(pixels)
    levels = []
    for number, (method, taps, spacing) in enumerate(recipe.levels):
        remaining -= (taps - 1) * spacing
        fold = Fold(None, taps, start_row=rows.pitch, target_row=rows.pitch)
        line, outputs, length, entries = spacing * channels, 1, remaining * channels, taps
        if method == "direct":
            fold = fold._replace(run=direct_routine(plain, total))
        elif method == "totals":
            fold, length, entries = fold._replace(run=totals_routine(plain), stride=axis.stride), cells, 1
        elif method == "scan":
            fold = fold._replace(run=scan_routine(plain, False), target_pitch=line * size)
            outputs, length = ceil_div(length, line), line
            entries = outputs + taps - 1
        else:
            routine = parts_routine(arithmetic(problem, total, total, ceil_div(taps, PARTS)))
            fold = fold._replace(run=routine, target_pitch=-level_bytes, weights=weights or 0)
            line, length, entries = line * PARTS, length + (PARTS - 1) * line, ceil_div(taps, PARTS)
        table = tables.list(np.arange(entries) * line * size - number * level_bytes).address
        levels.append(RowFold(fold, table, -(number + 1) * level_bytes, outputs, length))

    offsets = [np.array(run, int) * channels * size - level * level_bytes for level, run in recipe.runs]
    table, spacing = tables.list(np.concatenate(offsets)), _spacing(recipe.stride, channels)
    routine = direct_routine(plain if weights is None or levels else weighted, target, quotient, spacing or 1)
    steps = channels * target.itemsize, recipe.stride * channels * size
    fold = Fold(routine, table.length, 0, *steps, rows.pitch, rows.result_pitch, weights or 0)
    shape = (1, pixels * channels) if spacing else (pixels, channels)
    return Row(pixels, cells, tables.list(levels), RowFold(fold, table.address, 0, *shape))
