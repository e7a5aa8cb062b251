"""Narrow types against our own direct float32 kernels."""

from functools import partial

import numpy as np
import pytest
from ml_dtypes import bfloat16

from bench.harness.entrants import TOLERANCES, calls, kernel_name
from bench.harness.race import duel
from bench.harness.workloads import aligned, named, random

TYPES = {  # of x and w
    "float16": (np.float16, np.float16),
    "bfloat16": (bfloat16, bfloat16),
    "int8": (np.int8, np.int8),
    "uint8_int8": (np.uint8, np.int8),
}


@pytest.mark.parametrize("name", TYPES)
@pytest.mark.parametrize("row", named("resnet_28", "resnet_stem", "mobilenet", "gray_7"), ids=str)
def test_narrow(record, row, name):
    # Small whole numbers are the same in every type.
    x, w = random(row.shapes[0], np.uint8) % 8, random(row.shapes[1], np.int8, seed=1) % 7 - 3

    def typed(*dtypes):
        return [aligned(array.astype(dtype)) for array, dtype in zip((x, w), dtypes, strict=True)]

    narrow = typed(*TYPES[name])
    direct = {"float32": calls(row, *typed(np.float32, np.float32), precision="highest")["Conv"]}
    ours = calls(row, *narrow)["Conv"]
    measure = partial(duel, "types", ours, direct, row.expected(x, w), tolerance=TOLERANCES.get(name, 0))
    record(measure, row, family=name, kernel=kernel_name(row, *narrow))
