"""Problems that span several tiles, chunks and shares, which the emulated targets get from no other test."""

from unittest.mock import patch

import numpy as np
import pytest

import convjit
from convjit.arrays.driver import Gpu
from convjit.backend import GPU_NAMES
from convjit.backend.gpu import arguments
from tests.cases import Case, Operand, layer
from tests.checks import BOUNDS, check, relative_error
from tests.gpu.emulator import DRIVER
from tests.gpu.emulator.fake_driver import H100
from tests.targets import REFERENCE, TARGETS

FORCED = [target for target in TARGETS if target.backend in GPU_NAMES and target.kernel and target.label != "simulated"]
SAME, FIRST = {"padding": "SAME", "padding_mode": "reflect"}, {"layout": "channels_first"}
GRADIENT = "conv_grad_weight"


def image_filter(name, shape, cells, *kernels, **options):
    taps = {f"k{n}" if len(kernels) > 1 else "kernel": Operand(kernel, "float32") for n, kernel in enumerate(kernels)}
    return Case(name, {"x": Operand(shape, cells), **taps}, options)


def pool(name, shape, **options):
    return Case(name, {"x": Operand(shape, "float32")}, options)


# The kernels that each case is for, and the case.
CASES = {
    "boxes and chunks": ("dense small-dense mma wgmma", layer((13, 11), (3, 3), 1, 20, 70, batch=3, **SAME)),
    "planar groups": ("dense mma wgmma", layer((9, 31), (3, 3), 2, 17, 9, **SAME, **FIRST, activation="relu")),
    "k-tiles": ("dense mma wgmma", layer((12, 25), (5, 5), 1, 16, 130, dtype="float16", stride=(1, 2), padding=2)),
    "wide tile": ("wgmma", layer((5, 60), (3, 3), 1, 32, 128, dtype="bfloat16", dilation=(1, 9), padding="SAME")),
    "few inputs": ("stencil dense mma wgmma", layer((30, 41), (7, 7), 1, 3, 20, stride=2, padding=3, precision="fast")),
    "pointwise": ("dense wgmma", layer((150,), (1,), 1, 96, 16, batch=2)),
    "long rows": ("mma wgmma", layer((700,), (3,), 1, 48, 24, batch=2, dtype="float16", dilation=40, padding="CAUSAL")),
    "deep tile": ("mma wgmma", layer((4, 9, 10), (2, 3, 3), 1, 16, 20, batch=2, stride=(1, 2, 1), precision="fast")),
    "volume": ("stencil dense", layer((5, 6, 21), (3, 2, 3), 1, 10, 3, dtype="float64", **SAME)),
    "groups": ("general stencil", layer((19, 37), (3, 3), 12, 4, 4, **SAME)),
    "depthwise": ("stencil depthwise", layer((37, 35), (3, 3), 44, 1, 1, batch=2, padding="SAME")),
    "strided depthwise": ("stencil depthwise", layer((40, 29), (5, 5), 34, 1, 1, stride=2, **SAME)),
    "planar depthwise": ("stencil", layer((15, 14), (7, 7), 35, 1, 1, padding="SAME", **FIRST)),
    "image": ("stencil", image_filter("filter2d", (150, 301), "float32", (5, 35))),
    "photograph": ("stencil", image_filter("filter2d", (70, 140, 3), "uint8", (3, 3), dtype="uint8")),
    "separable": ("stencil", image_filter("separable_filter", (90, 200), "uint16", (9,), (5,), padding_mode="wrap")),
    "signal": ("stencil", layer((7001,), (63,), 1, 1, 1, **SAME)),
    "maximum": ("stencil depthwise", pool("max_pool2d", (45, 47, 40), window=3, stride=2, padding=1, ceil_mode=True)),
    "average": ("stencil", pool("avg_pool2d", (3, 70, 90), window=3, stride=1, padding="SAME", **FIRST)),
    "shares": ("narrow-gradient dense-gradient", layer((21, 19), (3, 3), 1, 18, 70, GRADIENT, batch=2, **SAME)),
    "planar shares": ("narrow-gradient dense-gradient", layer((60, 45), (2, 11), 2, 2, 3, GRADIENT, stride=2, **FIRST)),
}
LONG_SUMS = {
    "dense": layer((1, 2), (1, 1), 1, 40000, 16),
    "mma": layer((3, 3), (3, 3), 1, 1024, 16),
    "wgmma": layer((3, 3), (3, 3), 1, 1024, 16),
    "stencil": layer((20, 27), (20, 20), 1, 100, 1),
    "general": layer((40015,), (40000,), 1, 1, 1),
    "narrow-gradient": layer((50000,), (8,), 1, 1, 1, GRADIENT),
}
SMALL_GPU = Gpu("emulated T4", capability=75, multiprocessors=2, shared_bytes=64 * 1024)
PAIRS = [(t, name) for name, (kernels, _) in CASES.items() for t in FORCED if t.kernel in kernels.split()]


@pytest.mark.parametrize(("target", "name"), PAIRS, ids=str)
def test_many_tiles(target, name):
    case = CASES[name][1]
    check(target, case)
    if target.label != "emulated":  # a race shows as a result that changes
        assert len({target.run(case.function, **case.arguments()).tobytes() for _ in range(20)}) == 1
    else:  # on a small card, where each of wgmma's blocks takes several tiles
        with patch.object(DRIVER, "gpu", H100._replace(multiprocessors=2) if "mma" in target.kernel else SMALL_GPU):
            check(target, case)


@pytest.mark.parametrize(("target", "name"), dict(PAIRS).items(), ids=str)
def test_64_bit_indices(target, name):
    with patch.object(arguments, "index_type", return_value=np.dtype("int64")) as index_type:
        check(target, CASES[name][1])
    assert index_type.called


@pytest.mark.parametrize("target", [t for t in FORCED if t.kernel in LONG_SUMS], ids=str)
def test_long_sums_keep_the_bound(target):
    case = LONG_SUMS[target.kernel]
    values = case.arguments(lambda rng, shape, _: rng.random(shape))  # all positive, so that errors do not cancel
    exact = REFERENCE.run(case.function, **values | {name: values[name].astype(float) for name in case.operands})
    assert relative_error(target.run(case.function, **values), exact) < BOUNDS["high"] / 2


@pytest.mark.parametrize("target", [target for target in FORCED if "mma" in target.kernel], ids=str)
@pytest.mark.parametrize(("x_scale", "w_scale"), [(1, 1), (1e-37, 1e30), (1e30, 1e-37), (1e37, 1e-3), (1e-3, 1e37)])
def test_split_products_keep_the_bound_over_the_whole_range(target, x_scale, w_scale):
    case = layer((6, 6), (3, 3), 1, 16, 8)
    values = case.arguments()
    x, w = values.pop("x") * np.float32(x_scale), values.pop("w") * np.float32(w_scale)
    exact = REFERENCE.run(case.function, x=x.astype(float), w=w.astype(float), **values)
    assert relative_error(target.run(case.function, x=x, w=w, **values), exact) < BOUNDS["high"] / 2


@pytest.mark.parametrize("target", [target for target in FORCED if "mma" in target.kernel], ids=str)
def test_a_split_product_keeps_the_bound_for_each_pair_of_numbers(target):
    """Errors of single products do not cancel on constant data. With bfloat16 corrections, some would pass 4e-6."""
    x, w = 2 ** np.random.default_rng(0).random((2, 256, 1), np.float32)
    cells, weights = np.repeat(x, 16, axis=1), np.repeat(w.T, 16, axis=0)[None]
    result = target.run(convjit.conv1d, cells, weights)
    assert abs(result / (16 * x.astype(float) * w.T) - 1).max() < BOUNDS["high"] / 2
