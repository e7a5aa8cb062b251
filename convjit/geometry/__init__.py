"""Padding amounts, sizes and the one boundary rule. Nothing here knows about arrays or devices."""

from convjit.geometry.axis import PADDING_NAMES, UNIT_AXIS, Axis, Padding, make_axis, smallest_input
from convjit.geometry.boundary import (
    CONSTANT,
    IGNORED,
    ZERO,
    border_table,
    copies_input,
    most_reads,
    period,
    source_index,
)

__all__ = [
    "CONSTANT",
    "IGNORED",
    "PADDING_NAMES",
    "UNIT_AXIS",
    "ZERO",
    "Axis",
    "Padding",
    "border_table",
    "copies_input",
    "make_axis",
    "most_reads",
    "period",
    "smallest_input",
    "source_index",
]
