"""What this machine has."""

import re
import sys
from contextlib import nullcontext
from functools import cache
from importlib import import_module
from importlib.metadata import distributions
from importlib.util import find_spec

import convjit
from convjit.arrays import driver
from convjit.backend import GPU_NAMES
from tests.gpu import transfer
from tests.gpu.emulator import emulated_gpu


@cache
def has_gpu():
    try:
        driver.api()
    except convjit.BackendUnavailableError:
        return False
    return True


@cache
def backends():
    return [name for name in GPU_NAMES if has_gpu() and convjit.backends()[name]]


@cache
def kinds(backend):
    """The kinds of GPU array to give a back end, its own first. They are all read by code that the back ends share."""
    if backend == "numba-cuda":
        return [transfer.Numba()]
    has_torch = find_spec("torch") and import_module("torch").cuda.is_available()
    return [transfer.CuPy(), *[transfer.Torch()] * bool(has_torch)]


def main():
    """Says what can run, and fails unless a GPU back end can."""
    packages = {f"{each.name} {each.version}" for each in distributions()}
    print(*sorted(filter(re.compile("cu|numba|numpy|torch").search, packages)), sep=", ")
    statuses = convjit.backends()
    for name in GPU_NAMES:
        print(f"{name}: {statuses[name].detail}")
    raise SystemExit(not any(statuses[name] for name in GPU_NAMES))


if __name__ == "__main__":
    with emulated_gpu() if "--emulated" in sys.argv else nullcontext():
        main()
