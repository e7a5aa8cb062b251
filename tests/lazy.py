"""For tests that a call on Dask arrays stays lazy."""

import dask
import pytest


def nothing_computed():
    return dask.config.set(scheduler=lambda *_, **__: pytest.fail("something was computed"))
