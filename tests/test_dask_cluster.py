"""Two real worker processes on the loopback interface, one of which is killed in mid-run."""

import os

import dask.array as da
import numpy as np
import psutil
from distributed import Client, LocalCluster

import convjit
from tests.checks import assert_same


def test_the_result_survives_a_killed_worker(tmp_path):
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-9, 9, shape).astype(np.float32) for shape in ((2, 60, 70, 3), (3, 3, 3, 3)))
    layer = convjit.Conv(w, padding="SAME", padding_mode=("reflect", "circular"), activation="relu")
    victim = tmp_path / "victim"

    def die_once(block, block_id):
        if block_id == (0, 3, 2, 0) and not victim.exists():
            victim.write_text(str(os.getpid()))
            psutil.Process().kill()
        return block

    lazy = da.from_array(x, (1, 11, 16, 2))
    lazy = layer(layer(lazy).map_blocks(die_once, meta=lazy), residual=lazy)
    cluster = LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0", local_directory=tmp_path
    )
    with cluster, Client(cluster) as client:
        workers = set(client.run(os.getpid).values())
        result = client.compute(lazy).result(timeout=300)

    assert len(workers - {os.getpid()}) == 2
    assert int(victim.read_text()) in workers
    assert_same(result, layer(layer(x), residual=x))
