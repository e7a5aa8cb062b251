"""The host's time for a warm GPU call, over a stub driver that runs nothing. No GPU is needed, or used."""

import json
import subprocess
import sys
import time
from functools import partial
from statistics import median
from unittest.mock import patch

import pytest

import convjit
from bench.harness.results import Figure
from bench.harness.workloads import named
from convjit import dispatch
from tests.gpu import stub

BEFORE, TARGET = "up to the first launch", 6  # us


def test_host_time_over_a_stub_driver(record):
    for package in "cupy", "numba_cuda":
        pytest.importorskip(package)

    def measure():
        done = subprocess.run([sys.executable, "-m", __name__], stdout=subprocess.PIPE, check=True)
        return [
            Figure(f"host time over a stub driver, {call}", value, "us", most=TARGET if BEFORE in call else None)
            for call, value in json.loads(done.stdout).items()
        ]

    record(measure, backend="stub driver")


LAUNCHES = []  # when CuPy would have been asked for each, where that is noted instead


def one_call(call):
    LAUNCHES.clear()
    start = time.perf_counter()
    call()
    end = time.perf_counter()
    return min(LAUNCHES, default=end) - start


def microseconds(label, backend, empty, *rows):
    """Through the real libraries, and with the result's allocation."""
    for row in named(*rows):
        x, w = row.data()
        cells, weights, options = empty(x.shape, x.dtype), empty(w.shape, w.dtype), row.options | {"backend": backend}
        calls = {
            "conv2d": partial(convjit.conv2d, cells, weights, **options),
            "Conv": partial(convjit.Conv(w, **options), cells),
        }
        for name, call in calls.items():
            best = min(median(one_call(call) for _ in range(500)) for _ in range(10))
            yield f"{label} ({name}, {row.name})", best * 1e6


def main():
    stub.install()
    import cupy
    from numba import cuda

    on_cupy = "cupy", cupy.empty, "tiny_5x5", "resnet_56"
    times = dict(microseconds("a whole call on CuPy arrays", *on_cupy))
    times |= microseconds("a whole call on Numba arrays", "numba-cuda", cuda.device_array, "tiny_5x5")
    dispatch.forget_plans()
    with patch("convjit.backend.cupy.runtime.load", return_value=lambda *_: LAUNCHES.append(time.perf_counter())):
        times |= microseconds(f"{BEFORE} on CuPy arrays", *on_cupy)
    print(json.dumps(times))


if __name__ == "__main__":
    # The stub computes nothing, so a trial would mean nothing. Its card has an identity, and so verdicts, of its own.
    with patch("convjit.backend.cupy.trial.fault", return_value=None):
        main()
