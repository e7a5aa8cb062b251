"""Runs passes one after another from Python, for the back ends that cannot join them."""

from collections.abc import Sequence
from typing import Any

from convjit.arrays import results
from convjit.arrays.libraries import DeviceArray
from convjit.backend import Packs, Runner
from convjit.problem import FIRST, Spec


def link(passes: Sequence[Runner], temporaries: Sequence[Spec]) -> Runner:
    def run(operands: Sequence[Any], packs: Packs | None) -> None:
        buffers = [*operands, *(_temporary(spec, operands[FIRST]) for spec in reversed(temporaries))]
        for run_pass in passes:
            run_pass(buffers, packs)

    return passes[0] if len(passes) == 1 and not temporaries else run


def _temporary(spec: Spec, x: Any) -> Any:
    if not isinstance(x, DeviceArray):
        return results.empty(spec, spec.nbytes)
    owner, pointer = x.stream.scratch(spec.nbytes)
    return DeviceArray(*spec, pointer, x.stream, owner)
