"""The tables that the core follows: its turns, and how each tap is gathered from the slots."""

from collections import defaultdict
from itertools import accumulate, chain, product
from math import prod
from typing import NamedTuple

import numpy as np

from convjit.backend.cpu.kernels.gradient.operands import Operand, Operands
from convjit.backend.cpu.kernels.gradient.winograd.slots import Slot, products, slots_along_axes
from convjit.backend.cpu.kernels.gradient.winograd.transforms import (
    Addend,
    Factors,
    Sums,
    Tap,
    TransformRow,
    bits,
    mix_of,
    row_routine,
)
from convjit.backend.cpu.runtime.machine import skewed
from convjit.backend.cpu.runtime.memory import List, Tables
from convjit.backend.cpu.runtime.records import size_of
from convjit.backend.cpu.tiling.boxes import Cut
from convjit.backend.cpu.transfer.pack import Format
from convjit.problem import Problem

_MOST_REGIONS = len(products(3, 2))


class Mixing(NamedTuple):
    """How the rows of a box become factors."""

    mixes: List
    transform_row: TransformRow


class Regions(NamedTuple):
    """The regions, in scratch memory, that hold the factors of a product along x."""

    x: int
    dy: int
    is_paired: bool


class SlotProducts(NamedTuple):
    offset: int
    regions: List


class Turn(NamedTuple):
    x: Mixing
    dy: Mixing  # with no mixes, if the last turn's factors serve
    slots: List


def plan_factors(operand: Operand, channel_bytes: int, pixels: int, tables: Tables) -> Factors:
    """With room for every output to be single."""
    pitch = skewed(channel_bytes)
    region_bytes = (pixels | 1) * pitch
    return Factors(tables.scratch(_MOST_REGIONS * region_bytes), pitch, region_bytes, channel_bytes, operand.x_pitch)


def _regions(piece: list[Slot], field: str) -> tuple[Sums, Sums]:
    """The distinct sums of cells, or of outputs, in a piece's products: those of a pair, and those of a single."""
    own = [each for slot in piece for each in slot.products]
    pairs, singles = ({getattr(each, field) for each in own if each.is_paired == kind} for kind in (True, False))
    return (*sorted(pairs),), (*sorted(singles),)


def plan_turns(problem: Problem, operands: Operands, x: Factors, dy: Factors, slot_bytes: int, tables: Tables) -> List:
    along_z, along_y, along_x = slots_along_axes(problem)
    dtype, copy, dy_regions = problem.sum_dtype, operands.x.cells, _regions([*chain(*along_x)], "outputs")
    by_dy, number = defaultdict(list), 0
    for z, y, piece in product(chain(*along_z), chain(*along_y), along_x):
        x_regions, start, slots = (
            _regions(piece, "cells"),
            z.first * copy.z + y.first * copy.y + piece[0].first * copy.x,
            [],
        )
        for slot in piece:
            regions = [
                Regions(
                    x.start + sum(x_regions, ()).index(each.cells) * x.region_bytes,
                    dy.start + sum(dy_regions, ()).index(each.outputs) * dy.region_bytes,
                    each.is_paired,
                )
                for each in slot.products
            ]
            slots.append(SlotProducts(number * slot_bytes, tables.list(regions)))
            number += 1
        mixes = [mix_of(each.cells, start, operands.x.y_pitch, each.is_paired) for each in y.products]
        dy_mixes = [mix_of(each.outputs, 0, operands.dy.y_pitch, each.is_paired) for each in y.products]
        by_dy[(*dy_mixes,)].append((Mixing(tables.list(mixes), row_routine(dtype, *x_regions)), tables.list(slots)))
    turns = [
        Turn(mixing, Mixing(tables.list(() if index else dy_mixes), row_routine(dtype, *dy_regions)), slots)
        for dy_mixes, alike in by_dy.items()
        for index, (mixing, slots) in enumerate(alike)
    ]
    return tables.list(turns)


def plan_taps(problem: Problem, layout: Format, slot_bytes: int, tables: Tables) -> List:
    strides, addends = [Cut.along(axis).cell_stride for axis in problem.axes], defaultdict(list)
    for number, slots in enumerate(product(*(chain(*pieces) for pieces in slots_along_axes(problem)))):
        for steps in product(*(np.flatnonzero(slot.weights) for slot in slots)):
            tap = tuple(slot.first + step * stride for slot, step, stride in zip(slots, steps, strides, strict=True))
            addends[tap].append((prod(slot.weights[step] for slot, step in zip(slots, steps, strict=True)), number))
    # With the smallest weights first, sums of whole numbers lose their fractions before they grow.
    ordered = [sorted(addends[tap], key=lambda addend: abs(addend[0])) for tap in sorted(addends)]
    listed = [Addend(number * slot_bytes, bits(weight, problem.sum_dtype)) for weight, number in chain(*ordered)]
    edges = tables.list(listed).address + np.array([*accumulate(map(len, ordered), initial=0)]) * size_of(Addend)
    targets = np.array(sorted(addends)) @ layout.strides[:3]
    return tables.list([*map(Tap, edges, edges[1:], targets)])
