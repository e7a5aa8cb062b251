"""The precision promises in the CPU's weight gradients, where dy stands for the weights."""

from functools import partial
from itertools import product

import numpy as np
import pytest

from convjit import hosting
from tests.cases import accepted, layer
from tests.checks import BOUNDS, CPU, assert_matches_reference, assert_same, relative_error
from tests.kernels import WEIGHT_GRADIENT, expected_of
from tests.targets import REFERENCE

gradient = partial(layer, operation="conv_grad_weight")

SMALL = [
    gradient((9, 10), (3, 3), 1, 16, 16, padding="SAME"),
    gradient((8, 7), (3, 3), 1, 16, 5, batch=2),
    gradient((12, 13), (5, 4), 1, 16, 16, padding="SAME", padding_mode="reflect"),
    gradient((15, 16), (3, 5), 1, 16, 16, stride=2),
    gradient((14, 15), (3, 3), 1, 16, 16, dilation=2, padding="SAME"),
    gradient((900,), (7,), 1, 16, 16, padding="CAUSAL"),
    gradient((3, 6, 7), (2, 3, 3), 1, 16, 16),
    gradient((9, 30), (3, 3), 16, 1, 1, padding="SAME"),
    gradient((9, 30), (5, 5), 20, 1, 1, stride=2),
]
# These have several shares, several stretches in a share, or bands with only some of a group's inputs.
LARGE = [
    gradient((70, 90), (3, 3), 1, 16, 16, padding="SAME", batch=2),
    gradient((330, 310), (3, 3), 1, 16, 16),
    gradient((6, 7), (3, 3), 1, 300, 80, padding="SAME"),
    gradient((6, 7), (3, 3), 1, 300, 80, padding="SAME", layout="channels_first"),
    gradient((5, 5), (3, 3), 2, 530, 16),
    gradient((120, 131), (3, 3), 24, 1, 1, padding="SAME"),
    gradient((7, 9), (7, 7), 700, 1, 1, padding="SAME"),
]

pytestmark = pytest.mark.parametrize(
    "target", [each for each in CPU if each.kernel and expected_of(each).takes == WEIGHT_GRADIENT], ids=str
)


def taken(target, cases):
    cases = [case for case in cases if accepted(target, case)]
    assert cases
    return cases


def test_large_gradients_have_the_same_bits_on_one_thread(target):
    for case in taken(target, LARGE):
        arguments = case.arguments()
        result = target.run(case.function, **arguments)
        assert_matches_reference(result, case, arguments)
        with hosting.at_most_threads(1):
            assert_same(target.run(case.function, **arguments), result, case)


@pytest.mark.parametrize("period", [1, 2, 3])
def test_repeating_positive_data_keep_the_bound(target, period):
    """Every term of a sum is then the same, or one of a few, and they all round alike."""

    def repeating(rng, shape, _):
        cells = rng.uniform(0, 1, (1, period, period, shape[3])) ** 4
        return np.broadcast_to(cells[:, np.arange(shape[1])[:, None] % period, np.arange(shape[2]) % period], shape)

    for case in taken(target, [*LARGE[:2], LARGE[5]]):
        arguments = case.arguments(repeating)
        exact = REFERENCE.run(case.function, **arguments | {"x": arguments["x"].astype(np.float64)})
        assert relative_error(target.run(case.function, **arguments), exact) <= BOUNDS["high"], case


def test_whole_numbers_are_exact_up_to_the_limit(target):
    for case, signed in product(taken(target, SMALL), (False, True)):
        arguments = case.arguments(lambda rng, shape, _, low=-255 if signed else 250: rng.integers(low, 256, shape))
        dy = arguments["dy"]
        largest_sum = np.abs(dy).sum(tuple(range(dy.ndim - 1))).max()
        dy[...] = np.trunc(dy * min(1, (2**20 - 1) / 255 / largest_sum))
        assert_same(target.run(case.function, **arguments), REFERENCE.run(case.function, **arguments), case)


@pytest.mark.parametrize("masked", [False, True])
def test_a_pixel_that_a_tap_does_not_weigh_changes_no_bit_of_its_gradient(target, masked):
    for case in taken(target, SMALL):
        arguments, rng = case.arguments(), np.random.default_rng(1)
        x, dy = arguments["x"], arguments["dy"]
        if masked:
            dy[rng.random(dy.shape[:-1]) < 0.1] = 0
        calm = target.run(case.function, **arguments)
        # Channels do not mix, so each has a loud pixel of its own: near an end of each axis, or anywhere.
        for is_near_end in True, True, False:
            pixels = np.zeros_like(x)
            for channel in range(x.shape[-1]):
                place = (rng.integers(-4, 4) % n if is_near_end else rng.integers(n) for n in x.shape[:-1])
                pixels[*place, channel] = 1
            weighed = REFERENCE.run(case.function, **arguments | {"x": pixels, "dy": np.abs(dy)}) > 0
            loud = target.run(case.function, **arguments | {"x": x - pixels * 1e30})
            assert_same(loud[~weighed], calm[~weighed], case)


def test_no_gradient_is_negative_where_its_operands_are_not(target):
    for case in taken(target, SMALL):
        arguments, rng = (
            case.arguments(lambda rng, shape, _: 10 ** rng.uniform(-12, 0, shape)),
            np.random.default_rng(1),
        )
        x, dy = arguments["x"], arguments["dy"]
        x[rng.random(x.shape) > 8 / x[..., 0].size] = 0
        dy[..., 2:][rng.random(dy[..., 2:].shape) > 0.3] = 0
        dy[..., 1] *= rng.choice([-1, 1], dy.shape[:-1])
        x[(0,) * (x.ndim - 1)] = -1  # which only the first taps weigh
        result = target.run(case.function, **arguments)
        assert_matches_reference(result, case, arguments)
        negatives = (x < 0).astype(x.dtype), np.ones_like(dy)
        is_signed = REFERENCE.run(case.function, **arguments | dict(zip(("x", "dy"), negatives, strict=True))) > 0
        is_signed[..., 1] = True
        assert (result[~is_signed] >= 0).all(), case


def test_what_is_not_finite_changes_no_other_bit(target):
    for case, (name, value) in product(taken(target, SMALL), (("x", np.nan), ("x", -np.inf), ("dy", np.inf))):
        arguments = case.arguments()
        calm, spoiled = target.run(case.function, **arguments), arguments[name]
        spoiled[tuple(n // 2 for n in spoiled.shape)] = value
        result = target.run(case.function, **arguments)
        assert_matches_reference(result, case, arguments)
        channels = np.isfinite(result).all(tuple(range(result.ndim - 2)))
        assert_same(result[..., channels], calm[..., channels], case)


def test_a_shortcut_overflows_only_where_a_direct_sum_would(target):
    for case in taken(target, SMALL):
        arguments = case.arguments(lambda rng, shape, _: rng.choice([-1.0, 1.0], shape))
        arguments |= {"x": arguments["x"] * np.float32(3e38), "dy": arguments["dy"] / 4096}
        assert_matches_reference(target.run(case.function, **arguments), case, arguments)


def test_bfloat16_is_exact_on_rows_of_any_length(target):
    """A dot product takes two pixels at once, and must leave out an infinite cell beyond the last of an odd row."""
    cases = [
        gradient((4, columns), kernel, *channels, dtype="bfloat16", stride=stride, layout=layout, padding=padding)
        for columns, layout in ((9, "channels_last"), (10, "channels_last"), (11, "channels_first"))
        for kernel, stride, padding in (((1, 1), 1, 0), ((3, 3), 1, 1), ((2, 3), 2, 0), ((1, 2), 3, 0))
        for channels in ((1, 3, 20), (1, 21, 20), (20, 1, 1))
    ]
    for case in taken(target, cases):
        arguments = case.arguments(lambda rng, shape, _: rng.integers(-24, 25, shape) / 4)
        x = arguments["x"] if case.options["layout"] == "channels_last" else np.moveaxis(arguments["x"], 1, -1)
        x[0, 0, -1, 0] = x[0, 0, -2, 1] = np.inf
        assert_same(target.run(case.function, **arguments), REFERENCE.run(case.function, **arguments), case)
