"""Training on the CPU, against PyTorch."""

from functools import partial

import pytest

from bench.harness import training
from bench.harness.race import wall_clock


@pytest.mark.parametrize("row", training.ROWS, ids=str)
def test_backward(record, row):
    record(partial(training.race_layer, row, "cpu", wall_clock), row)
