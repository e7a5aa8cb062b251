"""What the two GPU back ends share: kernel arguments, tile choice and launch geometry. None of it needs a device."""

from importlib import import_module

from convjit.arrays import driver
from convjit.errors import BackendUnavailableError

_OLDEST = 75


def describe(name: str, package: str, extra: str) -> str:
    """The GPU that back end `name` would use, if `package` imports and there is one."""
    try:
        try:
            import_module(package)
        except Exception as error:  # a broken install can raise anything
            raise BackendUnavailableError(f"{package} does not import ({error})") from error
        gpu = driver.current_gpu()
        if gpu.capability < _OLDEST:
            raise BackendUnavailableError(f"the {gpu.name} is sm_{gpu.capability}, older than sm_{_OLDEST}")
    except BackendUnavailableError as error:
        raise BackendUnavailableError(
            f"backend={name!r} cannot run: {error}. It needs an NVIDIA GPU with its driver, and "
            f"`pip install 'convjit[{extra}13]'` (or {extra}12, with a driver older than 580)."
        ) from error
    return f"{gpu.name}, sm_{gpu.capability}, {gpu.multiprocessors} multiprocessors"
