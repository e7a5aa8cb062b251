"""Filters one Zarr array into another, on two worker processes of 1 GB, against dask-image."""

import tempfile
import time
from collections import defaultdict
from functools import partial
from itertools import product
from math import isqrt

import dask.array as da
import numpy as np
import zarr
from dask_image import ndfilters
from distributed import Client, LocalCluster
from distributed.diagnostics import MemorySampler

import convjit
from bench.harness.race import Match, Outcome
from bench.harness.results import Figure

WORKERS, WORKER_BYTES = 2, 10**9
CHUNK = 2048
KERNEL = np.random.default_rng(0).standard_normal((7, 7), np.float32)
FILTERS = {
    "convjit": partial(convjit.filter2d, kernel=KERNEL, padding_mode="symmetric"),
    "dask-image": partial(ndfilters.correlate, weights=KERNEL, mode="reflect"),
}
YARDSTICKS = {
    "a plain copy": lambda x: x,
    "`map_overlap` with no arithmetic": lambda x: x.map_overlap(np.asarray, len(KERNEL) // 2, "reflect"),
}
ROUNDS = 2


def new_array(path, side):
    return zarr.create_array(
        path,
        shape=(side, side),
        chunks=(CHUNK, CHUNK),
        dtype=np.float32,
        compressors=None,  # random numbers do not compress
        config={"write_empty_chunks": True},  # or Zarr would scan each chunk for zeros
        overwrite=True,
    )


def error_at_a_seam(source, result):
    """Against float64, over the last corner of the array and the four chunks that meet nearest to it."""
    corner, halo = np.s_[-CHUNK - 32 :, -CHUNK - 32 :], len(KERNEL) // 2
    x = source[corner].astype(np.float64)
    expected = convjit.filter2d(x, KERNEL, padding_mode="symmetric", backend="numpy")[halo:, halo:]
    return float(np.linalg.norm(result[corner][halo:, halo:] - expected) / np.linalg.norm(expected))


def race_on_cluster(client, folder, side, figures):
    source = new_array(f"{folder}/source.zarr", side)
    da.random.default_rng(0).random(source.shape, np.float32, chunks=source.chunks).store(source, lock=False)
    x, workers = da.from_zarr(source), client.nthreads().keys()
    samples, errors, memory = defaultdict(list), {}, MemorySampler()
    for apply in FILTERS.values():
        apply(x.blocks[:3, :3]).max().compute()  # so that the workers have imported and compiled what they need
    for _, (name, apply) in product(range(ROUNDS), (FILTERS | YARDSTICKS).items()):
        result = new_array(f"{folder}/result.zarr", side)
        with memory.sample(f"{name} {len(samples[name])}", interval=0.05):
            start = time.perf_counter()
            apply(x).store(result, lock=False)
            samples[name].append(time.perf_counter() - start)
        assert client.nthreads().keys() == workers, f"a worker was restarted under {name}"
        if name in FILTERS:
            errors[name] = error_at_a_seam(source, result)
            assert errors[name] < 2e-6
    title = f"{source.nbytes / 1e9:.1f} GB from Zarr to Zarr"
    figures += [Figure(f"{title}: {name}", min(seconds), "s") for name, seconds in samples.items()]
    peak = max(used for number in range(ROUNDS) for _, used in memory.samples[f"convjit {number}"])
    figures.append(Figure(f"{title}: peak memory of convjit's workers", peak / 1e6, "MB", WORKERS * WORKER_BYTES / 1e6))
    return Outcome(samples, {"dask": Match("convjit", ["dask-image"])}, errors)


def test_zarr_to_zarr(record, request):
    gigabytes = request.config.getoption("--zarr-gigabytes")
    side = (isqrt(int(gigabytes * 1e9 / 4)) // CHUNK + 1) * CHUNK
    figures = []
    with (
        tempfile.TemporaryDirectory() as folder,  # pytest's own would be kept, with twice the array in it
        LocalCluster(
            n_workers=WORKERS,
            threads_per_worker=1,
            memory_limit=WORKER_BYTES,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            local_directory=folder,
        ) as cluster,
        Client(cluster) as client,
    ):
        record(partial(race_on_cluster, client, folder, side, figures), f"zarr_{gigabytes:g}gb", figures=figures)
