"""Random layers, each timed on every kernel that takes it."""

import random
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from bench.harness.arrays import empty, to_first, to_oihw
from bench.harness.draws import draw_layer
from bench.harness.workloads import Workload
from convjit import backend, dispatch
from convjit.backend.cpu.simplify import simplify
from convjit.problem import OPERATIONS, Problem, Spec

_MOST_FLOP, _MOST_BYTES = 5e8, 20 << 20
_HOPELESS = 6  # times the cheapest estimate; such a kernel is not timed


class Layer(NamedTuple):
    row: Workload
    layout: str
    keeps_weights: bool

    def __str__(self) -> str:
        return f"{self.row.name}, {self.layout}{', Conv' * self.keeps_weights}"

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """Of x, w and the result."""
        x, w, y = (np.broadcast_to(0, shape) for shape in self.row.shapes)
        return [
            each.shape
            for each in ((x, w, y) if self.layout == "channels_last" else (to_first(x), to_oihw(w), to_first(y)))
        ]

    def problem(self) -> Problem:
        options = {**self.row.options, "layout": self.layout, "reuses_weights": self.keeps_weights}
        specs = [Spec.dense(shape, np.dtype(self.row.dtype)) for shape in self.shapes[:2]]
        call = OPERATIONS[f"conv{self.row.rank}d"].describe([*specs, None, None, None], options)
        (problem,) = call.problems
        return simplify(problem)


def layers(seed: int, count: int) -> list[Layer]:
    rng = random.Random(seed)

    def each() -> Iterator[Layer]:
        while True:
            if (row := draw_layer(rng, "convolution")) and row.flop < _MOST_FLOP and row.nbytes < _MOST_BYTES:
                yield Layer(row, rng.choice(["channels_last", "channels_first"]), rng.random() < 0.5)

    return list(islice(each(), count))


def time_kernels(layer: Layer, clock: Callable[[], float] = time.perf_counter) -> tuple[str, dict[str, float]]:
    """The kernel that the dispatcher chooses, and the best of a few alternating timings of each, in seconds."""
    x, w, out = (empty(shape, layer.row.dtype) for shape in layer.shapes)
    for array in x, w:
        array.reshape(-1)[:] = np.resize(np.random.default_rng(0).standard_normal(1009), array.size)
    problem, cpu = layer.problem(), backend.load("cpu")
    costs = {kernel: kernel.cost(problem) for kernel in cpu.KERNELS if not kernel.declines(problem)}
    operands, packs = (x, w, None, None, out), {} if layer.keeps_weights else None
    runs = {
        kernel.name: partial(cpu.link([kernel.plan(problem)], []), operands, packs)
        for kernel, cost in costs.items()
        if cost < _HOPELESS * min(costs.values())
    }
    seconds = dict.fromkeys(runs, np.inf)
    for _ in range(4):
        for name, run in runs.items():
            for _ in range(3 if seconds[name] < 2 * min(seconds.values()) else 1):
                start = clock()
                run()
                seconds[name] = min(seconds[name], clock() - start)
    return dispatch.choose(cpu.KERNELS, problem).name, seconds
