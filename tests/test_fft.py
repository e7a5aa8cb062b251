"""What is particular to the FFT: an output is its window's exact sum, rounded, whatever else its tile holds."""

from fractions import Fraction
from itertools import product
from math import fsum

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import convjit
from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels.fft import layout, tiled, transform
from convjit.backend.cpu.kernels.fft import shape as tiles
from convjit.backend.cpu.kernels.fft.bounds import error_bound
from convjit.backend.cpu.kernels.fft.remedies import Remedy
from convjit.backend.cpu.kernels.fft.roots import cosine_and_sine, roots
from convjit.backend.cpu.kernels.fft.tile import OpenTile, Tile
from convjit.backend.cpu.runtime.jit import routine
from tests.checks import BOUNDS, assert_same, relative_error
from tests.targets import REFERENCE, Target

FFT = Target("cpu", "fft")
SIZES = {1: ((4000,), (400,)), 2: ((70, 90), (19, 24)), 3: ((14, 20, 30), (5, 7, 11))}


def noise(rng, shape):
    return rng.standard_normal(shape)


def put(array, rng, values):
    array.flat[rng.choice(array.size, len(values), replace=False)] = values
    return array


def ramp(shape):
    """From 0 to 1 along the last axis."""
    return np.broadcast_to(np.linspace(0, 1, shape[-1]), shape)


def radius(shape):
    return np.sqrt(sum(np.ix_(*(np.linspace(-1, 1, size) ** 2 for size in shape))))


IMAGES = {
    "noise": noise,
    "offset": lambda rng, shape: noise(rng, shape) + 1e5,
    "half zeros": lambda rng, shape: noise(rng, shape) * (ramp(shape) > 0.5),
    "plateaus": lambda _, shape: np.floor(ramp(shape) * 1.9) + 0.3,
    "whole numbers": lambda rng, shape: rng.integers(0, 256, shape),
    "stripes": lambda _, shape: np.indices(shape).sum(0) % 2 * 255,
    "stars on zeros": lambda rng, shape: put(np.zeros(shape), rng, [1, 1e3, 1e-20]),
    "huge neighbours": lambda rng, shape: put(noise(rng, shape), rng, [3e38, -1e30, 1e15]),
    "decay": lambda rng, shape: noise(rng, shape) * 10 ** (30 - 74 * ramp(shape)),
    "blob": lambda _, shape: np.exp(-150 * radius(shape) ** 2),
    "NaN": lambda rng, shape: put(noise(rng, shape), rng, [np.nan] * 2),
    "NaN, inf and huge": lambda rng, shape: put(noise(rng, shape), rng, [np.nan, np.inf, np.inf, -np.inf, 1e30]),
}
KERNELS = {
    "noise": noise,
    "bell": lambda _, shape: np.exp(-40 * radius(shape) ** 2),
    "ring": lambda _, shape: abs(radius(shape) - 0.7) < 0.2,
    "edge": lambda _, shape: np.sign(ramp(shape) - 0.5) * 1001,
    "no mean": lambda _, shape: radius(shape) - radius(shape).mean(),
    "zeros": lambda _, shape: np.zeros(shape),
    "inf": lambda rng, shape: put(noise(rng, shape), rng, [np.inf, 0]),
    "NaN": lambda rng, shape: put(noise(rng, shape), rng, [np.nan]),
}


def correlated(target, x, w, skips_zeros=True, **options):
    """A filter skips its zero taps, and a convolution does not."""
    if skips_zeros:
        return target.run(getattr(convjit, f"filter{w.ndim}d"), x, w, **options)
    return target.run(getattr(convjit, f"conv{w.ndim}d"), x[..., None], w[..., None, None], **options)[..., 0]


def halves(array):
    """Whose products are exact in float64."""
    high = (array.view(np.int64) + (1 << 26) >> 27 << 27).view(np.float64)
    return high, array - high


@np.errstate(all="ignore")
def exact_sums(x, w, places, skips_zeros):
    """At some places of a VALID correlation. Also the sums of the terms' sizes."""
    counted = (w != 0) | (not skips_zeros)
    cells, taps = sliding_window_view(x, w.shape)[places][:, counted].astype(float), w[counted].astype(float)
    plain = (cells * taps).sum(1)
    terms = np.hstack([cell * tap for cell, tap in product(halves(cells), halves(taps))])
    sums = [
        fsum(row[row != 0].tolist()) if np.isfinite(total) else total for row, total in zip(terms, plain, strict=True)
    ]
    return np.array(sums).astype(x.dtype) + 0, abs(terms).sum(1)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("rank", SIZES)
@pytest.mark.parametrize("image", IMAGES)
def test_an_output_is_the_exact_sum_rounded_once(image, rank, dtype):
    rng = np.random.default_rng(rank)
    x = IMAGES[image](rng, SIZES[rank][0]).astype(dtype)
    for (name, kernel), skips_zeros in product(KERNELS.items(), (True, False)):
        w = kernel(rng, SIZES[rank][1]).astype(dtype)
        result = correlated(FFT, x, w, skips_zeros, padding="FULL", padding_mode="zeros")
        places = tuple(rng.integers(size, size=150) for size in result.shape)
        expected, sizes = exact_sums(np.pad(x, [(size - 1, size - 1) for size in w.shape]), w, places, skips_zeros)
        # Twice float64's digits are too few to round a float64 sum of which hardly anything is left.
        cancels = (abs(expected) < 1e-13 * sizes) & (dtype == "float64")
        assert_same(result[places][~cancels], expected[~cancels], name)
        assert (abs(result[places][cancels] - expected[cancels]) <= 2.0**-96 * sizes[cancels]).all()
        assert not np.signbit(result[result == 0]).any()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("image", IMAGES)
def test_a_crop_a_stride_and_direct_sums_alone_give_the_same_bits(image, dtype, monkeypatch):
    rng = np.random.default_rng(0)
    x = IMAGES[image](rng, (150, 260)).astype(dtype)
    for name, kernel in KERNELS.items():
        w = kernel(rng, (27, 22)).astype(dtype)
        whole = correlated(FFT, x, w, padding="VALID")
        assert_same(correlated(FFT, x[31:, 45:], w, padding="VALID"), whole[31:, 45:], name)
        assert_same(correlated(FFT, x, w, padding="VALID", stride=(2, 3)), whole[::2, ::3], name)
        with monkeypatch.context() as patched:
            patched.setattr(layout, "error_bound", lambda *_: 1e100)
            assert_same(correlated(FFT, x, w, padding="VALID"), whole, name)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("skips_zeros", [True, False])
def test_nan_and_inf_stay_in_their_windows_under_fast_too(dtype, skips_zeros):
    rng = np.random.default_rng(0)
    x = put(noise(rng, (70, 90)), rng, [np.nan, np.inf, np.inf, -np.inf]).astype(dtype)
    w = KERNELS["ring"](rng, (19, 24)) * noise(rng, (19, 24))
    result, expected = (correlated(each, x, w, skips_zeros, precision="fast") for each in (FFT, REFERENCE))
    np.testing.assert_allclose(result, expected, atol=1000 * np.finfo(dtype).eps)


@pytest.mark.parametrize("precision", ["high", "fast"])
@pytest.mark.parametrize(("x_scale", "w_scale"), [(1e-200, 1), (1e200, 1), (1e-120, 1e-120), (1e-100, 1e300)])
def test_float64_whose_squares_leave_its_range(x_scale, w_scale, precision):
    x, w = (np.random.default_rng(0).standard_normal(size) for size in (5000, 600))
    x[::2] = w[::2] = 0
    result = correlated(FFT, x * x_scale, w * w_scale, precision=precision) / (x_scale * w_scale)
    assert relative_error(result, correlated(REFERENCE, x, w)) <= BOUNDS["float64"] / 10


@pytest.fixture
def force_transform(monkeypatch):
    """Sets the only length that a tile may have, and the words of its numbers."""

    def force(length, words):
        monkeypatch.setattr(tiles, "LENGTHS", np.array([length]))
        monkeypatch.setattr(tuning, "FFT_WORDS", dict.fromkeys(tuning.FFT_WORDS, (words,)))
        tiles.choose_shape.cache_clear()

    yield force
    tiles.choose_shape.cache_clear()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_doubled_numbers_stay_on_their_grids_where_they_are_largest(dtype, force_transform):
    """A tone at one of the transform's frequencies is as large in the spectrum as its norm allows."""
    rng = np.random.default_rng(0)
    for length in transform.LENGTHS[:26]:
        force_transform(length, 2)
        tone = np.cos(np.pi * (2 * rng.integers(length) + 1) / length * np.arange(length) + rng.random()).astype(dtype)
        x, w = tone, tone[: -transform.LANES]
        places = (np.arange(3),)
        assert_same(correlated(FFT, x, w, padding="VALID")[places], exact_sums(x, w, places, True)[0], length)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_whole_numbers_that_cancel_need_no_direct_sums(dtype, monkeypatch):
    monkeypatch.setattr(tiled, "remedy_routine", _remedy_that_gives_up)
    x, w = IMAGES["stripes"](None, (70, 90)).astype(dtype), KERNELS["edge"](None, (19, 24)).astype(dtype)
    assert_same(correlated(FFT, x, w, padding="VALID"), correlated(REFERENCE, x, w, padding="VALID") + 0)


@routine
def _remedy_that_gives_up(types) -> Remedy:
    def give_up(tile: Tile, work: OpenTile) -> int:
        work.listed = 0
        return 0

    return give_up


@pytest.mark.parametrize("steepness", [100, 400, 1500])
@pytest.mark.parametrize("tails", [0, 60])
def test_a_blob_down_to_the_least_floats_gives_the_careful_sums(steepness, tails, monkeypatch):
    """Its vector sums leave most terms out, and steep tails make their rough sizes useless."""
    x, w = np.exp(-steepness * radius((120, 150)) ** 2), np.exp(-tails * radius((21, 27)) ** 2)
    result = correlated(FFT, x, w)
    monkeypatch.setattr(layout, "vector_sums_routine", lambda _: None)
    assert_same(result, correlated(FFT, x, w))


@pytest.mark.parametrize("bits", [7, 20, 28])
def test_integers_are_exact_even_with_more_digits_than_float64(bits):
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-(2**bits), 2**bits, size) for size in (900, 100))
    assert_same(correlated(FFT, x, w, False, padding="VALID", precision="fast"), np.correlate(x, w))


def test_zeros_are_shared_between_rows_under_any_padding():
    rng = np.random.default_rng(0)
    for _ in range(60):
        x, w = (rng.integers(-9, 10, rng.integers(1, most, 3)).astype(np.float32) for most in (14, 9))
        before = rng.integers(9, size=3)
        padding = np.c_[before, (w.shape - before).clip(0) + rng.integers(4, size=3)].tolist()
        modes = rng.choice(["zeros", "zeros", "zeros", "circular", "constant"], 3).tolist()
        options = {"padding": padding, "padding_mode": modes, "stride": rng.choice([1, 1, 2, 3], 3).tolist()}
        options |= {"padding_value": 3} if "constant" in modes else {}
        assert_same(correlated(FFT, x, w, **options), correlated(REFERENCE, x, w, **options), options)


@pytest.mark.parametrize("denominator", [8, 24, 5 << 10, 1 << 24])
def test_twiddles_are_as_near_as_the_bound_assumes(denominator):
    numerators = np.random.default_rng(0).integers(denominator, size=200)
    found = roots(numerators, denominator)
    for numerator, (high, low) in zip(numerators.tolist(), found.tolist(), strict=True):
        cosine, sine = cosine_and_sine(Fraction(numerator, denominator))
        assert abs(complex(cosine - Fraction(high.real), sine - Fraction(high.imag)) - low) < 2.0**-99
        assert abs(low) <= 0.71 * 2.0**-53
    assert abs(found[:, 0] - np.exp(2j * np.pi * numerators / denominator)).max() < 2e-15
    assert abs(cosine_and_sine(Fraction(5, 6))[0] - Fraction(1, 2)) < 2.0**-115


@pytest.mark.parametrize("words", [1, 2])
def test_every_radix_stays_far_inside_the_error_bound(words, force_transform):
    rng = np.random.default_rng(0)
    for length in transform.LENGTHS[:32]:
        force_transform(length, words)
        # A single large cell and tap come closest to the bound. The zeros around their product show any error.
        x, w = (put(np.zeros(size), rng, [rng.random()]) for size in (length, length // 2))
        result = correlated(FFT, x, w, padding="VALID", precision="fast")
        error = np.where(np.arange(len(result)) != x.argmax() - w.argmax(), abs(result), 0).max()
        assert error <= error_bound(length, words) * x.max() * w.max() / 10


def test_a_job_that_pauses_goes_on_where_it_was(monkeypatch):
    """With every output in doubt, a tile's direct sums outlast a launch."""
    x, w = (np.random.default_rng(0).standard_normal(size, np.float32) for size in (400_000, 100_000))
    expected = correlated(FFT, x, w, padding="VALID")
    monkeypatch.setattr(layout, "error_bound", lambda *_: 1e100)
    assert_same(correlated(FFT, x, w, padding="VALID"), expected)


@pytest.mark.parametrize(
    ("size", "taps"), [((70_001,), (50_003,)), ((150, 211), (140, 99)), ((9, 30, 40), (8, 21, 33))]
)
def test_a_shared_transform_of_many_jobs(size, taps):
    rng, options = np.random.default_rng(0), {"padding": "FULL", "padding_mode": "zeros"}
    x, w = (rng.integers(-9, 10, shape).astype(np.int8) for shape in (size, taps))
    result = correlated(Target("cpu", "whole-fft"), x.astype(float), w, precision="fast", **options)
    assert relative_error(result, correlated(FFT, x, w, **options)) <= BOUNDS["float64"] / 10


@pytest.mark.parametrize(
    ("size", "taps", "is_chosen"),
    [((900, 1000), (5, 5), False), ((900, 1000), (35, 35), True), ((10**6,), (31,), False), ((10**6,), (999,), True)],
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_it_is_chosen_for_large_kernels_only(size, taps, is_chosen, dtype):
    with Target("cpu").active() as chosen:
        getattr(convjit, f"filter{len(size)}d")(np.zeros(size, dtype), np.ones(taps, dtype))
    assert (chosen == ["fft"]) == is_chosen
