"""A GPU on the host, under the real launch code: stand-ins for the CUDA driver and CuPy, and two ways to run kernels.

The .cu files are built by the C++ compiler against device.h and run by machine.cpp; the Python kernels run in Numba's
simulator.
"""

import sys
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from convjit import backend
from convjit.arrays import driver, libraries, pool
from convjit.backend.cupy import compiler, runtime, verdicts
from tests.gpu.emulator import fake_core, fake_cupy, native
from tests.gpu.emulator.fake_driver import DRIVER

_CACHES = (backend.load, runtime.load, driver._context, driver._describe, driver.side_stream)


class _AllPassed(dict):
    def __contains__(self, key):
        return self.setdefault(key, "") == ""


@contextmanager
def emulated_gpu():
    """While this is in force, `import cupy` and the driver's API give the stand-ins.

    A trial takes seconds here, so all tensor-core code counts as having passed.
    """
    if sys.modules.get("cupy") is fake_cupy:
        yield
        return
    with ExitStack() as stack:
        stack.enter_context(_module("cupy", fake_cupy))
        stack.enter_context(patch.object(libraries, "foreign_reader", lambda: fake_core.from_any_interface))
        stack.enter_context(patch.object(pool, "SHARED", pool.Pool(most_spares=32)))
        stack.callback(fake_cupy.free_all_blocks)
        stack.enter_context(patch.object(driver, "api", lambda: DRIVER))
        stack.enter_context(patch.multiple(compiler, cubin=native.build, version=lambda: (0, 0)))
        stack.enter_context(patch.object(verdicts, "_KNOWN", _AllPassed()))
        for cache in _CACHES:
            cache.cache_clear()
            stack.callback(cache.cache_clear)
        yield


@contextmanager
def _module(name, module):
    """Unlike `patch.dict`, this keeps the modules that are imported meanwhile."""
    real, sys.modules[name] = sys.modules.get(name), module
    try:
        yield
    finally:
        del sys.modules[name]
        if real is not None:
            sys.modules[name] = real
