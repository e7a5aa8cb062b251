"""Large point spread functions and long filters, against the FFTs of OpenCV and SciPy."""

from functools import partial

import numpy as np
import pytest
import scipy.fft
import scipy.signal

import convjit
from bench.harness.arrays import random
from bench.harness.race import Contender, Expected, Match, race
from bench.peers import THREADS
from bench.peers.opencv import cv2  # with its threads set

ROWS = {  # the shapes of x and of the kernel, and x's type
    "psf_35": ((872, 1000), (35, 35), "float32"),
    "psf_63": ((872, 1000), (63, 63), "float32"),
    "psf_129": ((872, 1000), (129, 129), "float32"),
    "stamp_psf_25": ((160, 200), (25, 25), "float32"),
    "streak_11x151": ((1200, 1600), (11, 151), "float32"),
    "mosaic_psf_101": ((3000, 2500), (101, 101), "float32"),
    "halo_201": ((1500, 1500), (201, 201), "float32"),
    "halo_301": ((2048, 2048), (301, 301), "float32"),
    "bokeh_rgb_51": ((1080, 1920, 3), (51, 51), "uint8"),
    "camera_psf_77": ((1411, 1411), (77, 77), "uint16"),
    "microscope_psf": ((60, 200, 200), (21, 15, 15), "float32"),
    "double_psf_25": ((872, 1000), (25, 25), "float64"),
    "double_psf_113": ((2161, 1007), (113, 113), "float64"),
    "double_halo_301": ((2048, 2048), (301, 301), "float64"),
    "double_microscope_psf": ((60, 200, 200), (21, 15, 15), "float64"),
    "double_fir_4001": ((2_000_000,), (4001,), "float64"),
    "fir_501": ((30_000,), (501,), "float32"),
    "fir_4001": ((2_000_000,), (4001,), "float32"),
    "fir_32001": ((2_000_000,), (32_001,), "float32"),
    "reverb_96001": ((1_440_000,), (96_001,), "float32"),
    "reverb_300001": ((2_600_000,), (300_001,), "float32"),
}


def operands(name, data):
    """Noise under a random kernel leaves the most outputs to direct sums. A blur of light leaves hardly any."""
    shape, size, dtype = ROWS[name]
    x, kernel = random(shape, dtype), random(size, "float64" if dtype == "float64" else "float32", seed=1)
    if data == "light":
        x, kernel = abs(x), abs(kernel)
    return x, kernel / abs(kernel).sum()


@pytest.mark.parametrize("data", ["noise", "light"])
@pytest.mark.parametrize("name", ROWS)
def test_large_kernel(record, name, data):
    x, kernel = operands(name, data)
    axes = tuple(range(kernel.ndim))
    ours = partial(getattr(convjit, f"filter{kernel.ndim}d"), x, kernel, axes=axes, padding_mode="zeros")
    flipped = np.flip(kernel).reshape(kernel.shape + (1,) * (x.ndim - kernel.ndim)).copy()

    def with_scipy(convolve):
        return convolve(x.astype(kernel.dtype, copy=False), flipped, "same", axes)

    peers = {f.__name__: Contender(partial(with_scipy, f)) for f in (scipy.signal.oaconvolve, scipy.signal.fftconvolve)}
    if kernel.ndim == 2:
        depth = cv2.CV_64F if x.dtype == np.float64 else cv2.CV_32F
        peers["opencv"] = Contender(partial(cv2.filter2D, x, depth, kernel, borderType=cv2.BORDER_CONSTANT))
    contenders = {"convjit": Contender(ours), "convjit fast": Contender(partial(ours, precision="fast")), **peers}
    matches = {"large kernel": Match("convjit", peers), "fft": Match("convjit fast", peers)}
    with scipy.fft.set_workers(THREADS):
        expected = Expected(..., scipy.signal.fftconvolve(x.astype(float), flipped.astype(float), "same", axes))
        record(partial(race, contenders, matches, expected), f"{name} {data}", family=data)
