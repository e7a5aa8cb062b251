"""Waiting: the import, the first call, and compilation for new sizes."""

import subprocess
import sys
import time
from statistics import median

import numpy as np
import pytest

import convjit
from bench.harness.entrants import calls
from bench.harness.process import call_afresh
from bench.harness.results import Figure
from bench.harness.workloads import named

TIME_THE_IMPORT = "import numba, time; start = time.perf_counter(); import convjit; print(time.perf_counter() - start)"


def test_import(record):
    def measure():
        seconds = median(float(subprocess.check_output([sys.executable, "-c", TIME_THE_IMPORT])) for _ in range(3))
        return [Figure("`import convjit`, after Numba", seconds, "s", most=0.1)]

    record(measure)


def first_call_seconds(row):
    data = row.data()
    start = time.perf_counter()
    calls(row, *data)["conv2d"].run()
    return time.perf_counter() - start


def first_network_seconds():
    import torch

    from bench.networks import NETWORKS

    model, x = convjit.torch.convert(NETWORKS["resnet50"].model()), NETWORKS["resnet50"].input(1)
    with torch.no_grad():
        start = time.perf_counter()
        model(x)
    return time.perf_counter() - start


def pool_every_window():
    for window in range(1, 61):
        convjit.max_pool2d(np.ones((1, 64, 64, 16), np.float32), window)


def call_other_sizes(row):
    for factor, batch in (0.5, 1), (0.77, 3), (1.1, 2), (2.3, 5):
        first_call_seconds(row.stretched(factor, batch))


@pytest.mark.parametrize("row", named("resnet_28", "resnet_stem", "mobilenet", "gray_15"), ids=str)
def test_first_call(record, row, tmp_path):
    caches = {"CONVJIT_CACHE_DIR": str(tmp_path), "NUMBA_CACHE_DIR": str(tmp_path)}

    def measure():
        cold, warm = (call_afresh(first_call_seconds, row, **caches) for _ in range(2))
        compiled = set(tmp_path.rglob("*"))
        assert compiled, "the cache is somewhere else"
        call_afresh(call_other_sizes, row, **caches)
        return [
            Figure(f"first call, empty cache ({row.name})", cold, "s", most=1.3),
            Figure(f"first call, warm cache ({row.name})", warm, "s", most=0.5),
            Figure(f"compiled for four new sizes ({row.name})", len(set(tmp_path.rglob("*")) - compiled), "", most=0),
        ]

    record(measure, row)


def test_first_call_of_a_network(record, tmp_path):
    def measure():
        seconds = call_afresh(first_network_seconds, CONVJIT_CACHE_DIR=str(tmp_path))
        return [Figure("first call, empty cache (ResNet-50, converted)", seconds, "s", most=2.5)]

    record(measure)


def test_ever_new_windows(record, tmp_path):
    def measure():
        call_afresh(pool_every_window, CONVJIT_CACHE_DIR=str(tmp_path))
        sizes = [path.stat().st_size for path in tmp_path.iterdir()]
        return [
            Figure("routines compiled for 60 pool windows", len(sizes), "", most=30),
            Figure("their size on disk", sum(sizes) / 2**20, "MB"),
        ]

    record(measure)
