"""Pools and separable filters at any window, against the best of OpenCV, SciPy, PyTorch and NumPy."""

import sys
from functools import partial
from statistics import median

import numpy as np
import pytest

import convjit
from bench.harness.process import call_afresh, peak_rise
from bench.harness.race import Contender, duel, wall_clock
from bench.harness.results import Figure
from bench.harness.windows import Windows
from bench.peers import windows

IMAGE = (1411, 1411)
NETWORK_GLOBAL_POOLS = [(1, 2048, 7), (1, 480, 14), (8, 96, 56)]  # batch, channels and side

JOBS = {
    "mean": [
        *(Windows("avg_pool", IMAGE, (taps, taps)) for taps in (15, 69, 179)),
        Windows("avg_pool", (1080, 1920), (31, 31), "uint8", channels=3),
        Windows("avg_pool", (2_000_000,), (8000,)),
        Windows("avg_pool", (64, 200, 200), (11, 21, 21), "uint16"),
    ],
    "maximum": [
        *(
            Windows("max_pool", IMAGE, (taps, taps), dtype, mode="zeros")
            for dtype in ("uint8", "float32")
            for taps in (15, 69, 179)
        ),
        Windows("min_pool", (2048, 2048), (51, 51), "uint16", mode="zeros"),
        Windows("max_pool", (2_000_000,), (1000,), "float64"),
        Windows("max_pool", (64, 200, 200), (11, 21, 21)),
        Windows("max_pool", (20, 20), (13, 13), channels=512, mode="zeros"),
    ],
    "separable": [
        Windows("separable", (60, 128, 128), (81, 241, 241)),
        Windows("separable", (1000, 1500), (121, 121), "float64"),
        *(Windows("separable", size, (taps, taps)) for size in ((96, 96), (1024, 1024)) for taps in (5, 21)),
        *(
            Windows("separable", size, (taps, taps), "uint8", channels=3)
            for size in ((224, 224), (1080, 1920))
            for taps in (5, 21)
        ),
        *(
            Windows("sobel", size, (3, 3), dtype)
            for size in ((128, 128), (1080, 1920))
            for dtype in ("uint8", "float32")
        ),
    ],
    "global": [
        Windows("avg_pool", (8000, 8000), (8000, 8000), mode=None),
        Windows("max_pool", (3000, 4000), (3000, 4000), "uint8", channels=3, mode=None),
        Windows("avg_pool", (10_000_019,), (10_000_019,), mode=None),
        *(
            Windows("avg_pool", (side, side), (side, side), batch=batch, channels=channels, mode=None, layout=layout)
            for batch, channels, side in NETWORK_GLOBAL_POOLS
            for layout in ("channels_last", "channels_first")
        ),
    ],
}


def race_windows(contest, job):
    x = job.data()
    return duel(contest, Contender(job.ours(x)), windows.contenders(job, x), job.expected(x), tolerance=job.tolerance)


@pytest.mark.parametrize(("family", "job"), [(family, job) for family, jobs in JOBS.items() for job in jobs], ids=str)
def test_windows(record, family, job):
    record(partial(race_windows, "windows", job), job, family=family)


def global_pool_megabytes():
    convjit.avg_pool2d(np.ones((1000, 1000), np.float32), 1000)  # loads the routines
    return peak_rise(partial(convjit.avg_pool2d, np.ones((8000, 8000), np.float32), 8000))


@pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")
def test_global_pool_memory(record):
    title = "peak memory to plan and run a global mean of 8000x8000"
    record(lambda: [Figure(title, call_afresh(global_pool_megabytes), "MB", most=16)])


@pytest.mark.parametrize("operation", ["max_pool", "avg_pool"])
def test_growth_with_the_window(record, operation):
    def measure():
        jobs = [Windows(operation, (2048, 2048), (taps, taps)) for taps in (21, 201)]
        short, long = (median(wall_clock(job.ours(job.data()))) for job in jobs)
        return [Figure(f"`{operation}2d`: time with a window of 201 over one of 21", long / short, "times", most=2.5)]

    record(measure, operation)
