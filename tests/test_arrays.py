"""Kinds of array, the result's memory, `out`, `residual`, and weights that change."""

import array
import copy
import pickle

import numpy as np
import pytest

import convjit
from tests.cases import layer, pairings, samples
from tests.checks import assert_matches_reference, assert_same
from tests.kernels import expected_of
from tests.memory import ORDERS, place
from tests.targets import REFERENCE, TARGETS

CONVOLVING = [target for target, _ in pairings(TARGETS, ["conv"])]
ADDING = [target for target in CONVOLVING if not target.kernel or expected_of(target).adds_residual]


class OnlyDLPack:
    def __init__(self, values):
        self.__dlpack__, self.__dlpack_device__ = values.__dlpack__, values.__dlpack_device__


def test_any_byte_but_zero_is_true():
    mask = np.uint8([255, 0, 2, 1]).view(bool)
    assert convjit.conv1d(mask, mask[:2]).tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    "convert",
    [list, tuple, memoryview, OnlyDLPack, lambda values: array.array("d", values), lambda v: v.view(np.recarray)],
)
def test_anything_like_an_array_goes_in(convert):
    result = convjit.conv1d(convert(np.array([1.0, 2, 3])), convert(np.array([1.0, 10])), convert(np.array([0.5])))
    assert type(result) is np.ndarray
    assert result.tolist() == [21.5, 32.5]


@pytest.mark.parametrize("order", ORDERS)
def test_any_memory_order_goes_in(target, order):
    values = layer((4, 5), (3, 3), 1, 3, 2).arguments(lambda rng, shape, _: rng.integers(-9, 9, shape))
    values |= {"bias": np.float32([1, 2]), "residual": np.arange(12, dtype=np.float32).reshape(1, 2, 3, 2)}
    placed = {name: place(values[name], order) for name in ("x", "w", "bias", "residual")}
    plain = {name: np.array(value, np.float32, order="C") for name, value in placed.items()}
    assert_same(target.run(convjit.conv2d, **placed), REFERENCE.run(convjit.conv2d, **plain))


@pytest.mark.parametrize(
    ("layout", "order", "channel_axis"),
    [
        ("NHWC", "C", 3),
        ("NHWC", "channels first", 3),
        ("NCHW", "channels last", 1),
        ("NCHW", "C", 3),
        ("NCHW", "crop", 3),
    ],
)
def test_channels_are_innermost_if_they_are_in_x_and_otherwise_the_result_is_c_ordered(layout, order, channel_axis):
    x, w = place(np.ones((2, 4, 4, 4), np.float32), order), np.ones((4, 4, 4, 4))
    options = {"layout": layout, "padding": 2}
    for result in (
        convjit.conv2d(x, w, **options),
        convjit.conv_transpose2d(x, w, layout=layout),
        convjit.max_pool2d(x, 2, **options),
        convjit.pad(x, **options),
    ):
        assert np.moveaxis(result, channel_axis, 3).flags.c_contiguous
        assert result.flags.writeable


@pytest.mark.parametrize("target", ADDING, ids=str)
@pytest.mark.parametrize("spoil", [0, np.inf], ids=["finite", "infinite"])
def test_out_may_be_the_residual(target, spoil, effort):
    """A kernel that goes back over what it made non-finite must still add the residual that it was given."""
    limits = {"dtypes": ("float32",), "mixed_types": False, "orders": ("C",)}
    for case in samples(target, "conv", 4 * effort, **limits):
        arguments = case.arguments()
        arguments["x"].flat[0] += spoil if case.options["precision"] != "fast" else 0
        arguments["residual"] = REFERENCE.run(case.function, **case.arguments())
        both = arguments["residual"].copy()
        assert target.run(case.function, **arguments | {"residual": both, "out": both}) is both
        assert_matches_reference(both, case, arguments)


def test_out_may_lie_between_the_cells_of_x(target):
    memory = np.arange(12, dtype=np.float32)
    target.run(convjit.conv1d, memory[::2], np.float32([1, 1]), padding="SAME", out=memory[1::2])
    assert memory.tolist() == [0, 2, 2, 6, 4, 10, 6, 14, 8, 18, 10, 10]


@pytest.mark.parametrize("name", ["x", "w", "bias", "residual"])
def test_any_other_overlap_is_refused_before_anything_is_written(name):
    memory = np.arange(9.0)
    arrays = {"x": np.ones(8), "w": np.ones(3), "bias": np.ones(1), "residual": np.ones(8)}
    arrays[name] = memory[1:][: arrays[name].size]
    with pytest.raises(ValueError, match=f"out overlaps {name}"):
        convjit.conv1d(**arrays, padding="SAME", out=memory[:8])
    assert memory.tolist() == list(range(9))


@pytest.mark.parametrize("target", CONVOLVING, ids=str)
def test_a_plan_keeps_nothing_of_the_values(target, effort):
    for case in samples(target, "conv", 2 * effort, orders=("C",), dtypes=("float32",)):
        arguments, results = case.arguments(), []
        with target.active() as chosen:
            for _ in range(2):
                for name in case.operands:
                    arguments[name][...] = np.flip(arguments[name])
                results.append(target.call(case.function, **arguments, backend=target.backend))
        assert len(chosen) == 1
        assert not np.shares_memory(*results)
        assert_matches_reference(results[1], case, arguments)


@pytest.mark.parametrize("hold", [lambda y: y[5:], lambda y: y.view(np.int8).T, memoryview, np.from_dlpack])
def test_a_large_result_is_not_reused_while_anything_refers_to_it(hold):
    ones, twos = (np.broadcast_to(np.uint8(level), (6000, 6000)) for level in (1, 2))
    held = hold(convjit.pad(ones, 0))
    assert all((convjit.pad(twos, 0) == 2).all() for _ in range(2))
    assert (np.asarray(held) == 1).all()


def test_options_that_compare_equal_are_told_apart():
    x, padding = np.ones(4), [1, 1]
    assert convjit.conv1d(x, [1], padding=padding, stride=1).shape == (6,)
    padding[0] = 0
    assert convjit.conv1d(x, [1], padding=padding, stride=1).shape == (5,)
    for stride in 1.0, True:
        with pytest.raises(TypeError, match="stride"):
            convjit.conv1d(x, [1], padding=padding, stride=stride)


@pytest.mark.parametrize("target", CONVOLVING, ids=str)
def test_one_conv_serves_inputs_of_any_size_type_and_order(target, effort):
    for case in samples(target, "conv", 4 * effort, batches=(2,), dtypes=("float32",), epilogue=False):
        arguments = case.arguments()
        x = arguments.pop("x")
        longer = x.repeat(3, axis=1 if case.options["layout"] == "channels_last" else 2)
        inputs = [x, x, x[0], longer, np.asfortranarray(x), x.astype(np.float64)]
        with target.active():
            convolve = convjit.Conv(**arguments, backend=target.backend)
            results = [target.call(convolve, each) for each in inputs]
        for each, result in zip(inputs, results, strict=True):
            assert_matches_reference(result, case, arguments | {"x": each})


def test_conv_snapshots_its_arguments(target):
    w, bias, padding = np.float32([1, 10]), np.float32([100]), [1, 0]
    with target.active():
        convolve = convjit.Conv(w, bias, padding=padding, backend=target.backend)
        w[:], bias[:], padding[:] = 0, 0, (0, 0)
        out = np.float32([1000, 2000])
        assert target.call(convolve, np.float32([1, 2]), residual=out, out=out) is out
    assert out.tolist() == [1110, 2121]


def test_conv_pickles_and_copies_without_its_packed_weights():
    arguments = layer((12, 12), (3, 3), 1, 32, 32, padding="SAME", activation="relu").arguments()
    x = arguments.pop("x")
    convolve = convjit.Conv(**arguments)
    fresh, expected = pickle.dumps(convolve), convolve(x)
    assert pickle.dumps(convolve) == fresh
    for twin in pickle.loads(fresh), copy.deepcopy(convolve):
        assert_same(twin(x), expected)
        assert repr(twin) == repr(convolve)
