"""Whole steps of gradient descent on the CPU: converted networks against PyTorch."""

from functools import partial

import pytest

from bench.harness import steps
from bench.harness.race import wall_clock
from bench.harness.results import Figure
from bench.networks import NETWORKS

BATCH = 8


@pytest.mark.parametrize("name", NETWORKS)
def test_step(record, name):
    record(partial(steps.race_step, NETWORKS[name], "cpu", wall_clock, BATCH), f"{name}, batch {BATCH}")


@pytest.mark.parametrize(("model", "batch", "least_saving"), [("resnet18", 4, None), ("style", 1, 20)])
def test_kept_memory(record, model, batch, least_saving):
    def measure():
        ours, theirs = steps.saved_megabytes(steps.MODELS[model], batch)
        return [
            Figure(f"kept for the backward pass, PyTorch ({model})", theirs, "MB"),
            Figure(f"kept for the backward pass, converted ({model})", ours, "MB"),
            Figure(f"less kept for the backward pass ({model})", 100 * (1 - ours / theirs), "%", least=least_saving),
        ]

    record(measure)
