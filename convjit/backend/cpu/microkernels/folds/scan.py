"""The scan fold: van Herk's method, whose cost for each cell does not depend on the window.

The windows that start within one window's length all reach over the same cut. So each is a suffix of the cells before
the cut, joined to a prefix of those after it. Nothing is subtracted, and so no cell affects a window that lacks it.

    cells      a b c d | e f g
    suffixes   abcd  bcd  cd  d
    prefixes         e    ef  efg
"""

from functools import partial
from typing import Any

from convjit.backend.cpu import tuning
from convjit.backend.cpu.microkernels.folds.common import Arithmetic, Folder, Lines, cover, fold_function, write
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.records import WORD
from convjit.backend.cpu.simd import Register, Value, loop, maximum, minimum, when, word
from convjit.backend.cpu.simd.reductions import join


class _Running:
    """The totals of a suffix or a prefix. In blocks, the latest cells are added up apart from the others."""

    def __init__(self, arithmetic: Arithmetic, vectors: int) -> None:
        self._arithmetic = arithmetic
        self._latest = [Register(arithmetic.identity()) for _ in range(vectors)]
        self._earlier = [Register(arithmetic.identity()) for _ in range(vectors * arithmetic.in_blocks)]

    def take(self, number: Value, cells: list[Value]) -> None:
        self._arithmetic.take(self._latest, cells)
        if self._earlier:
            with when((number & (tuning.SCAN_BLOCK - 1)).equals(0)):
                for earlier, latest, total in zip(self._earlier, self._latest, self.totals, strict=True):
                    earlier.value, latest.value = total, self._arithmetic.identity()

    @property
    def totals(self) -> list[Value]:
        totals = [latest.value for latest in self._latest]
        return [earlier.value + total for earlier, total in zip(self._earlier, totals, strict=False)] or totals


def scan_routine(arithmetic: Arithmetic, taps: int, strided: bool) -> Folder:
    rounds = arithmetic.total.kind == "f" and not arithmetic.reduction.selects
    return _scan_routine(arithmetic._replace(in_blocks=rounds and taps > tuning.LONGEST_MEAN_CHAIN), strided)


@routine
def _scan_routine(arithmetic: Arithmetic, strided: bool) -> Folder:
    source, total = arithmetic.source, arithmetic.total

    def tile(fold: Any, lines: Lines, first: Value, vectors: int, count: Value | None) -> None:
        stride = fold.stride if strided else fold.stride.like(1)
        per_cut, start = (fold.taps + stride - 1) // stride, lines.start + first * source.itemsize

        def take(running: _Running, cell: Value) -> None:
            running.take(cell, arithmetic.read(word(entries, cell) + start, vectors, count))

        for base in loop(0, lines.outputs, per_cut):
            outputs, entries = minimum(lines.outputs - base, per_cut), lines.table + base * stride * WORD
            target = lines.target + base * fold.target_pitch + first * total.itemsize
            suffixes = _Running(arithmetic, vectors)
            for cell in loop((outputs - 1) * stride + 1, fold.taps):
                take(suffixes, cell)
            for done in loop(0, outputs):
                output = outputs - 1 - done
                take(suffixes, output * stride)
                write(target + output * fold.target_pitch, suffixes.totals, count)
                for cell in loop(maximum((output - 1) * stride + 1, 0), output * stride) if strided else ():
                    take(suffixes, cell)
            prefixes = _Running(arithmetic, vectors)
            for output in loop(1, outputs):
                stop, line = fold.taps + output * stride, target + output * fold.target_pitch
                for cell in loop(stop - stride, stop) if strided else [stop - 1]:
                    take(prefixes, cell)
                pairs = zip(arithmetic._replace(source=total).read(line, vectors, count), prefixes.totals, strict=True)
                write(line, [join(arithmetic.reduction, suffix, prefix) for suffix, prefix in pairs], count)

    def emit(fold: Any, _factors: Any, lines: Lines) -> None:
        cover(lines.length, arithmetic.width, tuning.FOLD_VECTORS, partial(tile, fold, lines))

    return fold_function(emit)
