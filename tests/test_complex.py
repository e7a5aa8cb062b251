"""Complex numbers: by hand, and the real passes of every back end against the reference's complex arithmetic."""

import random
from dataclasses import replace

import numpy as np
import pytest

import convjit
from tests.cases import PRODUCTS, SMALL, TINY, make_case
from tests.checks import DISPATCHED, assert_same
from tests.targets import REFERENCE

Z = np.complex64([1 + 2j, 3 - 1j, 1j])


def test_nothing_is_conjugated(target):
    w = np.complex64([2j, 1 - 1j])
    assert_same(target.run(convjit.conv1d, Z, w, padding="FULL"), np.convolve(Z, w[::-1]))
    assert_same(target.run(convjit.conv_transpose1d, Z, w), np.convolve(Z, w))


@pytest.mark.parametrize(
    ("x", "w", "result"),
    [
        ("float32", "complex128", "complex64"),
        ("float16", "complex64", "complex64"),
        ("float64", "complex64", "complex128"),
        ("complex64", "float64", "complex64"),
        ("complex128", "int8", "complex128"),
        ("int32", "complex64", "complex128"),
        ("uint8", "complex64", "complex64"),
    ],
)
def test_types(x, w, result):
    for function in convjit.conv1d, convjit.filter1d:
        assert_same(function(np.full(1, 3, x), np.full(1, 2, w), backend="numpy"), np.full(1, 6, result))


def complex_arguments(case, rng):
    """Whole numbers, so that every sum is exact. At least one operand is complex."""
    arguments = case.arguments(lambda rng, shape, _: rng.integers(-3, 4, shape))
    chosen = rng.choice(list(case.operands))
    for name in case.operands:
        if name == chosen or rng.random() < 0.7:
            real = arguments[name]
            arguments[name] = real.astype(np.result_type(real, 1j), order="K")
            arguments[name].imag = np.random.default_rng(len(name)).integers(-3, 4, real.shape)
    if "padding_value" in arguments and "dy" not in arguments and arguments["x"].dtype.kind == "c":
        arguments["padding_value"] = np.multiply(arguments["padding_value"], 1 - 2j).tolist()
    return arguments


def cases(operation, count, space):
    space = replace(
        space, dtypes=("float32", "float32", "float64"), mixed_types=False, activations=(None,), precisions=("highest",)
    )
    for seed in range(int(count)):
        rng = random.Random(f"{operation} {seed}")
        case = make_case(rng.choice, operation, space)
        yield case, complex_arguments(case, rng)


@pytest.mark.parametrize("operation", [*PRODUCTS, "avg_pool", "pad"])
@pytest.mark.parametrize("target", DISPATCHED, ids=str)
def test_any_call(target, operation, effort):
    for case, arguments in cases(operation, (1 if target.tiny else 3) * effort, TINY if target.tiny else SMALL):
        result, expected = (each.run(case.function, **arguments) for each in (target, REFERENCE))
        assert result.dtype == expected.dtype
        np.testing.assert_allclose(result, expected, rtol=2e-7 * (operation == "avg_pool"), err_msg=str(case))


@pytest.mark.parametrize("operation", ["conv", "separable_filter", "pad"])
def test_dask_arrays(operation):
    da = pytest.importorskip("dask.array")
    for case, arguments in cases(operation, 5, TINY):
        lazy = case.function(**arguments | {"x": da.from_array(arguments["x"], 2)}, backend="numpy")
        assert_same(lazy.compute(), case.function(**arguments, backend="numpy"))


def test_a_layer_into_its_own_residual():
    layer, total = convjit.Conv([1j, 2 + 1j], 1j), Z[:2].copy()
    for _ in range(2):
        layer(Z, residual=total, out=total)
    assert_same(total, Z[:2] + 2 * (1j * Z[:2] + (2 + 1j) * Z[1:] + 1j))


def test_a_complex_type_asked_of_real_operands():
    assert_same(convjit.filter1d([1.0, 2], [3], dtype="complex64"), np.complex64([3, 6]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: convjit.max_pool1d(Z, 2), "no maximum"),
        (lambda: convjit.conv1d(Z, [1], activation="relu"), "activation"),
        (lambda: convjit.filter1d(Z, [1], dtype="float32"), "imaginary part"),
        (lambda: convjit.conv1d(Z, [1], out=np.empty(3, np.float32)), "out has type"),
        (lambda: convjit.pad(Z.real, [(1, 1)], padding_mode="constant", padding_value=1j), "real number"),
    ],
)
def test_what_has_no_meaning_is_refused(call, message):
    with pytest.raises(TypeError, match=message):
        call()
