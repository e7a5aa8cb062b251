"""Constant and same-sign data, whose rounding errors add up where those of normal data cancel."""

from dataclasses import replace
from math import prod

import numpy as np
import pytest

import convjit
from tests.cases import Case, Operand, accepted, layer, pairings, samples
from tests.checks import BOUNDS, COMPILED, QUICK, assert_same
from tests.targets import REFERENCE

CAREFUL = {"precisions": ("high",), "dtypes": ("float32",)}
LEVELS = 12  # each image, or each channel of a weight gradient, has its own

# Output size, kernel, groups, inputs and outputs. Each is just past a length at which kernels add up in another way.
SHORT_SUMS = (
    ((2, 4), (3, 3), 1, 32, 2),
    ((1, 2), (1, 1), 1, 250, 2),
    ((2, 2), (9, 9), 2, 1, 1),
    ((2, 20), (8, 8), 1, 1, 1),
    ((1, 3), (15, 15), 1, 1, 1),
    ((3,), (250,), 1, 1, 1),
)
LONG_SUMS = (
    ((4, 4), (3, 3), 1, 250, 16),
    ((2, 2), (3, 3), 1, 2000, 16),
    ((2, 2), (3, 3), 1, 8000, 16),
    ((3, 20), (31, 31), 16, 1, 1),
    ((40, 40), (63, 63), 1, 1, 1),
    ((2, 20), (265, 265), 1, 1, 1),
    ((300,), (9000,), 1, 1, 1),
    ((3, 3, 20), (41, 41, 41), 1, 1, 1),
)
SHORT_GRADIENTS = ((250,), (15, 17))
LONG_GRADIENTS = ((3000,), (150, 5), (100, 100), (10**5,), (600, 700))


def window_cases(operation, sums):
    """Cases whose checked outputs each add up `terms` equal products, with those terms."""
    for outputs, kernel, groups, inputs, width in sums:
        size, rank, terms = tuple(np.add(outputs, kernel) - 1), len(kernel), prod(kernel) * inputs
        x, axes = {"x": Operand((LEVELS, *size, groups), "float32")}, {"axes": range(1, rank + 1), "padding": "VALID"}
        if operation == "conv":
            yield layer(size, kernel, groups, inputs, width, batch=LEVELS), terms
        elif operation == "conv_transpose":
            yield layer(outputs, kernel, groups, width, inputs, operation, batch=LEVELS, padding="FULL"), terms
        elif inputs > 1:
            continue
        elif operation == "filter":
            yield Case(f"filter{rank}d", x | {"kernel": Operand(kernel, "float32")}, axes), terms
        elif operation == "separable_filter":
            yield Case(operation, x | {f"k{n}": Operand((k,), "float32") for n, k in enumerate(kernel)}, axes), terms
        else:
            yield Case(f"avg_pool{rank}d", x, {"window": kernel, "stride": 1}), 1


def constant_errors(target, case, terms, axis):
    """The relative error of each result, where x is constant but along `axis`, and the other operands throughout."""
    rng, arguments = np.random.default_rng(0), case.arguments(lambda rng, *_: rng.uniform(1, 2))
    x, *others = (arguments[name] for name in case.operands)
    levels = rng.uniform(1, 2, LEVELS).astype(np.float32)
    np.moveaxis(x, axis, -1)[...] = levels
    result = target.run(case.function, **arguments)
    exact = levels.astype(np.float64) * terms * prod(float(other.flat[0]) for other in others)
    return np.abs(np.moveaxis(result, result.shape.index(LEVELS), -1) / exact - 1)


@pytest.mark.parametrize(
    ("target", "operation"),
    pairings(COMPILED, ("conv", "filter", "separable_filter", "avg_pool"), **CAREFUL)
    + pairings([target for target in QUICK if target.kernel in (None, "scatter")], ["conv_transpose"]),
    ids=str,
)
def test_constants_keep_the_bound(target, operation):
    sums = SHORT_SUMS if target.tiny else SHORT_SUMS + LONG_SUMS
    if operation == "conv_transpose":  # whose FULL input grows with the kernel
        sums = [sizes for sizes in sums if prod(sizes[1]) * sizes[3] < 10_000]
    cases = [(case, terms) for case, terms in window_cases(operation, sums) if accepted(target, case)]
    cases = cases or list(window_cases(operation, [((2, 2), (2, 2), 2, 1, 1)]))  # it takes short sums only
    for case, terms in cases:
        assert constant_errors(target, case, terms, 0).max() <= BOUNDS["high"], case


@pytest.mark.parametrize(("target", "operation"), pairings(COMPILED, ["conv_grad_weight"]), ids=str)
def test_constants_keep_the_bound_in_weight_gradients(target, operation):
    for size in SHORT_GRADIENTS if target.tiny else SHORT_GRADIENTS + LONG_GRADIENTS:
        case = layer(size, (1,) * len(size), 1, LEVELS, 2, operation)
        case = case if accepted(target, case) else layer(size, (1,) * len(size), LEVELS, 1, 1, operation)
        if not accepted(target, case):  # it needs a window, and more channels
            case = layer((*size[:-1], size[-1] + 2), (*(1,) * (len(size) - 1), 3), 1, 16, LEVELS, operation)
            case = replace(case, operands=dict(reversed(case.operands.items())))  # so dy has the levels
        assert constant_errors(target, case, prod(size), -1).max() <= BOUNDS["high"], case


@pytest.mark.parametrize(
    ("target", "operation"), pairings(COMPILED, ("conv", "filter", "separable_filter"), **CAREFUL), ids=str
)
def test_no_output_is_negative_where_no_operand_is(target, operation, effort):
    limits = CAREFUL | {"mixed_types": False, "epilogue": False, "activations": (None,), "kernels": (2, 3, 3, 5)}
    for case in samples(target, operation, 4 * effort, **limits, strides=(1, 1, 2), dilations=(1,)):
        arguments = case.arguments(lambda rng, shape, _: 10 ** rng.uniform(-40, 0, shape))
        x = arguments[next(iter(case.operands))]
        if x.flags.writeable:
            x[np.random.default_rng(0).random(x.shape) > 0.05] = 0
        assert (target.run(case.function, **arguments) >= 0).all(), case


@pytest.mark.parametrize(("target", "operation"), pairings(COMPILED, ["conv"], **CAREFUL), ids=str)
def test_a_blur_of_sparse_data_is_not_negative_beside_signed_data(target, operation):
    case = layer((5, 6) if target.tiny else (20, 24), (5, 5), 1, 32, 4, padding="SAME")
    narrow = (layer((5, 6), (taps, taps), groups, 1, 1, padding="SAME") for taps in (5, 3) for groups in (4, 1))
    case = next(each for each in (case, *narrow) if accepted(target, each))
    rng, arguments = np.random.default_rng(0), case.arguments()
    x, w = arguments["x"], arguments["w"]
    bell = np.exp(-3.0 * (np.arange(len(w)) - len(w) // 2) ** 2)
    x[:, :, :-1] = np.abs(x[:, :, :-1]) * (rng.random(x[:, :, :-1].shape) < 0.002)
    x[0, 2, 1, 0] = 1
    w[..., -3:] = np.abs(w[..., -3:]) * np.outer(bell, bell)[..., None, None]
    result, expected = (each.run(case.function, **arguments) for each in (target, REFERENCE))
    assert (result[:, :, :-3, -3:] >= 0).all()
    np.testing.assert_allclose(result, expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int16", "int32", "int64"])
def test_a_blur_returns_a_constant_image_of_any_integer_type(dtype):
    levels = np.random.default_rng(0).integers(min(np.iinfo(dtype).max, 2**40), size=LEVELS, endpoint=True)
    x = np.broadcast_to(levels.astype(dtype)[:, None, None], (LEVELS, 20, 40))
    box, options = np.full(31, 1 / 31), {"axes": (1, 2), "dtype": dtype}
    for precision in "high", "highest":
        assert_same(convjit.filter2d(x, np.outer(box, box), **options, precision=precision), x)
    assert_same(convjit.separable_filter(x, [box, box], **options), x)
