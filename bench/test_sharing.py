"""Our threads beside other programs' threads, with no environment variable set."""

import time
from functools import partial
from multiprocessing import get_context
from statistics import median

import numba
import pytest

import convjit
from bench.harness.process import call_afresh
from bench.harness.results import Figure
from bench.harness.workloads import named
from bench.peers import THREADS, without_telemetry

SECONDS, ROUNDS = 1, 3


def seconds_a_call(run, seconds=SECONDS):
    start, calls = time.perf_counter(), 0
    while time.perf_counter() < start + seconds:
        run()
        calls += 1
    return (time.perf_counter() - start) / calls


def work_beside_others(row, barrier, results):
    x, w = row.data()
    run = partial(convjit.Conv(w, **row.options), x)
    run()
    times = []
    for threads in [1, THREADS] * ROUNDS:
        numba.set_num_threads(threads)
        barrier.wait()
        times.append(seconds_a_call(run))
    results.put(median(times[1::2]) / median(times[::2]))  # a best round could be one that the other process sat out


@pytest.mark.skipif(THREADS < 2, reason="there is one core")
@pytest.mark.parametrize("row", named("cifar", "mobilenet", "resnet_56", "resnet_14", "gray_7"), ids=str)
def test_a_worker_for_each_core(record, row):
    def measure():
        context = get_context("spawn")
        barrier, results = context.Barrier(THREADS), context.Queue()
        workers = [context.Process(target=work_beside_others, args=(row, barrier, results)) for _ in range(THREADS)]
        for worker in workers:
            worker.start()
        slowdown = max(results.get(timeout=300) for _ in workers)
        return [Figure(f"a process on each core, against one thread each ({row.name})", slowdown, "", most=1.3)]

    record(measure, row)


def converted_network_seconds(imports_openvino):
    if imports_openvino:
        without_telemetry("openvino")
    import torch

    from bench.networks import NETWORKS

    model, x = NETWORKS["mobilenet_v2"].model(), NETWORKS["mobilenet_v2"].input(1)
    with torch.no_grad():
        run = partial(convjit.torch.convert(model), x)
        run()
        return min(seconds_a_call(run, 0.2) for _ in range(8))


def test_beside_openvino(record):
    def measure():
        alone, beside = (call_afresh(converted_network_seconds, imports) for imports in (False, True))
        return [Figure("a converted network after `import openvino`, against before", beside / alone, "", most=1.1)]

    record(measure)
