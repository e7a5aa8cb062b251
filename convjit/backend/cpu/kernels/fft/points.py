"""Points in memory, and the butterflies that split a block of them and join it again.

A vector of real parts and one of imaginary parts take turns. Together they are a point. A doubled number has two
*words*, and the point of its low parts follows that of its high parts.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from convjit.backend.cpu.kernels.fft.arithmetic import OFFSET, Complex, Doubled, Number
from convjit.backend.cpu.kernels.fft.butterflies import dft
from convjit.backend.cpu.kernels.fft.floats import LANES
from convjit.backend.cpu.runtime.machine import VECTOR_BYTES
from convjit.backend.cpu.simd import Value, load, loop, splat, store
from convjit.backend.cpu.transfer.move import transposed
from convjit.problem.dtypes import FLOAT64

POINT_BYTES = 2 * VECTOR_BYTES
TWIDDLE_BYTES = 16  # for each word


def number_of(vectors: Sequence[Value], offset: Value) -> Any:
    high = Complex(*vectors[:2])
    return Doubled(high, Complex(*vectors[2:]), offset) if vectors[2:] else high


class Points(NamedTuple):
    first: Value
    pitch: Value | int
    words: int
    offset: Value  # for their products

    def load(self, number: Value | int) -> Any:
        start = self.first + self.pitch * number
        vectors = [load(start + part * VECTOR_BYTES, FLOAT64, LANES) for part in range(2 * self.words)]
        return number_of(vectors, self.offset)

    def store(self, points: Iterable[tuple[Value | int, Number]]) -> None:
        for number, point in points:
            for part, vector in enumerate(point.vectors):
                store(self.first + self.pitch * number + part * VECTOR_BYTES, vector)

    def transpose(self) -> None:
        for first in loop(self.first, self.first + self.words * POINT_BYTES, VECTOR_BYTES):
            starts = [first + self.pitch * number for number in range(LANES)]
            for start, vector in zip(starts, transposed([load(each, FLOAT64, LANES) for each in starts]), strict=True):
                store(start, vector)


def load_twiddle(row: Value, words: int, power: Value | int) -> Any:
    start = row + (power - 1) * words * TWIDDLE_BYTES
    parts = [splat(load(start + part * FLOAT64.itemsize, FLOAT64), LANES) for part in range(2 * words)]
    return number_of(parts, parts[0].like(OFFSET))


def split(point: Callable[[int], Number], twiddle: Callable[[int], Number], radix: int) -> Iterator[tuple[int, Number]]:
    return dft(lambda p: point(p).times(twiddle(p)) if p else point(0).on_grid(), radix)


def join(
    point: Callable[[int], Number], twiddle: Callable[[int], Number], radix: int, offset: Value | None = None
) -> Iterator[tuple[int, Number]]:
    """Undoes `split`, but for a factor of `radix`. With an `offset`, the results go to its grid."""
    for j, result in dft(point, radix):
        moved = result.beside(offset) if offset else result
        if j:
            yield radix - j, moved.times(twiddle(radix - j).conjugate())
        else:
            yield 0, moved.on_grid() if offset else moved
