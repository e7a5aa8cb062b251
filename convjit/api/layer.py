"""`Conv`: a convolution whose weights are packed once."""

from copy import deepcopy
from functools import partial
from typing import Any, Unpack

from convjit import dispatch, xarray
from convjit.api.route import route
from convjit.api.types import Array, ConvOptions
from convjit.arrays import device
from convjit.backend import Packs
from convjit.problem import OPERATIONS, Spec
from convjit.problem.convolution import check_layer
from convjit.problem.operations import for_fixed_weights

_OPERATION = OPERATIONS["Conv"]


class Conv:
    """A convolution with fixed weights. It snapshots them, and packs them once for all later calls.

    Parameters
    ----------
    w : array
        As in `conv1d`, `conv2d` or `conv3d`. A 1-D or 2-D w is a bare kernel; any other has two channel axes. The
        snapshot is kept on the host, and goes once to each GPU that the layer is called on.
    bias : array, optional
    **options
        As in `conv2d`.

    Examples
    --------
    >>> smooth = Conv([0.25, 0.5, 0.25], padding="SAME", padding_mode="replicate")
    >>> smooth([0.0, 4, 0, 8])
    array([1., 2., 3., 6.])
    """

    def __init__(self, w: Array, bias: Array = None, **options: Unpack[ConvOptions]) -> None:
        self._w = device.as_host_input(xarray.unlabel(w, "w"), "w").copy()
        self._labelled_w = w.copy(data=self._w) if xarray.is_labelled(w) else None
        self._bias = None if bias is None else device.as_host_input(bias, "bias").copy()
        specs = [None if a is None else Spec.of(a) for a in (self._w, self._bias)]
        check_layer(specs[0], specs[1], _OPERATION.complete(options))
        dispatch.backend_name(options.get("backend", "auto"))
        self._options = deepcopy(options)
        self._packs: Packs = {}
        self._planned = {**self._options, **for_fixed_weights(self._w)}
        self._key = dispatch.options_key(self._planned)

    def __call__(self, x: Array, residual: Array = None, out: Array = None) -> Array:
        """Convolve x; `residual` and `out` are as in `conv2d`."""
        if self._labelled_w is None:
            return route(_OPERATION, (x, self._w, self._bias, residual, out), self._planned, self._packs, self._key)
        packs = self._packs if xarray.keeps_order(self._labelled_w, x) else None  # which are for one order of w's axes
        return route(_OPERATION, (x, self._labelled_w, self._bias, residual, out), self._planned, packs)

    def __reduce__(self) -> tuple[Any, ...]:
        # Packed weights belong to one machine, so a pickle holds only the public arguments.
        return partial(Conv, **self._options), (self._w if self._labelled_w is None else self._labelled_w, self._bias)

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self._options.items())
        return f"Conv(<{self._w.dtype} {self._w.shape}>{'' if self._bias is None else ', <bias>'}{options})"
