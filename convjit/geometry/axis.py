"""How a window slides along one axis: padding amounts and sizes."""

from typing import NamedTuple

from convjit.counts import ceil_div

PADDING_NAMES = ("VALID", "SAME", "SAME_UPPER", "SAME_LOWER", "FULL", "CAUSAL")

Padding = str | tuple[int, int]


class Axis(NamedTuple):
    """Tap `k` of output `o` reads position `o * stride + k * dilation - before`; the input is at 0 to `size - 1`."""

    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int
    mode: str  # zeros, constant, reflect, symmetric, replicate, circular, or ignore (pooling's default)
    outputs: int

    @property
    def span(self) -> int:
        """The cells from a window's first tap to its last."""
        return (self.kernel - 1) * self.dilation + 1

    @property
    def end(self) -> int:
        """One past the last position read. It lies beyond the padding only with `ceil_mode`."""
        return self.cells_under(self.outputs) - self.before

    @property
    def overlap(self) -> int:
        """A bound on how many windows read one position."""
        return min(ceil_div(self.span, self.stride), self.kernel, self.outputs)

    @property
    def lead(self) -> int:
        """The padded cells in front of the input."""
        return max(self.before, 0)

    @property
    def counted(self) -> tuple[int, int]:
        """The range of positions that take part in a pool."""
        stop = self.size + self.after
        return (0, min(self.size, stop)) if self.mode == "ignore" else (-self.before, stop)

    @property
    def full_windows(self) -> range:
        """The outputs whose taps are all counted."""
        low, stop = self.counted
        first = min(max(ceil_div(low + self.before, self.stride), 0), self.outputs)
        return range(first, min((stop + self.before - self.span) // self.stride + 1, self.outputs))

    @property
    def inner_windows(self) -> range:
        """The outputs whose taps all read the input's own cells."""
        return self._replace(mode="ignore").full_windows

    @property
    def is_padded(self) -> bool:
        """Whether a window reaches a position that is not the input's own."""
        return self.before > 0 or self.end > self.size + min(self.after, 0)

    @property
    def is_plain(self) -> bool:
        """Whether each output reads its own cell and no other."""
        return self.kernel == 1 and self.before == 0 and self.outputs == self.size and self.end == self.size

    @property
    def is_whole(self) -> bool:
        """Whether there is one window, which reads each cell once and nothing else."""
        return self.outputs == 1 and self.before == 0 and self.after >= 0 and self.kernel == self.span == self.size

    def cells_under(self, outputs: int) -> int:
        """From the first tap of some neighbouring outputs to the last."""
        return (outputs - 1) * self.stride + self.span

    def over(self, size: int) -> "Axis":
        return self._replace(size=size, outputs=size)


UNIT_AXIS = Axis(size=1, kernel=1, stride=1, dilation=1, before=0, after=0, mode="zeros", outputs=1)


def make_axis(
    size: int, kernel: int, stride: int, dilation: int, padding: Padding, mode: str = "zeros", ceil_mode: bool = False
) -> Axis:
    """Resolve `padding` and count the outputs, which may come to less than one."""
    span = (kernel - 1) * dilation + 1
    before, after = _amounts(padding, size, span, stride)
    room = size + before + after - span
    outputs = room // stride + 1
    if ceil_mode and room % stride and outputs * stride < size + before:
        outputs += 1
    return Axis(size, kernel, stride, dilation, before, after, mode, outputs)


def smallest_input(outputs: int, kernel: int, stride: int, dilation: int, padding: Padding) -> int:
    """The least input size that gives `outputs`. The next `stride - 1` sizes give it too."""
    if isinstance(padding, str) and padding.startswith("SAME"):
        return (outputs - 1) * stride + 1
    span = (kernel - 1) * dilation + 1
    return (outputs - 1) * stride + span - sum(_amounts(padding, 0, span, stride))


def _amounts(padding: Padding, size: int, span: int, stride: int) -> tuple[int, int]:
    if not isinstance(padding, str):
        return padding
    total = max((ceil_div(size, stride) - 1) * stride + span - size, 0)
    half, rest = total // 2, total - total // 2
    return {
        "VALID": (0, 0),
        "SAME": (half, rest),
        "SAME_UPPER": (half, rest),
        "SAME_LOWER": (rest, half),
        "FULL": (span - 1, span - 1),
        "CAUSAL": (span - 1, 0),
    }[padding]
