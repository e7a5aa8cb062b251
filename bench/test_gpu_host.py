"""The host's time for a warm GPU call, over a stub driver that runs nothing. No GPU is needed, or used."""

import json
import subprocess
import sys
import timeit
from functools import partial

import pytest

from bench.harness.results import Figure
from bench.harness.workloads import named

TARGET = 6  # us


def test_host_time_over_a_stub_driver(record):
    for package in "cupy", "numba_cuda":
        pytest.importorskip(package)

    def measure():
        done = subprocess.run([sys.executable, "-m", __name__], stdout=subprocess.PIPE, check=True)
        return [
            Figure(f"host time of {call}, over a stub driver", time, "us", most=TARGET if "CuPy" in call else None)
            for call, time in json.loads(done.stdout).items()
        ]

    record(measure, backend="stub driver")


def microseconds():
    """Whole calls through the real libraries: the result's allocation and the launches are included."""
    from tests.gpu import stub

    stub.install()
    import cupy
    from numba import cuda

    import convjit

    times = {}
    for label, backend, empty, rows in (
        ("CuPy", "cupy", cupy.empty, named("tiny_5x5", "resnet_56")),
        ("Numba", "numba-cuda", cuda.device_array, named("tiny_5x5")),
    ):
        for row in rows:
            x, w = row.data()
            options = row.options | {"backend": backend}
            cells, weights = empty(x.shape, x.dtype), empty(w.shape, w.dtype)
            calls = {
                "conv2d": partial(convjit.conv2d, cells, weights, **options),
                "Conv": partial(convjit.Conv(w, **options), cells),
            }
            for name, call in calls.items():
                call()
                times[f"`{name}` on {label} arrays, {row.name}"] = min(timeit.repeat(call, number=500, repeat=9)) * 2000
    return times


if __name__ == "__main__":
    from unittest.mock import patch

    # The stub computes nothing, so a trial would mean nothing. Its card has an identity of its own.
    with patch("convjit.backend.cupy.trial.fault", return_value=None):
        print(json.dumps(microseconds()))
