"""Blocks of output channels, and bands of blocks."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from convjit.backend.cpu import tuning
from convjit.backend.cpu.runtime.machine import lanes
from convjit.counts import starts
from convjit.problem import Problem


class Block(NamedTuple):
    """The output channels that a core computes at once, and the input channels that they read."""

    first_output: int
    outputs: int
    first_input: int
    inputs: int


class Band(NamedTuple):
    """Consecutive blocks, with their channels."""

    channels: Block
    first_block: int
    stop_block: int


def fitting_lanes(channels: int, dtype: np.dtype) -> int:
    """Those of the narrowest vector that holds the channels, or of the widest."""
    return min(max(1 << (channels - 1).bit_length(), tuning.NARROWEST_VECTOR), lanes(dtype))


def blocks_in_groups(problem: Problem, width: int) -> list[Block]:
    inputs, outputs = problem.group_inputs, problem.group_outputs
    firsts = starts(outputs, width)
    groups = range(problem.groups)
    return [Block(g * outputs + first, min(width, outputs), g * inputs, inputs) for g in groups for first in firsts]


def blocks_across_groups(problem: Problem, width: int) -> list[Block]:
    """Blocks of whole groups."""
    inputs, outputs = problem.group_inputs, problem.group_outputs
    count = min(width // outputs, problem.groups)
    return [Block(g * outputs, count * outputs, g * inputs, count * inputs) for g in starts(problem.groups, count)]


def without_overlaps(blocks: Sequence[Block]) -> list[Block]:
    """For the bands of a core that writes only the new outputs of a block that steps back."""
    stops = [block.first_output + block.outputs for block in blocks]
    spans = zip(blocks, pairwise([0, *stops]), strict=True)
    return [Block(first, stop - first, block.first_input, block.inputs) for block, (first, stop) in spans]


def bands_of(blocks: Sequence[Block], count: int) -> list[Band]:
    """About `count` bands. Blocks that overlap stay together, since two threads must not finish the same output."""
    free = [0, *(n for n, (a, b) in enumerate(pairwise(blocks), 1) if a.first_output + a.outputs == b.first_output)]
    nearest = (min(bisect_left(free, index * len(blocks) // count), len(free) - 1) for index in range(count))
    edges = sorted({free[index] for index in nearest} | {len(blocks)})
    bands = []
    for first, stop in pairwise(edges):
        low, high = blocks[first], blocks[stop - 1]
        outputs = high.first_output + high.outputs - low.first_output
        inputs = high.first_input + high.inputs - low.first_input
        bands.append(Band(Block(low.first_output, outputs, low.first_input, inputs), first, stop))
    return bands
