"""The piles fold: a long window down the rows. It adds a few whole rows at a time, so memory is read in order."""

from typing import Any

from convjit.backend.cpu import tuning
from convjit.backend.cpu.microkernels.folds.common import Arithmetic, Folder, Lines, fold_function, write
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.records import WORD
from convjit.backend.cpu.simd import Register, Value, loop, minimum, when, word


@routine
def piles_routine(arithmetic: Arithmetic) -> Folder:
    width, size = arithmetic.width, arithmetic.total.itemsize

    def add_pile(lines: Lines, first: Value, stop: Value) -> None:
        def tile(element: Value, vectors: int, count: Value | None) -> None:
            totals, line = [Register(arithmetic.identity()) for _ in range(vectors)], lines.target + element * size
            start = lines.start + element * arithmetic.source.itemsize
            for tap in loop(first, stop):
                arithmetic.take(totals, arithmetic.read(word(lines.table, tap) + start, vectors, count))
            with when(first > 0):
                arithmetic.take(totals, arithmetic._replace(source=arithmetic.total).read(line, vectors, count))
            write(line, [total.value for total in totals], count)

        # No tile may step back, since it would add its cells twice.
        wide = lines.length // (tuning.FOLD_VECTORS * width) * (tuning.FOLD_VECTORS * width)
        for element in loop(0, wide, tuning.FOLD_VECTORS * width):
            tile(element, tuning.FOLD_VECTORS, None)
        for element in loop(wide, lines.length, width):
            tile(element, 1, lines.length - element)

    def emit(fold: Any, _factors: Any, lines: Lines) -> None:
        for output in loop(0, lines.outputs):
            table, target = lines.table + output * fold.stride * WORD, lines.target + output * fold.target_pitch
            for first in loop(0, fold.taps, tuning.PILE_ROWS):
                add_pile(
                    lines._replace(table=table, target=target), first, minimum(first + tuning.PILE_ROWS, fold.taps)
                )

    return fold_function(emit)
