"""`ndimage` and `signal` against SciPy's functions of the same names, and hole filling against astropy."""

from functools import partial

import astropy.convolution
import numpy as np
import pytest
import scipy.ndimage
import scipy.signal

import convjit
from bench.harness.arrays import blur, random
from bench.harness.race import Contender, Expected, Match, duel, race
from convjit import ndimage, signal

TYPES = ["float32", "float64", "uint16"]
LARGE = {"image": (1024, 1024), "stack": (64, 128, 128), "signal": (1 << 20,)}
SMALL = {"image": (8, 8), "stack": (4, 4, 4), "signal": (32,)}
weights = partial(blur, dtype="float64")


def ball(radius, ndim):
    return np.linalg.norm(np.indices((2 * radius + 1,) * ndim) - radius, axis=0) <= radius


def lowpass(taps, cutoff):
    return scipy.signal.firwin(taps, cutoff)


NDIMAGE = {  # the data, the function and its arguments
    "gaussian 2": ("image", "gaussian_filter", 2),
    "gaussian 10": ("image", "gaussian_filter", 10),
    "mean 9": ("image", "uniform_filter", 9),
    "maximum 15": ("image", "maximum_filter", 15),
    "minimum disk 5": ("image", "minimum_filter", None, ball(5, 2)),
    "convolve 5x5": ("image", "convolve", weights(5, 5)),
    "correlate1d 9": ("image", "correlate1d", weights(9)),
    "sobel": ("image", "sobel"),
    "laplace": ("image", "laplace"),
    "gaussian_laplace 2": ("image", "gaussian_laplace", 2),
    "gradient magnitude 2": ("image", "gaussian_gradient_magnitude", 2),
    "stack gaussian 1.5": ("stack", "gaussian_filter", 1.5),
    "stack mean 5": ("stack", "uniform_filter", 5),
    "stack minimum 3": ("stack", "minimum_filter", 3),
    "stack correlate 3x3x3": ("stack", "correlate", weights(3, 3, 3)),
    "signal gaussian 8": ("signal", "gaussian_filter1d", 8),
    "signal mean 101": ("signal", "uniform_filter1d", 101),
    "signal maximum 101": ("signal", "maximum_filter1d", 101),
}
SIGNAL = {  # the data, the function, its other array and its options
    "convolve 31": ("signal", "convolve", weights(31), {"mode": "same"}),
    "convolve 1001": ("signal", "convolve", weights(1001), {}),
    "oaconvolve 20001": ("signal", "oaconvolve", weights(20001), {}),
    "correlate 2^18": ("signal", "correlate", weights(1 << 18), {}),
    "convolve2d 5x5": ("image", "convolve2d", weights(5, 5), {"mode": "same", "boundary": "symm"}),
    "correlate 15x15": ("image", "correlate", weights(15, 15), {"mode": "valid"}),
    "fftconvolve 65x65": ("image", "fftconvolve", weights(65, 65), {"mode": "same"}),
    "fftconvolve 15x15x15": ("stack", "fftconvolve", weights(15, 15, 15), {"mode": "same"}),
    "upfirdn 1/8": ("signal", "upfirdn", lowpass(161, 1 / 8), {"down": 8}),
    "upfirdn 3/2": ("signal", "upfirdn", lowpass(61, 1 / 3), {"up": 3, "down": 2}),
    "upfirdn 160/147": ("signal", "upfirdn", lowpass(3201, 1 / 160), {"up": 160, "down": 147}),
}
HOLES = [  # the data, the kernel's taps along each axis, and the type
    *(("image", 5, dtype) for dtype in TYPES),
    ("image", 17, "float32"),
    ("image", 33, "float64"),
    ("stack", 5, "uint16"),
    ("signal", 33, "float64"),
]
SMALL_SIGNAL = ["convolve 31", "convolve2d 5x5", "fftconvolve 65x65", "upfirdn 1/8", "upfirdn 3/2"]


def race_ndimage(record, contest, row, sizes, dtype):
    data, name, *arguments = NDIMAGE[row]
    x = random(sizes[data], dtype)
    ours, theirs = (partial(getattr(module, name), x, *arguments) for module in (ndimage, scipy.ndimage))
    exact, whole = theirs(output=np.float64), dtype == "uint16"
    # SciPy truncates and wraps integers, so only its time counts there.
    peers = {"scipy": Contender(theirs, None if whole else np.asarray)}
    expected = Expected(..., exact.clip(0, 65535) if whole else exact)
    measure = partial(duel, contest, Contender(ours), peers, expected, tolerance=2e-3 if whole else 1e-5)
    record(measure, row, family=dtype)


def race_signal(record, contest, row, sizes, dtype):
    data, name, kernel, options = SIGNAL[row]
    x, kernel = random(sizes[data], dtype), kernel.astype("float64" if dtype == "float64" else "float32")

    def call(module, x):
        return partial(getattr(module, name), *((kernel, x) if name == "upfirdn" else (x, kernel)), **options)

    expected = Expected(..., call(scipy.signal, x.astype(np.float64))())
    peers = {"scipy": Contender(call(scipy.signal, x))}
    record(partial(duel, contest, Contender(call(signal, x)), peers, expected), row, family=dtype)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("row", NDIMAGE)
def test_ndimage(record, row, dtype):
    race_ndimage(record, "ndimage", row, LARGE, dtype)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("row", SIGNAL)
def test_signal(record, row, dtype):
    race_signal(record, "signal", row, LARGE, dtype)


@pytest.mark.parametrize("row", [*NDIMAGE, *SMALL_SIGNAL])
def test_small(record, row):
    (race_ndimage if row in NDIMAGE else race_signal)(record, "scipy small", row, SMALL, "float64")


@pytest.mark.parametrize(("data", "taps", "dtype"), HOLES)
def test_holes(record, data, taps, dtype):
    """Integers have their holes under a mask."""
    x = np.abs(random(LARGE[data], dtype))
    holes, kernel = np.random.default_rng(2).random(x.shape) < 0.05, weights(*[taps] * x.ndim)
    x = np.ma.array(x, mask=holes) if dtype == "uint16" else np.where(holes, np.nan, x)
    apply = getattr(convjit, f"filter{x.ndim}d")
    contenders = {
        "convjit": Contender(partial(apply, x, kernel, flip=True, padding_mode="zeros", nan_policy="omit")),
        "convolve": Contender(partial(astropy.convolution.convolve, x, kernel)),
        "convolve_fft": Contender(partial(astropy.convolution.convolve_fft, x, kernel)),
    }
    matches = {f"holes {peer}": Match("convjit", [peer]) for peer in ("convolve", "convolve_fft")}
    corner = (slice(16),) * x.ndim
    expected = Expected(corner, astropy.convolution.convolve(x[(slice(64),) * x.ndim], kernel)[corner])
    record(partial(race, contenders, matches, expected), f"{data} {taps}", family=dtype)
