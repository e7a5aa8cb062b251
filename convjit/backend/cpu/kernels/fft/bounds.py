"""Bounds on the errors of a correlation and of direct sums."""

from functools import cache
from math import sqrt

from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels.fft.arithmetic import OFFSET
from convjit.backend.cpu.kernels.fft.floats import LANES, bits_of
from convjit.backend.cpu.kernels.fft.quick_sums import QUICK_OFFSET
from convjit.backend.cpu.kernels.fft.tile import Bounds, Types
from convjit.backend.cpu.kernels.fft.transform import radices
from convjit.counts import ceil_div

# Relative errors, in units of ROUNDOFF. A sum has 1, and a complex product the root of 5.
ROUNDOFF = 2.0**-53
_TWIDDLE_ERROR = 2.24 + 0.71  # a product, and the table
_DFT_ERRORS = {2: 1, 4: 2, 8: 5.7, 3: 10, 5: 20}  # a sum for each doubling, and 2.7 for an eighth of a turn
_OTHER_ERRORS = 20  # the spectra's product, the scale, the interval's ends, int64 operands, and higher orders

# For doubled numbers, those count only for the low parts.
_LOW_TWIDDLE_ERROR = 6  # a product, which leaves out that of the low parts
_LANE_TWIDDLE_ERROR = 12  # the low part of a twiddle that is a product itself
_NORMALIZING_ERROR = 3
_TABLE_ERROR = 1000 * ROUNDOFF  # of any twiddle, which does count for the high part
_DFT_PRODUCTS = {2: 0, 4: 0, 8: 1, 3: 2, 5: 4}  # the most real ones in either part of a result

_MORE_ADDITIONS = 16  # across the lanes of a direct sum, and some to spare
_LEAST_FLOAT = 2.0**-1074


def _rests(count: float) -> float:
    """The norm of the low parts that one real product leaves in both parts of some numbers, against their bound.

    Each is a roundoff of an offset and a number. All the offsets have a norm of `count` of them, the numbers of one.
    """
    return sqrt(2) * (OFFSET * count + 1) * ROUNDOFF


@cache
def error_bound(length: int, words: int) -> float:
    """On the error of every number of a correlation, for operands of L2 norm one.

    Each level adds its relative error to both spectra in the L2 norm. Their product then errs by as much in the L1
    norm, which bounds what the way back makes of it, and also that way's own errors, since every number of the spectrum
    reaches every output by one path of unit gain.
    """
    levels = [*radices(length), LANES, LANES]
    if words == 2:
        return 2 * _doubled_error_there(levels, length // 2) + _doubled_error_back(levels, length // 2)
    # A leaf's second twiddles are products themselves.
    one_way = sum(_TWIDDLE_ERROR + _DFT_ERRORS[radix] for radix in levels) + _TWIDDLE_ERROR
    return (3 * one_way + _OTHER_ERRORS) * ROUNDOFF


def _low_error(low: float, radix: int) -> float:
    return (low * (_LOW_TWIDDLE_ERROR + _DFT_ERRORS[radix]) + _TABLE_ERROR) * ROUNDOFF


def _doubled_error_there(levels: list[int], count: int) -> float:
    """In the L2 norm. A level's bound is that of all its `count` results, so each rest is large against their mean."""
    low = error = 0.0
    for radix in levels:
        low += _rests(sqrt(count)) * (2 * sqrt(radix) + _DFT_PRODUCTS[radix]) + _LANE_TWIDDLE_ERROR * ROUNDOFF
        error += _low_error(low, radix)
    return error + low * (_LANE_TWIDDLE_ERROR + _NORMALIZING_ERROR) * ROUNDOFF


def _doubled_error_back(levels: list[int], count: int) -> float:
    """In the L1 norm, over the numbers that reach one output: one from each block."""
    # The leaves' own bounds add up to at most 2, and each leaf has LANES**2 products, then LANES, and then one.
    low = 2 * (2 * _rests(LANES**2) + (2 + _DFT_PRODUCTS[LANES]) * _rests(LANES) + _DFT_PRODUCTS[LANES] * _rests(1))
    error, blocks = 2 * _low_error(low, LANES) + low * (_LOW_TWIDDLE_ERROR + _LANE_TWIDDLE_ERROR) * ROUNDOFF, count
    blocks //= LANES**2
    low += 2 * _rests(blocks)
    error += low * _LOW_TWIDDLE_ERROR * ROUNDOFF
    for radix in reversed(levels[:-2]):
        blocks //= radix
        low += (2 + _DFT_PRODUCTS[radix]) * _rests(blocks)
        error += _low_error(low, radix)
    return error + low * _OTHER_ERRORS * ROUNDOFF


def sum_bounds(types: Types, rows: int, row_vectors: int) -> tuple[float, Bounds]:
    """For a kernel of such rows: on the careful sum, for operands of norm one, and on the quick ones."""
    terms, run = rows * row_vectors * LANES, min(row_vectors, tuning.SUM_RUN_VECTORS)
    runs = rows * ceil_div(row_vectors, run) + _MORE_ADDITIONS
    careful = 2 * ((run + runs) * ROUNDOFF) ** 2

    def quick(run_terms: int, runs: int) -> float:
        """Each step leaves a rest, which is a roundoff of the offset, and the rests are added up in runs too."""
        if types.products_round:
            return (QUICK_OFFSET + 1.1) * terms * (run_terms + runs) * ROUNDOFF**2 + 2 * careful
        return (QUICK_OFFSET + 1.1) * runs * LANES * runs * ROUNDOFF**2 + 1.1 * run_terms * ROUNDOFF + 2 * careful

    lone = quick(tuning.QUICK_RUN_VECTORS, rows * ceil_div(row_vectors, tuning.QUICK_RUN_VECTORS) + _MORE_ADDITIONS)
    # Sums are exact down there. A product loses half the least float, in a careful sum, a quick one, and its bound.
    return careful, Bounds(*map(bits_of, (lone, quick(run * LANES, runs), 2 * terms * _LEAST_FLOAT)))
