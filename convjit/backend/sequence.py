"""Runs passes one after another from Python, on host arrays."""

from collections.abc import Sequence
from typing import Any

from convjit.arrays import results
from convjit.backend import Packs, Runner
from convjit.problem import Spec


def link(passes: Sequence[Runner], temporaries: Sequence[Spec]) -> Runner:
    def run(operands: Sequence[Any], packs: Packs | None) -> None:
        buffers = [*operands, *(results.empty(spec, spec.nbytes) for spec in reversed(temporaries))]
        for run_pass in passes:
            run_pass(buffers, packs)

    return passes[0] if len(passes) == 1 and not temporaries else run
