"""The reference, on which every other test rests, against PyTorch and SciPy on random problems."""

from functools import reduce

import numpy as np
import pytest
import torch
from scipy import ndimage
from torch.nn import functional

from tests.cases import LINEAR, for_cases
from tests.targets import REFERENCE

FLOAT64 = {"dtypes": ("float64",), "mixed_types": False}
NDIMAGE_MODES = {
    "zeros": "constant",
    "reflect": "mirror",
    "symmetric": "reflect",
    "replicate": "nearest",
    "circular": "wrap",
}


def assert_close(result, expected):
    assert result.shape == expected.shape
    np.testing.assert_allclose(result, expected, rtol=0, atol=1e-12 * max(np.abs(np.asarray(expected)).max(), 1))


class Frame:
    """Takes a case's arrays to PyTorch's layout, with a batch and channels, and back."""

    def __init__(self, case, ndim):
        self.rank, self.ndim = len(case.options["padding"]), ndim
        self.last = case.options["layout"] == "channels_last" and ndim > self.rank

    def data(self, array):
        tensor = torch.from_numpy(np.array(array, np.float64))
        return (tensor.movedim(-1, -self.rank - 1) if self.last else tensor)[(None,) * (self.rank + 2 - self.ndim)]

    def weights(self, array):
        tensor = torch.from_numpy(np.array(array, np.float64))
        return tensor.movedim((-1, -2), (0, 1)) if self.last else tensor[(None,) * (self.rank + 2 - tensor.ndim)]


def sides(padding, size, span, stride):
    """TensorFlow's documented rule for SAME, and the other names by their definitions."""
    total = max(span - (size % stride or stride), 0)
    half = total // 2
    named = {"VALID": (0, 0), "SAME_LOWER": (total - half, half), "FULL": (span - 1,) * 2, "CAUSAL": (span - 1, 0)}
    if isinstance(padding, str):
        return named.get(padding, (half, total - half))
    return (padding, padding) if isinstance(padding, int) else padding


def padded(x, kernel, options, value):
    """x after `F.pad` in each axis's mode. PyTorch lacks symmetric and wide borders, which `np.pad` indexes."""
    ones = (1,) * len(kernel)
    window = options["padding"], options["padding_mode"], options.get("stride", ones), options.get("dilation", ones)
    axes = sorted(enumerate(zip(kernel, *window, strict=True), 2), key=lambda axis: axis[1][2] == "constant")
    for axis, (taps, padding, mode, stride, dilation) in axes:
        size = x.shape[axis]
        before, after = sides(padding, size, (taps - 1) * dilation + 1, stride)
        width, fill = max(before, after, 0), value if mode == "constant" else 0
        rows = x.movedim(axis, -1)
        if mode in ("zeros", "constant"):
            outside = functional.pad(torch.zeros(size, dtype=x.dtype), (width, width), value=1)
            rows = functional.pad(rows, (width, width)) + outside * fill
        elif mode == "symmetric" or width >= size:
            names = {"replicate": "edge", "circular": "wrap"}
            rows = rows[..., np.pad(np.arange(size), width, names.get(mode, mode))]
        else:
            rows = functional.pad(rows.reshape(1, -1, size), (width, width), mode).view(*rows.shape[:-1], -1)
        x = rows[..., width - before : width + size + after].movedim(-1, axis)
    return x


def constant(options, rank):
    return torch.tensor(options.get("padding_value", 0), dtype=torch.float64).view(-1, *[1] * rank)


@pytest.mark.parametrize("operation", LINEAR)
def test_convolutions_and_gradients_against_pytorch(operation, effort):
    @for_cases(REFERENCE, operation, 100 * effort, **FLOAT64)
    def check(case):
        arguments, options = case.arguments(), case.options
        result = REFERENCE.run(case.function, **arguments)
        backward = operation in ("conv_transpose", "conv_grad_input")
        x, w = np.zeros_like(result) if backward else arguments["x"], arguments.get("w", np.zeros_like(result))
        frame = Frame(case, x.ndim)
        x, w = frame.data(x).requires_grad_(), frame.weights(w).requires_grad_()
        y = getattr(functional, f"conv{frame.rank}d")(
            padded(x, w.shape[2:], options, constant(options, frame.rank)),
            w,
            **{name: options[name] for name in ("stride", "dilation", "groups")},
        )
        if operation != "conv":
            dy = frame.data(arguments.get("dy", arguments.get("x")))
            (y,) = torch.autograd.grad(y, x if backward else w, dy)
        if "bias" in arguments:
            y = y + torch.tensor(arguments["bias"].tolist(), dtype=y.dtype).view(-1, *[1] * frame.rank)
        if "residual" in arguments:
            y = y + frame.data(arguments["residual"])
        if options.get("activation"):
            y = getattr(functional, options["activation"])(y)
        assert_close((frame.weights if operation == "conv_grad_weight" else frame.data)(result), y.detach())


@pytest.mark.parametrize("operation", ["max_pool", "avg_pool", "pad"])
def test_pools_and_pad_against_pytorch(operation, effort):
    @for_cases(REFERENCE, operation, 60 * effort, dilations=(1, 2) if operation == "max_pool" else (1,), **FLOAT64)
    def check(case):
        case = case.with_options(padding_mode=[mode or "zeros" for mode in case.options["padding_mode"]])
        arguments, options = case.arguments(), case.options
        frame = Frame(case, arguments["x"].ndim)
        window = options.get("window", (1,) * frame.rank)
        expected = padded(frame.data(arguments["x"]), window, options, constant(options, frame.rank))
        result = frame.data(REFERENCE.run(case.function, **arguments))
        if operation != "pad":
            dilation = {"dilation": options["dilation"]} if operation == "max_pool" else {}
            pool = getattr(functional, f"{operation}{frame.rank}d")
            expected = pool(expected, window, options["stride"], ceil_mode=options["ceil_mode"], **dilation)
            if options["ceil_mode"]:  # PyTorch cannot know here that a last window starts in the padding
                assert all(0 <= theirs - ours <= 1 for theirs, ours in zip(expected.shape, result.shape, strict=True))
                expected = expected[*map(slice, result.shape)]
        assert_close(result, expected)


@pytest.mark.parametrize("operation", ["filter", "separable_filter"])
@pytest.mark.parametrize("mode", NDIMAGE_MODES)
def test_filters_against_scipy(operation, mode, effort):
    same = {
        "paddings": ("SAME",),
        "strides": (1,),
        "dilations": (1,),
        "modes": (mode,),
        "extents": (3, 4, 7),
        "widths": (3, 6, 9),
    }

    @for_cases(REFERENCE, operation, 15 * effort, **same, **FLOAT64)
    def check(case):
        flip, axes = case.options["flip"], case.options["axes"]
        case = case.with_options(padding="SAME" if flip else "SAME_LOWER")
        arguments = case.arguments()
        x, *factors = (np.array(arguments[name]) for name in case.operands)
        kernel = reduce(np.multiply.outer, factors)
        expected = (ndimage.convolve if flip else ndimage.correlate)(x, kernel, mode=NDIMAGE_MODES[mode], axes=axes)
        assert_close(REFERENCE.run(case.function, **arguments), expected)
