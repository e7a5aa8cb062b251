"""What can run here, and what a call would run."""

from collections import Counter
from collections.abc import Sequence
from math import inf
from typing import Any, NamedTuple

from convjit import backend, dispatch
from convjit.api.recording import Request, requests_of
from convjit.api.route import route
from convjit.api.types import Array
from convjit.arrays import driver
from convjit.arrays.libraries import DeviceArray
from convjit.errors import BackendUnavailableError
from convjit.problem import FIRST, OPERATIONS, Problem, temporaries


class BackendStatus(NamedTuple):
    """Whether a back end can run, with its hardware if so, and the cause and the install command if not."""

    available: bool
    detail: str

    def __bool__(self) -> bool:
        return self.available


def backends() -> dict[str, BackendStatus]:
    """The back ends by name, and whether each can run here.

    Returns
    -------
    dict of str to BackendStatus
        Named tuples of `available` and `detail`.

    Examples
    --------
    >>> backends()["numpy"].available
    True
    """
    statuses = {}
    for name in backend.NAMES:
        try:
            statuses[name] = BackendStatus(True, backend.load(name).describe())
        except BackendUnavailableError as error:
            statuses[name] = BackendStatus(False, str(error))
    return statuses


def explain(*arguments: Any, **options: Any) -> str:
    """Say which passes a call would run, on which kernels, and why not the others. Nothing is compiled or computed.

    Parameters
    ----------
    *arguments, **options
        Any function of ours or a `Conv`, and then its arguments. Without one, they are those of `conv2d` and its kin,
        where a 1-D or 2-D w is a bare kernel, and any other has two channel axes.

    Returns
    -------
    str

    Examples
    --------
    >>> print(explain([1.0, 2, 3], [1, 1], padding="SAME", backend="numpy"))
    forward multiply: batch 1, 3x1 float64 -> 3x1 float64, kernel 2, stride 1, dilation 1, groups 1, padding 0+1 zeros
    back end: numpy
      reference: chosen
    """
    function, *rest = arguments if arguments and callable(arguments[0]) else (_convolve, *arguments)
    requests, _ = requests_of("explain", function, *rest, **options)
    return "\n".join(map(_explain_request, requests)) or "Nothing runs."


def _convolve(
    x: Array, w: Array, bias: Array = None, *, residual: Array = None, out: Array = None, **options: Any
) -> Any:
    return route(OPERATIONS["Conv"], (x, w, bias, residual, out), options)


def _explain_request(request: Request) -> str:
    x, call = request.arrays[FIRST], request.call
    on_gpu = isinstance(x, DeviceArray)
    name = backend.resolve(dispatch.backend_name(request.options.get("backend", "auto"), on_gpu))
    backend.load(name)
    if not call.problems:
        return f"The result, of shape {call.result.shape}, is empty: nothing runs."
    return driver.call_on(x.stream.device, _report, call.problems, name) if on_gpu else _report(call.problems, name)


def _report(problems: Sequence[Problem], name: str) -> str:
    passes = [part for parts in dispatch.lower(problems, name) for part in parts]
    reports = Counter(_report_pass(part, name) for part in passes)
    lines = [report if count == 1 else f"{count} times {report}" for report, count in reports.items()]
    if len(passes) > 1:
        nbytes = sum(spec.nbytes for spec in temporaries(passes))
        lines.insert(0, f"{len(passes)} passes, with {nbytes:,} bytes of temporaries")
    return "\n".join(lines)


def _report_pass(problem: Problem, name: str) -> str:
    kernels = backend.load(name).KERNELS
    chosen = dispatch.choose(kernels, problem)
    lines = [str(problem), f"back end: {name}", f"  {chosen.name}: chosen"]
    for kernel in kernels:
        if reason := kernel.declines(problem):
            lines.append(f"  {kernel.name}: declines, since {reason}")
        elif kernel.cost(problem) == inf:
            lines.append(f"  {kernel.name}: never faster at this size")
        elif kernel is not chosen:
            lines.append(f"  {kernel.name}: estimated {kernel.cost(problem) / chosen.cost(problem):.1f} times as slow")
    return "\n".join(lines)
