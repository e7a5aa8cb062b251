"""Short discrete Fourier transforms in registers, with one in each lane."""

from collections.abc import Sequence
from functools import reduce
from math import cos, sin, sqrt, tau
from typing import NamedTuple

from convjit.backend.cpu.simd import Value, multiply_add


class Complex(NamedTuple):
    real: Value
    imag: Value

    def plus(self, other: "Complex") -> "Complex":
        return Complex(self.real + other.real, self.imag + other.imag)

    def plus_scaled(self, other: "Complex", factor: float) -> "Complex":
        return Complex(multiply_add(other.real, factor, self.real), multiply_add(other.imag, factor, self.imag))

    def times(self, other: "Complex") -> "Complex":
        return Complex(
            multiply_add(self.real, other.real, -(self.imag * other.imag)),
            multiply_add(self.real, other.imag, self.imag * other.real),
        )

    def conjugate(self) -> "Complex":
        return Complex(self.real, -self.imag)

    def times_i(self) -> "Complex":
        return Complex(-self.imag, self.real)


def dft(points: Sequence[Complex]) -> list[Complex]:
    """`sum(points[p] * exp(2 pi i j p / n))` for each j, where n is 2, 4, 8 or odd."""
    count = len(points)
    if count % 2:
        return _odd_dft(points)
    low, high = [], []
    for j, (even, odd) in enumerate(zip(dft(points[::2]), dft(points[1::2]), strict=True)):
        quarter, eighth = divmod(8 * j // count, 2)
        turned = odd.times_i() if quarter else odd
        turned, factor = (turned.plus(turned.times_i()), sqrt(0.5)) if eighth else (turned, 1.0)
        low.append(even.plus_scaled(turned, factor))
        high.append(even.plus_scaled(turned, -factor))
    return low + high


def inverse_dft(points: Sequence[Complex]) -> list[Complex]:
    """Undoes `dft`, but for a factor of n."""
    first, *others = dft(points)
    return [first, *reversed(others)]


def _odd_dft(points: Sequence[Complex]) -> list[Complex]:
    count, half = len(points), range(1, (len(points) + 1) // 2)
    sums = [points[p].plus(points[-p]) for p in half]
    differences = [points[p].plus_scaled(points[-p], -1.0).times_i() for p in half]
    results = [reduce(Complex.plus, sums, points[0])] * count
    for j in half:
        cosines = points[0]
        sines = Complex(*(part * sin(tau * j / count) for part in differences[0]))
        for p in half:
            angle = tau * (j * p % count) / count
            cosines = cosines.plus_scaled(sums[p - 1], cos(angle))
            sines = sines.plus_scaled(differences[p - 1], sin(angle)) if p > 1 else sines
        results[j], results[-j] = cosines.plus(sines), cosines.plus_scaled(sines, -1.0)
    return results
