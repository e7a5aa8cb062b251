"""The one description of work that every back end receives."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from math import prod
from typing import Any, NamedTuple

import numpy as np

from convjit.geometry import Axis
from convjit.problem.activations import Activation
from convjit.problem.dtypes import integer_range, is_float, real_type

# Every call has five operand slots, some of them None. The first two are (x, w), (dy, w) or (x, dy).
# Negative slots are temporaries, which the plan provides. They start out with any contents.
FIRST, SECOND, BIAS, RESIDUAL, OUT = range(5)
MASK = BIAS  # filters and pools have no bias, and the mask of a masked array takes its slot


def outermost_first(strides: Sequence[int]) -> list[int]:
    """The axes in the order in which they lie in memory."""
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))


class Spec(NamedTuple):
    """All that a plan may know about an array. Strides are in bytes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype

    @classmethod
    def dense(cls, shape: Sequence[int], dtype: np.dtype, order: Iterable[int] | None = None) -> "Spec":
        """An array without gaps, whose axes lie in memory in `order`, outermost first."""
        strides, pitch = [0] * len(shape), dtype.itemsize
        for axis in reversed(list(range(len(shape)) if order is None else order)):
            strides[axis] = pitch
            pitch *= max(shape[axis], 1)
        return cls(tuple(shape), tuple(strides), dtype)

    @classmethod
    def of(cls, array: Any) -> "Spec":
        return cls(array.shape, array.strides, array.dtype)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


class View(NamedTuple):
    """A strided window on the operand in `slot`, starting `offset` bytes from its first element."""

    slot: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype

    @classmethod
    def of(cls, slot: int, spec: Spec, axes: Sequence[int | None]) -> "View":
        """The operand with its axes in the order `axes`, where None adds a unit axis."""
        shape = tuple(1 if axis is None else spec.shape[axis] for axis in axes)
        strides = tuple(0 if axis is None else spec.strides[axis] for axis in axes)
        return cls(slot, 0, shape, strides, spec.dtype)

    def take(self, axis: int, first: int, count: int, step: int = 1) -> "View":
        """`count` cells along `axis`, from `first` on, `step` apart."""
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = count, strides[axis] * step
        return self._replace(offset=self.offset + first * self.strides[axis], shape=(*shape,), strides=(*strides,))

    @property
    def end(self) -> int:
        """The byte after its last, from the operand's first element."""
        reach = sum(max((extent - 1) * stride, 0) for extent, stride in zip(self.shape, self.strides, strict=True))
        return self.offset + reach + self.dtype.itemsize

    def permute(self, *axes: int) -> "View":
        return self._replace(shape=tuple(self.shape[a] for a in axes), strides=tuple(self.strides[a] for a in axes))


class Direction(StrEnum):
    FORWARD = "forward"  # writes y
    INPUT_GRADIENT = "input gradient"  # writes x, from y and w; bias and residual are shaped for x
    WEIGHT_GRADIENT = "weight gradient"  # writes w, from x and y


class Reduction(StrEnum):
    """How a window's cells become one: `operation` joins them, starting from `identity`."""

    MULTIPLY = "multiply"  # each cell is multiplied by its weight first
    AVERAGE = "average"  # divides by the number of cells that are not IGNORED
    MAXIMUM = "maximum"  # over a single tap, this is `pad`
    MINIMUM = "minimum"

    @property
    def operation(self) -> str:
        """The name of NumPy's function, and the key of each back end's own. NaN passes through all three."""
        return {"multiply": "add", "average": "add", "maximum": "maximum", "minimum": "minimum"}[self]

    @property
    def selects(self) -> bool:
        """Whether the result is one of the cells, so nothing is rounded. A w is then a footprint."""
        return self.operation != "add"

    def identity(self, dtype: np.dtype) -> float:
        """The value that changes no result."""
        lowest, highest = (-np.inf, np.inf) if is_float(dtype) else integer_range(dtype)
        return {"add": 0, "maximum": lowest, "minimum": highest}[self.operation]


class Missing(NamedTuple):
    """Cells that do not count. A weighted sum over the others is rescaled, from their weights' sum to the kernel's.

    A window is empty if no cell counts, or the weights of those that do sum to zero. It gives NaN.
    """

    nan: bool
    mask: View | None = None  # shaped like x, and not zero where a cell is missing
    marks_empty: bool = False  # y is instead 1 for an empty window, and otherwise 0


@dataclass(frozen=True)
class Problem:
    """`y = activation(reduce(window of padded x, w) + bias + residual)`, or a gradient of its linear part.

    x and y are (N, D, H, W, C), w is (KD, KH, KW, groups, inputs, outputs) and bias is (C,), whatever the caller's
    layout and rank, with any strides. `residual` may be the very cells that are written.
    """

    x: View
    y: View
    axes: tuple[Axis, ...]  # D, H, W
    groups: int
    sum_dtype: np.dtype  # float32, float64, int32 or int64: what products and sums are taken in
    operand_dtype: np.dtype  # weights, bias and residual are rounded to this on their way to `sum_dtype`
    w: View | None = None
    factors: tuple[View | None, ...] = ()  # instead of w, for a separable filter: a 1-D kernel or None for each axis
    bias: View | None = None
    residual: View | None = None
    direction: Direction = Direction.FORWARD
    reduction: Reduction = Reduction.MULTIPLY
    padding_value: tuple[float, ...] = (0,)  # one number, or one per channel of x
    activation: Activation | None = None
    precision: str = "high"
    reuses_weights: bool = False  # they are packed once for many calls, so packing costs nothing
    skip_zeros: bool = False  # a zero weight contributes nothing, even over NaN
    zero_taps: int = 0  # how many are known to be zero, where one kernel serves all channels; it only guides the plan
    skip_padding: bool = False  # the padding, which is zeros, contributes nothing, even under an infinite weight
    gain: int | None = None  # if the weights are known to be whole numbers, their magnitudes add up to less than this
    unwraps: bool = False  # the int64 sum may overflow, and the result must not show it; lowering removes this
    missing: Missing | None = None  # only where each group is one channel, with no bias, residual or activation
    on_bools: bool = False  # x and y are bools, seen as uint8, so no cell may exceed 1

    @property
    def views(self) -> list[View]:
        mask = self.missing and self.missing.mask
        return [view for view in (self.x, self.y, self.w, *self.factors, self.bias, self.residual, mask) if view]

    @property
    def batch(self) -> int:
        return self.x.shape[0]

    @property
    def group_inputs(self) -> int:
        return self.x.shape[4] // self.groups

    @property
    def group_outputs(self) -> int:
        return self.y.shape[4] // self.groups

    @property
    def taps(self) -> int:
        return prod(axis.kernel for axis in self.axes)

    @property
    def pixels(self) -> int:
        """The output positions in the whole batch."""
        return prod(self.y.shape[:4])

    @property
    def ignored_value(self) -> float:
        identity = self.reduction.identity(real_type(self.x.dtype))
        return min(identity, 1) if self.on_bools else identity

    @property
    def fill(self) -> np.ndarray:
        """The values of ZERO, CONSTANT and IGNORED cells: three rows, a column per channel, in x's type."""
        fill = np.zeros((3, self.x.shape[4]), self.x.dtype)
        with np.errstate(over="ignore"):
            fill[1] = self.padding_value
        fill[2] = self.ignored_value
        return fill

    def __str__(self) -> str:
        axes = [axis for axis in self.axes if axis.size > 1 or axis.outputs > 1 or axis.kernel > 1] or self.axes[2:]
        size, kernel, stride, dilation, outputs = (
            "x".join(str(getattr(axis, field)) for axis in axes)
            for field in ("size", "kernel", "stride", "dilation", "outputs")
        )
        padding = ", ".join(f"{axis.before}+{axis.after} {axis.mode}" for axis in axes)
        return (
            f"{self.direction} {self.reduction}: batch {self.batch}, {size}x{self.x.shape[4]} {self.x.dtype} -> "
            f"{outputs}x{self.y.shape[4]} {self.y.dtype}, kernel {kernel}, stride {stride}, dilation {dilation}, "
            f"groups {self.groups}, padding {padding}"
        )


class Selection(Problem):
    """A max or min pool in which `keys` choose each window's cell of x, or its input gradient. Padding is ignored.

    The first extreme key is chosen, or the last NaN, as in PyTorch. A window with no cell gives zero.
    """

    @property
    def keys(self) -> View:
        """They are shaped like x, and take the place of the residual."""
        assert self.residual is not None
        return self.residual


def temporaries(problems: Iterable[Any]) -> list[Spec]:
    """The memory that these problems need in slots -1, -2 and so on."""
    ends: dict[int, int] = {}
    for view in (view for problem in problems for view in problem.views):
        ends[view.slot] = max(ends.get(view.slot, 0), view.end)
    return [Spec.dense([ends.get(slot, 0)], np.dtype("uint8")) for slot in range(-1, min(ends, default=0) - 1, -1)]


class Sliding(NamedTuple):
    """A call's parsed options, along the caller's own axes of x. Adapters read this, and not the options.

    For a transpose or an input gradient, it describes the forward convolution, whose x is the result.
    """

    spatial_axes: tuple[int, ...]  # in the order of the kernel's
    channel_axis: int | None  # what groups, a bias and a `padding_value` per channel run along
    axes: tuple[Axis, ...]  # the window on each of `spatial_axes`
    padding_value: tuple[float, ...]
    groups: int | None = None  # None where there are no weights between channels
    activation: Activation | None = None
    flip: bool = False
    separable: bool = False  # the kernel holds a 1-D factor for each axis, end to end
    reduction: Reduction = Reduction.MULTIPLY
    omits: bool = False  # cells that are NaN or masked do not count
    weight_axes: tuple[tuple[int, int], ...] = ()  # each axis of w that runs along one of the result's, and that one


class Call(NamedTuple):
    """What a public call comes to: its result, and the problems that write it.

    There is one problem, unless the result is empty or a filter's other axes cannot be merged into one view.
    """

    result: Spec
    problems: tuple[Problem, ...]
    sliding: Sliding
