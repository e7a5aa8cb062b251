"""The piles fold: a long window down the rows. It adds a few whole rows at a time, so memory is read in order."""

from typing import Any

from convjit.backend.cpu import tuning
from convjit.backend.cpu.microkernels.folds.common import Arithmetic, Folder, Lines, fold_function
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.records import WORD
from convjit.backend.cpu.simd import Register, Value, load, loop, store, when, word


@routine
def piles_routine(arithmetic: Arithmetic) -> Folder:
    paired, size = arithmetic.paired, arithmetic.total.itemsize

    def add_pile(lines: Lines, first: Value, rows: int) -> None:
        starts = [word(lines.table, first + row) + lines.start for row in range(rows)]

        def tile(element: Value, count: Value | None) -> None:
            cells = [paired.read(start + element * arithmetic.source.itemsize, 1, count)[0] for start in starts]
            for number, vector in enumerate(arithmetic.join_pairs(cells)):
                line, skipped = lines.target + (element + number * arithmetic.width) * size, number * arithmetic.width
                total = Register(vector)
                with when(first > 0):
                    arithmetic.take([total], [load(line, arithmetic.total, arithmetic.width)])
                store(line, total.value, count and count - skipped)

        # No tile may step back, since it would add its cells twice.
        whole = lines.length // paired.width * paired.width
        for element in loop(0, whole, paired.width):
            tile(element, None)
        with when(whole < lines.length):
            tile(whole, lines.length - whole)

    def emit(fold: Any, _factors: Any, lines: Lines) -> None:
        piled = fold.taps // tuning.PILE_ROWS * tuning.PILE_ROWS
        for output in loop(0, lines.outputs):
            table, target = lines.table + output * fold.stride * WORD, lines.target + output * fold.target_pitch
            for first in loop(0, piled, tuning.PILE_ROWS):
                add_pile(lines._replace(table=table, target=target), first, tuning.PILE_ROWS)
            for first in loop(piled, fold.taps):
                add_pile(lines._replace(table=table, target=target), first, 1)

    return fold_function(emit)
