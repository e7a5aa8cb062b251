"""Our side of a race on one row: `conv2d(x, w)` and `Conv(w)(x)`."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import convjit
from bench.harness.race import Contender
from bench.harness.workloads import Workload

# Relative L2 error. These catch a wrong result, the peers' too; the tests hold convjit to its own, tighter bounds.
TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "fast": 1e-2, "float16": 2e-3, "bfloat16": 2e-2}


def calls(row: Workload, x: Any, w: Any, read: Callable = np.asarray, **options: Any) -> dict[str, Contender]:
    options = row.options | options
    function, layer = getattr(convjit, f"conv{row.rank}d"), convjit.Conv(w, **options)
    tolerance = TOLERANCES.get(options.get("precision", ""))
    runs = {"conv2d": partial(function, x, w, **options), "Conv": partial(layer, x)}
    return {name: Contender(run, read, tolerance) for name, run in runs.items()}


def kernel_name(row: Workload, x: Any, w: Any, **options: Any) -> str:
    return ", ".join(re.findall(r"(\S.*): chosen", convjit.explain(x, w, **row.options | options)))
