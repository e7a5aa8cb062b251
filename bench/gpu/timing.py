"""The GPU's clocks and measured limits. All work goes to the default stream, which PyTorch and CuPy share."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from statistics import median

import torch

from bench.harness.race import Run, wall_clock
from bench.harness.workloads import Workload

DEVICE = "cuda"
_CALLS = 6  # in one turn


def device_clock(run: Run) -> list[float]:
    """Device events around each call. The flush before it also hides the time that the host takes to launch it."""
    pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_CALLS)]
    for start, end in pairs:
        _cache_filler().zero_()
        start.record()
        run()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) / 1000 for start, end in pairs]


def waiting_clock(run: Run) -> list[float]:
    """The wall clock, from the call until the GPU has finished."""
    return wall_clock(lambda: (run(), torch.cuda.synchronize()))


@contextmanager
def cudnn(tf32: bool = False) -> Iterator[None]:
    """Autotuned, and in strict float32 unless `tf32`."""
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=tf32):
        yield


def copier(nbytes: int) -> Run:
    """A copy that reads and writes `nbytes` in all."""
    source, target = torch.ones(2, nbytes // 32 * 4, device=DEVICE)
    return partial(target.copy_, source)


def limits(row: Workload) -> dict[str, object]:
    """The peak is cuBLAS's in the row's own type, without TF32, so split products on tensor cores can pass it."""
    return row.limits(_matrix_peak(row.dtype), row.nbytes / median(device_clock(copier(row.nbytes))))


@cache
def _matrix_peak(dtype: str) -> float:
    size = 8192
    matrix = torch.ones(size, size, dtype=getattr(torch, dtype), device=DEVICE)
    return 2 * size**3 / min(device_clock(partial(torch.mm, matrix, matrix)))


@cache
def _cache_filler() -> torch.Tensor:
    return torch.empty(512 << 20, dtype=torch.uint8, device=DEVICE)  # several times any GPU's L2 cache
