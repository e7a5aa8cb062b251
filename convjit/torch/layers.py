"""`torch.nn`'s convolution layers, with every padding and a fused activation."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from convjit.api.types import Activation
from convjit.dispatch import backend_name
from convjit.geometry import Padding, make_axis
from convjit.problem import OPERATIONS, Spec
from convjit.problem.convolution import check_layer
from convjit.problem.dtypes import FLOAT32
from convjit.problem.options import check_option_names, is_sequence, parse_int, parse_per_axis, parse_shape, plain
from convjit.problem.window import parse_padding
from convjit.torch.autograd import invoke, run_directly
from convjit.torch.calls import Operands, TensorCall, parse
from convjit.torch.recipe import decode, encode

SCRIPTING_ERROR = "torch.jit.script does not take convjit's layers; use torch.export or torch.jit.trace."
EXTRA_OPTIONS = ("padding_value", "activation", "precision", "backend")
_OPTIONS = ("stride", "padding", "dilation", "groups", "padding_mode", *EXTRA_OPTIONS)
# All that a call's recipe depends on, and what tells apart the layers of a model that are likely to share a recipe.
_settings = attrgetter("_operation", *_OPTIONS, "output_padding", "_folded", "out_channels", "kernel_size")


class _Layer(nn.Module):
    """Options are read from the attributes at each call, so they can be changed as `torch.nn`'s can."""

    _rank: int
    _operation: str

    padding_value: float | Sequence[float] = 0
    activation: Activation = None
    precision: str = "high"
    backend: str = "auto"
    _folded: Sequence[tuple[int, int]] = ()  # the sides of a padding layer that `convert` has folded in

    def _build(
        self, sizes: tuple[Any, ...], padding: Any, padding_mode: Any, extras: dict[str, Any], **arguments: Any
    ) -> None:
        """Read the arguments by our rules, and let `torch.nn` make and initialise the parameters."""
        check_option_names(type(self).__name__, extras, EXTRA_OPTIONS)
        names = "in_channels", "out_channels", "groups", "kernel_size", "stride", "dilation"
        for number, (name, value) in enumerate(zip(names, sizes, strict=True)):
            arguments[name] = parse_int(name, value) if number < 3 else parse_per_axis(name, value, self._rank)
        super().__init__(**arguments)
        self.padding, self.padding_mode = padding_attribute(padding, self._rank), plain(padding_mode)
        if learns := isinstance(extras.get("activation"), str) and extras["activation"].lower() == "prelu":
            self.slopes = nn.Parameter(self.weight.new_full((self.out_channels,), 0.25))  # as `nn.PReLU` starts
            extras = {**extras, "activation": None}
        check_layer(Spec.dense(self.weight.shape, FLOAT32), None, self._options() | extras)
        backend_name(extras.get("backend", "auto"))
        for name, value in extras.items():
            setattr(self, name, plain(value))
        if learns:
            self.activation = "prelu"

    def _options(self) -> dict[str, Any]:
        options = {"layout": "channels_first", **{name: getattr(self, name) for name in _OPTIONS}}
        return {**options, "activation": ("prelu", self.slopes)} if self.activation == "prelu" else options

    def _convolve(self, operands: Operands, size: Any = None) -> Tensor:
        if size is None and self.activation != "prelu" and not torch.compiler.is_dynamo_compiling():
            result = run_directly(self._operation, _settings(self), operands, self._parse)
            if result is not None:
                return result
        return _run(self._operation, *operands, self._call_options(size), size, self._folded)

    def _call_options(self, size: Any) -> dict[str, Any]:
        return self._options()

    def _parse(self, operands: Operands) -> TensorCall:
        return parse(operands, decode(encode(self._operation, self._call_options(None), None, self._folded)))

    def __prepare_scriptable__(self) -> None:
        raise NotImplementedError(SCRIPTING_ERROR)

    def extra_repr(self) -> str:
        changed = [name for name in EXTRA_OPTIONS if getattr(self, name) != getattr(_Layer, name)]
        return super().extra_repr() + "".join(f", {name}={getattr(self, name)!r}" for name in changed)


class _Conv(_Layer):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: Any = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str | Sequence[str] = "zeros",
        device: Any = None,
        dtype: Any = None,
        **options: Any,
    ) -> None:
        sizes = in_channels, out_channels, groups, kernel_size, stride, dilation
        self._build(sizes, padding, padding_mode, options, bias=bias, device=device, dtype=dtype)

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        """``activation(conv(input) + bias + residual)``."""
        return self._conv_forward(input, self.weight, self.bias, residual)

    def _conv_forward(self, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None = None) -> Tensor:
        return self._convolve((x, weight, bias, residual))


class _ConvTranspose(_Layer):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: Any = 0,
        output_padding: int | Sequence[int] = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: int | Sequence[int] = 1,
        padding_mode: str | Sequence[str] = "zeros",
        device: Any = None,
        dtype: Any = None,
        **options: Any,
    ) -> None:
        sizes = in_channels, out_channels, groups, kernel_size, stride, dilation
        self._build(sizes, padding, padding_mode, options, bias=bias, device=device, dtype=dtype)
        extra = plain(output_padding)
        self.output_padding = parse_shape("output_padding", extra if is_sequence(extra) else [extra] * self._rank)
        limits = tuple(map(max, self.stride, self.dilation))
        if len(self.output_padding) != self._rank or any(map(int.__ge__, self.output_padding, limits)):
            raise ValueError(
                f"output_padding={output_padding!r} needs a number for each axis that is under the larger of its "
                f"stride and dilation, {limits}."
            )
        if any(self.output_padding):
            entries = parse_padding(self.padding, self._rank, None)
            sides = list(map(_fixed_sides, entries, self.kernel_size, self.dilation))
            self.padding = padding_attribute(sides, self._rank)

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        """`output_size` is the spatial size, or a whole shape; it takes the place of `output_padding`."""
        return self._convolve((input, self.weight, self.bias, None), output_size)

    def _call_options(self, size: Any) -> dict[str, Any]:
        if size is not None or not any(self.output_padding):
            return self._options()
        # Crop that many cells fewer at the end.
        sides = [(entry, entry) if isinstance(entry, int) else entry for entry in self.padding]
        padding = [(before, after - self.output_padding[axis]) for axis, (before, after) in enumerate(sides)]
        return {**self._options(), "padding": padding}


class Conv1d(_Conv, nn.Conv1d):
    """`Conv2d` for signals. `padding` may also be a bare ``(before, after)``."""

    _rank, _operation = 1, "conv1d"


class Conv2d(_Conv, nn.Conv2d):
    """`torch.nn.Conv2d` with the same arguments and state dict, and every padding of `convjit.conv2d`.

    Parameters
    ----------
    in_channels, out_channels, kernel_size, stride, dilation, groups, bias, device, dtype
        As in `torch.nn.Conv2d`.
    padding, padding_mode
        As in `convjit.conv2d`: SAME at any stride, uneven sides, and one mode per axis.
    padding_value, activation, precision, backend
        As in `convjit.conv2d`, by keyword.
    """

    _rank, _operation = 2, "conv2d"


class Conv3d(_Conv, nn.Conv3d):
    """`Conv2d` for volumes."""

    _rank, _operation = 3, "conv3d"


class ConvTranspose1d(_ConvTranspose, nn.ConvTranspose1d):
    """`ConvTranspose2d` for signals."""

    _rank, _operation = 1, "conv_transpose1d"


class ConvTranspose2d(_ConvTranspose, nn.ConvTranspose2d):
    """`torch.nn.ConvTranspose2d` with the same arguments and state dict, and the additions of `Conv2d`.

    SAME gives ``n * stride``, and a border mode folds the overhang back in.
    """

    _rank, _operation = 2, "conv_transpose2d"


class ConvTranspose3d(_ConvTranspose, nn.ConvTranspose3d):
    """`ConvTranspose2d` for volumes."""

    _rank, _operation = 3, "conv_transpose3d"


# What a layer of another class must not have if it is to become one of ours.
ADDED_NAMES = [name for name in dir(Conv2d) if not hasattr(nn.Conv2d, name) and not name.startswith("__")]


def padding_attribute(padding: Any, rank: int) -> Any:
    """`padding` as `torch.nn` keeps it, wherever it could: a lower-case name, or a number for each axis."""
    padding = plain(padding)
    entries = parse_padding(padding[0] if is_sequence(padding) and len(padding) == 1 else padding, rank, False)
    if isinstance(padding, str):
        return padding.lower()
    return tuple(entry if isinstance(entry, str) or entry[0] != entry[1] else entry[0] for entry in entries)


@torch.fx.wrap  # so that a symbolic trace records one call, as it does for `torch.nn`'s layers
def _run(name: str, x: Any, w: Any, bias: Any, residual: Any, options: Any, size: Any = None, folded: Any = ()) -> Any:
    if not isinstance(x, Tensor):
        raise TypeError(f"input must be a tensor, not {type(x).__name__}.")
    operation = OPERATIONS[name]
    if size is not None:
        options = {**options, "output_size": size[2 - w.ndim :] if is_sequence(size) and len(size) == x.ndim else size}
    return invoke(operation, (x, w, bias, residual), options, folded)


def _fixed_sides(padding: Padding, kernel: int, dilation: int) -> tuple[int, int]:
    if isinstance(padding, str) and padding.startswith("SAME"):
        raise ValueError("output_padding does not go with SAME, which gives n * stride; call with output_size instead.")
    axis = make_axis(1, kernel, 1, dilation, padding)
    return axis.before, axis.after
