"""Image filters against OpenCV and SciPy."""

from functools import partial

import numpy as np
import pytest
from scipy import ndimage

import convjit
from bench.harness.arrays import blur, random
from bench.harness.race import Contender, Expected, Match, duel, race
from bench.peers.opencv import cv2  # with its threads set

IMAGES = {  # the shape, and the axes to filter
    "small_gray": ((64, 64), (0, 1)),
    "large_gray": ((2048, 2048), (0, 1)),
    "small_rgb": ((64, 64, 3), (0, 1)),
    "large_rgb": ((1080, 1920, 3), (0, 1)),
    "small_planar": ((3, 64, 64), (1, 2)),
    "large_planar": ((3, 1080, 1920), (1, 2)),
}
SIGNALS_AND_VOLUMES = {
    "small_signals": ((256, 4), (0,)),
    "large_signals": ((500_000, 4), (0,)),
    "small_planar_signals": ((4, 256), (1,)),
    "large_planar_signals": ((4, 500_000), (1,)),
    "small_volumes": ((12, 12, 12, 2), (0, 1, 2)),
    "large_volumes": ((64, 128, 128, 2), (0, 1, 2)),
    "small_planar_volumes": ((2, 12, 12, 12), (1, 2, 3)),
    "large_planar_volumes": ((2, 64, 128, 128), (1, 2, 3)),
}
SEPARABLE = {
    "gaussian_7": [cv2.getGaussianKernel(7, 1.0).ravel()] * 2,
    "gaussian_25": [cv2.getGaussianKernel(25, 4.0).ravel()] * 2,
    "box_5": [np.full(5, 0.2)] * 2,
    "sobel": [[1, 2, 1], [-1, 0, 1]],
}
ROUNDING = 1e-2  # a result in whole numbers is this close to the float64 one


def corner(apply, x):
    """One corner of the result, from a crop that holds all that it reads."""
    index = (slice(24),) * x.ndim
    return Expected(index, apply(x[(slice(48),) * x.ndim].astype(np.float64), backend="numpy")[index])


@pytest.mark.parametrize(("dtype", "taps"), [("uint8", 3), ("uint8", 7), ("uint16", 5)])
@pytest.mark.parametrize("image", IMAGES)
def test_integer(record, image, dtype, taps):
    shape, axes = IMAGES[image]
    x, kernel = random(shape, dtype), blur(taps, taps)
    ours = Contender(partial(convjit.filter2d, x, kernel, axes=axes, dtype=dtype))
    planes = list(x) if axes[0] else [x]
    peer = Contender(lambda: [cv2.filter2D(p, -1, kernel) for p in planes], lambda y: np.reshape(y, shape))
    expected = corner(partial(convjit.filter2d, kernel=kernel, axes=axes), x)
    measure = partial(duel, "integer filter", ours, {"opencv": peer}, expected, tolerance=ROUNDING)
    record(measure, f"{image} {taps}x{taps}", family=dtype)


@pytest.mark.parametrize("data", SIGNALS_AND_VOLUMES)
def test_other_ranks(record, data):
    shape, axes = SIGNALS_AND_VOLUMES[data]
    x, kernel = random(shape), blur(15) if len(axes) == 1 else blur(3, 3, 3)
    apply = partial(getattr(convjit, f"filter{len(axes)}d"), kernel=kernel, axes=axes)
    if len(axes) == 1:
        peer = partial(ndimage.correlate1d, x, kernel, *axes, mode="mirror")
    else:
        peer = partial(ndimage.correlate, x, kernel, axes=axes, mode="mirror")
    peers = {"scipy": Contender(peer)}
    record(partial(duel, "ndimage filter", Contender(partial(apply, x)), peers, corner(apply, x)), data)


@pytest.mark.parametrize(
    ("image", "dtype"), [("small_gray", "float32"), ("large_gray", "float32"), ("large_rgb", "uint8")]
)
@pytest.mark.parametrize("name", SEPARABLE)
def test_separable(record, name, image, dtype):
    x = random(IMAGES[image][0], dtype)
    down, across = kernels = [np.array(kernel, np.float32) for kernel in SEPARABLE[name]]
    result = "int16" if (name, dtype) == ("sobel", "uint8") else dtype  # a slope has a sign
    depth = cv2.CV_16S if result == "int16" else -1

    def with_scipy():
        return ndimage.correlate1d(ndimage.correlate1d(x, down, 0, result, "mirror"), across, 1, result, "mirror")

    contenders = {
        "convjit": Contender(partial(convjit.separable_filter, x, kernels, dtype=result)),
        "opencv": Contender(partial(cv2.sepFilter2D, x, depth, across, down)),
        "scipy": Contender(with_scipy),
    }
    matches = {f"separable {peer}": Match("convjit", [peer]) for peer in ("opencv", "scipy")}
    expected = corner(partial(convjit.separable_filter, kernels=kernels), x)
    measure = partial(race, contenders, matches, expected, 1e-5 if dtype == "float32" else ROUNDING)
    record(measure, f"{name} {image}", family=dtype)
