"""Which type comes out, and what happens at the ends of its range."""

from functools import reduce

import numpy as np
import pytest

import convjit
from tests.cases import FLOATS, INTEGERS
from tests.checks import assert_same
from tests.targets import REFERENCE


def result_type(function, *dtypes, taps=3, **options):
    arrays = [np.ones(length, dtype) for length, dtype in zip((taps, taps, 1), dtypes, strict=False)]
    return REFERENCE.run(function, *arrays, **options).dtype.name


@pytest.mark.parametrize("x", FLOATS)
def test_a_floating_x_sets_the_type(x):
    for other in FLOATS + INTEGERS:
        assert result_type(convjit.conv1d, x, other, other) == result_type(convjit.filter1d, x, other) == x
    assert result_type(convjit.avg_pool1d, x, window=2) == x


@pytest.mark.parametrize("x", INTEGERS)
@pytest.mark.parametrize("other", FLOATS[:3])
def test_an_integer_x_promotes_as_in_numpy(x, other):
    promoted = np.result_type(x, other).name
    assert result_type(convjit.conv1d, x, other) == result_type(convjit.conv1d, x, x, other) == promoted
    assert result_type(convjit.conv1d, x, x, residual=np.ones(1, other)) == promoted
    assert result_type(convjit.filter1d, x, other) == ("float32" if np.dtype(x).itemsize <= 2 else promoted)


@pytest.mark.parametrize(
    ("dtypes", "taps", "expected"),
    [
        (("uint8", "uint8"), 33025, "int32"),  # 33025 * 255 * 255 is the last such sum under 2**31
        (("uint8", "uint8"), 33026, "int64"),
        (("bool", "bool"), 33026, "int64"),
        (("uint8", "uint8", "int16"), 33025, "int32"),
        (("uint8", "uint8", "uint16"), 33025, "int64"),
        (("uint8", "int8", "int32"), 1, "int64"),
        (("int16", "int16"), 1, "int32"),
        (("int16", "int16"), 2, "int64"),
        (("uint16", "uint16"), 1, "int64"),
        (("int32", "int8"), 1, "int64"),
    ],
)
def test_integers_sum_in_int32_only_where_nothing_can_overflow_it(dtypes, taps, expected):
    assert result_type(convjit.conv1d, *dtypes, taps=taps) == expected


@pytest.mark.parametrize("x", INTEGERS)
def test_integers_stay_whole_unless_the_operation_makes_fractions(x):
    assert result_type(convjit.max_pool1d, x, window=2) == result_type(convjit.pad, x, padding=1) == x
    assert result_type(convjit.avg_pool1d, x, window=2) == "float32"
    assert result_type(convjit.conv1d, x, x, activation="gelu") == "float32"
    for activation in "relu", "relu6":
        assert result_type(convjit.conv1d, x, x, activation=activation) == result_type(convjit.conv1d, x, x)


def test_integer_sums_are_exact_and_int64_wraps(target):
    x = np.array([2**53 + 1, 2**62, -(2**63), 3])
    assert_same(target.run(convjit.conv1d, x, np.array([1, 3])), x[:-1] + 3 * x[1:])
    assert_same(target.run(convjit.max_pool1d, x, 2), np.array([2**62, 3]))
    x = np.array([2**32 - 1, 2**31, 0], np.uint32)
    assert target.run(convjit.conv1d, x, np.array([1, -1], np.int8)).tolist() == [2**31 - 1, 2**31]


def test_other_arguments_are_cast_to_the_type_of_a_floating_x(target):
    x, w = np.array([1000, -1000], np.float16), np.array([1.0004, 1.0])  # both are 1 in float16
    assert target.run(convjit.conv1d, x, w).tolist() == [0]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_floats_sum_in_float32(target, dtype):
    x = np.array([32768, 32768, 1, -32768, -32768], dtype)
    assert_same(target.run(convjit.conv1d, x, np.ones(5, dtype)), np.ones(1, dtype))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_float_is_read_and_rounded_as_in_numpy(target, dtype):
    x = np.arange(0, 2**16, 509 if target.tiny else 1, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        expected = (x.astype(np.float32) * np.float32(1.5)).astype(dtype)
    assert_same(target.run(convjit.conv1d, x, np.array([1.5], dtype)), expected)


@pytest.mark.parametrize("dtype", INTEGERS[:-1])
def test_an_integer_dtype_rounds_half_to_even_and_saturates(target, dtype):
    x = np.array([0.5, 1.5, 2.5, 2.51, -0.5, -1.5, np.nan, 1e30, np.inf, -1e30, -np.inf], np.float32)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    expected = np.array([0, 2, 2, 3, 0, max(-2, low), 0, high, high, low, low], dtype)
    assert_same(target.run(convjit.filter1d, x, np.ones(1, np.float32), dtype=dtype), expected)


def test_an_integer_sum_saturates_in_a_narrower_dtype(target):
    x, kernel = np.array([200, 100, 0, 90], np.uint8), np.array([2, -1], np.int8)
    assert target.run(convjit.filter1d, x, kernel, padding="VALID", dtype="uint8").tolist() == [255, 200, 0]


def test_a_separable_filter_rounds_only_at_the_end(target):
    x, halves = np.array([[1, 0], [1, 1]], np.uint8), np.array([0.5, 0.5])
    for image in x, x.T, 1 - np.eye(2, 2, 1, np.uint8)[::-1]:
        assert target.run(convjit.separable_filter, image, [halves] * 2, padding="VALID", dtype="uint8") == [[1]]


def test_a_mask_stays_bool(target):
    mask = np.array([True, False, False, False, True, True])
    assert_same(target.run(convjit.max_pool1d, mask, 2, padding=(0, 2)), np.array([True, False, True, False]))
    eroded = target.run(convjit.min_pool1d, mask, 2, padding=(0, 2))
    assert eroded.dtype == bool
    assert eroded.view(np.uint8).tolist() == [0, 0, 1, 1]
    padded = target.run(convjit.pad, mask, [(1, 1)], padding_mode="constant", padding_value=True)
    assert_same(padded, np.pad(mask, 1, constant_values=True))
    with pytest.raises(ValueError, match="does not fit x's type, bool"):
        target.run(convjit.pad, mask, [(1, 1)], padding_mode="constant", padding_value=2)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_blur_keeps_a_16_bit_image_level(target, dtype):
    x, third = np.full((3, 4), 100, dtype), np.full(3, 1 / 3)
    assert_same(target.run(convjit.filter2d, x, np.outer(third, third)), x)
    assert_same(target.run(convjit.separable_filter, x, [third, third]), x)


def test_a_wide_integer_dtype_is_summed_in_float64(target):
    x = np.full(4, 41155, np.uint16)
    assert target.run(convjit.filter1d, x, [333.0, 777, 333], dtype="int32").tolist() == [41155 * 1443] * 4


TIMES = 17 * 10**17 + np.array([0, 1, 5, 2, 9, 3, 7, 4])
ENDS = np.array([2**63 - 1, 1, -1, -(2**63), -1, 2**63 - 1, 2**63 - 1, 2**63 - 1, 0])
PAST_INT64 = {
    "sum": (TIMES, [[1] * 7]),
    "differences": (-TIMES, [[1, -4, 6, -4, 1]]),
    "ends": (ENDS, [[1, 1]]),
    "large taps": (ENDS, [[2**45 - 1] * 3]),
    "largest taps": (ENDS[5:], [[2**63 - 1] * 3]),
    "narrow x": (np.array([2**32 - 1, 0, 7, 0], np.uint32), [[-(2**32), 3]]),
    "factors": (np.arange(9, dtype=np.uint8).reshape(3, 3) ** 2, [[2**31, -(2**31)], [2**29, 1]]),
}


@pytest.mark.parametrize("dtype", ["float64", "int32", "int64"])
def test_a_filter_with_a_dtype_never_wraps(target, dtype):
    for x, kernels in PAST_INT64.values():
        whole = reduce(np.multiply.outer, (np.array(kernel, object) for kernel in kernels))
        windows = np.lib.stride_tricks.sliding_window_view(x.astype(object), whole.shape)
        exact = np.tensordot(windows, whole, x.ndim)
        function, taps = (convjit.filter1d, kernels[0]) if x.ndim == 1 else (convjit.separable_filter, kernels)
        result = target.run(function, x, taps, padding="VALID", dtype=dtype)
        if dtype == "float64":
            np.testing.assert_allclose(result, exact.astype(dtype), rtol=1e-15)
        else:
            assert_same(result, exact.clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype))


def test_activations_and_averages_see_no_wrapped_sum(target):
    w = np.ones(7, np.int8)
    assert target.run(convjit.conv1d, TIMES, w, activation="relu").tolist() == [2**63 - 1] * 2
    assert target.run(convjit.conv1d, -TIMES, w, activation="relu6").tolist() == [0, 0]
    assert target.run(convjit.conv_transpose1d, TIMES[:1], w * 7, activation="relu6").tolist() == [6] * 7
    assert target.run(convjit.conv1d, TIMES, w, activation="tanh").tolist() == [1, 1]
    assert_same(target.run(convjit.avg_pool1d, TIMES, 8), np.float32([17e17]))
