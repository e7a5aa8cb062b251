"""Short discrete Fourier transforms in registers, with one in each lane.

Doubled numbers overfill the registers, so each point is fetched late, and each result handed on at once.
"""

from collections.abc import Callable, Iterator
from fractions import Fraction

from convjit.backend.cpu.kernels.fft.arithmetic import Number
from convjit.backend.cpu.kernels.fft.roots import cosine_and_sine


def dft(point: Callable[[int], Number], count: int) -> Iterator[tuple[int, Number]]:
    """Each j, with `sum(point(p) * exp(2 pi i j p / count))`. The count is 2, 4, 8 or odd."""
    if count % 2:
        yield from enumerate(_odd_dft([*map(point, range(count))]))
        return
    evens = dict(dft(lambda p: point(2 * p), count // 2))
    for j, odd in dft(lambda p: point(2 * p + 1), count // 2):
        quarter, eighth = divmod(8 * j // count, 2)
        turned = odd.times_i() if quarter else odd
        if eighth:
            turned, factor = turned.plus(turned.times_i()), cosine_and_sine(Fraction(1, 8))[0]
            yield j, evens[j].plus_scaled(turned, factor)
            yield j + count // 2, evens[j].plus_scaled(turned, -factor)
        else:
            yield j, evens[j].plus(turned)
            yield j + count // 2, evens[j].minus(turned)


def _odd_dft(points: list[Number]) -> list[Number]:
    count, half = len(points), range(1, (len(points) + 1) // 2)
    sums = [points[p].plus(points[-p]) for p in half]
    differences = [points[p].minus(points[-p]).times_i() for p in half]
    results = [points[0]] * count
    for j in half:
        cosines, sines = points[0], differences[0].scaled(cosine_and_sine(Fraction(j, count))[1])
        for p in half:
            cosine, sine = cosine_and_sine(Fraction(j * p % count, count))
            cosines = cosines.plus_scaled(sums[p - 1], cosine)
            sines = sines.plus_scaled(differences[p - 1], sine) if p > 1 else sines
        results[0], results[j], results[-j] = results[0].plus(sums[j - 1]), cosines.plus(sines), cosines.minus(sines)
    return results
