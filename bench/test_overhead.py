"""What a warm call costs around its work: the whole time of a call on a few cells."""

from timeit import repeat

import numpy as np

import convjit
from bench.harness.results import Figure


def test_overhead(record):
    x, w = np.ones((1, 3, 3, 1), np.float32), np.ones((1, 1, 1, 1), np.float32)
    out, residual, image, kernel = x.copy(), x.copy(), x[0, ..., 0], w[0, 0]
    layer, step = convjit.Conv(w), convjit.prepare(convjit.conv2d, x, w)
    calls = {
        "`conv2d`": (lambda: convjit.conv2d(x, w, padding="SAME"), 2),
        "`conv2d` with `out` and `residual`": (lambda: convjit.conv2d(x, w, out=out, residual=residual), 2),
        "`Conv`": (lambda: layer(x), 2),
        "`max_pool2d`": (lambda: convjit.max_pool2d(x, 2), 2),
        "`pad`": (lambda: convjit.pad(x, 1), 2),
        "`filter2d`": (lambda: convjit.filter2d(image, kernel), 2),
        "a prepared step": (lambda: step(x, out), 1),
    }

    def measure():
        return [
            Figure(f"a call on nine cells: {name}", min(repeat(call, number=1000, repeat=20)) * 1e3, "us", most=most)
            for name, (call, most) in calls.items()
        ]

    record(measure)
