"""What can run here, and what a call would run."""

from typing import NamedTuple, Unpack

from convjit import backend, dispatch
from convjit.api.route import is_lazy
from convjit.api.types import Array, ConvOptions
from convjit.arrays import driver
from convjit.arrays.libraries import DeviceArray
from convjit.errors import BackendUnavailableError
from convjit.problem import FIRST, OPERATIONS, Problem, Spec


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


def explain(
    x: Array, w: Array, bias: Array = None, *, residual: Array = None, out: Array = None, **options: Unpack[ConvOptions]
) -> str:
    """Say which kernel a convolution would run, and why not the others. Nothing is compiled or computed.

    Parameters
    ----------
    x, w, bias, residual, out, **options
        As in `conv2d`. A 1-D or 2-D w is a bare kernel; any other has two channel axes.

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
    if any(map(is_lazy, (x, w, bias, residual, out))):
        raise TypeError(
            "explain takes arrays in memory; for a Dask array, pass one chunk, such as x.blocks[0].compute()."
        )
    operation = OPERATIONS["Conv"]
    arrays = dispatch.adopt(operation, (x, w, bias, residual, out))
    call = operation.describe([None if a is None else Spec(a.shape, a.strides, a.dtype) for a in arrays], options)
    on_gpu = isinstance(arrays[FIRST], DeviceArray)
    name = backend.resolve(dispatch.backend_name(options.get("backend", "auto"), on_gpu))
    backend.load(name)
    if not call.problems:
        return f"The result, of shape {call.result.shape}, is empty: nothing runs."
    (problem,) = call.problems
    return driver.call_on(arrays[FIRST].stream.device, _report, problem, name) if on_gpu else _report(problem, name)


def _report(problem: Problem, name: str) -> str:
    kernels = backend.load(name).KERNELS
    chosen = dispatch.choose(kernels, problem)
    lines = [str(problem), f"back end: {name}", f"  {chosen.name}: chosen"]
    for kernel in kernels:
        if reason := kernel.declines(problem):
            lines.append(f"  {kernel.name}: declines, since {reason}")
        elif kernel is not chosen:
            lines.append(f"  {kernel.name}: estimated {kernel.cost(problem) / chosen.cost(problem):.1f} times as slow")
    return "\n".join(lines)
