"""What the two GPU back ends share: kernel arguments, tile choice and launch geometry. None of it needs a device."""

from collections.abc import Callable

from convjit.arrays import driver, libraries
from convjit.errors import BackendUnavailableError

_OLDEST = 75


def describe(name: str, extra: str, check: Callable[[], None]) -> str:
    """The GPU that back end `name` would use, if there is one and `check` finds its packages in order."""
    try:
        gpu = driver.current_gpu()
        if gpu.capability < _OLDEST:
            raise BackendUnavailableError(f"the {gpu.name} is sm_{gpu.capability}, older than sm_{_OLDEST}")
        try:
            check()
        except Exception as error:  # a broken install can raise anything
            raise BackendUnavailableError(f"a package is missing or broken ({error})") from error
    except BackendUnavailableError as error:
        raise BackendUnavailableError(
            f"backend={name!r} cannot run: {error}. It needs an NVIDIA GPU with its driver, and "
            f'`python -m pip install ".[{extra}13]"` in convjit\'s clone (or {extra}12, before driver 580).'
        ) from error
    hardware = f"{gpu.name}, sm_{gpu.capability}, {gpu.multiprocessors} multiprocessors"
    try:
        libraries.foreign_reader()
    except BackendUnavailableError as error:
        return f"{hardware}; {error}"
    return hardware
