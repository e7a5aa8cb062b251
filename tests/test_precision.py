"""The promises of docs/precision.md, on every kernel that may be chosen."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

import convjit
from tests.cases import OPERATIONS, PRODUCTS, Case, Operand, accepted, layer, pairings, samples
from tests.checks import BOUNDS, COMPILED, QUICK, assert_matches_reference, assert_same, measured_error, relative_error
from tests.kernels import error_bound, expected_of
from tests.targets import REFERENCE

FORCED = [target for target in COMPILED if target.kernel]

# The promises hold for these.
CAREFUL = {"dtypes": ("float32", "float32", "float64"), "mixed_types": False, "precisions": ("high", "high", "highest")}
LINEAR_PART = CAREFUL | {"activations": (None,), "epilogue": False, "orders": ("C",)}
SIXTEEN_BITS = CAREFUL | {"dtypes": ("float16", "bfloat16"), "activations": (None,)}

# So long that adding the terms one by one in float32 would break the bound.
LONG_SUMS = {
    "channels": ((4, 6), (3, 3), 1, 8192, 16),
    "signal taps": ((30063,), (30000,), 1, 1, 1),
    "image taps": ((160, 160), (151, 151), 1, 1, 1),
    "depthwise taps": ((20007,), (20000,), 16, 1, 1),
    "outputs": ((4, 6), (3, 3), 1, 16, 8192, "conv_grad_input"),
    "dense pixels": ((400, 400), (3, 3), 1, 16, 16, "conv_grad_weight"),
    "depthwise pixels": ((400, 400), (3, 3), 16, 1, 1, "conv_grad_weight"),
    "image pixels": ((700, 700), (5, 5), 1, 1, 1, "conv_grad_weight"),
    "signal samples": ((10**6,), (5,), 1, 2, 3, "conv_grad_weight"),
}
SUMS = LONG_SUMS | {
    "dense": ((5, 6), (3, 3), 1, 16, 4),
    "depthwise": ((5, 6), (3, 3), 4, 1, 1),
    "image": ((9, 12), (5, 5), 1, 1, 1),
    "gradient": ((5, 6), (3, 3), 1, 16, 4, "conv_grad_weight"),
}
GLOBAL_AVERAGE = Case("avg_pool2d", {"x": Operand((300, 300, 16), "float32")}, {"window": 300})


@pytest.mark.parametrize(("target", "operation"), pairings(COMPILED, ("conv", "conv_grad_weight")), ids=str)
def test_error_bounds_hold_for_sums_of_any_length(target, operation):
    errors = {}
    for (name, sizes), bound in product(SUMS.items(), BOUNDS):
        options = {"dtype" if bound == "float64" else "precision": bound}
        wanted = ("conv_grad_weight" in sizes) == (operation == "conv_grad_weight")
        if wanted and not (target.tiny and name in LONG_SUMS) and accepted(target, layer(*sizes, **options)):
            errors[name, bound] = measured_error(target, sizes, **options)
    assert errors
    limits = {
        name: BOUNDS[name] if name == "float64" else min(BOUNDS[name], error_bound(target, name)) for name in BOUNDS
    }
    assert {key: error for key, error in errors.items() if not error <= limits[key[1]]} == {}


@pytest.mark.parametrize(("target", "operation"), pairings(FORCED, (*PRODUCTS, "avg_pool")), ids=str)
def test_each_kernel_keeps_its_own_error_bound(target, operation, effort):
    for precision in expected_of(target).precisions:
        # A mirrored cell under several taps can make a whole small result cancel.
        limits = LINEAR_PART | {"modes": ("zeros",), "paddings": ("SAME", "FULL"), "widths": (9, 17)}
        limits |= {"dtypes": ("float32",), "precisions": (precision,)}
        results, exact = [], []
        for case in samples(target, operation, 2 * effort, **limits):
            arguments = case.arguments()
            results.append(target.run(case.function, **arguments).ravel())
            wide = {name: arguments[name].astype(np.float64) for name in case.operands}
            exact.append(REFERENCE.run(case.function, **arguments | wide).ravel())
        results, exact = np.concatenate(results), np.concatenate(exact)
        counted = ~np.isnan(exact)  # a dilated average may have no cell
        assert relative_error(results[counted], exact[counted]) <= error_bound(target, precision), precision


@pytest.mark.parametrize("target", [target for target in QUICK if accepted(target, GLOBAL_AVERAGE)], ids=str)
def test_a_large_average_keeps_the_bound(target):
    arguments = GLOBAL_AVERAGE.arguments()
    exact = arguments["x"].mean((0, 1), np.float64, keepdims=True)
    assert relative_error(target.run(GLOBAL_AVERAGE.function, **arguments), exact) <= BOUNDS["high"]


def spoil(arguments, name):
    """The arguments, with a NaN and both infinities in one array."""
    array = arguments[name].copy()
    array.flat[np.random.default_rng(1).integers(array.size, size=3)] = np.nan, np.inf, -np.inf
    return arguments | {name: array}


@pytest.mark.parametrize(("target", "operation"), pairings(COMPILED, OPERATIONS, **CAREFUL), ids=str)
def test_nan_and_inf_land_where_the_reference_has_them(target, operation, effort):
    for case in samples(target, operation, 6 * effort, **CAREFUL):
        for name in case.operands:
            arguments = spoil(case.arguments(), name)
            # An infinite factor makes a separable filter a whole one, and a copy of the weights has other strides.
            runner = (
                target if name == "x" or target.accepts(case.function, **arguments) else replace(target, kernel=None)
            )
            assert_matches_reference(runner.run(case.function, **arguments), case, arguments)


@pytest.mark.parametrize(("target", "operation"), pairings(COMPILED, ["conv"], **CAREFUL), ids=str)
def test_a_shortcut_overflows_only_where_a_direct_sum_would(target, operation, effort):
    for case in samples(target, operation, 6 * effort, **LINEAR_PART | {"activations": (None, "relu")}):
        arguments = case.arguments()
        x, w = arguments["x"], arguments["w"]
        arguments |= {"x": np.sign(x) * (np.finfo(x.dtype).max * 0.9), "w": w / 4096}
        assert_matches_reference(target.run(case.function, **arguments), case, arguments)


def by_output(case, w):
    """A view of the weights as (*kernel, inputs, outputs)."""
    if w.ndim == len(case.options["padding"]):
        return w[..., None, None]
    return w if case.options["layout"] == "channels_last" else np.moveaxis(w, (1, 0), (-2, -1))


@pytest.mark.parametrize(("target", "operation"), pairings(COMPILED, ("conv", "filter"), **CAREFUL), ids=str)
def test_whole_numbers_are_exact_up_to_the_limit(target, operation, effort):
    for case in samples(target, operation, 8 * effort, **LINEAR_PART):
        arguments = case.arguments(lambda rng, shape, _: rng.integers(-255, 256, shape))
        w = by_output(case, arguments[list(case.operands)[1]])
        largest_sum = np.abs(w).sum(tuple(range(w.ndim - 1))).max()
        w[...] = np.trunc(w * min(1, (2**20 - 1) / 255 / largest_sum))
        assert_same(target.run(case.function, **arguments), REFERENCE.run(case.function, **arguments), case)


@pytest.mark.parametrize(("target", "operation"), pairings(COMPILED, PRODUCTS, **CAREFUL), ids=str)
def test_small_whole_numbers_are_exact_in_every_operation(target, operation, effort):
    for case in samples(target, operation, 4 * effort, **CAREFUL | {"activations": (None, "relu", "relu6")}):
        arguments = case.arguments(lambda rng, shape, _: rng.integers(-3, 4, shape))
        assert_same(target.run(case.function, **arguments), REFERENCE.run(case.function, **arguments), case)


@pytest.mark.parametrize(("target", "operation"), pairings(COMPILED, ("conv", "filter"), **CAREFUL), ids=str)
@pytest.mark.parametrize("mask", ["none", "one tap", "one tap of one output", "all but one tap"])
def test_a_pixel_that_an_output_does_not_weigh_changes_no_bit_of_it(target, operation, mask, effort):
    # Shortcuts share work between overlapping windows, so most of these overlap.
    limits = LINEAR_PART | {
        "ranks": (1, 2),
        "kernels": (2, 3, 3, 5),
        "strides": (1, 1, 1, 2),
        "dilations": (1, 1, 1, 2),
    }
    limits |= {"paddings": ("SAME", "FULL", "CAUSAL"), "modes": ("zeros", "reflect", "circular")}
    for case in samples(target, operation, 4 * effort, **limits):
        arguments, rng = case.arguments(), np.random.default_rng(1)
        name = list(case.operands)[1]
        x, w = arguments["x"], by_output(case, arguments[name])
        tap = tuple(rng.integers(w.shape[:-2]))
        if mask == "all but one tap":
            w[...], w[tap] = 0, w[tap].copy()
        elif mask != "none":
            w[*tap, :, slice(None) if mask == "one tap" else -1] = 0
        calm = target.run(case.function, **arguments)
        for place in rng.integers(x.size, size=1 if target.tiny else 8):
            pixel = np.zeros_like(x)
            pixel.flat[place] = 1
            weighed = REFERENCE.run(case.function, **arguments | {"x": pixel, name: np.abs(arguments[name])}) > 0
            loud = target.run(case.function, **arguments | {"x": x + pixel * 1e30})
            assert_same(loud[~weighed], calm[~weighed], case)


def identity_case(*channels):
    return layer((4, 7), (3, 3), *channels, padding="SAME", precision="highest")


@pytest.mark.parametrize(
    ("target", "channels"),
    [(t, c) for t in COMPILED for c in ((1, 16, 16), (5, 1, 1), (1, 1, 1)) if accepted(t, identity_case(*c))],
    ids=str,
)
def test_an_identity_kernel_returns_any_finite_input_at_highest(target, channels):
    case = identity_case(*channels)
    arguments = case.arguments(lambda rng, shape, _: rng.choice([-1, 1], shape) * 2 ** rng.uniform(-149, 127.9, shape))
    w = arguments["w"]
    w[...], w[1, 1] = 0, np.eye(w.shape[2])
    assert_same(target.run(case.function, **arguments), arguments["x"])


@pytest.mark.parametrize(("target", "operation"), pairings(COMPILED, PRODUCTS, **SIXTEEN_BITS), ids=str)
def test_16_bit_floats_are_rounded_once(target, operation, effort):
    """The sums are exact in float32, and most are too long for the result's type."""
    for case in samples(target, operation, 4 * effort, **SIXTEEN_BITS):
        arguments = case.arguments(lambda rng, shape, _: rng.integers(-24, 25, shape) / 4)
        assert_same(target.run(case.function, **arguments), REFERENCE.run(case.function, **arguments), case)


def test_a_sum_of_millions_of_terms_keeps_the_bound():
    x, w = np.random.default_rng(0).standard_normal((2, 8_000_000), np.float32)
    x, w = x.reshape(2, 1, -1), np.stack([w[::2], w[1::2]], -1)[None]
    assert relative_error(convjit.conv1d(x, w), x.astype(np.float64) @ w[0]) <= BOUNDS["high"] / 4
