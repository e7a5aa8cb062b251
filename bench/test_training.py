"""A layer's forward and backward passes on the CPU, against PyTorch's."""

from functools import partial

import pytest

from bench.harness import training
from bench.harness.race import wall_clock
from bench.harness.workloads import SHAPES, read

ROWS = [
    row
    for name in ("workloads", "other", "unseen")
    for row in read(SHAPES / f"{name}.csv")
    if row.family in training.FAMILIES
]


@pytest.mark.parametrize("row", ROWS, ids=str)
def test_backward(record, row):
    record(partial(training.race_layer, row, "cpu", wall_clock, both_layouts=True), row)
