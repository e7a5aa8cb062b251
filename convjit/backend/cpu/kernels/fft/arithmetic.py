"""Vectors of complex numbers, with float64's digits or with twice as many. The transform is written once for both.

A doubled number is a high part and a far smaller low one. The high parts of a level lie on one grid, so they add up
exactly, and a sum takes only two additions. A product is rounded to the grid by working it out beside a large *offset*,
and what that loses goes to the low part. An offset is `OFFSET` times a bound on the level's numbers.
"""

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple, TypeVar

from convjit.backend.cpu.simd import Value, multiply_add

# Beside it, numbers stay within a factor of two, so their differences are exact. So are sums of 1.5 times the bound.
OFFSET = 2.5


class Complex(NamedTuple):
    real: Value
    imag: Value

    @property
    def vectors(self) -> Sequence[Value]:
        return self

    def holding(self, vectors: Sequence[Value]) -> "Complex":
        return Complex(*vectors)

    def plus(self, other: "Complex") -> "Complex":
        return Complex(self.real + other.real, self.imag + other.imag)

    def minus(self, other: "Complex") -> "Complex":
        return Complex(self.real - other.real, self.imag - other.imag)

    def scaled(self, factor: Fraction) -> "Complex":
        return Complex(self.real * float(factor), self.imag * float(factor))

    def plus_scaled(self, other: "Complex", factor: Fraction) -> "Complex":
        return Complex(*(multiply_add(part, float(factor), own) for part, own in zip(other, self, strict=True)))

    def times(self, other: "Complex") -> "Complex":
        return Complex(
            multiply_add(self.real, other.real, -(self.imag * other.imag)),
            multiply_add(self.real, other.imag, self.imag * other.real),
        )

    def conjugate(self) -> "Complex":
        return Complex(self.real, -self.imag)

    def times_i(self) -> "Complex":
        return Complex(-self.imag, self.real)

    def beside(self, offset: Value) -> "Complex":
        return self

    def on_grid(self) -> "Complex":
        return self


class Doubled(NamedTuple):
    high: Complex
    low: Complex
    offset: Value

    @property
    def vectors(self) -> Sequence[Value]:
        return *self.high, *self.low

    def holding(self, vectors: Sequence[Value]) -> "Doubled":
        return Doubled(Complex(*vectors[:2]), Complex(*vectors[2:]), self.offset)

    def plus(self, other: "Doubled") -> "Doubled":
        return Doubled(self.high.plus(other.high), self.low.plus(other.low), self.offset)

    def minus(self, other: "Doubled") -> "Doubled":
        return Doubled(self.high.minus(other.high), self.low.minus(other.low), self.offset)

    def scaled(self, factor: Fraction) -> "Doubled":
        own = self.offset.like(float(factor)), self.offset.like(float(factor - Fraction(float(factor))))
        return self._of(*(self._products([part], [own]) for part in self._parts()))

    def plus_scaled(self, other: "Doubled", factor: Fraction) -> "Doubled":
        """Factors that differ only in sign share their product."""
        return self.plus(other.scaled(factor)) if factor > 0 else self.minus(other.scaled(-factor))

    def times(self, other: "Doubled") -> "Doubled":
        """The low part of `other` must be tiny."""
        (real, imag), (cosine, sine) = self._parts(), other._parts()
        negated = -imag[0], -imag[1]
        return self._of(self._products([real, negated], [cosine, sine]), self._products([real, imag], [sine, cosine]))

    def conjugate(self) -> "Doubled":
        return Doubled(self.high.conjugate(), self.low.conjugate(), self.offset)

    def times_i(self) -> "Doubled":
        return Doubled(self.high.times_i(), self.low.times_i(), self.offset)

    def size(self) -> Value:
        """At least the absolute value of the high part."""
        return self.high.real.apply("fabs") + self.high.imag.apply("fabs")

    def beside(self, offset: Value) -> "Doubled":
        """The same number, whose products go to another grid."""
        return self._replace(offset=offset)

    def on_grid(self) -> "Doubled":
        high = Complex(*(part + self.offset - self.offset for part in self.high))
        return Doubled(high, self.low.plus(self.high.minus(high)), self.offset)

    def normalized(self) -> "Doubled":
        """Off the grid, with a low part that is no more than a rounding error."""
        high = self.high.plus(self.low)
        return Doubled(high, self.low.plus(self.high.minus(high)), self.offset)

    def _parts(self) -> list[tuple[Value, Value]]:
        return [*zip(self.high, self.low, strict=True)]

    def _of(self, real: tuple[Value, Value], imag: tuple[Value, Value]) -> "Doubled":
        return Doubled(Complex(real[0], imag[0]), Complex(real[1], imag[1]), self.offset)

    def _products(self, numbers: list[tuple[Value, Value]], factors: list[tuple[Value, Value]]) -> tuple[Value, Value]:
        """Their sum, as a high and a low part."""
        total, rests = self.offset, []
        for (high, low), (factor, factor_low) in zip(numbers, factors, strict=True):
            before, total = total, multiply_add(high, factor, total)
            lost = multiply_add(high, factor, before - total)
            rests.append(multiply_add(low, factor, multiply_add(high, factor_low, lost)))
        return total - self.offset, sum(rests[1:], rests[0])


Number = TypeVar("Number", Complex, Doubled)
