"""The convolutions of `scipy.signal`, with its arguments, modes and types, for every kind of array that convjit takes.

An integer result saturates. `docs/scipy.md` lists the other differences.

Examples
--------
>>> from convjit import signal
>>> signal.convolve([1, 2, 3], [1, 10])
array([ 1, 12, 23, 30])
"""

from convjit.signal.convolution import convolve, convolve2d, correlate, correlate2d, fftconvolve, oaconvolve
from convjit.signal.resampling import upfirdn

__all__ = ["convolve", "convolve2d", "correlate", "correlate2d", "fftconvolve", "oaconvolve", "upfirdn"]
