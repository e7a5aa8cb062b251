"""A heat step on a torus inside an `@njit` time loop, against the better of two loops written by hand."""

from functools import partial, reduce
from math import prod

import numba
import numpy as np
import pytest
from scipy import ndimage

import convjit
from bench.harness.arrays import random
from bench.harness.race import Contender, Expected, duel

RATE = 0.1
SHAPES = [*((n, n) for n in (64, 75, 128, 200, 256, 512, 1000, 2048)), *((n, n, n) for n in (24, 50, 64, 128, 200))]


def five_points(u, v):
    rows, columns = u.shape
    for i in numba.prange(rows):
        up, row, down, out = u[i - 1], u[i], u[i + 1 if i + 1 < rows else 0], v[i]
        for j in range(columns - 2):
            out[j + 1] = (1 - 4 * RATE) * row[j + 1] + RATE * (up[j + 1] + down[j + 1] + row[j] + row[j + 2])
        out[0] = (1 - 4 * RATE) * row[0] + RATE * (up[0] + down[0] + row[-1] + row[1])
        out[-1] = (1 - 4 * RATE) * row[-1] + RATE * (up[-1] + down[-1] + row[-2] + row[0])


def seven_points(u, v):
    planes, rows, columns = u.shape
    for k in numba.prange(planes):
        for i in range(rows):
            up, row, down, out = u[k, i - 1], u[k, i], u[k, i + 1 if i + 1 < rows else 0], v[k, i]
            back, front = u[np.int64(k) - 1, i], u[np.int64(k) + 1 if k + 1 < planes else 0, i]
            for j in range(columns - 2):
                around = up[j + 1] + down[j + 1] + back[j + 1] + front[j + 1] + row[j] + row[j + 2]
                out[j + 1] = (1 - 6 * RATE) * row[j + 1] + RATE * around
            out[0] = (1 - 6 * RATE) * row[0] + RATE * (up[0] + down[0] + back[0] + front[0] + row[-1] + row[1])
            out[-1] = (1 - 6 * RATE) * row[-1] + RATE * (up[-1] + down[-1] + back[-1] + front[-1] + row[-2] + row[0])


BY_HAND = {
    rank: {name: numba.njit(step, parallel=name == "prange", fastmath={"contract"}) for name in ("njit", "prange")}
    for rank, step in ((2, five_points), (3, seven_points))
}


@numba.njit
def time_loop(step, u, v, w, pairs):
    """It leaves u as it was, so that every run does the same."""
    step(u, v)
    for _ in range(pairs):
        step(v, w)
        step(w, v)
    return v


def star(rank, radius, arm):
    kernel = np.zeros((2 * radius + 1,) * rank)
    for axis in range(rank):
        np.moveaxis(kernel, axis, -1)[(radius,) * (rank - 1)] = arm
    kernel[(radius,) * rank] = 1 - 2 * rank * radius * arm
    return kernel


def loop_of(step, u, pairs):
    return Contender(partial(time_loop, step, u, np.empty_like(u), np.empty_like(u), pairs))


def prepared(u, kernel):
    return convjit.prepare(getattr(convjit, f"filter{u.ndim}d"), u, kernel, padding_mode="circular")


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_heat_step(record, shape):
    u, pairs = random(shape, "float64").copy(), max(2_000_000 // prod(shape), 2)
    peers = {name: loop_of(step, u, pairs) for name, step in BY_HAND[u.ndim].items()}
    expected = Expected(..., peers["njit"].run().copy())
    ours = loop_of(prepared(u, star(u.ndim, 1, RATE)), u, pairs)
    record(partial(duel, "time loop", ours, peers, expected, tolerance=1e-12), "x".join(map(str, shape)))


@pytest.mark.parametrize("side", [64, 160])
def test_zero_taps(record, side):
    u, kernel = random((side,) * 3, "float64").copy(), star(3, 4, 0.01)
    ours, dense = (loop_of(prepared(u, each), u, 2) for each in (kernel, np.full((1, 5, 5), 0.04)))
    expected = Expected(..., reduce(lambda u, _: ndimage.correlate(u, kernel, mode="wrap"), range(5), u))
    peers = {"25 adjacent taps": dense._replace(read=None)}
    record(partial(duel, "zero taps", ours, peers, expected), f"a star in 9x9x9 on {side}x{side}x{side}")
