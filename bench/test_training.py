"""Training on the CPU, against PyTorch."""

from functools import partial

import pytest

from bench.harness import training
from bench.harness.race import wall_clock
from bench.harness.results import Figure


@pytest.mark.parametrize("row", training.ROWS, ids=str)
def test_backward(record, row):
    record(partial(training.race_layer, row, "cpu", wall_clock), row)


@pytest.mark.parametrize(("model", "batch", "least_saving"), [("resnet18", 4, None), ("style", 1, 20)])
def test_step(record, model, batch, least_saving):
    ours, theirs = training.saved_megabytes(model, batch)
    figures = [
        Figure(f"kept for the backward pass, PyTorch ({model})", theirs, "MB"),
        Figure(f"kept for the backward pass, converted ({model})", ours, "MB"),
        Figure(f"less kept for the backward pass ({model})", 100 * (1 - ours / theirs), "%", least=least_saving),
    ]
    record(partial(training.race_step, model, "cpu", wall_clock, batch), model, figures=figures)
