"""Long floating sums, added up in blocks so that they keep the error bound on any data."""

from collections.abc import Iterator, Sequence

from convjit.backend.cpu.simd.value import Register, Value, load, select, stack_memory, store
from convjit.counts import ceil_div


def longest_block(terms: int, chain: int, unit: int = 1) -> int | None:
    """The most terms, in whole units, that with the count of such blocks make a chain of at most `chain` additions."""
    lengths = range(chain // unit * unit, 0, -unit)
    return next((length for length in lengths if length + ceil_div(terms, length) - 1 <= chain), None)


class Totals:
    """Where a tile's sums go after each block, on the stack.

    If `compensated`, what that addition rounds off starts the next block, as in Kahan's summation. The blocks then add
    nothing to the chain of roundings, however many they are.
    """

    def __init__(self, sums: Sequence[Register], compensated: bool) -> None:
        self._sums, self._compensated, self._zero = sums, compensated, sums[0].value.like(0)
        self._pitch = (self._zero.lanes or 1) * self._zero.dtype.itemsize
        self._memory = stack_memory(len(sums) * self._pitch)

    def clear(self) -> None:
        for _, address in self._places():
            store(address, self._zero)

    def carry(self) -> None:
        """End a block."""
        for part, address in self._places():
            before = self._load(address)
            after = before + part.value
            store(address, after)
            if self._compensated:
                lost = before - after + part.value
                part.value = select(lost.apply("fabs") < float("inf"), lost, self._zero)
            else:
                part.value = self._zero

    def settle(self) -> None:
        """Leave the whole sums in the registers."""
        for part, address in self._places():
            part.value += self._load(address)

    def _places(self) -> Iterator[tuple[Register, Value]]:
        return ((part, self._memory + number * self._pitch) for number, part in enumerate(self._sums))

    def _load(self, address: Value) -> Value:
        return load(address, self._zero.dtype, self._zero.lanes)
