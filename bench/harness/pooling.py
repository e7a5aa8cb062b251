"""The rows for pooling and `pad`, which the CPU and the GPU share."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import convjit
from bench.harness.race import Expected
from bench.harness.workloads import Workload


def _row(
    name: str, family: str, shape: tuple[int, ...], window: int, stride: int, pad: int, mode: str = "zeros"
) -> Workload:
    batch, size, channels = shape[0], shape[1:-1], shape[-1]
    row = Workload(name, family, batch, size, channels, channels, (window,) * len(size), stride)
    return replace(row, groups=channels, padding=pad, mode=mode, gpu_batch=16 * batch)


# The family is the function's name. As in PyTorch, an average counts padded zeros and a maximum ignores them.
ROWS = [
    _row("small", "max_pool1d", (1, 128, 16), 2, 2, 0),
    _row("large", "max_pool1d", (4, 16000, 64), 4, 4, 0),
    _row("small", "max_pool2d", (1, 28, 28, 6), 2, 2, 0),
    _row("large", "max_pool2d", (8, 112, 112, 64), 3, 2, 1),
    _row("small", "max_pool3d", (1, 8, 8, 8, 8), 2, 2, 0),
    _row("large", "max_pool3d", (1, 48, 64, 64, 32), 2, 2, 0),
    _row("small", "avg_pool1d", (1, 128, 16), 3, 1, 1),
    _row("large", "avg_pool1d", (4, 16000, 64), 4, 2, 1),
    _row("small", "avg_pool2d", (1, 14, 14, 32), 2, 2, 0),
    _row("large", "avg_pool2d", (8, 35, 35, 288), 3, 1, 1),
    _row("small", "avg_pool3d", (1, 8, 8, 8, 8), 2, 2, 0),
    _row("large", "avg_pool3d", (1, 48, 64, 64, 32), 3, 2, 1),
    *(
        _row(f"{name}_{mode}", "pad", shape, 1, 1, 2, mode)
        for name, shape in (("small", (1, 32, 32, 3)), ("large", (4, 128, 128, 64)))
        for mode in ("zeros", "reflect", "replicate", "circular")
    ),
]


def function(row: Workload, x: Any, **options: Any) -> Callable[[], Any]:
    if row.family == "pad":
        return partial(convjit.pad, x, int(row.padding), padding_mode=row.mode, **options)
    if row.family.startswith("avg"):
        options["padding_mode"] = row.mode
    return partial(getattr(convjit, row.family), x, row.kernel, stride=row.stride, padding=row.padding, **options)


def expected(row: Workload, x: np.ndarray) -> Expected:
    return Expected(slice(1), function(row, x[:1].astype(np.float64), backend="numpy")())
