"""Folds from row to row or from plane to plane, where each lane is a window of its own."""

from typing import NamedTuple

import numpy as np

from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels.separable.grid import Dimension
from convjit.backend.cpu.kernels.separable.types import Types, arithmetic
from convjit.backend.cpu.microkernels.folds import sliding
from convjit.backend.cpu.microkernels.folds.common import Fold
from convjit.backend.cpu.microkernels.folds.direct import Shuffles, direct_routine
from convjit.backend.cpu.microkernels.folds.piles import piles_routine
from convjit.backend.cpu.microkernels.folds.scan import scan_routine
from convjit.backend.cpu.tiling.boxes import Cut
from convjit.counts import ceil_div, round_up
from convjit.problem import Problem


class Descent(NamedTuple):
    """How a dimension is folded, and cut into strips."""

    method: str
    cut: Cut

    @classmethod
    def along(cls, dimension: Dimension, pays_for_halo: bool) -> "Descent":
        """With the shortest strips that are efficient. If a strip's halo takes work too, they are several windows."""
        cut = Cut.along(dimension.axis)
        outputs, sharing = ceil_div(cut.outputs, cut.subgrids), ceil_div(cut.window, cut.cell_stride)
        slides = cut.cell_stride == 1 and outputs > 1 and cut.window > 1
        if slides and (dimension.factor or cut.window <= tuning.LONGEST_SLIDING_POOL):
            method, cut = "sliding", Cut.along(dimension.axis, sliding.OUTPUTS)
            least = max(min(cut.window, tuning.MOST_SLIDING_ROWS) // cut.unit, 1) * cut.unit
        elif not dimension.factor and cls("scan", cut).cycles() < cls("direct", cut).cycles():
            method, least = "scan", sharing
        else:
            method, least = "direct" if dimension.factor or cut.window < tuning.PILE_ROWS else "piles", 1
        repaying = tuning.WINDOWS_PER_DEEP_BOX * (sharing - 1) * pays_for_halo
        return cls(method, cut.limited(round_up(max(repaying, 1), least)))

    def cycles(self) -> float:
        """For a vector of outputs."""
        cut = self.cut
        if self.method == "scan":
            scans = ceil_div(cut.extent, ceil_div(cut.window, cut.cell_stride))
            return cut.window * scans / cut.extent + cut.cell_stride + tuning.SCAN_CYCLES
        return cut.window * (tuning.SLIDING_TAP_CYCLES if self.method == "sliding" else 1) + 1

    def for_short_lines(self) -> "Descent":
        """A pile would wait for the sums that the last one has just stored."""
        is_short = self.method == "piles" and self.cut.window <= tuning.LONGEST_UNPILED_POOL
        return self._replace(method="direct") if is_short else self

    def limited(self, outputs: float) -> "Descent":
        return self._replace(cut=self.cut.limited(outputs))

    def plan(self, problem: Problem, weights: int | None, source: np.dtype, pitch: int) -> Fold:
        """A fold that writes lines `pitch` apart. `weights` is where the dimension's are packed, if it has any."""
        cut, total = self.cut, Types.of(problem).total
        kind = arithmetic(problem, source, total, 0 if weights is None else cut.window)
        run = {
            "direct": lambda: direct_routine(kind, total, None, Shuffles()),
            "sliding": lambda: sliding.sliding_routine(kind),
            "scan": lambda: scan_routine(kind, cut.window, cut.cell_stride > 1),
            "piles": lambda: piles_routine(kind),
        }[self.method]()
        return Fold(run, cut.window, cut.cell_stride, pitch, weights=weights or 0)
