"""What this machine has."""

from functools import cache
from importlib import import_module
from importlib.util import find_spec

import convjit
from convjit.arrays import driver
from convjit.backend import GPU_NAMES
from tests.gpu import transfer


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


if __name__ == "__main__":  # `nox -s gpu` must not pass on the emulator
    missing = [status.detail for name, status in convjit.backends().items() if name in GPU_NAMES and not status]
    raise SystemExit("\n".join(missing) or 0)
