"""Two cores against one, on rows that are bound by arithmetic."""

from functools import partial

import numba
import pytest

from bench.harness.entrants import calls
from bench.harness.race import Contender, duel
from bench.harness.workloads import named
from bench.peers import THREADS


@pytest.mark.skipif(THREADS < 2, reason="there is one core")
@pytest.mark.parametrize("row", named("resnet_56", "resnet_14", "style_res", "replk", "gray_31", "unet3d"), ids=str)
def test_speedup(record, request, row):
    x, w = row.data()
    layer = calls(row, x, w)["Conv"]
    request.addfinalizer(partial(numba.set_num_threads, THREADS))

    def run_on(cores):
        numba.set_num_threads(cores)
        return layer.run()

    two, one = (Contender(partial(run_on, cores)) for cores in (2, 1))
    record(partial(duel, "cores", two, {"on one core": one}, row.expected(x, w)), row, family="")
