"""The types that a product is taken in, and how the processor's dot products serve every mix of narrow ones.

A *bundle* is the inputs that one lane multiplies at once: one of a wide type, two of 16 bits or four of 8.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from convjit.backend.cpu.runtime.machine import lanes
from convjit.backend.cpu.simd import Value, constant, convert, load, multiply_add, splat
from convjit.backend.cpu.simd.dot import dot_add, has_dot, round_to_bfloat16
from convjit.problem import Problem
from convjit.problem.dtypes import FLOAT32, INT32, INT64, is_bfloat16, is_float, magnitude

_INT16, _UINT16 = np.dtype("int16"), np.dtype("uint16")
_MOST_BFLOAT16_TERMS = 2048  # with the panels of the longest sum, that keeps it within 2e-4


class Dot(NamedTuple):
    """A panel's products are added up in `accumulator`, and the panels in `total`."""

    staged: np.dtype
    packed: np.dtype
    accumulator: np.dtype
    total: np.dtype
    shifts: bool = False  # no instruction takes these signs, so inputs move by half their range into the other sign's
    parts: int = 1  # or 2, if a weight's bytes are multiplied apart, since two whole products could overflow

    @classmethod
    def plain(cls, dtype: np.dtype) -> "Dot":
        return cls(dtype, dtype, dtype, dtype)

    @classmethod
    def of(cls, problem: Problem) -> "Dot":
        """The fastest that gives the problem's result."""
        assert problem.w is not None
        x, w = problem.x.dtype, problem.w.dtype
        if is_bfloat16(x) and x == problem.operand_dtype and problem.sum_dtype == FLOAT32:
            if problem.precision != "highest" and has_dot(x.name, x.name):
                return cls(x, x, FLOAT32, FLOAT32)
        elif not is_float(x) and not is_float(w) and (size := max(x.itemsize, w.itemsize)) <= 2:
            largest = problem.taps * problem.group_inputs * magnitude(x) * magnitude(w)
            total = INT32 if problem.sum_dtype == INT32 or largest < 2**31 else INT64
            parts = 2 if w == _UINT16 or x.itemsize == w.itemsize == 2 else 1
            staged, packed = (dtype if dtype.itemsize == size else _INT16 for dtype in (x, w))
            for cell in staged, _other_sign(staged):
                if has_dot(cell.name, (packed if parts == 1 else _INT16).name):
                    return cls(staged, packed, INT32, total, cell != staged, parts)
        return cls.plain(problem.sum_dtype)

    @classmethod
    def simple(cls, problem: Problem, may_shift: bool = False) -> "Dot":
        """For a tile that neither splits its weights nor carries its sums."""
        dot = cls.of(problem)
        is_simple = (may_shift or not dot.shifts) and dot.parts == 1 and dot.total == dot.accumulator
        return dot if is_simple else cls.plain(problem.sum_dtype)

    @property
    def bundle(self) -> int:
        return self.accumulator.itemsize // self.staged.itemsize

    @property
    def counts_roundings(self) -> bool:
        """Whether a sum must keep to `longest_chain`. Rounding to bfloat16 would hide what that gains."""
        return is_float(self.accumulator) and self.bundle == 1

    @property
    def most_terms(self) -> float:
        """That an accumulator holds. Of integers, a factor of each product is at most a byte."""
        if is_bfloat16(self.staged):
            return _MOST_BFLOAT16_TERMS
        return np.inf if self.total == self.accumulator else 2**31 >> 8 * (self.staged.itemsize + 1)

    def load_cells(self, address: Value, only_first: bool = False) -> Value:
        """A bundle in every lane. With `only_first`, the rest of it is zero."""
        if only_first:
            return self.as_factor(splat(load(address, self.staged).cast("zext", INT32), lanes(INT32)))
        return self.as_factor(splat(load(address, self.accumulator), lanes(self.accumulator)))

    def as_factor(self, vector: Value) -> Value:
        if not self.shifts:
            return vector.viewed(self.staged)
        sign_bits = sum(1 << bit for bit in range(31, 0, -8 * self.staged.itemsize))
        return (vector ^ sign_bits).viewed(_other_sign(self.staged))

    def load_weights(self, address: Value) -> list[Value]:
        """A vector, in its parts."""
        vector = load(address, self.packed, lanes(self.packed))
        if self.parts == 1:
            return [vector]
        high = vector >> 8 if self.packed == _UINT16 else vector.shift_right_signed(8)
        return [part.viewed(_INT16) for part in (high, vector & 0xFF)]

    def add(self, cells: Value, weights: Value, addend: Value) -> Value:
        return (multiply_add if self.bundle == 1 else dot_add)(cells, weights, addend)

    def origin(self, weights: Sequence[Value]) -> Value:
        """What a shifted sum over these weights starts from, so that cells of zero give zero."""
        zeros = constant(0, self.accumulator, lanes(self.accumulator))
        return zeros - reduce(lambda total, vector: self.add(self.as_factor(zeros), vector, total), weights, zeros)

    def join(self, parts: Sequence[Value]) -> Value:
        """The total of the accumulators of a vector's parts."""
        *high, low = (convert(part, self.total) for part in parts)
        return (high[0] << 8) + low if high else low

    def rounded(self, value: Value, dtype: np.dtype) -> Value:
        """A sum that has already lost its subnormals needs no care for them."""
        return round_to_bfloat16(value) if is_bfloat16(dtype) and dtype == self.staged else convert(value, dtype)


def _other_sign(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"{'i' if dtype.kind == 'u' else 'u'}{dtype.itemsize}")
