"""`prepare`: a call that is planned once, for time loops in Python or in `@njit` code."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any

import numpy as np

from convjit import dispatch, hosting, xarray
from convjit.api.recording import requests_of
from convjit.api.route import route
from convjit.api.types import Array
from convjit.arrays import device
from convjit.arrays.libraries import DeviceArray
from convjit.backend import Packs
from convjit.problem import BIAS, FIRST, OUT, RESIDUAL, SECOND, Operation, Spec
from convjit.problem.bare import check_bare
from convjit.problem.operations import for_fixed_weights


def prepare(function: Callable[..., Array], x: Array, *arguments: Any, **options: Any) -> "Prepared":
    """Plan ``function(x, *arguments, **options)`` once, and return a ``step(x, out)`` that writes its result.

    The step can be called from Python, or passed to an ``@njit`` function and called there, inside ``prange`` too.

    Parameters
    ----------
    function : callable
        Any convolution, transpose, filter or pool of ours, or a `Conv`.
    x : array
        An example. Every x of the step must have its shape, strides and type.
    *arguments, **options
        The function's. Weights and options are copied. `out` is an example too, for results that lie in a view; by
        default each must be laid out as the function's own result. A `residual` that is the example x or `out` stands
        for that of each step, and any other is copied.

    Returns
    -------
    callable

    Examples
    --------
    >>> from convjit import filter1d
    >>> u, v = np.array([0.0, 4, 0, 0]), np.empty(4)
    >>> step = prepare(filter1d, u, [0.25, 0.5, 0.25], padding_mode="circular")
    >>> step(u, v)
    array([1., 2., 1., 0.])
    """
    check_bare(x, "x")
    requests, result = requests_of("prepare", function, x, *arguments, **options)
    dims, x, result = xarray.dims_of(x), xarray.unlabel(x, "x"), xarray.unlabel(result, "out")
    if len(requests) != 1 or requests[0].operands[FIRST] is not x or requests[0].result is not result:
        raise TypeError(f"prepare takes one convolution, filter or pool of x, which this call of {function!r} is not.")
    operation, operands, arrays, parsed, call, _ = requests[0]

    def held(slot: int) -> Any:
        if operands[slot] is None:
            return None
        if slot == RESIDUAL and (operands[slot] is x or operands[slot] is operands[OUT]):
            return FIRST if operands[slot] is x else OUT
        return device.as_host_input(operands[slot], operation.operand_names[slot]).copy()

    first = Spec.of(arrays[FIRST])
    on_host = not isinstance(arrays[FIRST], DeviceArray)
    copies = [*map(held, (SECOND, BIAS, RESIDUAL))]
    return Prepared(operation, copies, deepcopy(parsed), first, call.result, on_host, dims)


class Prepared:
    """What `prepare` returns.

    `held` has w, the bias and the residual. A residual that is each step's x or `out` is the slot FIRST or OUT.
    `dims` are the example's, if it was labelled.
    """

    def __init__(
        self,
        operation: Operation,
        held: Sequence[Any],
        options: Mapping[str, Any],
        x: Spec,
        out: Spec,
        on_host: bool,
        dims: tuple[str, ...],
    ) -> None:
        self._arguments = operation, held, options, x, out, on_host, dims
        self._dims = dims
        self._operation, self._specs, (self._second, self._bias, self._residual) = operation, (x, out), held
        self._options = {**options, **for_fixed_weights(self._second)}
        self._packs: Packs = {}
        residual = {FIRST: x, OUT: out}[self._residual] if type(self._residual) is int else self._residual
        examples = x, self._second, self._bias, residual, out
        self._run_checked: Callable[..., int] = lambda *_: 1  # not 0 if the call has to go the long way
        self._for_njit = None
        if on_host and (linked := dispatch.find_plan(operation, self._options, examples).checking_run):
            if x.dtype != bool:  # whose bytes need a look first
                self._run_checked = linked.__call__  # the bound method is quicker to call
            njit = hosting.imported("convjit.backend.cpu.runtime.njit")
            self._for_njit = njit.CompiledStep(linked, [FIRST, *held, OUT], self._packs, x, out)

    def __call__(self, x: Array, out: Array) -> Array:
        """Write the result for x into `out`, and return that."""
        residual = self._residual
        if type(residual) is int:
            residual = x if residual == FIRST else out
        operands = x, self._second, self._bias, residual, out
        if self._run_checked(operands, self._packs):
            self._check(x, out)
            route(self._operation, operands, self._options, self._packs)
        return out

    def __reduce__(self) -> tuple[Any, ...]:
        return Prepared, self._arguments

    def __repr__(self) -> str:
        x, out = self._specs
        return f"<prepared {self._operation.name}: {x.dtype} {x.shape} -> {out.dtype} {out.shape}>"

    def _check(self, x: Array, out: Array) -> None:
        if out is None:
            raise ValueError("A step needs an array as out.")
        if self._dims and (dims := xarray.dims_of(x)) and dims != self._dims:
            raise ValueError(f"x has the dimensions {dims}, but the step was prepared for {self._dims}.")
        first, out = device.as_input(xarray.unlabel(x, "x"), "x"), xarray.unlabel(out, "out", x)
        for name, array, spec in zip(("x", "out"), (first, device.as_output(out, first)), self._specs, strict=True):
            same_form = (array.shape, array.dtype) == (spec.shape, spec.dtype)
            moves = np.greater(spec.shape, 1) & all(spec.shape)
            if not same_form or np.any(np.not_equal(array.strides, spec.strides) & moves):
                raise ValueError(
                    f"{name} has shape {array.shape}, strides {array.strides} and type {array.dtype}, but the step was "
                    f"prepared for {spec.shape}, {spec.strides} and {spec.dtype}. Give prepare an example of it."
                )

    @property
    def _numba_type_(self) -> Any:
        if self._for_njit is None:
            raise TypeError("@njit code can call only a step on host arrays, not empty, with the 'cpu' back end.")
        return self._for_njit.numba_type
