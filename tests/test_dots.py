"""Narrow types on the processor's dot products, or on plain multiply-adds where it has none."""

from itertools import cycle, product

import numpy as np
import pytest
from ml_dtypes import bfloat16

import convjit
from convjit.backend.cpu.kernels import direct
from convjit.backend.cpu.simd.dot import has_dot
from tests.cases import layer
from tests.checks import BFLOAT16_WINOGRAD_ERROR, assert_same, relative_error
from tests.memory import guarded_bytes, place
from tests.targets import REFERENCE, Target

DIRECT = Target("cpu", "direct")
BYTES, SHORTS = ("uint8", "int8"), ("uint16", "int16")
LAYOUTS = ("channels_last", "channels_first")
# Groups, inputs and outputs: runs that are merged or read in place, that fill their bundles or do not.
CHANNELS = (1, 3, 64), (1, 64, 100), (1, 67, 64), (2, 5, 64)
OTHER_KERNELS = {  # with the window before the channels
    "inner": [((3, 3), 1, 21, 3), ((3, 3), 1, 150, 3), ((1, 1), 1, 150, 3)],
    "shallow": [((2, 3), 1, 1, 100), ((1, 3), 1, 3, 3), ((1, 1), 2, 7, 21), ((1, 1), 1, 8, 16)],
}


def extremes(rng, shape, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.where(rng.random(shape) < 0.7, rng.choice([low, high], shape), rng.integers(low, high, shape))


def small_whole_numbers(rng, shape, _):
    return rng.integers(-9, 10, shape)


def arguments_of(case, x, w, values):
    operands = {"x": case.operands["x"]._replace(dtype=x), "w": case.operands["w"]._replace(dtype=w)}
    return type(case)(case.name, operands, case.options).arguments(values)


def assert_exact(function, *arrays, target=DIRECT, **arguments):
    expected = REFERENCE.run(function, *arrays, **arguments)
    assert_same(target.run(function, *arrays, **arguments), expected, arguments.keys())
    return expected


@pytest.mark.parametrize(("x", "w"), list(product(BYTES + SHORTS, repeat=2)))
def test_integers_are_exact_in_every_mix_of_signs(x, w):
    for channels in CHANNELS:
        case = layer((5, 7), (3, 3), *channels, padding="SAME", padding_mode=("zeros", "constant"))
        arguments = arguments_of(case, x, w, extremes)
        assert_exact(case.function, **arguments, padding_value=np.iinfo(x).max)


@pytest.mark.parametrize(("x", "w"), [*product(BYTES, repeat=2), *product(SHORTS, repeat=2), ("uint8", "int16")])
def test_the_largest_products_add_up_past_int32(x, w):
    inputs = 140_000 if w in BYTES else 1000
    cells, weights = (np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype) for dtype in (x, w))
    arrays = np.repeat(cells[:, None], inputs, 1), np.repeat(weights[None, None], inputs, 1)
    assert np.abs(assert_exact(convjit.conv1d, *arrays)).max() > 2**31


@pytest.mark.parametrize(("x", "w"), [*product(BYTES, repeat=2), ("bfloat16", "bfloat16")])
@pytest.mark.parametrize("kernel", OTHER_KERNELS)
def test_few_inputs_or_outputs_take_dot_products_too(x, w, kernel):
    if kernel == "inner" and x in BYTES and not has_dot(x, w):
        pytest.skip("the processor has no such dot product")
    for (taps, *channels), layout in zip(OTHER_KERNELS[kernel], cycle(LAYOUTS)):
        case = layer((5, 7), taps, *channels, padding="SAME", layout=layout)
        arguments = arguments_of(case, x, w, small_whole_numbers if x == "bfloat16" else extremes)
        if x == "bfloat16":
            arguments["x"].flat[arguments["x"].size // 3] = np.inf
        bias = np.arange(channels[0] * channels[2], dtype=np.int32)
        assert_exact(case.function, **arguments, bias=bias, target=Target("cpu", kernel))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("bias", "result"), [("int32", "int64"), ("float32", "float32")])
def test_a_wide_bias_leaves_the_products_narrow(bias, result, layout, monkeypatch):
    case, tiles, compile_tile = layer((5, 7), (3, 3), 1, 8, 100, layout=layout), [], direct.product_routine
    monkeypatch.setattr(direct, "product_routine", lambda tile, *rest: tiles.append(tile) or compile_tile(tile, *rest))
    arguments = arguments_of(case, "uint8", "int8", extremes)
    addends = extremes(np.random.default_rng(1), 100, "int32" if bias == "int32" else "int16").astype(bias)
    assert assert_exact(case.function, **arguments, bias=addends, activation="relu").dtype == result
    if has_dot("uint8", "int8"):
        assert [(tile.dot.staged, tile.dot.accumulator) for tile in tiles] == [("uint8", "int32")]


@pytest.mark.parametrize(("x", "w", "y"), [("int8", "int8", "int64"), ("bfloat16",) * 3])
@pytest.mark.parametrize("outputs", [50, 100])
def test_a_residual_may_be_the_result(x, w, y, outputs):
    case = layer((5, 7), (3, 3), 1, 64, outputs, padding="SAME")
    arguments = arguments_of(case, x, w, small_whole_numbers) | {"bias": np.arange(outputs).astype(y)}
    residual = place(small_whole_numbers(np.random.default_rng(1), (1, 5, 7, outputs), y).astype(y), "C", guarded_bytes)
    expected = REFERENCE.run(case.function, **arguments, residual=residual)
    assert_same(DIRECT.run(case.function, **arguments, residual=residual, out=residual), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["x", "w"])
def test_bfloat16_has_nan_and_inf_where_the_reference_does(name, layout):
    """The cell after an odd run must not count, and zero padding under an infinite weight must."""
    for channels in CHANNELS:
        case = layer((5, 7), (3, 3), *channels, dtype="bfloat16", batch=3, padding="SAME", layout=layout)
        arguments = case.arguments(small_whole_numbers)
        assert_exact(case.function, **arguments)
        for flaw in np.nan, np.inf:
            spoiled = arguments[name].copy()
            spoiled.flat[[0, spoiled.size // 2 - 1, -1]] = flaw
            assert np.isfinite(assert_exact(case.function, **arguments | {name: spoiled})).any()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "uint8"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_skipping_zero_padding_loses_no_tap(dtype, layout):
    windows = (3, 1, 1, 1), (5, 2, 1, 2), (3, 1, 3, 3), (2, 3, 2, (4, 1)), (9, 1, 1, (7, -1)), (3, 4, 1, 5)
    for kernel, stride, dilation, padding in windows:
        options = {"stride": stride, "dilation": dilation, "padding": [padding] * 2, "layout": layout}
        case = layer((6, 7), (kernel, kernel), 1, 64, 64, batch=5, **options)
        weights = "int8" if dtype == "uint8" else dtype
        assert_exact(case.function, **arguments_of(case, dtype, weights, small_whole_numbers))


def test_bfloat16_keeps_its_subnormals_at_highest():
    x = np.arange(2**16, dtype=np.uint16).view(bfloat16).reshape(-1, 16)
    x = x[np.isfinite(x.astype(np.float32)).all(1)]
    assert_same(DIRECT.run(convjit.conv1d, x, np.eye(16, dtype=bfloat16)[None], precision="highest"), x)


def test_bfloat16_loses_no_more_than_its_subnormals():
    case = layer((5, 7), (3, 3), 1, 64, 64, dtype="bfloat16")
    for x_scale, w_scale in (2.0**-126, 1), (2.0**-126, 2.0**100), (2.0**-63, 2.0**-63), (2.0**-50, 2.0**-50):
        x, w = (case.arguments()[name].astype(np.float64) for name in "xw")
        x, w = (x * x_scale).astype(bfloat16), (w * w_scale).astype(bfloat16)
        exact = REFERENCE.run(convjit.conv2d, x.astype(np.float64), w)
        error = np.abs(DIRECT.run(convjit.conv2d, x, w).astype(np.float64) - exact)
        lost = 2.0**-126 * 576 * (1 + float(np.abs(x).max()) + float(np.abs(w).max()))
        assert (error <= lost + np.abs(exact) * 2.0**-8 + 2e-6 * np.abs(exact).max()).all()


@pytest.mark.parametrize("inputs", [2000, 500_000])
def test_a_long_bfloat16_sum_keeps_its_bound(inputs):
    """The bias and residual take away the sum's leading digits, so the result shows its error."""
    x, w = np.full((1, inputs), 0.7, bfloat16), np.full((1, inputs, 2), 0.9, bfloat16)
    exact = inputs * float(x.flat[0]) * float(w.flat[0])
    bias = np.full(2, -exact, bfloat16)
    rest = DIRECT.run(convjit.conv1d, x, w, bias).astype(np.float64) - float(bias[0])
    assert np.abs(rest - exact).max() < 2e-4 * exact


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kernel", ["winograd", "winograd-4"])
def test_winograd_on_bfloat16_keeps_the_bound_of_fast(kernel, layout):
    for size, taps, inputs, outputs in ((9, 11), 3, 50, 100), ((9, 11), 5, 17, 50), ((4, 5, 6), 3, 16, 64):
        case = layer(size, (taps,) * len(size), 1, inputs, outputs, dtype="bfloat16", padding="SAME", layout=layout)
        arguments = case.arguments() | {"bias": np.arange(outputs).astype(bfloat16) / 8, "activation": "relu"}
        out = REFERENCE.run(case.function, **arguments)
        exact = REFERENCE.run(case.function, **arguments | {"x": arguments["x"].astype(np.float64)}, residual=out)
        Target("cpu", kernel).run(case.function, **arguments, residual=out, out=out, precision="fast")
        assert relative_error(out, exact) < BFLOAT16_WINOGRAD_ERROR
