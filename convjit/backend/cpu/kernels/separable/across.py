"""Plans the folds along a row."""

from typing import NamedTuple

import numpy as np

from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels.separable.recipes import Recipe, shifts_for
from convjit.backend.cpu.kernels.separable.types import Types, arithmetic
from convjit.backend.cpu.microkernels.folds.common import NO_FOLD, Fold
from convjit.backend.cpu.microkernels.folds.direct import Shuffles, direct_routine
from convjit.backend.cpu.microkernels.folds.parts import PARTS, parts_routine
from convjit.backend.cpu.microkernels.folds.scan import scan_routine
from convjit.backend.cpu.microkernels.folds.totals import totals_routine
from convjit.backend.cpu.runtime.machine import lanes
from convjit.backend.cpu.runtime.memory import List, Tables
from convjit.counts import ceil_div
from convjit.geometry import Axis
from convjit.problem import Problem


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


class Rows(NamedTuple):
    """Rows in scratch memory. Level n of a group of them goes n groups before it, over rows that are done with."""

    channels: int
    pitch: int
    group: int
    indent: int
    result_pitch: int

    def start(self, line: int) -> int:
        """From the first cell of a group's own rows."""
        return -line * self.group * self.pitch - self.indent if line else 0


def overhang(recipe: Recipe, channels: int, total: np.dtype) -> int:
    """The bytes that folds may read beyond the end of a row."""
    pixels = max((level.spacing * (PARTS if level.method == "parts" else 1) for level in recipe.levels), default=0)
    return (pixels * channels + tuning.MOST_SHUFFLED_VECTORS * lanes(total)) * total.itemsize


def plan_row(
    problem: Problem, recipe: Recipe, axis: Axis, weights: int | None, rows: Rows, pixels: int, tables: Tables
) -> Row:
    """`weights` is where the axis's are packed, if it has any."""
    (total, division), channels, target = Types.of(problem), rows.channels, problem.y.dtype
    size = total.itemsize
    plain = arithmetic(problem, total, total)
    own = plain if weights is None else arithmetic(problem, total, total, axis.kernel)
    cells = remaining = axis.cells_under(pixels)
    levels = []
    for number, (method, taps, spacing) in enumerate(recipe.levels):
        remaining -= (taps - 1) * spacing
        fold = NO_FOLD._replace(taps=taps, start_row=rows.pitch, target_row=rows.pitch, weights=weights or 0)
        line, outputs, length, entries = spacing * channels, 1, remaining * channels, taps
        if method == "direct":
            fold = fold._replace(run=direct_routine(own, total, None, shifts_for(taps, line)))
        elif method == "totals":
            fold = fold._replace(run=totals_routine(plain, channels, spacing), stride=axis.stride)
            length, entries = cells * channels, 1
        elif method == "scan":
            fold = fold._replace(run=scan_routine(plain, taps, False), target_pitch=line * size)
            outputs, length = ceil_div(length, line), line
            entries = outputs + taps - 1
        else:
            routine = parts_routine(arithmetic(problem, total, total, ceil_div(taps, PARTS)))
            fold = fold._replace(run=routine, target_pitch=-rows.group * rows.pitch)
            line, length, entries = line * PARTS, length + (PARTS - 1) * line, ceil_div(taps, PARTS)
        table = tables.list(np.arange(entries) * line * size + rows.start(number)).address
        levels.append(RowFold(fold, table, rows.start(number + 1), outputs, length))

    offsets = [np.array(taps, int) * channels * size + rows.start(line) for line, taps in recipe.last]
    table, count = tables.list(np.concatenate(offsets))
    routine = direct_routine(plain if levels else own, target, division, recipe.shuffles or Shuffles())
    pitches = channels * target.itemsize, recipe.stride * channels * size
    fold = Fold(routine, count, 0, *pitches, rows.pitch, rows.result_pitch, weights or 0)
    shape = (1, pixels * channels) if recipe.shuffles else (pixels, channels)
    return Row(pixels, cells, tables.list(levels), RowFold(fold, table, 0, *shape))
