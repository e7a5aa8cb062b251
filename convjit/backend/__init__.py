"""The back ends, and what the dispatcher asks of them. Each is imported when it is first used."""

from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple, Protocol, cast

from convjit.problem import Problem

Packs = dict[Any, Any]

# Runs one pass on the five operands. A `Conv` brings a dictionary in which packed weights outlive the call.
Step = Callable[[Sequence[Any], Packs | None], None]


class Kernel(NamedTuple):
    """A candidate for a pass. Of those that do not decline, the dispatcher takes the cheapest."""

    name: str
    declines: Callable[[Problem], str | None]  # why it cannot give the contract's result
    cost: Callable[[Problem], float]  # comparable within one back end
    plan: Callable[[Problem], Step]


class Backend(Protocol):
    """What a back end's module defines."""

    KERNELS: Sequence[Kernel]

    def lower(self, problem: Problem) -> list[Problem]:
        """The passes that its kernels will be offered."""

    def describe(self) -> str:
        """The hardware in use. Raises `BackendUnavailableError` if there is none."""


_MODULES = {"cpu": "cpu", "numpy": "plain"}
NAMES = tuple(_MODULES)


@cache
def load(name: str) -> Backend:
    backend = cast(Backend, import_module(f"{__name__}.{_MODULES[name]}"))
    backend.describe()
    return backend
