"""The back ends, and what the dispatcher asks of them. Each is imported when it is first used."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, Protocol, cast, runtime_checkable

from convjit import hosting
from convjit.errors import BackendUnavailableError
from convjit.problem import Problem, Spec

Packs = dict[Any, Any]

# Computes on a call's operands. A `Conv` brings a dictionary in which packed weights outlive the call.
Runner = Callable[[Sequence[Any], Packs | None], None]


@runtime_checkable
class ChecksOperands(Protocol):
    """A runner of the CPU's, which can check its operands in compiled code."""

    def checking(self, specs: Sequence[Spec | None]) -> Callable[[Sequence[Any], Packs | None], int]:
        """The same runner, but if the operands are not NumPy arrays like these, it only returns a status above 0."""

    def fingerprinter(self) -> Callable[[Any, tuple, Any], bytes]:
        """What makes an exact key of an operation, its operands and its options, or else an empty one."""


@runtime_checkable
class QueuesAddresses(Protocol):
    """A runner of a GPU's, which can do without `DeviceArray`s."""

    def queue(self, addresses: list[int], stream: Any, packs: Packs | None) -> None: ...


class Kernel(NamedTuple):
    """A candidate for a pass. Of those that do not decline, the dispatcher takes the cheapest."""

    name: str
    declines: Callable[[Problem], str | None]  # why it cannot give the contract's result
    cost: Callable[[Problem], float]  # comparable within one back end
    plan: Callable[[Problem], Any]  # what its back end's `link` takes


class Backend(Protocol):
    """What a back end's module defines."""

    KERNELS: Sequence[Kernel]
    PLANNERS: Mapping[type, Callable[[Any], Any]]  # for each other kind of pass that it runs, its one `plan`

    def lower(self, problem: Problem, spare: int) -> list[Problem]:
        """The passes that its kernels will be offered. They may keep temporaries in the slots from `spare` down."""

    def link(self, passes: Sequence[Any], temporaries: Sequence[Spec]) -> Runner:
        """What runs these planned passes in order, with the temporaries in slots -1, -2 and so on."""

    def describe(self) -> str:
        """The hardware in use. Raises `BackendUnavailableError` if there is none."""


_MODULES = {"cpu": "cpu", "cupy": "cupy", "numba-cuda": "numba_cuda", "numpy": "plain"}
NAMES = tuple(_MODULES)
GPU_NAMES = ("cupy", "numba-cuda")  # the faster first. Their runners take `DeviceArray`s, with the device current.


@cache
def load(name: str) -> Backend:
    backend = cast(Backend, hosting.imported(f"{__name__}.{_MODULES[name]}"))
    with hosting.undisturbed():  # it may import its packages
        backend.describe()
    return backend


def resolve(name: str) -> str:
    """`name`, with "cuda" as the faster of the GPU back ends that can run."""
    if name != "cuda":
        return name
    causes = []
    for candidate in GPU_NAMES:
        try:
            load(candidate)
        except BackendUnavailableError as error:
            causes.append(str(error))
        else:
            return candidate
    raise BackendUnavailableError("\n".join(["backend='cuda' needs one of the two GPU back ends.", *causes]))
