"""`nan_policy="omit"` and masked arrays: the definition by hand, and every back end against it."""

import random
import tracemalloc
from dataclasses import replace
from math import prod
from unittest.mock import patch

import numpy as np
import pytest

import convjit
from convjit import dispatch
from tests.cases import SMALL, TINY, make_case
from tests.checks import DISPATCHED, assert_same
from tests.targets import REFERENCE

NAN = np.nan
OPERATIONS = ("filter", "separable_filter", "max_pool", "min_pool", "avg_pool")
OMIT = {"nan_policy": "omit"}


def run(target, function, x, **arguments):
    """A masked array lives on the host, and visits a GPU."""
    return (replace(target, kind=None) if np.ma.isMaskedArray(x) else target).run(function, x=x, **arguments)


def test_by_hand(target):
    x = np.array([2, NAN, 8, NAN, NAN, NAN, 1])
    smoothed = run(target, convjit.filter1d, x, kernel=[1.0, 2, 1], padding_mode="zeros", **OMIT)
    np.testing.assert_allclose(smoothed, [16 / 3, 20, 32, 32, NAN, 4, 8 / 3], rtol=1e-15)
    pooled = {convjit.max_pool1d: [8, NAN, 1], convjit.min_pool1d: [2, NAN, 1], convjit.avg_pool1d: [5, NAN, 1]}
    for pool, expected in pooled.items():
        np.testing.assert_allclose(run(target, pool, x, window=3, ceil_mode=True, **OMIT), expected, rtol=1e-15)


def test_a_mask_by_hand(target):
    x = np.ma.masked_equal(np.int16([-9999, 3, 6, -9999, -9999]), -9999)
    result = run(target, convjit.filter1d, x, kernel=[1, 1], padding="VALID")
    assert (result.tolist(), result.dtype) == ([6, 9, 12, None], np.float32)
    result = run(target, convjit.min_pool1d, x, window=2, stride=1)
    assert (result.tolist(), result.dtype, result.fill_value) == ([3, 3, 6, None], np.int16, -9999)
    x = np.ma.array([1, NAN, 5, NAN], mask=[0, 0, 1, 0])
    assert np.isnan(run(target, convjit.avg_pool1d, x, window=2).filled(0)).all()
    assert run(target, convjit.avg_pool1d, x, window=2, **OMIT).tolist() == [1, None]


def with_holes(case, rng, masked):
    arguments = case.arguments(
        lambda rng, shape, _: np.maximum(rng.integers(0, 9, shape), np.eye(1, prod(shape)).reshape(shape))
    )
    x = arguments.pop("x").copy("K")
    share = rng.choice([0, 0.01, 0.4, 0.9])
    holes, more = np.random.default_rng(0).random((2, *x.shape)) < share
    if x.dtype.kind not in "biu":
        x[holes] = NAN
    return (np.ma.array(x, mask=more), arguments | rng.choice([OMIT, {}])) if masked else (x, arguments | OMIT)


def assert_close(result, expected, case):
    assert (type(result), result.dtype) == (type(expected), expected.dtype)
    assert_same(np.ma.getmaskarray(result), np.ma.getmaskarray(expected), case)
    tolerance = {"float64": 1e-13, "float32": 2e-6, "float16": 1e-3, "bfloat16": 8e-3}.get(expected.dtype.name)
    result, expected = (np.ma.getdata(array).astype(np.float64) for array in (result, expected))
    rounded = tolerance is None and "filter" in case.name
    np.testing.assert_allclose(result, expected, rtol=tolerance or 0, atol=rounded, err_msg=str(case))


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("target", DISPATCHED, ids=str)
def test_any_call(target, operation, effort):
    dtypes = ("float32", "float32", "float64", "float16", "uint8", "bool")
    space = replace(TINY if target.tiny else SMALL, dtypes=dtypes, mixed_types=False)
    for seed in range(int((2 if target.tiny else 4) * effort)):
        rng = random.Random(f"{operation} {seed}")
        case = make_case(rng.choice, operation, space)
        x, arguments = with_holes(case, rng, masked=seed % 2)
        assert_close(*(run(each, case.function, x, **arguments) for each in (target, REFERENCE)), case)


@pytest.mark.parametrize("shape", [(701, 1303), (300, 401, 3), (90, 101, 37), (1, 400_001)])
def test_many_boxes(shape):
    rng = np.random.default_rng(0)
    x, kernel = rng.random(shape, np.float32), rng.random((min(shape[0], 3), 4), np.float32)
    x[:, : shape[1] // 3][rng.random(x[:, : shape[1] // 3].shape) < 0.7] = NAN
    results = [convjit.filter2d(x, kernel, dilation=(1, 2), backend=name, **OMIT) for name in ("cpu", "numpy")]
    np.testing.assert_allclose(*results, rtol=2e-6)


def test_a_job_that_outlasts_a_launch():
    """It pauses for Ctrl-C's sake, and goes on where it was."""
    rng = np.random.default_rng(0)
    x, taps = rng.random((700, 700)), rng.random(151)
    x[rng.random(x.shape) < 0.5] = NAN
    expected = convjit.separable_filter(x, [taps, taps], **OMIT)
    np.testing.assert_allclose(convjit.filter2d(x, np.outer(taps, taps), **OMIT), expected, rtol=1e-12)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_dask_arrays(operation):
    da = pytest.importorskip("dask.array")
    for seed in range(6):
        rng = random.Random(seed)
        case = make_case(rng.choice, operation, replace(TINY, dtypes=("float32", "int16"), mixed_types=False))
        x, arguments = with_holes(case, rng, masked=seed % 2)
        lazy = case.function(x=da.from_array(x, 2, asarray=False), **arguments, backend="numpy")
        assert_close(lazy.compute(scheduler="synchronous"), case.function(x=x, **arguments, backend="numpy"), case)
        assert lazy.dtype == lazy.compute().dtype


def test_a_masked_out_gets_the_mask():
    x, out = np.ma.masked_invalid([1, NAN, NAN, NAN]), np.ma.array([7.0, 7], mask=[1, 0])
    assert convjit.max_pool1d(x, 2, out=out) is out
    assert out.tolist() == [1, None]


def test_a_mask_costs_a_second_call_only_where_a_window_may_be_empty():
    for cells, calls in ([1, 2, NAN, 4], 1), ([1, 2, NAN, NAN], 2):
        with patch.object(dispatch, "execute", wraps=dispatch.execute) as execute:
            result = convjit.max_pool1d(np.ma.masked_invalid(cells), 2)
        assert (execute.call_count, result.mask.tolist()) == (calls, [False, calls == 2])


def test_no_array_is_made_but_the_result():
    x = np.ma.masked_greater(np.random.default_rng(0).random((2000, 2000), np.float32), 0.9)
    for data in x, x.filled(NAN):
        convjit.filter2d(data, np.ones((3, 3)), **OMIT)
        tracemalloc.start()
        convjit.filter2d(data, np.ones((3, 3)), **OMIT)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 1.1 * x.nbytes + x.mask.nbytes * (data is x)


MASKED = np.ma.array([1.0, 2, 3], mask=[0, 1, 0])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: convjit.filter1d(MASKED, [1, -2, 1]), ValueError, "sums to zero"),
        (lambda: convjit.filter1d(MASKED.data, [0.1, 0.2, -0.3], **OMIT), ValueError, "sums to zero"),
        (lambda: convjit.separable_filter(np.eye(3), [[1, 1], [1, -1]], **OMIT), ValueError, "sums to zero"),
        (lambda: convjit.max_pool1d(MASKED.data, 1, nan_policy="raise"), ValueError, "'propagate', 'omit'"),
        (lambda: convjit.conv1d(MASKED.data, [1], **OMIT), TypeError, "no option 'nan_policy'"),
        (lambda: convjit.pad(MASKED, [(1, 1)]), TypeError, "mask would be lost"),
        (lambda: convjit.filter1d(MASKED, [1], out=np.empty(3)), TypeError, "mask would be lost"),
        (lambda: convjit.filter1d(MASKED, [1], out=np.ma.array(np.empty(3), mask=MASKED.mask)), ValueError, "shares"),
        (lambda: convjit.filter1d(MASKED.data, MASKED), TypeError, "mask would be lost"),
        (lambda: convjit.filter1d(MASKED * 1j, [1]), TypeError, "Complex"),
        (lambda: convjit.filter1d(MASKED, [1j, 2j]), TypeError, "Complex"),
        (lambda: convjit.filter1d(MASKED.data, ["a"], **OMIT), TypeError, "kernel has type"),
        (lambda: convjit.filter1d(MASKED.data, [], **OMIT), ValueError, "at least 1"),
        (lambda: convjit.filter1d(MASKED, [1], out=MASKED.copy().harden_mask()), ValueError, "hard mask"),
    ],
)
def test_what_cannot_be_honoured_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
