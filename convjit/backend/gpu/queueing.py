"""Queues programs on a stream, with the memory that they need."""

from collections.abc import Sequence
from itertools import accumulate
from operator import add, itemgetter
from typing import Any

import numpy as np

from convjit.arrays import device, driver, graphs, pool
from convjit.arrays.libraries import DeviceArray, Stream
from convjit.backend import Kernel, Packs
from convjit.backend.gpu import arguments
from convjit.backend.gpu.program import Binder, Designer, Launcher, Program, Tables, design
from convjit.counts import round_up
from convjit.problem import FIRST, Problem, Spec
from convjit.problem.activations import slopes_of


def kernel(name: str, designer: Designer, bind: Binder) -> Kernel:
    return Kernel(
        name,
        declines=lambda problem: reason if isinstance(reason := design(designer, problem), str) else None,
        cost=lambda problem: design(designer, problem).microseconds,
        plan=lambda problem: Pass(problem, design(designer, problem), bind),
    )


class Pass:
    """What a kernel's `plan` gives. It compiles and uploads at its first call, on the device that is then current."""

    def __init__(self, problem: Problem, program: Program, bind: Binder, index: np.dtype | None = None) -> None:
        problem = arguments.oriented(problem)
        self._problem, self._program, self._binder = problem, program, bind
        self._index = program.index_type(problem) if index is None else index
        slots, offsets = zip(*(view[:2] if view else (FIRST, 0) for view in arguments.views(problem)), strict=True)
        self._pick, self._offsets = itemgetter(*slots), offsets if any(offsets) else None
        self._bound: list[tuple[DeviceArray, list[Launcher]]] = []
        packing = program.launches[0]
        keeps_packs = program.packs and problem.reuses_weights and slots[1] >= 0  # a temporary's contents change
        self._recipe = repr((problem.w, packing.constants, packing.tiling)) if keeps_packs else None

    def __call__(self, addresses: Sequence[int], stream: Stream, packs: Packs | None) -> None:
        if not self._bound:
            with driver.outside_graphs():
                self._bound.append(self._bind())
        launchers, scratch = self._bound[0][1], 0
        pointers = self._pick(addresses)
        if self._offsets:
            pointers = (*map(add, pointers, self._offsets),)
        if self._recipe and packs is not None and (packed := self._packed(pointers, stream, packs)):
            launchers, scratch = launchers[1:], packed.pointer
        elif self._program.scratch_bytes:
            _owner, scratch = stream.scratch(self._program.scratch_bytes)
        pointers += (scratch,)
        for launcher in launchers:
            launcher(pointers, stream)

    def _packed(self, pointers: Sequence[int], stream: Stream, packs: Packs) -> driver.Memory | None:
        """The weights as `packs` keeps them. A graph cannot wait for them, so if it comes first it packs its own."""
        packed = packs.get(key := (self._recipe, stream.device))
        if packed is None and not driver.is_capturing(stream.handle):
            packed = pool.allocate(self._program.scratch_bytes)
            self._bound[0][1][0]([*pointers, packed.pointer], stream)
            driver.synchronize(stream.handle)  # later calls may come on any stream
            packed = packs.setdefault(key, packed)
        return packed

    def _bind(self) -> tuple[DeviceArray, list[Launcher]]:
        problem, program, index = self._problem, self._program, self._index
        fields, borders = arguments.geometry(problem)
        records = [arguments.record({"problem": fields, **launch.tiling}, index) for launch in program.launches]
        slopes = slopes_of(problem.activation, problem.y.shape[4], problem.sum_dtype)
        parts = [problem.fill, borders.astype(index), program.tables().astype(index), slopes, *records]
        padded = [part.tobytes().ljust(round_up(part.nbytes + 1, 16), b"\0") for part in parts]
        memory = device.resident(np.frombuffer(b"".join(padded), np.uint8))
        fill, borders_at, own, slopes_at, *starts = accumulate(map(len, padded[:-1]), initial=memory.pointer)
        return memory, [
            self._binder(launch, record, Tables(fill, borders_at, own, slopes_at, start))
            for launch, record, start in zip(program.launches, records, starts, strict=True)
        ]


class Linked:
    """Passes in order, and the temporaries between them."""

    def __init__(self, passes: Sequence[Pass], temporaries: Sequence[Spec]) -> None:
        self._passes, self._temporaries = passes, [spec.nbytes for spec in reversed(temporaries)]

    def __call__(self, operands: Sequence[Any], packs: Packs | None) -> None:
        self.queue([0 if array is None else array.pointer for array in operands], operands[FIRST].stream, packs)

    def queue(self, addresses: list[int], stream: Stream, packs: Packs | None) -> None:
        """The same, given the operands' addresses."""
        if graph := graphs.recording(stream.handle):
            graph.keep(self, packs)
        if self._temporaries:
            temporaries = [*map(stream.scratch, self._temporaries)]
            addresses = addresses + [pointer for _, pointer in temporaries]
        for queue_pass in self._passes:
            queue_pass(addresses, stream, packs)
