"""`prepare`, from Python and from `@njit` code."""

import pickle
from itertools import product

import numba
import numpy as np
import pytest

import convjit
from convjit import ndimage
from tests.cases import OPERATIONS, samples
from tests.checks import assert_matches_reference, assert_same
from tests.targets import REFERENCE, Target

RNG = np.random.default_rng(0)
HEAT = np.array([[0, 0.125, 0], [0.125, 0.5, 0.125], [0, 0.125, 0]])
TORUS = {"padding": "SAME", "padding_mode": "circular"}


@numba.njit
def from_njit(step, x, out):
    step(x, out)


@numba.njit
def time_loop(step, u, v, steps):
    for _ in range(steps):
        step(u, v)
        u, v = v, u
    return u


@pytest.fixture(params=["Python", "njit"])
def call(request):
    return from_njit if request.param == "njit" else lambda step, x, out: step(x, out)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_step_does_what_its_function_does(target, operation, effort):
    for case in samples(target, operation, 3 * effort):
        arguments = case.spelled(case.arguments()) | {"backend": target.backend}
        x = arguments.pop(next(iter(case.operands)))
        with target.active():
            function = getattr(convjit, case.name)
            step, out = convjit.prepare(function, x, **arguments), np.ones_like(function(x, **arguments))
            assert step(x, out) is out
        assert_matches_reference(out, case, case.arguments())


@pytest.mark.parametrize("shape", [(5, 7), (75, 75), (300, 400)])
@pytest.mark.parametrize("function", [convjit.filter2d, convjit.conv2d])
def test_a_time_loop_in_njit_code(function, shape):
    u = expected = RNG.integers(0, 256, shape).astype(float)
    for _ in range(5):
        expected = expected / 2 + sum(np.roll(expected, shift, axis) for shift, axis in product((1, -1), (0, 1))) / 8
    step = convjit.prepare(function, u, HEAT, **TORUS)
    assert_same(time_loop(step, u.copy(), np.empty(shape), 5), expected)


def test_layers_and_pools_from_njit_code():
    x, w = RNG.integers(-3, 4, (2, 20, 20, 16)).astype(np.float32), RNG.integers(-3, 4, (3, 3, 16, 16))
    for function, *arguments in (convjit.Conv(w, w[0, 0, 0]),), (convjit.max_pool2d, 3), (convjit.conv_transpose2d, w):
        expected = function(x, *arguments)
        from_njit(convjit.prepare(function, x, *arguments), x, out := np.empty_like(expected))
        assert_same(out, expected)


def test_a_step_inside_prange_and_as_a_global():
    fields = RNG.standard_normal((6, 300, 400))
    step, out = convjit.prepare(convjit.filter2d, fields[0], HEAT, **TORUS), np.empty_like(fields)

    @numba.njit(parallel=True)
    def each_field(argument, fields, out):
        for number in numba.prange(len(fields)):
            argument(fields[number], out[number])
            from_njit(argument, out[number], fields[number])
            step(fields[number], out[number])

    expected = fields
    for _ in range(3):
        expected = convjit.filter2d(expected, HEAT, axes=(1, 2), **TORUS)
    each_field(step, fields.copy(), out)
    np.testing.assert_allclose(out, expected, atol=1e-14)


def test_weights_and_options_are_copied(call):
    x, kernel, modes = RNG.standard_normal((9, 9)), HEAT.copy(), ["circular", "reflect"]
    expected = convjit.filter2d(x, kernel, padding_mode=modes)
    step = convjit.prepare(convjit.filter2d, x, kernel, padding_mode=modes)
    kernel[:], modes[0] = 1, "zeros"
    for each in step, pickle.loads(pickle.dumps(step)):
        call(each, x, out := np.empty((9, 9)))
        assert_same(out, expected)


@pytest.mark.parametrize("name", ["x", "out", "source"])
def test_a_residual_follows_x_or_out_and_is_otherwise_copied(call, name):
    example = dict(zip(("x", "out", "source"), np.ones((3, 8)), strict=True))
    step = convjit.prepare(convjit.conv1d, example["x"], [2.0], residual=example[name], out=example["out"])
    example["source"][:] = 100
    call(step, np.full(8, 3.0), out := np.full(8, 10.0))
    assert (out == 6 + {"x": 3, "out": 10, "source": 1}[name]).all()


def test_views_need_an_example(call):
    u, v = RNG.standard_normal((2, 12, 12))
    step, before = convjit.prepare(convjit.filter2d, u, HEAT, padding="VALID", out=v[1:-1, 1:-1]), v.copy()
    call(step, u, v[1:-1, 1:-1])
    before[1:-1, 1:-1] = convjit.filter2d(u, HEAT, padding="VALID")
    assert_same(v, before)


MEMORY = np.zeros(200)
X, OUT = MEMORY[:64].reshape(8, 8), MEMORY[100:164].reshape(8, 8)
MISFITS = {
    "shape": (X[:7], OUT),
    "rank": (X[0], OUT),
    "strides": (X.T, OUT),
    "type": (X.view(np.int64), OUT),
    "out's shape": (X, OUT[:, :7]),
    "out's strides": (X, OUT[::-1]),
    "out's type": (X, OUT.astype(np.float32)),
    "read-only": (X, np.broadcast_to(OUT, (8, 8))),
    "the same array": (X, X),
    "one shared cell": (X, MEMORY[63:127].reshape(8, 8)),
}


@pytest.mark.parametrize("misfit", MISFITS)
def test_arrays_that_do_not_match_or_that_overlap_are_refused(call, misfit):
    step = convjit.prepare(convjit.filter2d, X, HEAT, padding_mode="constant", padding_value=1)
    with pytest.raises(ValueError, match=r"prepared for|overlaps|read-only"):
        call(step, *MISFITS[misfit])
    assert not MEMORY.any()


def test_a_misfit_inside_prange_is_raised_from_any_thread():
    @numba.njit(parallel=True)
    def each_field(step, fields, out, misfit):
        for number in numba.prange(len(fields)):
            step(fields[number], fields[number] if number == misfit else out[number])

    step, fields = convjit.prepare(convjit.filter2d, X, HEAT), np.ones((4, 8, 8))
    for misfit in 0, 3:
        with pytest.raises(ValueError, match="overlaps"):
            each_field(step, fields, np.empty_like(fields), misfit)
    each_field(step, fields, out := np.empty_like(fields), -1)
    assert_same(out, fields)


def test_an_empty_batch():
    step, out = convjit.prepare(convjit.max_pool1d, np.ones((0, 6, 2)), 2), np.empty((0, 3, 2))
    assert step(np.ones((0, 6, 2)), out) is out


def test_true_counts_as_one_whatever_its_byte():
    mask = np.uint8([0, 255, 255, 0, 1]).view(bool)
    step, out = convjit.prepare(convjit.conv1d, mask, np.int8([1, 1])), np.empty(4, np.int32)
    assert step(mask, out).tolist() == [1, 2, 1, 1]
    from_njit(step, mask.view(np.uint8) == 0, out)
    assert out.tolist() == [1, 0, 1, 1]
    with pytest.raises(ValueError, match="byte other than 1"):
        from_njit(step, mask, out)


def test_an_example_is_never_written_to():
    x = np.arange(64.0).reshape(8, 8)
    assert "chosen" in convjit.explain(ndimage.convolve, x, HEAT, output=x)
    with pytest.raises(TypeError, match="one convolution, filter or pool"):
        convjit.prepare(ndimage.convolve, x, HEAT, output=x)
    assert_same(x, np.arange(64.0).reshape(8, 8))


def test_a_masked_array_can_be_explained_but_not_prepared():
    x, out = np.ma.masked_less(np.arange(8.0), 2), np.ma.masked_greater(np.arange(4.0), 2)
    assert "omit: chosen" in convjit.explain(convjit.max_pool1d, x, 2, out=out)
    assert out.tolist() == [0, 1, 2, None]
    with pytest.raises(TypeError, match="mask would be lost"):
        convjit.prepare(convjit.max_pool1d, x, 2)


def test_what_cannot_be_prepared_is_refused():
    with pytest.raises(TypeError, match="function of convjit's"):
        convjit.prepare(np.convolve, X, HEAT)
    with pytest.raises(TypeError, match="one convolution, filter or pool"):
        convjit.prepare(convjit.output_shape, (8, 8), (3, 3))
    with pytest.raises(TypeError, match="'cpu' back end"):
        from_njit(convjit.prepare(convjit.filter2d, X, HEAT, backend="numpy"), X, OUT)


@pytest.mark.parametrize("function", [convjit.filter3d, convjit.conv3d])
@pytest.mark.parametrize("mode", ["circular", "zeros", "reflect"])
def test_zero_taps_pass_nan_on_in_a_convolution_and_not_in_a_filter(function, mode):
    star = np.zeros((9, 9, 9))
    star[:, 4, 4] = star[4, :, 4] = star[4, 4, :] = np.arange(1, 10)
    x = RNG.integers(-9, 9, (12, 13, 40)).astype(float)
    with Target("cpu", "stencil").active() as chosen:
        step = convjit.prepare(function, x, star, padding="SAME", padding_mode=mode)
    assert chosen == ["stencil"]
    for value in 1, np.nan, np.inf:
        x[0, 5, 39] = value
        expected = REFERENCE.run(function, x, star, padding="SAME", padding_mode=mode)
        assert_same(step(x, np.empty_like(x)), expected)


def test_a_nan_leaves_the_bits_of_other_windows_alone():
    """Or they would depend on how the threads' boxes are cut."""
    x, star = RNG.random((40, 50)), np.zeros((9, 9))
    star[4], star[:, 4] = RNG.random((2, 9))
    with Target("cpu", "stencil").active():
        step = convjit.prepare(convjit.conv2d, x, star)
    expected = step(x, np.empty((32, 42)))
    x[0, 0] = expected[0, 0] = np.nan
    np.testing.assert_array_equal(step(x, np.empty((32, 42))), expected)
