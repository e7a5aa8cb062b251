"""Seeded Hypothesis settings, the `target` fixture and the suite's command-line options."""

import os
from importlib.util import find_spec

import pytest
from hypothesis import HealthCheck, settings

from tests.targets import TARGETS

# A borrowed GPU machine may have no Dask, and no way to install it.
collect_ignore_glob = [] if find_spec("dask") else ["test_dask*.py"]

# A forced kernel declines most problems, and a first call compiles, so neither rejections nor time are faults.
settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


def pytest_configure():
    # Test processes run side by side, and idle threads that spin would take the cores from each other.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")


def pytest_addoption(parser):
    parser.addoption("--effort", type=float, default=1, help="multiplies the number of problems in property tests")


@pytest.fixture(scope="session")
def effort(request):
    return request.config.getoption("--effort")


@pytest.fixture(params=[target for target in TARGETS if target.kernel is None], ids=str)
def target(request):
    """Each back end, with the dispatcher's own choice of kernel."""
    return request.param
