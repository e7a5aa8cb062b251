"""Joins planned passes into one plan, which Python runs with a single call."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from convjit import hosting
from convjit.backend import Packs
from convjit.backend.cpu import tuning
from convjit.backend.cpu.runtime import threads
from convjit.backend.cpu.runtime.entry import python_entry
from convjit.backend.cpu.runtime.fingerprint import fingerprinter
from convjit.backend.cpu.runtime.machine import LINE
from convjit.backend.cpu.runtime.memory import Tables
from convjit.backend.cpu.runtime.operands import check_routine, expect
from convjit.backend.cpu.runtime.run import SPARE_WORKSPACE, Plan
from convjit.backend.cpu.runtime.schedule import Place, Scheduled, Step, work_routine
from convjit.counts import round_up
from convjit.problem import Spec


class Packing(NamedTuple):
    """Steps that fill `nbytes` of shared memory from the weights alone."""

    steps: Sequence[Step] = ()
    nbytes: int = 0
    key: str | None = None  # if the weights stay the same from call to call; equal keys mean equal contents
    is_read_whole: bool = False  # by each thread, rather than only the part that it would pack


@dataclass(frozen=True)
class Pass:
    """What a kernel's `plan` gives: steps that take about `cycles`, and the tables that they read."""

    tables: Tables
    steps: Sequence[Step]
    cycles: float
    packing: Packing = Packing()  # noqa: RUF009
    shared_bytes: int = 0  # for a pass with no packing, whose steps hand results on to each other


class Linked:
    """Passes in order. Called with `packs`, it keeps there the weights that it packs.

    With `specs`, it takes five operands of any kind, but runs only if they are NumPy arrays like those and `out` is
    apart from the rest. Otherwise it returns `DIFFERS` or `OVERLAPS`.
    """

    def __init__(
        self, passes: Sequence[Pass], temporaries: Sequence[Spec], specs: Sequence[Spec | None] | None = None
    ) -> None:
        self._passes, self._temporaries, self._specs, self._tables = passes, temporaries, specs, Tables()
        self._keepable = {each.packing.key: each for each in passes if each.packing.key and each.packing.steps}
        self._kept_key = repr([*self._keepable])
        self.is_threaded = threads.useful_threads(sum(each.cycles for each in passes)) > 1
        self._run = python_entry()

    def __call__(self, operands: Sequence[Any], packs: Packs | None) -> Any:
        most_threads = threads.available() if self.is_threaded else 1
        if packs is None:
            return self._run(self._packing_plan, tuple(operands), 0, most_threads)
        kept = packs.get(self._kept_key) or self.keep_weights(operands, packs)
        return self._run(self._packed_plan, tuple(operands), kept[0], most_threads)

    def run_at(self, addresses: tuple[int | None, ...], most_threads: int) -> None:
        """A call on the addresses of operands that are not NumPy's."""
        most_threads = min(most_threads, threads.available()) if self.is_threaded and most_threads > 1 else 1
        self._run(self._packing_plan, addresses, 0, most_threads)

    def checking(self, specs: Sequence[Spec | None]) -> "Linked":
        return Linked(self._passes, self._temporaries, specs)

    fingerprinter = staticmethod(fingerprinter)

    def plan(self, keeps_weights: bool) -> Plan:
        sizes, kept = [spec.nbytes for spec in self._temporaries], [*self._keepable] if keeps_weights else []
        plan = _lay_out(self._passes, sizes, kept, self._tables)
        return plan._replace(check=check_routine(), expected=expect(self._specs, self._tables)) if self._specs else plan

    def keep_weights(self, operands: Sequence[Any], packs: Packs) -> tuple[int, np.ndarray]:
        """Pack the weights that `packs` lacks. Return the address of a list of them all, and the list."""
        fresh = {key: _aligned(each.packing.nbytes) for key, each in self._keepable.items() if key not in packs}
        if fresh:
            tables, passes = Tables(), [self._keepable[key] for key in fresh]
            alone = [Pass(p.tables, (), p.packing.nbytes * tuning.PACKED_BYTE_CYCLES, p.packing) for p in passes]
            plan = _lay_out(alone, [], [*fresh], tables, packs_kept=True)
            addresses = tables.list([memory.ctypes.data for memory in fresh.values()]).address
            most_threads = threads.available() if threads.useful_threads(plan.cycles) > 1 else 1
            self._run(tables.add(plan), tuple(operands), addresses, most_threads)
        for key, memory in fresh.items():
            packs.setdefault(key, memory)
        kept = np.array([packs[key].ctypes.data for key in self._keepable], np.int64)
        return packs.setdefault(self._kept_key, (kept.ctypes.data, kept))

    @hosting.cached_attribute
    def _packing_plan(self) -> int:
        return self._tables.add(self.plan(keeps_weights=False))

    @hosting.cached_attribute
    def _packed_plan(self) -> int:
        return self._tables.add(self.plan(keeps_weights=True))


def _aligned(nbytes: int) -> np.ndarray:
    memory = np.empty(nbytes + 2 * LINE, np.uint8)
    return memory[-memory.ctypes.data % LINE :]


def _packs_privately(planned: Pass) -> bool:
    """Packing weights again can cost a thread less than waiting for them and fetching them from another core."""
    most = tuning.PRIVATE_PACKING_BYTES
    if not planned.packing.is_read_whole:
        most = min(most, tuning.FREE_PACKING_BYTES + int(planned.cycles))
    return not planned.shared_bytes and planned.packing.nbytes <= most / threads.useful_threads(planned.cycles)


def _scratch_gap(nbytes: int) -> int:
    """Prefetchers run dozens of rows ahead of a column, and would pull one thread's scratch into another's cache."""
    least, most = tuning.SCRATCH_GAP_BYTES
    return min(max(round_up(tuning.SCRATCH_GAP_GROWTH * nbytes, LINE), least), most)


def _lay_out(
    passes: Sequence[Pass],
    temporary_bytes: Sequence[int],
    kept: Sequence[Any],
    tables: Tables,
    packs_kept: bool = False,
) -> Plan:
    """`kept` has the keys of the weights that outlive the call. Other passes take turns with one more temporary."""
    steps, jobs, shared_bytes, scratch_bytes = [], 0, 0, 0
    shared_slot = ~len(temporary_bytes)
    for planned in passes:
        packing, scratch = planned.packing, planned.tables.scratch_bytes
        is_kept = packing.key in kept
        is_private = not is_kept and _packs_privately(planned)
        if is_kept:
            shared = Place(shared_slot - 1 - kept.index(packing.key), 0)
        elif is_private:
            shared, scratch = Place(0, scratch), scratch + packing.nbytes + LINE
        else:
            shared, shared_bytes = Place(shared_slot, 0), max(shared_bytes, packing.nbytes, planned.shared_bytes)
        scratch_bytes, own_jobs = max(scratch_bytes, scratch), sum(step.jobs for step in planned.steps)
        if is_private:
            steps += [Scheduled(step, 0, jobs + own_jobs, 0, True, shared, True) for step in packing.steps]
        least_stolen = int(tuning.CYCLES_TO_STEAL * own_jobs / max(planned.cycles, 1))
        for step in (*(() if is_private or (is_kept and not packs_kept) else packing.steps), *planned.steps):
            steps.append(Scheduled(step, jobs, jobs + step.jobs, least_stolen, False, shared, is_private))
            jobs += step.jobs
    sizes = (round_up(nbytes, LINE) + LINE for nbytes in (*temporary_bytes, shared_bytes))
    *offsets, total = accumulate(sizes, initial=0)
    cycles = min(int(sum(planned.cycles for planned in passes)), 2**62)
    return Plan(
        steps=tables.list(steps),
        jobs=jobs,
        cycles=cycles,
        temporaries=tables.list(offsets),
        temporary_bytes=total,
        kept_weights=len(kept),
        scratch_pitch=round_up(scratch_bytes, LINE)
        + (_scratch_gap(scratch_bytes) if threads.useful_threads(cycles) > 1 else 0),
        work=work_routine(),
        team=threads.TEAM.address,
        spare_workspace=SPARE_WORKSPACE.address,
        array_type=id(np.ndarray),
        int_type=id(int),
    )
