"""Peak memory, and how time and memory grow with the work."""

import sys
from functools import partial
from itertools import product
from math import prod
from statistics import median
from unittest.mock import patch

import numpy as np
import pytest

import convjit
from bench.harness.arrays import to_first, to_oihw
from bench.harness.process import call_afresh, peak_rise, resident_megabytes
from bench.harness.race import ROUNDS, wall_clock
from bench.harness.results import Figure
from bench.harness.workloads import Workload, named

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")

SCRATCH = 16  # the megabytes that a call may use beyond its arrays
HALF_A_GIGABYTE = Workload("512 MB", "", 2, (1024, 1024), 64, 64, (3, 3), mode="reflect")


def ones(row):
    return [np.ones(shape, row.dtype) for shape in row.shapes]


def into_out(row, x, w, out):
    return partial(convjit.Conv(w, **row.options), x, out=out)


def pad_then_convjit(row, x, w, out):
    layer = convjit.Conv(w, **row.options | {"padding": "VALID"})
    return lambda: layer(np.pad(x, [(0, 0), *row.pads, (0, 0)], row.mode), out=out)


def pad_then_pytorch(row, x, w, out):
    from bench.peers import pytorch  # the other measurements are spared its import

    return partial(pytorch.convolution(row), pytorch.tensor(to_first(x), True), pytorch.tensor(to_oihw(w), True))


def extra_megabytes(prepare, row):
    """The peak beyond the input and the result, once a smaller call has compiled the kernels."""
    smaller = row.stretched(0.1)
    prepare(smaller, *ones(smaller))()
    x, w, out = ones(row)
    rise = peak_rise(prepare(row, x, w, out))
    return rise - out.nbytes / 2**20 if prepare is pad_then_pytorch else rise


def test_peak(record):
    ways = {"convjit": into_out, "np.pad, then convjit": pad_then_convjit, "PyTorch": pad_then_pytorch}
    peaks = {}

    def measure():
        peaks.update({name: call_afresh(extra_megabytes, way, HALF_A_GIGABYTE) for name, way in ways.items()})
        title = "peak memory beyond a 512 MB input and its result, reflect padding: {}"
        return [Figure(title.format(n), mb, "MB", SCRATCH if n == "convjit" else None) for n, mb in peaks.items()]

    record(measure, peaks=peaks)


def milliseconds_with_and_without_reuse(row):
    """Under `malloc` as it comes, which gives a block of this size back to the system at once."""
    x, w = row.data()
    run = partial(convjit.Conv(w, **row.options), x)
    run()
    rounds = []
    for _ in range(ROUNDS):
        with patch("convjit.arrays.results._RECYCLED", range(0)):
            fresh = median(wall_clock(run))
        rounds.append((median(wall_clock(run)), fresh))
    return 1000 * np.min(rounds, axis=0)


def test_result_reuse(record):
    def measure():
        reused, fresh = call_afresh(milliseconds_with_and_without_reuse, *named("gray_3")).tolist()
        title = "3x3 filter of 4096x4096 cells, {}"
        return [
            Figure(title.format("into the memory of the last result"), reused, "ms", most=fresh),
            Figure(title.format("into fresh pages"), fresh, "ms"),
        ]

    record(measure)


def growth_over_new_shapes():
    """From call 10,000, when the plan cache is long full, to call 100,000."""
    shapes = np.random.default_rng(0).permutation(list(product(range(1, 11), range(3, 103), range(3, 103), [1])))
    cells, w = np.ones(prod(shapes.max(axis=0)), np.float32), np.ones((3, 3, 1, 1), np.float32)
    resident = []
    for part in shapes[:10_000], shapes[10_000:]:
        for shape in part:
            convjit.conv2d(cells[: prod(shape)].reshape(shape), w, padding="SAME", padding_mode="reflect")
        resident.append(resident_megabytes())
    return max(resident[1] - resident[0], 0)


def test_new_shapes(record):
    record(lambda: [Figure("memory growth over 100,000 new shapes", call_afresh(growth_over_new_shapes), "MB", most=4)])


def ten_times_the_work(row):
    """The usual size is timed on ten sets of arrays in turn, so that the cache helps it no more than the larger one."""
    longer = row.stretched(10)
    megabytes = extra_megabytes(into_out, longer)
    usual, whole = [into_out(row, *ones(row)) for _ in range(10)], into_out(longer, *ones(longer))
    turns = [[median(wall_clock(run)) for run in (whole, lambda: [call() for call in usual])] for _ in range(3)]
    return [
        Figure(f"time at ten times the size ({row.name})", 10 * median(a / b for a, b in turns), "times", most=12),
        Figure(f"scratch memory at ten times the size ({row.name})", megabytes, "MB", most=SCRATCH),
    ]


@pytest.mark.parametrize("row", named("style_res", "convnext", "gray_7", "fir", "volume"), ids=str)
def test_ten_times(record, row):
    record(partial(call_afresh, ten_times_the_work, row), row)
