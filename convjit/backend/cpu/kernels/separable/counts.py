"""How many cells each mean is over, along one axis."""

from typing import NamedTuple

import numpy as np

from convjit.backend.cpu.microkernels.folds.means import Division
from convjit.backend.cpu.runtime.jit import helper
from convjit.backend.cpu.runtime.memory import Tables
from convjit.counts import ceil_div
from convjit.geometry import Axis


class Counts(NamedTuple):
    """A list with an entry for each output, but for `skipped` full windows from output `head` on."""

    address: int = 0
    pitch: int = 0
    head: int = 0
    skipped: int = 0


def plan_counts(axis: Axis, reach: int, channels: int, division: Division, tables: Tables) -> Counts:
    """For strips that span up to `reach` outputs. An entry holds its count once for each channel."""
    head, skipped = axis.full_windows.start, max(len(axis.full_windows) - reach, 0)
    first = np.r_[:head, head + skipped : axis.outputs] * axis.stride - axis.before
    before, reached = (ceil_div(edge - first, axis.dilation).clip(0, axis.kernel) for edge in axis.counted)
    counts = np.repeat(np.maximum(reached - before, 0), channels).astype(division.dtype)
    with np.errstate(divide="ignore"):
        entries = 1 / counts if division.by_reciprocals else counts
    return Counts(tables.keep(entries), channels * entries.itemsize, head, skipped)


@helper
def counts_from(counts: Counts, output: int) -> int:
    """Where the entries of a strip that starts at `output` are."""
    return counts.address + (output - min(max(output - counts.head, 0), counts.skipped)) * counts.pitch
