"""The rules of docs/reference.md that random problems would seldom meet, with answers worked by hand."""

import numpy as np
import pytest

import convjit
from tests.cases import ACTIVATIONS, Case, Operand, layer
from tests.checks import assert_same
from tests.targets import REFERENCE

NAN, INF = np.nan, np.inf


def floats(values):
    return np.array(values, np.float32)


def test_an_infinite_weight_over_zero_padding_gives_nan(target):
    result = target.run(convjit.conv1d, floats([1, 2, 3]), floats([INF, 1, 1]), padding="SAME")
    assert_same(result, floats([NAN, INF, INF]))


def test_a_filter_skips_zero_taps_and_a_convolution_does_not(target):
    x, kernel = floats([1, 2, NAN, 4, 5]), floats([1, 0, 1])
    assert_same(target.run(convjit.conv1d, x, kernel), floats([NAN, NAN, NAN]))
    assert_same(target.run(convjit.filter1d, x, kernel, padding="VALID"), floats([NAN, 6, NAN]))
    x = np.stack([x, x[::-1], x * NAN])
    result = target.run(convjit.separable_filter, x, [floats([1, 1, 0]), kernel], padding="VALID")
    assert_same(result, floats([[NAN, 12, NAN]]))


def test_a_filter_of_zeros_gives_zeros(target):
    assert_same(target.run(convjit.filter2d, np.full((3, 4), NAN, np.float32), np.zeros((3, 3))), np.zeros((3, 4), "f"))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_are_accurate_over_the_whole_range(target, activation, dtype):
    sizes = np.geomspace(1e-30, 1e30, 21 if target.tiny else 2001)
    x = np.r_[NAN, INF, -INF, 0, sizes, -sizes, np.linspace(-12, 12, len(sizes))].astype(dtype)
    result, expected = (t.run(convjit.conv1d, x, np.ones(1), activation=activation) for t in (target, REFERENCE))
    assert np.isnan(result[0])
    eps = np.finfo(dtype).eps
    np.testing.assert_allclose(result, expected, rtol=8 * eps, atol=2 * eps)


@pytest.mark.parametrize(
    "case",
    [
        layer((5, 6), (3, 3), 2, 16, 20, padding="SAME"),
        layer((5, 6), (3, 3), 1, 3, 2, layout="channels_first"),
        layer((9,), (3,), 20, 1, 1),
    ],
    ids=["dense", "planes", "depthwise"],
)
def test_each_channel_has_its_own_slope(target, case):
    arguments = case.arguments()
    sums = REFERENCE.run(case.function, **arguments)
    axis = 1 if "layout" in case.options else -1
    slopes = np.linspace(-1, 2, sums.shape[axis])
    expected = np.where(sums < 0, np.moveaxis(np.moveaxis(sums, axis, -1) * slopes, -1, axis), sums)
    result = target.run(case.function, **arguments, activation=("prelu", slopes))
    np.testing.assert_allclose(result, expected, atol=1e-5 * np.abs(sums).max())


def test_a_transpose_takes_slopes(target):
    x, w, options = floats([[-1], [2]]), floats([[[1], [2]], [[-1], [3]]]), {"stride": 2}
    for activation, expected in [
        (("Leaky_ReLU", 0.5), [[-0.5, -1], [1, -1.5], [2, 4], [-1, 6]]),
        (["prelu", [2, -1]], [[-2, 2], [1, 3], [2, 4], [-4, 6]]),
    ]:
        assert_same(target.run(convjit.conv_transpose1d, x, w, activation=activation, **options), floats(expected))


def test_nan_wins_a_maximum_or_minimum_from_any_place(target):
    x = floats([NAN, 1, 2, 1, NAN, 2, 1, 2, NAN, -INF, -INF, -INF])
    assert_same(target.run(convjit.max_pool1d, x, 3), floats([NAN, NAN, NAN, -INF]))
    assert_same(target.run(convjit.min_pool1d, -x, 3), floats([NAN, NAN, NAN, INF]))


def test_a_window_with_no_cell(target):
    x, options = floats([-3, -5]), {"window": 2, "padding": (2, 0)}
    assert_same(target.run(convjit.max_pool1d, x, **options), floats([-INF, -3]))
    assert_same(target.run(convjit.avg_pool1d, x, **options), floats([NAN, -4]))
    assert_same(target.run(convjit.max_pool1d, x.astype(np.int8), **options), np.array([-128, -3], np.int8))
    assert_same(target.run(convjit.min_pool1d, x, **options), floats([INF, -5]))
    assert_same(target.run(convjit.min_pool1d, x.astype(np.int8), **options), np.array([127, -5], np.int8))


def test_padding_counts_in_a_pool_only_with_a_mode_and_the_overhang_never(target):
    x, options = floats([-6, -6, -6, -6]), {"window": 3, "stride": 2, "padding": 1, "ceil_mode": True}
    assert target.run(convjit.avg_pool1d, x, **options).tolist() == [-6, -6, -6]
    assert target.run(convjit.avg_pool1d, x, padding_mode="zeros", **options).tolist() == [-4, -6, -3]
    assert target.run(convjit.max_pool1d, x, padding_mode="zeros", **options).tolist() == [0, -6, 0]


@pytest.mark.parametrize("other", ["zeros", "reflect"])
def test_the_constant_owns_the_corners(target, other):
    for modes in ("constant", other), (other, "constant"):
        result = target.run(convjit.pad, floats([[1]]), 1, padding_mode=modes, padding_value=7)
        assert result[::2, ::2].tolist() == [[7, 7], [7, 7]]


def test_positions_fold_into_the_whole_input_when_the_other_side_is_cropped(target):
    assert target.run(convjit.pad, floats([1, 2, 3, 4]), [(2, -3)], padding_mode="circular").tolist() == [3, 4, 1]


def test_pad_keeps_every_value(target):
    x = floats([-0.0, NAN, -INF, 1e-45])
    assert target.run(convjit.pad, x, 1, padding_mode="wrap").tobytes() == np.pad(x, 1, "wrap").tobytes()


@pytest.mark.parametrize("operation", ["conv", "conv_transpose", "conv_grad_weight"])
def test_an_empty_batch(target, operation):
    case = layer((5, 6), (3, 3), 1, 2, 4, operation)
    arguments = case.arguments()
    empty = arguments | {name: arguments[name][:0] for name in case.operands if name != "w"}
    one = REFERENCE.run(case.function, **arguments)
    assert_same(target.run(case.function, **empty), 0 * one if operation == "conv_grad_weight" else one[:0])


@pytest.mark.parametrize(
    ("options", "size"),
    [({"padding": "SAME"}, 12), ({"padding": "VALID"}, 11), ({"padding": 1}, 9), ({"output_size": 13}, 13)],
)
def test_the_size_of_a_transpose(options, size):
    assert convjit.conv_transpose1d(np.ones(4), np.ones(2), stride=3, **options).shape == (size,)


@pytest.mark.parametrize("order", ["C", "Fortran", "crop", "channels first"])
@pytest.mark.parametrize("axes", [(0,), (2,), (-1,), (3, 1), (1, 4), (4, 0, 2), (1, 2, 3)], ids=str)
def test_a_filter_runs_along_any_axes_of_any_array(target, axes, order):
    operands = {"x": Operand((2, 3, 2, 4, 3), "float32", order), "kernel": Operand((3, 2, 1)[: len(axes)], "float32")}
    case = Case(f"filter{len(axes)}d", operands, {"axes": axes})
    x, kernel = (case.arguments()[name] for name in operands)
    widths = [(0, 0)] * x.ndim
    for axis, taps in zip(axes, kernel.shape, strict=True):
        widths[axis] = (taps // 2, (taps - 1) // 2)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, widths, "reflect"), kernel.shape, axes)
    expected = np.tensordot(windows, kernel, kernel.ndim)
    np.testing.assert_allclose(target.run(case.function, **case.arguments()), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("spelling", "meaning"),
    [
        ({"padding": "same"}, {"padding": "SAME_UPPER"}),
        ({"padding": np.int64(1)}, {"padding": [(1, 1), (1, 1)]}),
        ({"padding": (1, 2)}, {"padding": [(1, 1), (2, 2)]}),
        ({"padding": np.array([[1, 0], [0, 2]])}, {"padding": [(1, 0), (0, 2)]}),
        ({"padding": ("full", "Causal")}, {"padding": [(3, 3), (2, 0)]}),
        ({"padding": [[0, 0], [1, 2], [3, 0], [0, 0]]}, {"padding": [(1, 2), (3, 0)]}),
        ({"stride": [1, 2, 3, 1], "layout": "nhwc"}, {"stride": (2, 3)}),
        ({"dilation": [1, 1, 2, 1]}, {"dilation": (1, 2)}),
        ({"padding": 2, "padding_mode": ["Edge", "WRAP"]}, {"padding": 2, "padding_mode": ("replicate", "circular")}),
        ({"padding": 2, "padding_mode": "constant"}, {"padding": 2}),
        ({"activation": "ReLU", "precision": "HIGH"}, {"activation": "relu"}),
    ],
    ids=str,
)
def test_spellings(spelling, meaning):
    arrays = layer((7, 8), (4, 3), 1, 2, 3).arguments()
    assert_same(convjit.conv2d(**arrays, **spelling), convjit.conv2d(**arrays, **meaning))


def test_tensorflows_spellings_follow_the_layout():
    arrays = layer((7, 8), (4, 3), 1, 2, 3, layout="channels_first").arguments()
    long = {"stride": [1, 1, 2, 3], "padding": [[0, 0], [0, 0], [1, 2], [3, 0]], "layout": "NCHW"}
    assert_same(convjit.conv2d(**arrays | long), convjit.conv2d(**arrays, stride=(2, 3), padding=[(1, 2), (3, 0)]))


@pytest.mark.parametrize(("inputs", "outputs"), [(300, 20), (3, 70), (16, 100)])
def test_a_residual_that_is_the_result_is_added_once(target, inputs, outputs):
    """With sums of several panels, a last block that steps back, and a last tile that is short of pixels."""
    if target.tiny:
        pytest.skip("too large to emulate")
    arguments = layer((23,), (3,), 1, inputs, outputs, activation="relu").arguments()
    residual = np.random.default_rng(0).standard_normal((1, 21, outputs), np.float32)
    expected = REFERENCE.run(convjit.conv1d, **arguments, residual=residual)
    result = target.run(convjit.conv1d, **arguments, residual=residual, out=residual)
    np.testing.assert_allclose(result, expected, atol=1e-4 * expected.max())
