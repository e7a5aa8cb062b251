"""Fills address tables a vector at a time."""

from convjit.backend.cpu.runtime.machine import VECTOR_BYTES, lanes
from convjit.backend.cpu.runtime.records import WORD
from convjit.backend.cpu.simd.value import Register, Value, constant, loop, splat, store, unrolled
from convjit.problem.dtypes import INT64


@unrolled
def put_sequence(table: Value, count: Value, first: Value, step: Value) -> None:
    """`count` words from `first` on, `step` apart.

    Up to a vector's worth beyond them is overwritten too, so fill tables front to back; scratch has the slack.
    """
    width = lanes(INT64)
    words = Register(splat(first, width) + splat(step, width) * constant(list(range(width)), INT64, width))
    for address in loop(table, table + count * WORD, VECTOR_BYTES):
        store(address, words.value)
        words.value += splat(step * width, width)
