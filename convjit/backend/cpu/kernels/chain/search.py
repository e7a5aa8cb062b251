"""Chooses which neighbouring passes to chain: the cut of the whole list that moves least memory for its extra work."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

from convjit import backend, dispatch
from convjit.backend import Kernel
from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels.chain.slabs import can_cut, outer_axis, rows_written
from convjit.backend.cpu.runtime.threads import useful_threads
from convjit.backend.cpu.simplify import simplify
from convjit.counts import ceil_div, round_up
from convjit.problem import Direction, Problem, View
from convjit.problem.host_passes import Chain, Repeat

# These give the same bits however an image is cut, and once their weights are packed they read only those.
_KERNELS = ("direct", "depthwise")


class _Layer(NamedTuple):
    problem: Problem
    kernel: Kernel
    cycles: float


def find_chains(passes: Sequence[Any], spare_slots: Container[int]) -> list[Any]:
    """`passes`, with some runs of them as chains. Nothing else reads the buffers in `spare_slots`."""
    passes = [
        replace(each, passes=(*find_chains(each.passes, spare_slots),)) if isinstance(each, Repeat) else each
        for each in passes
    ]
    uses = Counter(view.slot for each in passes for view in each.views)
    layers = [*map(_as_layer, passes)]
    best: list[tuple[float, list[Any]]] = [(0, [])]  # for the first n passes: the cycles saved, and how
    for stop, each in enumerate(passes, 1):
        options = [(best[-1][0], [*best[-1][1], each])]
        run: list[_Layer] = []
        for layer in reversed(layers[max(stop - tuning.LONGEST_CHAIN, 0) : stop]):
            if layer is None or (run and not _feeds(layer.problem.y, run[0].problem.x, uses, spare_slots)):
                break
            run.insert(0, layer)
            if len(run) > 1 and (found := _chained(run)):
                saved, before = best[stop - len(run)]
                options.append((saved + found[0], [*before, found[1]]))
        best.append(max(options, key=lambda option: option[0]))
    return best[-1][1]


def _as_layer(one_pass: Any) -> _Layer | None:
    if not isinstance(one_pass, Problem) or one_pass.direction is not Direction.FORWARD:
        return None
    cpu, whole = backend.load("cpu"), simplify(one_pass)
    if cpu.lower(one_pass, -1) != [whole]:
        return None
    kernel = dispatch.choose(cpu.KERNELS, whole)
    return _Layer(one_pass, kernel, kernel.cost(whole)) if kernel.name in _KERNELS else None


def _feeds(y: View, x: View, uses: Counter, spare_slots: Container[int]) -> bool:
    return y == x and y.slot in spare_slots and uses[y.slot] == 2


def _nbytes(view: View | None) -> int:
    return prod(view.shape) * view.dtype.itemsize if view else 0


def _chained(layers: Sequence[_Layer]) -> tuple[float, Chain] | None:
    """The cycles that a chain of these saves, in the fewest slabs that fit the cache and give threads equal shares."""
    problems, cycles = [layer.problem for layer in layers], sum(layer.cycles for layer in layers)
    number, batch, threads = outer_axis(problems[-1]), problems[0].batch, useful_threads(cycles)
    axes, weight_bytes = [problem.axes[number] for problem in problems], sum(_nbytes(p.w) for p in problems)
    if not all(map(can_cut, axes)) or any(axis.end > axis.size + axis.after for axis in axes):
        return None

    def shares(slabs: int) -> list[float]:
        """Of each layer's rows, for a tall slab in the middle."""
        height = ceil_div(axes[-1].outputs, slabs)
        first = (axes[-1].outputs - height) // 2 if slabs > 2 else 0
        rows = rows_written(problems, number, range(first, first + height))
        return [len(written) / axis.outputs for written, axis in zip(rows, axes, strict=True)]

    def fits(slabs: int) -> bool:
        between = sum(share * _nbytes(p.y) / batch for share, p in zip(shares(slabs)[:-1], problems, strict=False))
        return between + weight_bytes <= tuning.CHAIN_BYTES

    counts = range(1, axes[-1].outputs + 1)
    if (fewest := bisect_left(counts, True, key=fits) + 1) not in counts:
        return None

    def extra_cycles(slabs: int) -> float:
        each = sum(
            share * layer.cycles / batch + tuning.SLAB_CYCLES
            for share, layer in zip(shares(slabs), layers, strict=True)
        )
        return round_up(slabs * batch, threads) * each - cycles

    slabs = min(counts[fewest - 1 :][: 2 * threads], key=extra_cycles)
    saved = sum(_handover_cycles(_nbytes(problem.y), threads) for problem in problems[:-1])
    saved -= extra_cycles(slabs) + (threads - 1) * weight_bytes / tuning.SHARED_BYTES_PER_CYCLE
    return saved, Chain((*problems,), tuple(layer.kernel.name for layer in layers), slabs)


def _handover_cycles(nbytes: int, threads: int) -> float:
    """To wait for all threads, write a tensor and read it again."""
    outside = max(nbytes - threads * tuning.L2_ROOM, 0)
    return (
        threads * tuning.BARRIER_CYCLES
        + nbytes / tuning.SHARED_BYTES_PER_CYCLE
        + outside / tuning.SPILLED_BYTES_PER_CYCLE
    )
