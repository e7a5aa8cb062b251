"""The emulated card of the tests that watch the driver."""

from unittest.mock import patch

import pytest

from convjit import dispatch
from tests.gpu.emulator import DRIVER, emulated_gpu, fake_cupy
from tests.gpu.watching import STREAM


@pytest.fixture
def log():
    """What the emulated driver is asked to allocate, queue or wait for, with CuPy on a stream of its own."""
    dispatch.forget_plans()
    small = DRIVER.gpu._replace(multiprocessors=2)  # so that small problems count as large
    with emulated_gpu(), fake_cupy.Stream(ptr=STREAM), patch.multiple(DRIVER, log=[], gpu=small, captures={}):
        yield DRIVER.log
    dispatch.forget_plans()
