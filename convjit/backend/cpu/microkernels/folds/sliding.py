"""The sliding fold: neighbouring outputs pass each loaded vector on from one to the next."""

from collections.abc import Callable
from contextlib import ExitStack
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
from convjit.backend.cpu.simd.reductions import join
from convjit.problem import Reduction

OUTPUTS, _VECTORS = (4, 3) if REGISTERS > 16 else (3, 2)  # a tile holds a sum and a cell for each of both


@routine
def sliding_routine(arithmetic: Arithmetic) -> Folder:
    """The stride is 1, and the table covers whole tiles of outputs."""
    size = arithmetic.total.itemsize

    def slide(
        sums: list[Register], first: Value, stop: Value, weights: Value, cells: Callable[[Value], list[Value]]
    ) -> None:
        # The cells lie in a ring of registers. One turn of the loop goes round it once, so none has to be moved.
        ring = [[Register(vector) for vector in cells(first + cell)] for cell in range(OUTPUTS - 1)]
        ring.append([Register(arithmetic.identity()) for _ in ring[0]])
        for tap in loop(first, stop, OUTPUTS):
            with ExitStack() as while_taps_remain:
                for turn in range(OUTPUTS):
                    while_taps_remain.enter_context(when(tap + turn < stop))
                    for register, vector in zip(ring[turn - 1], cells(tap + (turn + OUTPUTS - 1)), strict=True):
                        register.value = vector
                    window = [register.value for line in ring[turn:] + ring[:turn] for register in line]
                    if arithmetic.reduction is Reduction.MULTIPLY:
                        add_products(arithmetic, sums, weights + (tap + turn) * size, window)
                    else:
                        for total, cell in zip(sums, window, strict=True):
                            total.value = join(arithmetic.reduction, total.value, cell)

    def tile(fold: Any, weights: Value, lines: Lines, element: Value, vectors: int, count: Value | None) -> None:
        def cells(output: Value, cell: Value) -> list[Value]:
            line = word(lines.table, output + cell) + lines.start
            return arithmetic.read(line + element * arithmetic.source.itemsize, vectors, count)

        for output in loop(0, lines.outputs, OUTPUTS):
            sums = [Register(arithmetic.identity()) for _ in range(OUTPUTS * vectors)]
            for first, stop in blocks(arithmetic, sums, fold.taps):
                slide(sums, first, stop, weights, partial(cells, output))
            for number in range(OUTPUTS):
                with when(output + number < lines.outputs):
                    line = lines.target + (output + number) * fold.target_pitch + element * size
                    write(line, [each.value for each in sums[number * vectors :][:vectors]], count)

    def emit(fold: Any, factors: Any, lines: Lines) -> None:
        cover(lines.length, arithmetic.width, _VECTORS, partial(tile, fold, factors.weights + fold.weights, lines))

    return fold_function(emit)
