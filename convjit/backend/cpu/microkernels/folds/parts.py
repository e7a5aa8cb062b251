"""The parts fold: a long filter along a row, whose loads straddle cache lines and so must each serve several taps.

Part p takes taps p, p + PARTS and so on, all shifted back by p. So all parts read the same vectors, and an output is
the sum of the parts, each shifted forward again.
"""

from functools import partial
from typing import Any

from convjit.backend.cpu.microkernels.folds.common import (
    Arithmetic,
    Folder,
    Lines,
    add_products,
    blocks,
    cover,
    fold_function,
    write,
)
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.machine import REGISTERS
from convjit.backend.cpu.simd import Register, Value, loop, when, word

PARTS = 4
_VECTORS = (REGISTERS - 1) // (PARTS + 1)  # a tile holds the sums of each part, the cells and a weight


@routine
def parts_routine(arithmetic: Arithmetic) -> Folder:
    """The table has an entry for every `PARTS` taps, and each part is an output."""
    size = arithmetic.total.itemsize

    def tile(fold: Any, weights: Value, lines: Lines, element: Value, vectors: int, count: Value | None) -> None:
        parts = [[Register(arithmetic.identity()) for _ in range(vectors)] for _ in range(PARTS)]

        def add(entry: Value, taps: Value | None) -> None:
            cells = arithmetic.read(word(lines.table, entry) + lines.start + element * size, vectors, count)
            for number, sums in enumerate(parts):
                with when((entry.like(PARTS) if taps is None else taps) > number):
                    add_products(arithmetic, sums, weights + (entry * PARTS + number) * size, cells)

        entries = fold.taps // PARTS
        for first, stop in blocks(arithmetic, [total for sums in parts for total in sums], entries):
            for entry in loop(first, stop):
                add(entry, None)
        with when(entries * PARTS < fold.taps):
            add(entries, fold.taps - entries * PARTS)
        for number, sums in enumerate(parts):
            write(lines.target + fold.target_pitch * number + element * size, [total.value for total in sums], count)

    def emit(fold: Any, factors: Any, lines: Lines) -> None:
        cover(lines.length, arithmetic.width, _VECTORS, partial(tile, fold, factors.weights + fold.weights, lines))

    return fold_function(emit)
